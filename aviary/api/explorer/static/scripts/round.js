// One message and the answers to it, on the page.

import { streamAnswer } from "./answer.js";
import { Ballot } from "./ballot.js";
import { Card } from "./card.js";
import { isFull, newAnswer, requestFor, saysSomething } from "./conversation.js";
import { h } from "./dom.js";
import { showCode } from "./snippets.js";

const FULL = "This conversation is full: it is longer than the model can read.";

export class RoundView {
  #cards;
  #ballot;

  // `actions` are the playground's: retry(view, index), shorten(), restart() and save().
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
    this.element = h(
      "div",
      { class: "round" },
      h("p", { class: "prompt" }, round.images.map((src) => h("img", { src, alt: "Attached image" })), round.prompt),
      h("div", { class: "answers" }, this.#cards.map((card) => card.element)),
      this.#ballot.element,
    );
  }

  async run(signal) {
    await Promise.all(this.round.answers.map((answer, index) => this.#stream(answer, index, signal)));
    this.settle();
  }

  // The answer that is there stays until a better one is whole, or was stopped with something to show.
  async retry(index, settings, signal) {
    const before = this.round.answers[index];
    const answer = newAnswer(before, settings);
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
    this.#ballot.offer();
    this.#crown();
  }

  async #stream(answer, index, signal) {
    const [card, { conversation, round, actions }] = [this.#cards[index], this];
    card.show(answer, { isBusy: true });
    await streamAnswer(answer, requestFor(conversation, round, answer), signal, () => card.refresh());
    if (!isFull(conversation, round, answer)) return card.show(answer);
    const remedy = (label, onclick) => h("button", { type: "button", onclick }, label);
    const remedies = [remedy("Go on without the older half", () => actions.shorten(this)), remedy("Start a new conversation", actions.restart)];
    card.show(answer, { problem: FULL, remedies });
  }

  #crown() {
    const { answers, ballot } = this.round;
    this.#cards.forEach((card, index) => card.element.classList.toggle("winner", answers[index].model === ballot.winner));
  }
}
