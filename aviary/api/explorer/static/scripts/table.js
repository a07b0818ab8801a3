// A table whose rows become cards on a narrow screen.

import { h } from "./dom.js";

// `columns` maps each heading to a function of a row. The first names the row, and those in `numeric` align right.
export function table(columns, rows, numeric = []) {
  const entries = Object.entries(columns);
  const classOf = (label) => numeric.includes(label) && "number";
  const cell = (row, [label, read], index) =>
    index ? h("td", { "data-label": label, class: classOf(label) }, read(row)) : h("th", { scope: "row" }, read(row));
  const headings = entries.map(([label]) => h("th", { scope: "col", class: classOf(label) }, label));
  const lines = rows.map((row) => h("tr", {}, entries.map((entry, index) => cell(row, entry, index))));
  return h("div", { class: "card" }, h("table", { class: "records" }, h("thead", {}, h("tr", {}, headings)), h("tbody", {}, lines)));
}
