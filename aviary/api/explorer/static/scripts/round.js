// One message and the answers to it, on the page.

import { streamAnswer } from "./answer.js";
import { Ballot } from "./ballot.js";
import { Card } from "./card.js";
import { blamedImages, isFull, requestFor, saysSomething } from "./conversation.js";
import { h } from "./dom.js";
import { excerpt } from "./format.js";
import { thumbnail } from "./images.js";
import { showCode } from "./snippets.js";

const FULL = "This conversation is full: it is longer than the model can read.";

export class RoundView {
  #cards;
  #ballot;

  // `actions` are the playground's: retry(view, index), shorten(view), dropImages(view, index), restart() and save().
  constructor(conversation, round, actions) {
    Object.assign(this, { conversation, round, actions });
    this.#cards = round.answers.map((answer, index) => {
      const onCode = () => showCode(requestFor(conversation, round, round.answers[index]));
      return new Card(answer, round.prompt, { onRetry: () => actions.retry(this, index), onCode });
    });
    this.#ballot = new Ballot(round, () => {
      this.#crown();
      actions.save();
    });
    const images = round.images.map((src) => thumbnail(src, "Attached image"));
    this.element = h(
      "div",
      { class: "round" },
      h("p", { class: "prompt" }, images.length > 0 && h("span", { class: "attached" }, images), round.prompt),
      h("div", { class: "answers" }, this.#cards.map((card) => card.element)),
      this.#ballot.element,
    );
  }

  async run(signal) {
    await Promise.all(this.round.answers.map((answer, index) => this.#stream(answer, index, signal)));
    this.settle();
  }

  // The answer that is there stays until a better one is whole, or was stopped with something to show.
  async retry(index, answer, signal) {
    const before = this.round.answers[index];
    this.#ballot.element.hidden = true;
    await this.#stream(answer, index, signal);
    if (saysSomething(before) && (answer.failure || !saysSomething(answer))) {
      const problem = answer.failure && `There is no new answer, so the earlier one stays. ${answer.failure.message}`;
      this.#cards[index].show(before, { problem });
    } else {
      this.round.answers[index] = answer;
      await this.#ballot.withdraw();
    }
    this.settle();
  }

  settle() {
    this.round.answers.forEach((answer, index) => answer.failure && this.#offerRemedies(answer, index));
    this.#ballot.offer();
    this.#crown();
  }

  async #stream(answer, index, signal) {
    const [card, { conversation, round }] = [this.#cards[index], this];
    card.show(answer, { isBusy: true });
    await streamAnswer(answer, requestFor(conversation, round, answer), signal, () => card.refresh());
    card.show(answer);
  }

  // For an answer that failed for what came earlier in the conversation, as every later one would.
  #offerRemedies(answer, index) {
    const { conversation, round, actions } = this;
    const [blamed, isLong] = [blamedImages(conversation, round, answer), isFull(conversation, round, answer)];
    if (!blamed.length && !isLong) return;
    const remedy = (label, onclick) => h("button", { type: "button", onclick }, label);
    const remedies = [
      blamed.length && remedy("Go on without images", () => actions.dropImages(this, index)),
      isLong && remedy("Go on without the older half", () => actions.shorten(this)),
      remedy("Start a new conversation", actions.restart),
    ];
    this.#cards[index].show(answer, { problem: blamed.length ? explainImages(answer, blamed) : FULL, remedies: remedies.filter(Boolean) });
  }

  #crown() {
    const { answers, ballot } = this.round;
    this.#cards.forEach((card, index) => card.element.classList.toggle("winner", answers[index].model === ballot.winner));
  }
}

function explainImages({ name, failure }, rounds) {
  const count = rounds.flatMap((round) => round.images).length;
  const message = rounds[0].prompt ? `“${excerpt(rounds[0].prompt, 40)}”` : "a message that has no text";
  const which = count === 1 ? `the image that you sent with ${message}` : `${count} images, the first of them sent with ${message}`;
  const cause =
    failure.code === "context_length_exceeded" ? FULL
    : failure.status === 413 ? "The request is larger than the service takes."
    : failure.code === "unsupported_parameter" ? `${name} cannot see images.`
    : failure.message;
  return `${cause} The conversation still holds ${which}.`;
}
