// Attached images, as data URLs.

import { h } from "./dom.js";
import { icon } from "./icons.js";

const FORMATS = ["JPEG", "PNG", "WebP", "GIF", "BMP", "TIFF", "AVIF"]; // Those that the service reads.

export const IMAGE_TYPES = FORMATS.map((format) => `image/${format.toLowerCase()}`);

// Throws, with the reason, if the file is not an image that can be sent.
export function readImage(file) {
  return new Promise((resolve, reject) => {
    const refuse = (reason) => reject(new Error(`${file.name} was not attached. ${reason}`));
    if (!IMAGE_TYPES.includes(file.type)) return refuse(`Only images can be sent: ${FORMATS.join(", ")}.`);
    if (!file.size) return refuse("It is empty.");
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => refuse("It cannot be read.");
    reader.readAsDataURL(file);
  });
}

// A format that this browser cannot draw, as most cannot draw TIFF, gets a tile with its name.
export function thumbnail(src, alt) {
  const format = src.slice("data:image/".length, src.indexOf(";")).toUpperCase();
  const onerror = ({ target }) => target.replaceWith(h("span", { class: "thumbnail", role: "img", "aria-label": alt }, icon("image"), format));
  return h("img", { class: "thumbnail", src, alt, onerror });
}
