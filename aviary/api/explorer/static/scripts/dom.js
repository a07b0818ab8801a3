// Builds elements. Strings always become text: nothing in the Explorer parses HTML.

import { icon } from "./icons.js";

export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (name === "style") for (const pair of Object.entries(value)) element.style.setProperty(...pair);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat()) if (child || child === 0) element.append(child);
  return element;
}

export function iconButton(name, label, onclick) {
  const attributes = { type: "button", class: "quiet square", "aria-label": label, title: label, onclick };
  return h("button", attributes, icon(name));
}

// Replaces only the children that differ, so that the others keep their focus and selection.
export function patch(parent, children) {
  children.forEach((child, index) => {
    const old = parent.children[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastElementChild.remove();
}

export const isFollowed = (address) => /^(https?:\/\/|mailto:)/i.test(address ?? "");

export function link(address, ...children) {
  if (!isFollowed(address)) return null;
  return h("a", { href: address, title: address, target: "_blank", rel: "noopener noreferrer" }, ...children);
}

export function placeholder(title, ...children) {
  const bird = h("img", { src: "explorer/static/logo.svg", alt: "", width: 64, height: 64 });
  return h("div", { class: "placeholder" }, bird, h("h2", {}, title), ...children);
}

let toastTimer;

export function toast(text) {
  const element = document.getElementById("toast");
  element.textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (element.textContent = ""), 3000);
}

// Returns whether it worked.
export async function copyText(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Browsers keep the clipboard API from pages on plain HTTP, except on this machine.
    const [focused, area] = [document.activeElement, h("textarea", { class: "unseen", readonly: true }, text)];
    (document.querySelector("dialog[open]") ?? document.body).append(area);
    area.select();
    const copied = document.execCommand("copy");
    area.remove();
    focused?.focus();
    return copied;
  }
}

export function copyButton(label, text) {
  return iconButton("copy", label, async () => toast((await copyText(text())) ? "Copied" : "Could not copy"));
}
