// The leaderboard view.

import { h, patch, placeholder } from "./dom.js";
import * as format from "./format.js";

const COLUMNS = {
  Votes: (row) => format.count(row.contests),
  Won: (row) => `${Math.round((100 * row.wins) / row.contests)}%`,
  Ties: (row) => format.count(row.ties),
  "First token": (row) => (row.first_token_s === null ? "–" : format.seconds(row.first_token_s)),
  "Tokens/s": (row) => (row.tokens_per_s === null ? "–" : format.speed(row.tokens_per_s)),
};

const NOTE =
  "Ratings start at 1000, and a lead of 100 means winning about 64% of the time. " +
  "Speeds are means, as the voters' browsers measured them.";

export function drawLeaderboard(view, rows) {
  if (!rows.length) {
    const start = h("a", { href: "#compare", class: "button primary" }, "Compare models");
    return patch(view, [placeholder("No votes yet", h("p", {}, "Ask two models the same thing, and pick the better answer."), start)]);
  }
  const headings = ["Rank", "Model", "Rating", ...Object.keys(COLUMNS)];
  const table = h(
    "table",
    { class: "board" },
    h("thead", {}, h("tr", {}, headings.map((heading) => h("th", { scope: "col" }, heading)))),
    h("tbody", {}, rows.map((row) => standing(row, rows))),
  );
  patch(view, [h("h2", {}, "Leaderboard"), h("p", { class: "hint" }, NOTE), h("div", { class: "card" }, table)]);
}

function standing(row, rows) {
  const odds = 10 ** ((row.rating - rows[0].rating) / 400);
  const bar = h("span", { class: "meter", style: { "--filled": `${(200 * odds) / (1 + odds)}%` } });
  const name = format.shortName(row.model, rows.map((other) => other.model));
  return h(
    "tr",
    {},
    h("td", {}, h("span", { class: "rank", "data-rank": row.rank }, row.rank)),
    h("th", { scope: "row", title: row.model }, name),
    h("td", {}, h("div", { class: "rating" }, h("b", {}, row.rating), bar)),
    Object.entries(COLUMNS).map(([label, read]) => h("td", { "data-label": label }, read(row))),
  );
}
