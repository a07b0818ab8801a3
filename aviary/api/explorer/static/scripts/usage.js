// The usage view: this key's requests and tokens, this month.

import { h, patch, placeholder } from "./dom.js";
import { count } from "./format.js";

const COLUMNS = { Requests: "requests", Prompt: "prompt_tokens", Cached: "cached_tokens", Output: "completion_tokens" };

export function drawUsage(view, { data: rows, tokens_per_month: budget }) {
  if (!rows.length) return patch(view, [placeholder("Nothing used this month")]);
  const spent = rows.reduce((sum, row) => sum + row.prompt_tokens + row.completion_tokens, 0);
  const note = `${count(spent)}${budget ? ` of ${count(budget)}` : ""} tokens this month. Days are in UTC.`;
  const headings = ["Day", "Model", ...Object.keys(COLUMNS)].map((heading) => h("th", { scope: "col" }, heading));
  const table = h("table", { class: "board" }, h("thead", {}, h("tr", {}, headings)), h("tbody", {}, rows.toReversed().map(line)));
  patch(view, [h("h2", {}, "Usage"), h("p", { class: "hint" }, note), h("div", { class: "card" }, table)]);
}

function line(row) {
  const counts = Object.entries(COLUMNS).map(([label, name]) => h("td", { "data-label": label }, count(row[name])));
  return h("tr", {}, h("td", {}, row.day.slice(5)), h("th", { scope: "row" }, row.model), counts);
}
