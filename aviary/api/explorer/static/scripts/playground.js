// A conversation with one model, or with several side by side.

import { loadConversation, saveConversation } from "./archive.js";
import { Composer } from "./composer.js";
import { blamedImages, isRefused, newAnswer, newConversation, newId } from "./conversation.js";
import { h, iconButton, placeholder, toast } from "./dom.js";
import { icon } from "./icons.js";
import { Lanes } from "./lanes.js";
import { RoundView } from "./round.js";
import { readSettings, toggleSettings } from "./settings.js";
import { thisTab } from "./storage.js";

const EXAMPLES = [
  "Why do some birds fly in a V?",
  "Write a Python function that checks for a palindrome.",
  "Write a short poem about a heron at dawn.",
  "Give me three tips for a first job interview.",
];
const SAVE_EVERY_MS = 1000; // While answers arrive.

export class Playground {
  conversation;
  #views = [];
  #running = null;
  #following = true;
  #isLimited = false; // Whether the key may use only some of the models.
  #hasWarned = false;
  #thread = h("div", { class: "thread" });
  #scroller = h("div", { class: "scroller", tabindex: 0, role: "region", "aria-label": "Conversation" }, this.#thread);
  #composer;
  #owner; // Of the conversation that is shown, or is being loaded.
  #progress = h("span", { class: "unseen", role: "status" });
  #greeted;
  #actions = {
    retry: (view, index) => this.#retry(view, index),
    shorten: (view) => this.#shorten(view),
    dropImages: (view, index) => this.#dropImages(view, index),
    restart: () => this.clear(),
    save: () => this.#save(),
  };

  constructor(name, { lanes, title, subtitle, onHistory, onAnswered }) {
    const view = document.getElementById(`${name}-view`);
    Object.assign(this, { name, view, title, subtitle, onAnswered, lanes: new Lanes(view.id, ...lanes) });
    this.#composer = new Composer(name, (message) => this.#ask(message), () => this.stop());
    const settings = iconButton("sliders", "Settings", toggleSettings);
    settings.setAttribute("aria-controls", "settings");
    const fresh = h("button", { class: "quiet", "aria-label": "New conversation", onclick: () => this.clear() }, icon("new"), h("span", {}, "New"));
    const tools = h("div", { class: "tools" }, fresh, iconButton("history", "Conversations", onHistory), settings);
    const keys = h("p", { class: "keys hint" }, "Enter sends · Shift+Enter adds a line · Esc stops");
    view.append(h("div", { class: "toolbar" }, this.lanes.element, tools), this.#scroller, this.#composer.element, keys, this.#progress);
    this.#followAnswers();
    this.#acceptDrops();
    this.#showState();
  }

  // Conversations belong to an owner: one key on one service.
  async update({ models, owner, isLimited }) {
    this.#owner = owner;
    if (!this.conversation) {
      const [kept] = await Promise.all([loadConversation(thisTab.get(`${this.name}-conversation`) ?? ""), this.#composer.restored]);
      if (owner !== this.#owner) return;
      if (!this.conversation && kept?.owner === owner) this.#show(kept);
    }
    // A change of key does not wait for the database, which would leave the last key's things on the page.
    if (owner !== this.conversation?.owner) this.#show(newConversation(this.name, owner));
    this.#isLimited = isLimited;
    this.lanes.update(models);
    if (!this.#views.length) this.#greet();
  }

  // Takes all that belongs to the key off the page.
  signOut() {
    this.#show(newConversation(this.name, undefined));
    [this.conversation, this.#owner] = [undefined, undefined];
    this.#composer.clear();
    this.lanes.update([]);
  }

  open(conversation) {
    if (conversation.id === this.conversation?.id) return; // The one on the page is newer, and may be running.
    this.#show(conversation);
    this.lanes.choose(conversation.rounds.at(-1).answers.map((answer) => answer.model));
  }

  clear() {
    if (!this.conversation) return;
    this.#show(newConversation(this.name, this.conversation.owner));
    this.#greet();
    this.focus();
  }

  focus() {
    this.#composer.focus();
  }

  // Returns whether there was anything to stop.
  stop() {
    this.#running?.abort();
    return Boolean(this.#running);
  }

  #show(conversation) {
    this.stop();
    [this.conversation, this.#running, this.#greeted, this.#following] = [conversation, null, null, true];
    thisTab.set(`${this.name}-conversation`, conversation.id);
    for (const answer of conversation.rounds.flatMap((round) => round.answers)) answer.ending ||= answer.failure ? "" : "stopped";
    this.#views = conversation.rounds.map((round) => new RoundView(conversation, round, this.#actions));
    for (const view of this.#views) view.settle();
    this.#thread.replaceChildren(...this.#views.map((view) => view.element));
    const last = conversation.rounds.at(-1);
    if (last && isRefused(last) && this.#composer.isEmpty) this.#composer.giveBack(last);
    this.#progress.textContent = "";
    this.#showState();
  }

  #showState() {
    const isRunning = Boolean(this.#running);
    const last = this.conversation?.rounds.findLast((round) => !isRefused(round));
    this.#composer.show({ isRunning, awaitsResult: last?.answers.some((answer) => answer.calls.length) });
    this.view.classList.toggle("running", isRunning);
    for (const button of this.#thread.querySelectorAll("[aria-label='Answer again']")) button.ariaDisabled = isRunning;
    this.#views.forEach((view, index) => view.element.classList.toggle("left-out", index < this.conversation.since));
  }

  async #save(conversation = this.conversation) {
    if (!conversation?.rounds.length) return;
    try {
      await saveConversation(conversation);
      if (conversation === this.conversation) thisTab.set(`${this.name}-conversation`, conversation.id);
    } catch {
      if (!this.#hasWarned) toast("This browser's storage is full or blocked, so the conversation will not be kept.");
      this.#hasWarned = true;
    }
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
    const follow = () => this.#following && this.#views.length && (scroller.scrollTop = scroller.scrollHeight);
    const observer = new ResizeObserver(follow);
    for (const box of [this.#thread, scroller]) observer.observe(box);
  }

  // Or the browser would leave the page for the file.
  #acceptDrops() {
    const hasFiles = ({ dataTransfer }) => dataTransfer.types.includes("Files");
    this.view.addEventListener("dragover", (event) => hasFiles(event) && event.preventDefault());
    this.view.addEventListener("drop", (event) => {
      if (hasFiles(event)) event.preventDefault();
      this.#composer.attach([...event.dataTransfer.files]);
    });
  }

  #greet() {
    const served = Math.min(this.lanes.chosen.length, this.lanes.least);
    if (served === this.#greeted) return;
    this.#greeted = served;
    const example = (prompt) => h("button", { type: "button", onclick: () => this.#ask({ prompt, images: [] }) }, prompt);
    const advice = this.#isLimited
      ? [`Your key allows ${served ? "only one" : "none"}. Ask whoever runs this service for another.`]
      : ["Add one with ", h("code", {}, "aviary apply --model MODEL"), "."];
    this.#thread.replaceChildren(
      served < this.lanes.least
        ? placeholder(served ? "Comparing takes two models" : "No model here writes text", h("p", {}, advice))
        : placeholder(this.title, h("p", {}, this.subtitle), h("div", { class: "examples" }, EXAMPLES.map(example))),
    );
  }

  // Returns whether the message was sent.
  #ask(message) {
    const [{ conversation }, models, settings] = [this, this.lanes.chosen, readSettings()];
    if (!settings || !models.length) return false;
    if (this.#views.length && isRefused(conversation.rounds.at(-1))) this.#dropLast();
    if (!this.#views.length) this.#thread.replaceChildren();
    const answers = models.map((_, lane) => newAnswer(conversation, this.#contestant(lane), settings));
    const round = { ...message, answers, since: conversation.since, ballot: { id: newId() } };
    conversation.rounds.push(round);
    const view = new RoundView(conversation, round, this.#actions);
    this.#views.push(view);
    this.#thread.append(view.element);
    this.#following = true;
    this.focus();
    this.#run(async (signal) => {
      await view.run(signal);
      if (isRefused(round) && !signal.aborted) this.#composer.giveBack(message);
    });
    return true;
  }

  #contestant(lane) {
    const picked = this.lanes.chosen[lane];
    return picked && { model: picked.id, name: this.lanes.nameOf(picked.id), lane, task: picked.task };
  }

  // The model that is now picked for the lane answers, unless it has an answer in this round already.
  #retry(view, index) {
    if (isRefused(view.round)) return this.#composer.send(); // The message is back in the box.
    const settings = !this.#running && readSettings();
    if (!settings) return;
    const [{ answers }, picked] = [view.round, this.#contestant(index)];
    const contestant = picked && !answers.some(({ model }) => model === picked.model) ? picked : answers[index];
    this.#run((signal) => view.retry(index, newAnswer(this.conversation, contestant, settings), signal));
  }

  // A refused message is sent again to every model, so each of them that was held up by images goes without.
  #dropImages(view, index) {
    const { conversation, round } = view;
    if (this.#running) return;
    for (const answer of isRefused(round) ? round.answers : [round.answers[index]]) {
      const last = blamedImages(conversation, round, answer).at(-1);
      if (last) (conversation.imagesSince ??= {})[answer.model] = conversation.rounds.indexOf(last) + 1;
    }
    this.#scroller.focus(); // The button is about to go.
    this.#retry(view, index);
  }

  #shorten({ round }) {
    const { conversation } = this;
    if (this.#running) return;
    this.#scroller.focus(); // The button is about to go.
    conversation.since += Math.ceil((conversation.rounds.length - 1 - conversation.since) / 2);
    if (isRefused(round)) return this.#composer.send();
    this.#dropLast();
    this.#ask({ prompt: round.prompt, images: round.images });
  }

  #dropLast() {
    this.conversation.rounds.pop();
    this.#views.pop().element.remove();
  }

  async #run(work) {
    const controller = (this.#running = new AbortController());
    const save = () => this.#running === controller && this.#save();
    const saving = setInterval(save, SAVE_EVERY_MS);
    this.#showState();
    this.#progress.textContent = "Answering.";
    save();
    await work(controller.signal);
    clearInterval(saving);
    await save();
    if (this.#running !== controller) return; // Another conversation is on the page by now.
    this.#running = null;
    this.#showState();
    this.#progress.textContent = controller.signal.aborted ? "Stopped." : "Finished.";
    this.onAnswered();
  }
}
