// Draws one model's answer.

import { saysSomething } from "./conversation.js";
import { copyButton, h, iconButton, patch } from "./dom.js";
import * as format from "./format.js";
import { icon } from "./icons.js";
import { renderMarkdown } from "./markdown.js";

const ENDINGS = { length: "Reached the token limit", stopped: "Stopped" };

export class Card {
  #answer;
  #isBusy = false;
  #frame = 0;
  #title = h("h3");
  #thoughts = h("div", { class: "thoughts" });
  #details = h("details", { hidden: true }, h("summary", {}, "Reasoning"), this.#thoughts);
  #body = h("div", { class: "prose" });
  #notice = h("div", { class: "notice" });
  #stats = h("div", { class: "stats" });
  #copy = copyButton("Copy answer", () => this.#answer.text);

  constructor(answer, prompt, { onRetry, onCode }) {
    this.prompt = prompt;
    const actions = [iconButton("retry", "Answer again", onRetry), this.#copy, iconButton("code", "Copy as curl or Python", onCode)];
    this.element = h(
      "article",
      { class: "answer", "data-lane": answer.lane },
      h("header", {}, this.#title, h("span", { class: "crown" }, icon("star"), "Best"), h("div", {}, actions)),
      this.#details,
      this.#body,
      this.#notice,
      this.#stats,
    );
    this.show(answer);
  }

  show(answer, { isBusy = false, problem = answer.failure?.message, remedies = [] } = {}) {
    [this.#answer, this.#isBusy] = [answer, isBusy];
    Object.assign(this.element, { ariaBusy: isBusy, ariaLabel: answer.model });
    Object.assign(this.#title, { textContent: answer.name, title: answer.model });
    this.#notice.replaceChildren(...(problem ? [h("p", { class: "error", role: "alert" }, problem), ...remedies] : []));
    this.#draw();
  }

  refresh() {
    this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    const { task, text, reasoning, calls, tokens, woke } = this.#answer;
    this.#copy.hidden = !text;
    this.#details.hidden = !reasoning;
    this.#thoughts.textContent = reasoning.trim();
    const content = task === "complete" ? [h("p", {}, h("span", { class: "hint" }, this.prompt), text)] : renderMarkdown(text);
    if (this.#isBusy && !saysSomething(this.#answer)) {
      content.push(h("p", { class: "waiting hint" }, reasoning ? "Thinking" : woke && !tokens && "The model is starting"));
    }
    patch(this.#body, [...content, ...calls.map(drawCall)]);
    patch(this.#stats, statsOf(this.#answer).filter(Boolean));
  }
}

function drawCall(call) {
  const caption = h("figcaption", {}, h("span", {}, "Calls ", h("b", {}, call.name)), copyButton("Copy arguments", () => call.arguments));
  return h("figure", { class: "call", "aria-label": "Tool call" }, caption, h("pre", {}, h("code", {}, call.arguments)));
}

function statsOf({ firstTokenS, tokensPerS, tokens, ending, woke, imagesSince }) {
  const stat = (value, unit) => h("span", {}, h("b", {}, value), ` ${unit}`);
  return [
    firstTokenS !== null && stat(format.seconds(firstTokenS), woke ? "to first token, with the model's start" : "to first token"),
    tokensPerS !== null && stat(format.speed(tokensPerS), "tokens/s"),
    tokens > 0 && stat(format.count(tokens), tokens === 1 ? "token" : "tokens"),
    imagesSince > 0 && h("span", {}, "Earlier images left out"),
    ENDINGS[ending] && h("span", { class: "ending" }, ENDINGS[ending]),
  ];
}
