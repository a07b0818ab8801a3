// The operators' page of keys and teams, to issue and revoke.

import { callAdmin } from "./api.js";
import { budgetsOf } from "./budgets.js";
import { badge, copyText, h } from "./dom.js";
import * as format from "./format.js";
import { field, showDialog } from "./forms.js";
import { table } from "./table.js";

const MOST_SHOWN = 100;
const MANAGED_HERE = "command"; // Others come from a key file or the environment, and are changed there.
const LIMITS = {
  tokens_per_month: "Tokens a month",
  cost_per_month: "Cost a month",
  requests_per_minute: "Requests a minute",
  tokens_per_minute: "Tokens a minute",
};

// It is the same element in every drawing, so that a refresh leaves what is being typed.
const search = h("input", { type: "search", "aria-label": "Search keys", placeholder: "Search by name or team" });

export const keysPage = {
  fetch: async () => (await Promise.all([callAdmin("keys"), callAdmin("teams")])).map(({ data }) => data),
  draw([keys, teams], _, refresh) {
    search.oninput = refresh;
    const words = search.value.trim().toLowerCase();
    const found = keys.filter((key) => `${nameOf(key)} ${key.team ?? ""}`.toLowerCase().includes(words));
    found.reverse().sort((one, other) => (other.state === "active") - (one.state === "active"));
    const heading = (title, label, onclick) => h("header", { class: "heading" }, h("h3", {}, title), h("button", { type: "button", class: "primary", onclick }, label));
    return [
      heading("Keys", "Issue a key", () => issueKey(refresh)),
      search,
      found.length ? table(keyColumns(refresh), found.slice(0, MOST_SHOWN)) : h("p", { class: "hint" }, "No keys."),
      h("p", { class: "hint" }, found.length > MOST_SHOWN && `These are the newest ${MOST_SHOWN} of ${format.count(found.length)}. Search for others.`),
      heading("Teams", "Add a team", () => addTeam(refresh)),
      teams.length ? table(teamColumns(refresh), teams) : h("p", { class: "hint" }, "No teams. A team's keys share its models, limits and budget."),
    ];
  },
};

const nameOf = (key) => key.name ?? key.id.slice(0, 8);

const QUOTA_COLUMNS = {
  Models: ({ models, team }) => models?.join(", ") ?? (team ? "Its team's" : "All"),
  "A minute": ({ requests_per_minute: requests, tokens_per_minute: tokens }) =>
    [requests && format.plural(requests, "request"), tokens && format.plural(tokens, "token")].filter(Boolean).join(", "),
  "This month": (quota) => budgetsOf(quota).map(({ text, isSpent }) => h("div", { class: isSpent && "spent" }, text, isSpent && " (spent)")),
};

function keyColumns(refresh) {
  const revoke = (key) => removal("Revoke", key, "keys", "Its requests are refused at once, and it cannot be brought back.", refresh);
  return {
    Name: nameOf,
    State: (key) => badge(key.state),
    Team: (key) => key.team,
    ...QUOTA_COLUMNS,
    Expires: (key) => key.expires && format.moment(key.expires),
    "": (key) => key.state !== "revoked" && revoke(key),
  };
}

function teamColumns(refresh) {
  return {
    Name: (team) => team.name,
    Keys: (team) => format.count(team.keys.length),
    ...QUOTA_COLUMNS,
    "": (team) => removal("Remove", team, "teams", "Only a team with no keys can be removed.", refresh),
  };
}

// Returns the button that deletes a key or a team, once that is confirmed.
function removal(verb, item, route, warning, refresh) {
  if (item.source !== MANAGED_HERE) return h("span", { class: "hint" }, `From the ${item.source}`);
  const name = nameOf(item);
  const onSubmit = () => callAdmin(`${route}/${encodeURIComponent(name)}`, { method: "DELETE" }).then(() => refresh);
  const onclick = () => showDialog(`${verb} ${name}?`, h("p", {}, warning), { submitLabel: verb, onSubmit });
  return h("button", { type: "button", "aria-label": `${verb} ${name}`, onclick }, verb);
}

function quotaFields(...more) {
  const limit = ([name, label]) => field(label, h("input", { name, type: "number", min: 0, step: name === "cost_per_month" ? "any" : 1, placeholder: "No limit" }));
  return [
    field("Name", h("input", { name: "name", required: true, autocomplete: "off", autocapitalize: "none" })),
    field("Models", h("input", { name: "models", autocapitalize: "none", placeholder: "All, or names with commas between" })),
    h("div", { class: "fields" }, Object.entries(LIMITS).map(limit), more),
  ];
}

// An empty field is left out.
function bodyOf(values) {
  const read = (name, text) => (name === "models" ? text.split(",").map((model) => model.trim()).filter(Boolean) : name in LIMITS ? Number(text) : text.trim());
  return Object.fromEntries(Object.entries(values).flatMap(([name, text]) => (text.trim() ? [[name, read(name, text)]] : [])));
}

function addTeam(refresh) {
  const onSubmit = (values) => callAdmin("teams", { body: bodyOf(values) }).then(() => refresh);
  showDialog("Add a team", quotaFields(), { submitLabel: "Add", onSubmit });
}

function issueKey(refresh) {
  const team = h("select", { name: "team" }, h("option", { value: "" }, "None"));
  callAdmin("teams").then(({ data }) => team.append(...data.map(({ name }) => h("option", { value: name }, name))), () => {});
  const fields = quotaFields(field("Team", team), field("Last day, in UTC", h("input", { name: "expires", type: "date" })));
  const onSubmit = async (values) => {
    const issued = await callAdmin("keys", { body: bodyOf(values) });
    return () => {
      showSecret(issued);
      refresh();
    };
  };
  showDialog("Issue a key", [...fields, h("p", { class: "hint" }, "A service that has had a key asks everyone for one.")], { submitLabel: "Issue", onSubmit });
}

function showSecret({ name, key }) {
  const onclick = async () => (copy.textContent = (await copyText(key)) ? "Copied" : "Could not copy");
  const copy = h("button", { type: "button", class: "primary", onclick }, "Copy");
  showDialog(`The key for ${name}`, [h("p", {}, "Copy it now. The service keeps only its hash, and cannot show it again."), h("pre", {}, key), copy]);
}
