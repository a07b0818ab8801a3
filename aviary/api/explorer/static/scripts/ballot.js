// The buttons under a round of answers. Voting again changes the vote.

import { castVote } from "./api.js";
import { h, toast } from "./dom.js";
import { icon } from "./icons.js";

export function ballotFor(answers) {
  // crypto.randomUUID exists only on secure pages.
  const id = Array.from(crypto.getRandomValues(new Uint32Array(4)), (part) => part.toString(36)).join("-");
  const entries = answers.map((answer) => ({
    model: answer.model,
    first_token_s: answer.firstTokenS,
    tokens_per_s: answer.tokensPerS,
  }));
  const question = h("span", { "aria-live": "polite" }, `Which is ${answers.length > 2 ? "best" : "better"}?`);
  let queue = Promise.resolve(); // So that the last click is the vote that stays.

  async function vote(winner, chosen) {
    try {
      await castVote({ id, answers: entries, winner: winner?.model ?? null });
    } catch (error) {
      return toast(`The vote was not counted. ${error.message}`);
    }
    for (const button of buttons) button.ariaPressed = button === chosen;
    for (const answer of answers) answer.element.classList.toggle("winner", answer === winner);
    question.replaceChildren("Counted. ", h("a", { href: "#leaderboard" }, "See the leaderboard"));
  }

  const buttons = [...answers, null].map((answer) => {
    const onclick = ({ currentTarget }) => (queue = queue.then(() => vote(answer, currentTarget)));
    const attributes = { type: "button", "data-lane": answer?.lane, "aria-pressed": "false", onclick };
    return h("button", attributes, answer && icon("star"), h("span", {}, answer?.name ?? "A tie"));
  });
  return h("div", { class: "ballot", role: "group", "aria-label": "Vote" }, question, buttons);
}
