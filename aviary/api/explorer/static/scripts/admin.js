// The operators' view. It uses /admin/v1 alone, and its address holds its page and that page's choices.

import { auditPage } from "./admin-audit.js";
import { keysPage } from "./admin-keys.js";
import { modelsPage } from "./admin-models.js";
import { usagePage } from "./admin-usage.js";
import { h, patch, tabs } from "./dom.js";

// A page has `fetch(query)`, and `draw(data, query, refresh)`, which returns its elements.
const PAGES = { models: modelsPage, keys: keysPage, usage: usagePage, audit: auditPage };
const TITLES = { models: "Models", keys: "Keys", usage: "Usage", audit: "Audit log" };

const nameIn = (query) => (Object.hasOwn(PAGES, query.get("page")) ? query.get("page") : "models");

export const fetchAdmin = (query) => PAGES[nameIn(query)].fetch(query);

export function drawAdmin(view, data, query, refresh) {
  const name = nameIn(query);
  const pages = tabs("Admin pages", TITLES, name, (page) => `#admin?page=${page}`);
  patch(view, [h("header", { class: "heading" }, h("h2", {}, "Admin"), pages), ...PAGES[name].draw(data, query, refresh)]);
}
