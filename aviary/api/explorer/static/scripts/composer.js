// The box that a message is written in, with its images and its button.

import { h, iconButton } from "./dom.js";
import { icon } from "./icons.js";

function dataUrlOf(file) {
  const reader = new FileReader();
  reader.readAsDataURL(file);
  return new Promise((resolve) => (reader.onload = () => resolve(reader.result)));
}

export class Composer {
  #input = h("textarea", { rows: 1, "aria-label": "Message" });
  #images = []; // Data URLs.
  #previews = h("div", { class: "previews" });
  #submit = h("button", { type: "button", class: "primary" });
  #isRunning = false;

  // `onSend(message)` returns whether it took the message.
  constructor(onSend, onStop) {
    const chooser = h("input", { type: "file", accept: "image/*", multiple: true, hidden: true });
    const attach = iconButton("image", "Attach an image", () => chooser.click());
    this.element = h("div", { class: "composer" }, chooser, attach, this.#previews, this.#input, this.#submit);
    this.send = () => {
      const message = { prompt: this.#input.value.trim(), images: this.#images };
      if ((message.prompt || message.images.length) && !this.#isRunning && onSend(message)) this.#fill("", []);
    };
    this.#submit.addEventListener("click", ({ detail: clicks }) => {
      if (clicks > 1) return; // The first click has changed what the button does.
      if (this.#isRunning) onStop();
      else this.send();
    });
    chooser.addEventListener("change", () => this.#attach([...chooser.files]).then(() => (chooser.value = "")));
    this.#input.addEventListener("paste", (event) => this.#attach([...event.clipboardData.files]));
    this.#input.addEventListener("input", () => this.#fit());
    this.#input.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.send();
    });
  }

  show({ isRunning, awaitsResult }) {
    if (isRunning !== this.#isRunning || !this.#submit.firstChild) {
      this.#submit.replaceChildren(icon(isRunning ? "stop" : "send"), isRunning ? "Stop" : "Send");
    }
    this.#isRunning = isRunning;
    this.#input.placeholder = awaitsResult ? "Write the tool's result" : "Ask anything";
  }

  focus() {
    if (matchMedia("(pointer: fine)").matches) this.#input.focus(); // A phone would raise its keyboard.
  }

  // Puts a message back, before whatever has been written since.
  giveBack({ prompt, images }) {
    this.#fill([prompt, this.#input.value].filter(Boolean).join("\n\n"), [...images, ...this.#images]);
  }

  #fill(text, images) {
    this.#input.value = text;
    this.#fit();
    this.#setImages(images);
  }

  #fit() {
    this.#input.style.height = "auto";
    this.#input.style.height = `${this.#input.scrollHeight}px`;
  }

  async #attach(files) {
    const added = await Promise.all(files.filter((file) => file.type.startsWith("image/")).map(dataUrlOf));
    this.#setImages([...this.#images, ...added]);
  }

  #setImages(images) {
    this.#images = images;
    const preview = (src, index) => {
      const onclick = () => this.#setImages(images.toSpliced(index, 1));
      return h("button", { type: "button", class: "quiet square", title: "Remove", onclick }, h("img", { src, alt: "Remove this image" }));
    };
    this.#previews.replaceChildren(...images.map(preview));
  }
}
