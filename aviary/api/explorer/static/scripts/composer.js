// The box that a message is written in, with its images and its button. Its draft outlasts a reload.

import { loadDraftImages, saveDraftImages } from "./archive.js";
import { newId } from "./conversation.js";
import { h, iconButton } from "./dom.js";
import { icon } from "./icons.js";
import { IMAGE_TYPES, readImage, thumbnail } from "./images.js";
import { thisTab } from "./storage.js";

export class Composer {
  #input = h("textarea", { rows: 1, "aria-label": "Message" });
  #images = []; // Data URLs.
  #previews = h("div", { class: "previews" });
  #refusals = h("div", { class: "refusals" });
  #submit = h("button", { type: "button", class: "primary" });
  #isRunning = false;
  #draftName;
  #draftId;

  // `onSend(message)` returns whether it took the message.
  constructor(name, onSend, onStop) {
    const chooser = h("input", { type: "file", accept: IMAGE_TYPES.join(), multiple: true, hidden: true });
    const attach = iconButton("image", "Attach an image", () => chooser.click());
    this.element = h("div", { class: "composer" }, chooser, this.#refusals, this.#previews, attach, this.#input, this.#submit);
    this.send = () => {
      const message = { prompt: this.#input.value.trim(), images: this.#images };
      if (!this.isEmpty && !this.#isRunning && onSend(message)) this.clear();
    };
    this.#submit.addEventListener("click", ({ detail: clicks }) => {
      if (clicks > 1) return; // The first click has changed what the button does.
      if (this.#isRunning) onStop();
      else this.send();
    });
    chooser.addEventListener("change", () => this.attach([...chooser.files]).then(() => (chooser.value = "")));
    this.#input.addEventListener("paste", (event) => this.attach([...event.clipboardData.files]));
    this.#input.addEventListener("input", () => this.#noteText());
    this.#input.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.send();
    });
    this.#draftName = `${name}-draft`;
    this.restored = this.#restoreDraft();
  }

  get isEmpty() {
    return !this.#input.value.trim() && !this.#images.length;
  }

  show({ isRunning, awaitsResult }) {
    if (isRunning !== this.#isRunning || !this.#submit.firstChild) {
      this.#submit.replaceChildren(icon(isRunning ? "stop" : "send"), isRunning ? "Stop" : "Send");
    }
    this.#isRunning = isRunning;
    this.#input.placeholder = awaitsResult ? "Write the tool's result" : "Ask anything";
  }

  focus() {
    this.#fit(); // It could not be measured while its view was hidden.
    if (matchMedia("(pointer: fine)").matches) this.#input.focus(); // A phone would raise its keyboard.
  }

  clear() {
    this.#refusals.replaceChildren();
    this.#fill("", []);
  }

  // Puts a message back, before whatever has been written since.
  giveBack({ prompt, images }) {
    this.#fill([prompt, this.#input.value].filter(Boolean).join("\n\n"), [...images, ...this.#images]);
  }

  async attach(files) {
    if (!files.length) return;
    const read = await Promise.allSettled(files.map(readImage));
    const reasons = read.flatMap(({ reason }) => reason?.message ?? []);
    this.#refusals.replaceChildren(...reasons.map((reason) => h("p", { class: "error", role: "alert" }, reason)));
    this.#setImages([...this.#images, ...read.flatMap(({ value }) => value ?? [])]);
  }

  async #restoreDraft() {
    const { id = newId(), text = "" } = thisTab.get(this.#draftName) ?? {};
    [this.#draftId, this.#input.value] = [id, text];
    const images = await loadDraftImages(id);
    this.#fill(this.#input.value, [...images, ...this.#images]);
  }

  #fill(text, images) {
    this.#input.value = text;
    this.#noteText();
    this.#setImages(images);
  }

  #noteText() {
    thisTab.set(this.#draftName, { id: this.#draftId, text: this.#input.value });
    this.#fit();
  }

  #fit() {
    this.#input.style.height = "auto";
    this.#input.style.height = `${this.#input.scrollHeight}px`;
  }

  #setImages(images) {
    if (images.length || this.#images.length) saveDraftImages(this.#draftId, images);
    this.#images = images;
    const preview = (src, index) => {
      const onclick = () => {
        this.#setImages(images.toSpliced(index, 1));
        this.focus();
      };
      return h("button", { type: "button", title: "Remove", onclick }, thumbnail(src, "Remove this image"), icon("close"));
    };
    this.#previews.replaceChildren(...images.map(preview));
  }
}
