// A conversation with one model, or with several side by side.

import { Answer } from "./answer.js";
import { ballotFor } from "./ballot.js";
import { h, iconButton, placeholder } from "./dom.js";
import { icon } from "./icons.js";
import { Lanes } from "./lanes.js";
import { readSettings, toggleSettings } from "./settings.js";

const EXAMPLES = [
  "Why do some birds fly in a V?",
  "Write a Python function that checks for a palindrome.",
  "Write a short poem about a heron at dawn.",
  "Give me three tips for a first job interview.",
];

function dataUrlOf(file) {
  const reader = new FileReader();
  reader.readAsDataURL(file);
  return new Promise((resolve) => (reader.onload = () => resolve(reader.result)));
}

function contentOf({ prompt, images }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return parts.length ? [...parts, { type: "text", text: prompt }] : prompt;
}

export class Playground {
  #rounds = [];
  #running = null;
  #following = true;
  #thread = h("div", { class: "thread" });
  #scroller = h("div", { class: "scroller", tabindex: 0, role: "region", "aria-label": "Conversation" }, this.#thread);
  #input = h("textarea", { rows: 1, "aria-label": "Message", placeholder: "Ask anything" });
  #images = []; // Data URLs, for the next message.
  #previews = h("div", { class: "previews" });
  #submit = h("button", { class: "primary" });
  #progress = h("span", { class: "unseen", role: "status" });
  #greeted;

  constructor(view, lanes, title, subtitle) {
    Object.assign(this, { view, title, subtitle, lanes: new Lanes(view.id, ...lanes) });
    const settings = iconButton("sliders", "Settings", toggleSettings);
    settings.setAttribute("aria-controls", "settings");
    const fresh = { class: "quiet", "aria-label": "New conversation", onclick: () => this.#clear() };
    const tools = h("div", { class: "tools" }, h("button", fresh, icon("new"), h("span", {}, "New")), settings);
    const chooser = h("input", { type: "file", accept: "image/*", multiple: true, hidden: true });
    chooser.addEventListener("change", () => this.#attach([...chooser.files]).then(() => (chooser.value = "")));
    this.#input.addEventListener("paste", (event) => this.#attach([...event.clipboardData.files]));
    const attach = iconButton("image", "Attach an image", () => chooser.click());
    const composer = h("form", { class: "composer" }, chooser, attach, this.#previews, this.#input, this.#submit);
    const keys = h("p", { class: "keys hint" }, "Enter sends · Shift+Enter adds a line · Esc stops");
    view.append(h("div", { class: "toolbar" }, this.lanes.element, tools), this.#scroller, composer, keys, this.#progress);
    composer.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#running) this.stop();
      else this.#send();
    });
    this.#input.addEventListener("input", () => this.#fitInput());
    this.#input.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.#send();
    });
    this.#followAnswers();
    this.#setRunning(null);
  }

  update(models) {
    this.lanes.update(models);
    if (!this.#rounds.length) this.#greet();
  }

  focus() {
    if (matchMedia("(pointer: fine)").matches) this.#input.focus(); // A phone would raise its keyboard.
  }

  stop() {
    this.#running?.abort();
  }

  // Keeps the end in view, unless the reader has scrolled away from it.
  #followAnswers() {
    const scroller = this.#scroller;
    let top = 0;
    scroller.addEventListener("scroll", () => {
      const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
      this.#following = atEnd || (this.#following && scroller.scrollTop >= top);
      top = scroller.scrollTop;
    });
    const follow = () => this.#following && this.#rounds.length && (scroller.scrollTop = scroller.scrollHeight);
    const observer = new ResizeObserver(follow);
    for (const box of [this.#thread, scroller]) observer.observe(box);
  }

  #greet() {
    const served = Math.min(this.lanes.chosen.length, this.lanes.least);
    if (served === this.#greeted) return;
    this.#greeted = served;
    const example = (text) => h("button", { type: "button", onclick: () => this.#ask(text) }, text);
    const command = h("code", {}, "aviary apply --model MODEL");
    const lack = served ? "Comparing takes two models" : "No model here writes text";
    this.#thread.replaceChildren(
      served < this.lanes.least
        ? placeholder(lack, h("p", {}, "Add one with ", command, "."))
        : placeholder(this.title, h("p", {}, this.subtitle), h("div", { class: "examples" }, EXAMPLES.map(example))),
    );
  }

  #clear() {
    this.stop();
    this.#setRunning(null);
    this.#progress.textContent = "";
    this.#rounds = [];
    this.#greeted = null;
    this.#greet();
    this.focus();
  }

  #fitInput() {
    this.#input.style.height = "auto";
    this.#input.style.height = `${this.#input.scrollHeight}px`;
  }

  #setRunning(controller) {
    this.#running = controller;
    this.#submit.replaceChildren(icon(controller ? "stop" : "send"), controller ? "Stop" : "Send");
    this.view.classList.toggle("running", Boolean(controller));
  }

  async #attach(files) {
    const images = files.filter((file) => file.type.startsWith("image/"));
    this.#setImages([...this.#images, ...(await Promise.all(images.map(dataUrlOf)))]);
  }

  #setImages(images) {
    this.#images = images;
    const preview = (src, index) => {
      const onclick = () => this.#setImages(images.toSpliced(index, 1));
      return h("button", { type: "button", class: "quiet square", title: "Remove", onclick }, h("img", { src, alt: "Remove this image" }));
    };
    this.#previews.replaceChildren(...images.map(preview));
  }

  #send() {
    if (!this.#ask(this.#input.value.trim(), { images: this.#images })) return;
    this.#setImages([]);
    this.#input.value = "";
    this.#fitInput();
  }

  // Returns whether the prompt was sent.
  #ask(prompt, { images = [], replacing = false } = {}) {
    const [models, settings] = [this.lanes.chosen, (prompt || images.length) && !this.#running && readSettings()];
    if (!settings || !models.length) return false;
    if (replacing) this.#rounds.pop().element.remove();
    if (!this.#rounds.length) this.#thread.replaceChildren();
    const onRetry = () => this.#ask(prompt, { images, replacing: true });
    const answers = models.map((model, lane) => {
      const request = this.#request(model, lane, { prompt, images }, settings);
      return new Answer({ model, lane, request, onRetry, name: this.lanes.nameOf(model.id) });
    });
    const element = h(
      "div",
      { class: "round" },
      h("p", { class: "prompt" }, images.map((src) => h("img", { src, alt: "Attached image" })), prompt),
      h("div", { class: "answers" }, answers.map((answer) => answer.element)),
    );
    for (const answer of this.#rounds.at(-1)?.answers ?? []) answer.retry.remove();
    this.#rounds.push({ prompt, images, answers, element });
    this.#thread.append(element);
    this.#following = true;
    this.focus();
    this.#run(answers, element);
    return true;
  }

  // Each model goes on from its own answers. One that joins later takes over its lane's, or else the first's.
  #request(model, lane, turn, { system, sampling }) {
    if (model.task === "complete") return { path: "completions", body: { model: model.id, prompt: turn.prompt, ...sampling } };
    const messages = system ? [{ role: "system", content: system }] : [];
    for (const { answers, ...asked } of this.#rounds) {
      const { text } = answers.find((answer) => answer.model === model.id) ?? answers[lane] ?? answers[0];
      if (text) messages.push({ role: "user", content: contentOf(asked) }, { role: "assistant", content: text });
    }
    messages.push({ role: "user", content: contentOf(turn) });
    return { path: "chat/completions", body: { model: model.id, messages, ...sampling } };
  }

  async #run(answers, element) {
    const controller = new AbortController();
    this.#setRunning(controller);
    this.#progress.textContent = "Answering.";
    await Promise.all(answers.map((answer) => answer.run(controller.signal)));
    if (this.#running !== controller) return; // The conversation was cleared.
    this.#setRunning(null);
    this.#progress.textContent = controller.signal.aborted ? "Stopped." : "Finished.";
    const contestants = answers.filter((answer) => answer.text && !answer.failure);
    if (contestants.length > 1) element.append(ballotFor(contestants));
  }
}
