// A chart of stacked bars, one for each day.

import { h } from "./dom.js";

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

// Returns the first of 1, 2, 3, 4, 6, 8, 10, 20 and so on that is at least `value`.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value);
}

// Each of `series` has a `name`, and `values` for the `days`. `show` writes a value.
export function barChart(title, days, series, show) {
  const totals = days.map((_, day) => series.reduce((sum, { values }) => sum + values[day], 0));
  const top = roundUp(Math.max(...totals) || 1);
  const bar = (date, day) => {
    const parts = series.map(({ name, values }, index) => ({ name, index, value: values[day] })).filter(({ value }) => value);
    const label = [`${date}: ${show(totals[day])}`, ...parts.map(({ name, value }) => `${name}: ${show(value)}`)].join("\n");
    const segment = ({ index, value }) => h("span", { "data-series": index, style: { height: `${(100 * value) / top}%` } });
    return h("div", { role: "img", "aria-label": label, title: label, "data-day": day % 5 === 4 || day === 0 ? day + 1 : null }, parts.map(segment));
  };
  return h(
    "figure",
    { class: "card chart" },
    h("figcaption", {}, title),
    h("div", { class: "scale", "aria-hidden": "true" }, [top, top / 2, 0].map((value) => h("span", {}, compact.format(value)))),
    h("div", { class: "bars" }, days.map(bar)),
    h("ul", { class: "legend" }, series.map(({ name }, index) => h("li", { "data-series": index }, name))),
  );
}
