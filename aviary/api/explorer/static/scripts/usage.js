// The usage view: this key's budgets, requests and tokens, this month.

import { budgetsOf } from "./budgets.js";
import { h, meter, patch } from "./dom.js";
import * as format from "./format.js";
import { table } from "./table.js";

const COUNTS = {
  Requests: (row) => format.count(row.requests),
  Prompt: (row) => format.count(row.prompt_tokens),
  Cached: (row) => format.count(row.cached_tokens),
  Output: (row) => format.count(row.completion_tokens),
};

export function drawUsage(view, usage) {
  const rows = usage.data.toReversed();
  const counts = { ...COUNTS, ...(rows.some((row) => row.cost) && { Cost: (row) => format.cost(row.cost) }) };
  const columns = { Model: (row) => row.model, Day: (row) => row.day, ...counts };
  patch(view, [
    h("h2", {}, "Usage"),
    h("p", { class: "hint" }, "Days and months are in UTC.", usage.expires && ` This key expires on ${format.moment(usage.expires)}.`),
    standing(usage),
    rows.length ? table(columns, rows, Object.keys(counts)) : h("p", { class: "hint" }, "Nothing used this month."),
  ]);
}

function standing({ team, resets, ...own }) {
  const budgets = [
    ...budgetsOf(own).map((budget) => ({ ...budget, text: `${budget.text} this month` })),
    ...(team ? budgetsOf(team).map((budget) => ({ ...budget, text: `Team ${team.name}: ${budget.text}` })) : []),
  ];
  const verdict = budgets.some(({ isSpent }) => isSpent)
    ? h("p", { class: "error", role: "alert" }, `The budget is spent. Requests are refused until ${format.moment(resets)}.`)
    : budgets.some(({ share }) => share !== null) &&
      h("p", { class: "hint" }, `Once a budget is spent, requests are refused until ${format.moment(resets)}.`);
  const line = ({ text, share, isSpent }) => h("p", { class: isSpent && "spent" }, h("b", {}, text), share !== null && meter(share, text));
  return h("div", { class: "card budgets" }, budgets.map(line), verdict);
}
