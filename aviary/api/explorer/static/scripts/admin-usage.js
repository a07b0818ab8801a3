// The operators' page of everyone's usage and cost, by day.

import { callAdmin } from "./api.js";
import { barChart } from "./chart.js";
import { h, placeholder, tabs } from "./dom.js";
import * as format from "./format.js";
import { table } from "./table.js";

const MEASURES = {
  tokens: { title: "Tokens", read: (row) => row.prompt_tokens + row.completion_tokens, show: format.count },
  requests: { title: "Requests", read: (row) => row.requests, show: format.count },
  cost: { title: "Cost", read: (row) => row.cost ?? 0, show: format.cost },
};
const GROUPS = { key: "Key", team: "Team", model: "Model" };
const PERIODS = { month: "This month", before: "Last month" };
const MOST_SERIES = 5;
const MOST_ROWS = 100;

const chosen = (query, name, choices) => (Object.hasOwn(choices, query.get(name)) ? query.get(name) : Object.keys(choices)[0]);
const sum = (rows, read) => rows.reduce((total, row) => total + read(row), 0);

// Returns every day of the chosen month, in UTC.
function daysOf(query) {
  const now = new Date();
  const month = now.getUTCMonth() - (chosen(query, "period", PERIODS) === "before");
  const day = (number) => new Date(Date.UTC(now.getUTCFullYear(), month, number));
  const length = new Date(Date.UTC(now.getUTCFullYear(), month + 1, 0)).getUTCDate();
  return Array.from({ length }, (_, index) => day(index + 1).toISOString().slice(0, 10));
}

// Returns the groups, the largest first. Two keys may have had one name, so a key's group goes by its id.
function groupsOf(rows, by, { read }) {
  const groups = [...Map.groupBy(rows, (row) => (by === "key" ? row.key_id : row[by])).values()];
  const names = Map.groupBy(groups, ([row]) => row[by]);
  const nameOf = (row) => (names.get(row[by]).length > 1 ? `${row.key} (${row.key_id.slice(0, 8)})` : row[by] || `No ${by}`);
  return groups.map((own) => ({ name: nameOf(own[0]), rows: own, total: sum(own, read) })).sort((one, other) => other.total - one.total);
}

function seriesOf(groups, days, { read }) {
  const others = groups.slice(MOST_SERIES);
  const shown = others.length ? [...groups.slice(0, MOST_SERIES), { name: "Others", rows: others.flatMap(({ rows }) => rows) }] : groups;
  return shown.map(({ name, rows }) => {
    const byDay = Map.groupBy(rows, (row) => row.day);
    return { name, values: days.map((day) => sum(byDay.get(day) ?? [], read)) };
  });
}

export const usagePage = {
  fetch(query) {
    const days = daysOf(query);
    return callAdmin(`usage?since=${days[0]}&until=${days.at(-1)}`);
  },
  draw({ data: rows }, query) {
    const measures = Object.entries(MEASURES).filter(([name]) => name !== "cost" || rows.some((row) => row.cost));
    const choices = { period: PERIODS, by: GROUPS, measure: Object.fromEntries(measures.map(([name, { title }]) => [name, title])) };
    const switches = Object.entries(choices).map(([name, titles]) =>
      tabs(name, titles, chosen(query, name, titles), (value) => `#admin?${new URLSearchParams({ ...Object.fromEntries(query), [name]: value })}`),
    );
    const controls = h("div", { class: "switches" }, switches);
    if (!rows.length) return [controls, placeholder("Nothing was used")];
    const [by, measure, days] = [chosen(query, "by", GROUPS), MEASURES[chosen(query, "measure", choices.measure)], daysOf(query)];
    const groups = groupsOf(rows, by, measure);
    const totals = Object.fromEntries(measures.map(([, { title, read, show }]) => [title, (group) => show(sum(group.rows, read))]));
    const title = `${measure.title} by day: ${measure.show(sum(rows, measure.read))} in all`;
    return [
      controls,
      barChart(title, days, seriesOf(groups, days, measure), measure.show),
      table({ [GROUPS[by]]: (group) => group.name, ...totals }, groups.slice(0, MOST_ROWS), Object.keys(totals)),
      h("p", { class: "hint" }, "Days are in UTC.", groups.length > MOST_ROWS && ` The table has the largest ${MOST_ROWS} of ${format.count(groups.length)}.`),
    ];
  },
};
