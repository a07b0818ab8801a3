// The usage view: this key's requests and tokens, this month.

import { h, patch, placeholder } from "./dom.js";
import { count } from "./format.js";
import { table } from "./table.js";

const COUNTS = {
  Requests: (row) => count(row.requests),
  Prompt: (row) => count(row.prompt_tokens),
  Cached: (row) => count(row.cached_tokens),
  Output: (row) => count(row.completion_tokens),
};

export function drawUsage(view, { data: rows, tokens_per_month: budget }) {
  if (!rows.length) return patch(view, [placeholder("Nothing used this month")]);
  const spent = rows.reduce((sum, row) => sum + row.prompt_tokens + row.completion_tokens, 0);
  const note = `${count(spent)}${budget ? ` of ${count(budget)}` : ""} tokens this month. Days are in UTC.`;
  const columns = { Model: (row) => row.model, Day: (row) => row.day, ...COUNTS };
  patch(view, [h("h2", {}, "Usage"), h("p", { class: "hint" }, note), table(columns, rows.toReversed(), Object.keys(COUNTS))]);
}
