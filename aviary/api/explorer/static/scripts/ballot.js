// The buttons under a round of answers. Voting again changes the vote.

import { castVote, withdrawVote } from "./api.js";
import { saysSomething } from "./conversation.js";
import { h, toast } from "./dom.js";
import { icon } from "./icons.js";

export class Ballot {
  element = h("div", { class: "ballot", role: "group", "aria-label": "Vote", hidden: true });
  #question = h("span", { "aria-live": "polite" });
  #buttons = new Map(); // By model, and null for a tie.
  #queue = Promise.resolve(); // So that the last click is the vote that stays.

  // `round.ballot.winner` is a model, null for a tie, or undefined before the vote.
  constructor(round, onChange) {
    Object.assign(this, { round, onChange });
  }

  offer() {
    const contestants = this.round.answers.filter((answer) => saysSomething(answer) && !answer.failure);
    const button = (answer) => {
      const onclick = () => this.#enqueue(() => this.#vote(contestants, answer?.model ?? null));
      return h("button", { type: "button", "data-lane": answer?.lane, onclick }, answer && icon("star"), h("span", {}, answer?.name ?? "A tie"));
    };
    this.#buttons = new Map([...contestants, null].map((answer) => [answer?.model ?? null, button(answer)]));
    this.element.replaceChildren(this.#question, ...this.#buttons.values());
    this.element.hidden = contestants.length < 2;
    this.#mark();
  }

  // For when one of the answers is gone.
  withdraw() {
    return this.#enqueue(async () => {
      if (this.round.ballot.winner === undefined) return;
      await withdrawVote(this.round.ballot.id);
      this.round.ballot.winner = undefined;
      toast("The answers have changed, so your vote was taken back.");
    });
  }

  #enqueue(change) {
    const complain = (error) => toast(`The vote was not changed. ${error.message}`);
    return (this.#queue = this.#queue.then(change).then(() => this.#mark(), complain).then(this.onChange));
  }

  async #vote(contestants, winner) {
    const entry = ({ model, firstTokenS, tokensPerS, woke }) => ({ model, first_token_s: woke ? null : firstTokenS, tokens_per_s: tokensPerS });
    await castVote({ id: this.round.ballot.id, answers: contestants.map(entry), winner });
    this.round.ballot.winner = winner;
  }

  #mark() {
    const { winner } = this.round.ballot;
    for (const [model, button] of this.#buttons) button.ariaPressed = model === winner;
    if (winner === undefined) this.#question.replaceChildren(`Which is ${this.#buttons.size > 3 ? "best" : "better"}?`);
    else this.#question.replaceChildren("Counted. ", h("a", { href: "#leaderboard" }, "See the leaderboard"));
  }
}
