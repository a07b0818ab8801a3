// The operators' page of who changed what, newest first.

import { callAdmin } from "./api.js";
import { h, placeholder } from "./dom.js";
import * as format from "./format.js";
import { table } from "./table.js";

const PAGE = 50;

const COLUMNS = {
  Change: ({ action, subject }) => [h("code", {}, action), " ", subject],
  Time: ({ time }) => time && format.moment(time),
  By: ({ actor }) => actor,
  Details: ({ details }) =>
    Object.entries(details ?? {})
      .filter(([, value]) => value !== null)
      .map(([name, value]) => h("div", { class: "detail" }, `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`)),
};

export const auditPage = {
  fetch: (query) => callAdmin(`audit?${new URLSearchParams({ limit: PAGE, after: query.get("after") ?? "" })}`),
  draw({ data: entries, has_more: hasMore }, query) {
    if (!entries.length) return [placeholder("Nothing has been changed yet")];
    const step = (label, after) => h("a", { class: "button", href: `#admin?${new URLSearchParams({ page: "audit", after })}` }, label);
    return [table(COLUMNS, entries), h("div", { class: "switches" }, query.get("after") && step("Newest", ""), hasMore && step("Older", entries.at(-1).id))];
  },
};
