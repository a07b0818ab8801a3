// The models view.

import { badge, figures, h, keepingFocus, link, meter, patch, placeholder } from "./dom.js";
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
  keepingFocus(cards, () => {
    models.forEach((model, index) => {
      const card = cards.children[index] ?? cards.appendChild(h("article", { class: "card model" }));
      card.ariaLabel = model.id;
      patch(card, describe(model, format.shortName(model.id, ids)));
    });
    while (cards.children.length > models.length) cards.lastElementChild.remove();
  });
}

function describe(model, name) {
  const facts = [
    model.shares && "Alias",
    TASKS[model.task],
    model.context_length && `${format.count(model.context_length)}-token context`,
    model.parent && `Adapter on ${model.parent}`,
  ];
  const tryIt = h("a", { href: `#chat?model=${encodeURIComponent(model.id)}`, class: "button" }, "Try it");
  return [
    h("header", {}, h("h3", {}, name), badge(format.state(model.state))),
    h(
      "div",
      { class: "about" },
      name !== model.id && h("code", {}, model.id),
      h("p", { class: "hint" }, facts.filter(Boolean).join(" · ")),
      model.description && h("p", {}, model.description),
    ),
    ...(model.shares ? [listShares(model.shares)] : describeLoad(model)),
    h("p", { class: "hint" }, model.state === "idle" && "The next request wakes it."),
    h("footer", {}, format.writes(model) && tryIt, link(model.url, "About this model")),
  ];
}

function listShares(shares) {
  const row = ([model, share]) => h("li", {}, h("span", {}, model), meter(share, `${Math.round(100 * share)}% of requests`), `${Math.round(100 * share)}%`);
  return h("ul", { "aria-label": "Models of this alias" }, Object.entries(shares).map(row));
}

function describeLoad(model) {
  const { load, replicas } = model;
  const ready = replicas.filter((replica) => replica.state === "ready").length;
  const awake = replicas.filter((replica) => replica.state !== "parked");
  return [
    figures({
      Replicas: `${ready} of ${Math.max(model.max_replicas, ready)}`,
      Running: format.count(load.running),
      Queued: format.count(load.queued),
      "KV tokens": format.count(load.kv_tokens_in_use),
    }),
    h("ul", { "aria-label": "Replicas" }, awake.map((replica) => replicaRow(replica, model))),
  ];
}

function replicaRow({ state, running, workers, kernels, weight_bytes: weights }, { max_ongoing_requests: most }) {
  const text = workers ? [format.plural(workers, "worker"), ...kernels, format.bytes(weights)].join(" · ") : "";
  const isReady = state === "ready";
  return h("li", {}, !isReady && badge(state), h("span", {}, text), isReady && meter(running / most, `${running} of ${most} requests running`));
}
