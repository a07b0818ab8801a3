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

// If `redraw` removes the control that has the focus, its copy gets it, or else the control in its place.
export function keepingFocus(parent, redraw) {
  const focused = document.activeElement;
  if (!parent.contains(focused)) return redraw();
  const listControls = () => [...parent.querySelectorAll("a, button, select")];
  const place = listControls().indexOf(focused);
  redraw();
  if (focused.isConnected) return;
  const controls = listControls();
  const inPlace = controls[place] ?? controls.at(-1);
  const copy = [inPlace, ...controls].find((control) => focused.isEqualNode(control));
  (copy ?? inPlace)?.focus({ preventScroll: true });
}

// Replaces only the children that differ, so that the others keep their selection.
export function patch(parent, children) {
  keepingFocus(parent, () => {
    children.forEach((child, index) => {
      const old = parent.children[index];
      if (!old) parent.append(child);
      else if (!old.isEqualNode(child)) old.replaceWith(child);
    });
    while (parent.children.length > children.length) parent.lastElementChild.remove();
  });
}

export const isFollowed = (address) => /^(https?:\/\/|mailto:)/i.test(address ?? "");

export function link(address, ...children) {
  if (!isFollowed(address)) return null;
  return h("a", { href: address, title: address, target: "_blank", rel: "noopener noreferrer" }, ...children);
}

export const badge = (state) => h("span", { class: "state", "data-state": state }, state);

export function meter(share, label) {
  const style = { "--filled": `${Math.min(100, 100 * share)}%` };
  return h("span", { class: "meter", role: "img", "aria-label": label, title: label, style });
}

export function figures(byLabel) {
  return h("dl", {}, Object.entries(byLabel).map(([label, value]) => h("div", {}, h("dt", {}, label), h("dd", {}, value))));
}

// Links, of which one is current. `titles` are by value, and `addressOf(value)` is where each leads.
export function tabs(label, titles, current, addressOf) {
  const tab = ([value, title]) => h("a", { href: addressOf(value), "aria-current": value === current && "true" }, title);
  return h("nav", { "aria-label": label }, Object.entries(titles).map(tab));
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
