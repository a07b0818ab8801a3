// One model's answer: it streams, times itself, and draws its card.

import { streamChunks } from "./api.js";
import { copyButton, h, iconButton, patch } from "./dom.js";
import { icon } from "./icons.js";
import * as format from "./format.js";
import { renderMarkdown } from "./markdown.js";
import { showCode } from "./snippets.js";

const ENDINGS = { length: "Reached the token limit", stopped: "Stopped" };

export class Answer {
  text = "";
  failure = "";
  firstTokenS = null;
  tokensPerS = null;
  #reasoning = "";
  #tokens = 0;
  #ending = "";
  #frame = 0;
  #thoughts = h("div", { class: "thoughts" });
  #details = h("details", { hidden: true }, h("summary", {}, "Reasoning"), this.#thoughts);
  #body = h("div", { class: "prose" });
  #stats = h("div", { class: "stats" });

  constructor({ model, name, lane, request, onRetry }) {
    this.model = model.id;
    this.name = name;
    this.lane = lane;
    this.request = request;
    this.waiting = model.state === "ready" ? "" : "The model is starting";
    this.retry = iconButton("retry", "Answer again", onRetry);
    const actions = [
      this.retry,
      copyButton("Copy answer", () => this.text),
      iconButton("code", "Copy as curl or Python", () => showCode(request)),
    ];
    const title = h("h3", { title: model.id }, name);
    this.element = h(
      "article",
      { class: "answer", "data-lane": lane, "aria-label": model.id, "aria-busy": "true" },
      h("header", {}, title, h("span", { class: "crown" }, icon("star"), "Best"), h("div", {}, actions)),
      this.#details,
      this.#body,
      this.#stats,
    );
    this.#draw();
  }

  async run(signal) {
    const sent = performance.now();
    let first;
    try {
      for await (const { choices, usage } of streamChunks(this.request, signal)) {
        const [choice, now] = [choices[0], performance.now()];
        this.#tokens = usage?.completion_tokens ?? this.#tokens;
        if (!choice) continue;
        first ??= { time: now, tokens: this.#tokens };
        this.firstTokenS = (first.time - sent) / 1000;
        // Chunks that arrive together say nothing about the speed.
        if (this.#tokens > first.tokens && now - first.time > 20) {
          this.tokensPerS = (1000 * (this.#tokens - first.tokens)) / (now - first.time);
        }
        this.text += choice.text ?? choice.delta?.content ?? "";
        this.#reasoning += choice.delta?.reasoning_content ?? "";
        this.#ending = choice.finish_reason ?? this.#ending;
        this.#frame ||= requestAnimationFrame(() => this.#draw());
      }
    } catch (error) {
      if (signal.aborted) this.#ending = "stopped";
      else this.failure = error.message;
    }
    cancelAnimationFrame(this.#frame);
    this.element.ariaBusy = "false";
    this.#draw();
  }

  #draw() {
    this.#frame = 0;
    const busy = this.element.ariaBusy === "true";
    this.#details.hidden = !this.#reasoning;
    this.#thoughts.textContent = this.#reasoning.trim();
    const content = this.request.body.messages
      ? renderMarkdown(this.text)
      : [h("p", {}, h("span", { class: "hint" }, this.request.body.prompt), this.text)];
    if (busy && !this.text) content.push(h("p", { class: "waiting hint" }, !this.#tokens && this.waiting));
    if (this.failure) content.push(h("p", { class: "error", role: "alert" }, this.failure));
    patch(this.#body, content);
    const stat = (value, unit) => h("span", {}, h("b", {}, value), ` ${unit}`);
    const stats = [
      this.firstTokenS !== null && stat(format.seconds(this.firstTokenS), "to first token"),
      this.tokensPerS !== null && stat(format.speed(this.tokensPerS), "tokens/s"),
      this.#tokens > 0 && stat(format.count(this.#tokens), this.#tokens === 1 ? "token" : "tokens"),
      ENDINGS[this.#ending] && h("span", { class: "ending" }, ENDINGS[this.#ending]),
    ];
    patch(this.#stats, stats.filter(Boolean));
  }
}
