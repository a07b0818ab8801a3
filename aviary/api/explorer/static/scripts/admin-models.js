// The operators' page of models: what runs each, its load, and its log.

import { callAdmin } from "./api.js";
import { badge, figures, h, placeholder } from "./dom.js";
import * as format from "./format.js";
import { showDialog } from "./forms.js";

const LOG_LINES = 500;
const LOG_REFRESH_MS = 2000;

export const modelsPage = {
  fetch: () => callAdmin("models"),
  draw: ({ data: models }) => [models.length ? h("div", { class: "model-cards" }, models.map(card)) : placeholder("No models")],
};

function card({ id, state, checkpoint, config, load, replicas, rollover_replicas: passing }) {
  const { runner, remote } = config.engine_config;
  const facts = [`Runner: ${remote ? "remote" : runner}`, remote?.url ?? checkpoint];
  return h(
    "article",
    { class: "card model", "aria-label": id },
    h("header", {}, h("h3", {}, id), badge(format.state(state))),
    h("div", { class: "about" }, facts.map((fact) => h("p", { class: "hint" }, fact))),
    figures({
      Replicas: format.count(replicas.filter((replica) => replica.state === "ready").length),
      Running: format.count(load.running),
      Queued: format.count(load.queued),
      "KV tokens": format.count(load.kv_tokens_in_use),
    }),
    h("ul", { "aria-label": "Replicas" }, [...replicas, ...passing].map(replicaRow)),
    h("footer", {}, h("button", { type: "button", "aria-label": `Logs of ${id}`, onclick: () => showLogs(id) }, "Logs")),
  );
}

function replicaRow({ id, state, detail, node, restarts, workers }) {
  const kernels = new Set(workers.map((worker) => worker.kernels));
  const facts = [id, node, workers.length && format.plural(workers.length, "worker"), ...kernels, restarts && format.plural(restarts, "restart"), detail];
  return h("li", {}, state !== "ready" && badge(format.state(state)), h("span", {}, facts.filter(Boolean).join(" · ")));
}

// Follows the log for as long as its dialog is open.
async function showLogs(model) {
  const listing = h("pre", { tabindex: 0, "data-empty": "Nothing has been logged yet." });
  const problem = h("p", { class: "error", role: "alert", hidden: true });
  const dialog = showDialog(`Logs of ${model}`, [listing, problem], { isWide: true });
  for (let after = 0; dialog.open; await new Promise((resolve) => setTimeout(resolve, LOG_REFRESH_MS))) {
    try {
      const { data: lines, next } = await callAdmin(`logs?${new URLSearchParams({ model, after, limit: LOG_LINES })}`);
      const isAtEnd = listing.scrollHeight - listing.scrollTop - listing.clientHeight < 8;
      listing.append(...lines.map((line) => `${line}\n`));
      while (listing.childNodes.length > LOG_LINES) listing.firstChild.remove();
      if (isAtEnd) listing.scrollTop = listing.scrollHeight;
      [after, problem.hidden] = [next, true];
    } catch ({ message }) {
      Object.assign(problem, { textContent: message, hidden: false });
    }
  }
}
