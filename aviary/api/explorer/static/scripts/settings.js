// The panel of sampling settings. An empty field is left out of requests, so the model's default applies.

import { h, iconButton } from "./dom.js";
import { lasting } from "./storage.js";

// A slider rests at `rest` while its field is empty. A field may go past its slider, up to `most`.
const NUMBERS = [
  { name: "temperature", label: "Temperature", min: 0, max: 2, step: 0.05, rest: 1, most: 100 },
  { name: "top_p", label: "Top-p", min: 0, max: 1, step: 0.01, rest: 1 },
  { name: "top_k", label: "Top-k", min: 0, max: 200, step: 1, rest: 0, most: 1e6 },
  { name: "repetition_penalty", label: "Repetition penalty", min: 0.5, max: 2, step: 0.01, rest: 1 },
  { name: "max_tokens", label: "Max tokens", min: 1, max: 4096, step: 1, rest: 4096, most: 1e6 },
  { name: "seed", label: "Seed", min: 0, step: 1, most: Number.MAX_SAFE_INTEGER, empty: "random" },
];
const DEFAULTS = { max_tokens: "512" };
const MAX_STOPS = 32;

const panel = document.getElementById("settings");
const wide = matchMedia("(min-width: 1100px)");
let isOpen = wide.matches && (lasting.get("settings-open") ?? true);
let opener;

function numberField({ name, label, min, max, step, rest, most = max, empty = "default" }) {
  const attributes = { id: name, name, type: "number", min, max: most, placeholder: empty };
  const field = h("input", { ...attributes, step: step === 1 ? 1 : "any" });
  const oninput = (event) => (field.value = event.target.value);
  const slider = max && h("input", { type: "range", min, max, step, "data-rest": rest, tabindex: -1, oninput });
  slider?.setAttribute("aria-hidden", "true"); // The field does the same, by keyboard.
  return h("div", { class: "setting" }, h("label", { for: name }, label), field, slider);
}

function textField(name, label, placeholder, rows) {
  const area = h("textarea", { id: name, name, rows, placeholder });
  return h("div", { class: "setting" }, h("label", { for: name }, label), area);
}

const form = h(
  "form",
  { oninput: save, onsubmit: (event) => event.preventDefault() },
  h("header", {}, h("h2", {}, "Settings"), iconButton("close", "Close settings", () => toggleSettings())),
  textField("system", "System message", "The model's own", 3),
  NUMBERS.map(numberField),
  textField("stop", "Stop at", "One text on each line", 1),
  textField("tools", "Tools", "A JSON list, as in OpenAI's API", 1),
  h("button", { type: "button", onclick: reset }, "Reset"),
);

function fill(values) {
  for (const field of form.querySelectorAll("[name]")) field.value = values[field.name] ?? "";
  review();
}

function reset() {
  fill(DEFAULTS);
  save();
}

function save() {
  review();
  lasting.set("settings", Object.fromEntries(new FormData(form)));
}

const stopsOf = (text) => text.split(/\r?\n/).filter(Boolean).map((line) => line.replaceAll("\\n", "\n"));

function problemWithTools(text) {
  try {
    return Array.isArray(JSON.parse(text.trim() || "[]")) ? "" : "Put the tools in a list: [ ... ].";
  } catch (error) {
    return `The tools are not JSON. ${error.message}`;
  }
}

function review() {
  const { stop, tools } = form.elements;
  const stops = stopsOf(stop.value).length;
  stop.setCustomValidity(stops > MAX_STOPS ? `Give at most ${MAX_STOPS} texts to stop at. There are ${stops}.` : "");
  tools.setCustomValidity(problemWithTools(tools.value));
  for (const slider of form.querySelectorAll("[type=range]")) {
    const { value } = slider.previousElementSibling;
    slider.value = value || slider.dataset.rest;
    slider.classList.toggle("unset", value === "");
    slider.style.setProperty("--filled", `${(100 * (slider.value - slider.min)) / (slider.max - slider.min)}%`);
  }
}

export function showSettings(applies) {
  panel.hidden = !(applies && isOpen);
  for (const button of document.querySelectorAll("[aria-controls=settings]")) button.ariaExpanded = isOpen;
}

export function toggleSettings(event) {
  isOpen = !isOpen;
  opener = event?.currentTarget ?? opener;
  if (wide.matches) lasting.set("settings-open", isOpen);
  showSettings(true);
  (isOpen ? form.querySelector("button") : opener)?.focus();
}

// Returns null, and points at the mistake, if a field is not valid.
export function readSettings() {
  if (!form.checkValidity()) {
    if (!isOpen) toggleSettings();
    form.reportValidity();
    return null;
  }
  const { system, stop, tools, ...numbers } = Object.fromEntries(new FormData(form));
  const given = Object.entries(numbers).filter(([, value]) => value !== "");
  const sampling = Object.fromEntries(given.map(([name, value]) => [name, Number(value)]));
  if (stopsOf(stop).length) sampling.stop = stopsOf(stop);
  return { system: system.trim(), sampling, tools: tools.trim() ? JSON.parse(tools) : null };
}

// Closes the panel if `focused` is in it.
export function leaveSettings(focused) {
  if (panel.contains(focused)) toggleSettings();
}

panel.append(form);
fill(lasting.get("settings") ?? DEFAULTS);
lasting.watch("settings", (values) => fill(values ?? DEFAULTS));
// On a narrow screen the panel covers the page, so it gives way.
addEventListener("pointerdown", ({ target }) => {
  if (!wide.matches && !panel.hidden && !target.closest("#settings, [aria-controls=settings]")) toggleSettings();
});
wide.addEventListener("change", () => {
  isOpen &&= wide.matches;
  showSettings(!panel.hidden);
});
