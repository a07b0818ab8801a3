// The models view.

import { h, link, patch, placeholder } from "./dom.js";
import * as format from "./format.js";

const TASKS = { chat: "Chat", complete: "Continues text", embed: "Embeddings", rerank: "Reranking", transcribe: "Speech to text" };

const cards = h("div", { class: "model-cards" });
const heading = [h("h2", {}, "Models"), h("p", { class: "hint" }, "What this service is running now.")];

export function drawModels(view, models) {
  if (!models.length) {
    const command = h("code", {}, "aviary apply --model MODEL");
    return patch(view, [placeholder("No models", h("p", {}, "Add one with ", command, "."))]);
  }
  if (!cards.isConnected) view.replaceChildren(...heading, cards);
  const ids = models.map((model) => model.id);
  models.forEach((model, index) => {
    const card = cards.children[index] ?? cards.appendChild(h("article", { class: "card model" }));
    card.ariaLabel = model.id;
    patch(card, describe(model, format.shortName(model.id, ids)));
  });
  while (cards.children.length > models.length) cards.lastElementChild.remove();
}

const badge = (state) => h("span", { class: "state", "data-state": state }, state);

function describe(model, name) {
  const { load, replicas } = model;
  const ready = replicas.filter((replica) => replica.state === "ready").length;
  const facts = [
    TASKS[model.task],
    model.context_length && `${format.count(model.context_length)}-token context`,
    model.parent && `Adapter on ${model.parent}`,
  ];
  const figures = {
    Replicas: `${ready} of ${Math.max(model.max_replicas, ready)}`,
    Running: format.count(load.running),
    Queued: format.count(load.queued),
    "KV tokens": format.count(load.kv_tokens_in_use),
  };
  const figure = ([label, value]) => h("div", {}, h("dt", {}, label), h("dd", {}, value));
  const tryIt = h("a", { href: `#chat?model=${encodeURIComponent(model.id)}`, class: "button" }, "Try it");
  return [
    h("header", {}, h("h3", {}, name), badge(model.state)),
    h(
      "div",
      { class: "about" },
      name !== model.id && h("code", {}, model.id),
      h("p", { class: "hint" }, facts.filter(Boolean).join(" · ")),
      model.description && h("p", {}, model.description),
    ),
    h("dl", {}, Object.entries(figures).map(figure)),
    replicas.length
      ? h("ul", { "aria-label": "Replicas" }, replicas.map((replica) => replicaRow(replica, model)))
      : h("p", { class: "hint" }, model.state === "idle" && "Asleep. The next request wakes it."),
    h("footer", {}, format.writes(model) && tryIt, link(model.url, "About this model")),
  ];
}

function replicaRow({ state, running, workers, kernels, weight_bytes: weights }, { max_ongoing_requests: most }) {
  const text = workers ? [format.plural(workers, "worker"), ...kernels, format.bytes(weights)].join(" · ") : "";
  const style = { "--filled": `${Math.min(100, (100 * running) / most)}%` };
  const label = `${running} of ${most} requests running`;
  const meter = h("span", { class: "meter", role: "img", "aria-label": label, title: label, style });
  return h("li", {}, state !== "ready" && badge(state), h("span", {}, text), state === "ready" && meter);
}
