// Shows the view that the address names, and keeps its data fresh.

import { drawAdmin, fetchAdmin } from "./admin.js";
import { fetchLeaderboard, fetchService, fetchUsage, hasKey } from "./api.js";
import { deleteAbandonedDrafts } from "./archive.js";
import { showHistory } from "./history.js";
import { askForKey, onKeyChange, showAdminLink } from "./key.js";
import { drawLeaderboard } from "./leaderboard.js";
import { drawModels } from "./models.js";
import { Playground } from "./playground.js";
import { leaveSettings, showSettings } from "./settings.js";
import { drawUsage } from "./usage.js";

const REFRESH_S = { chat: 15, compare: 15, leaderboard: 10, models: 2, usage: 10, admin: 5 };

const viewOf = (name) => document.getElementById(`${name}-view`);
const problem = document.getElementById("problem");
const playgrounds = {
  chat: new Playground("chat", { lanes: [1, 1], title: "What's on your mind?", subtitle: "Pick a model, and start talking.", onHistory, onAnswered: refresh }),
  compare: new Playground("compare", { lanes: [2, 3], title: "Let them compete", subtitle: "Ask once, read side by side, and vote.", onHistory, onAnswered: refresh }),
};

let current;
let query; // What follows the view's name in the address.
let timer;
let refreshes = 0;

function onHistory() {
  const onOpen = (conversation) => {
    playgrounds[conversation.view].open(conversation);
    location.hash = conversation.view;
  };
  const onDelete = (id) => {
    const playground = Object.values(playgrounds).find((each) => each.conversation?.id === id);
    const shown = playground?.conversation;
    playground?.clear();
    return shown;
  };
  showHistory(playgrounds.chat.conversation?.owner ?? "", { onOpen, onDelete });
}

async function drawService(service) {
  showAdminLink(service.hasAdminRoutes && !hasKey());
  drawModels(viewOf("models"), service.models);
  await Promise.all(Object.values(playgrounds).map((playground) => playground.update(service)));
}

const REPORTS = {
  leaderboard: [fetchLeaderboard, (rows) => drawLeaderboard(viewOf("leaderboard"), rows)],
  usage: [fetchUsage, (usage) => drawUsage(viewOf("usage"), usage)],
  admin: [() => fetchAdmin(query), (data) => drawAdmin(viewOf("admin"), data, query, refresh)],
};

async function refresh() {
  clearTimeout(timer);
  const [mine, [fetchData, draw]] = [++refreshes, REPORTS[current] ?? [fetchService, drawService]];
  let failure;
  try {
    const data = await fetchData();
    if (mine === refreshes) await draw(data);
  } catch (error) {
    failure = error;
  }
  if (mine !== refreshes) return;
  const [needsKey, forAdmin] = [failure?.status === 401, current === "admin"];
  const need = forAdmin ? "This view needs the admin credential." : "This service needs an API key.";
  problem.textContent = needsKey ? `${need} Give it with the key button.` : failure?.message;
  problem.hidden = !failure;
  if (needsKey) askForKey({ forAdmin });
  else if (!document.hidden) timer = setTimeout(refresh, 1000 * (failure ? 3 : REFRESH_S[current]));
}

async function navigate() {
  const [name, search] = location.hash.slice(1).split("?");
  query = new URLSearchParams(search);
  const model = query.get("model");
  current = Object.hasOwn(REFRESH_S, name) ? name : "chat";
  for (const tab of document.querySelectorAll(".top a")) {
    const isCurrent = tab.hash === `#${current}`;
    tab.ariaCurrent = isCurrent ? "page" : null;
    viewOf(tab.hash.slice(1)).hidden = !isCurrent;
    if (isCurrent) document.title = `${tab.textContent.trim()} · Aviary Explorer`;
  }
  const playground = playgrounds[current];
  showSettings(Boolean(playground));
  playground?.focus();
  await refresh();
  if (model) playground?.lanes.lead(model);
}

// `service` is what a new API key sees. Nothing is awaited: meanwhile a reply to the last key could be drawn,
// and afterwards `navigate` would take the focus from whatever the user had turned to.
onKeyChange(({ service, isAdmin }) => {
  for (const report of document.querySelectorAll(".report")) report.replaceChildren();
  if (service) drawService(service);
  else if (!isAdmin) for (const playground of Object.values(playgrounds)) playground.signOut();
  if (isAdmin && current !== "admin") location.hash = "admin";
  else navigate();
});
addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("keydown", ({ key, target }) => {
  if (key === "Escape" && !document.querySelector("dialog[open]") && !playgrounds[current]?.stop()) leaveSettings(target);
});
navigate();
deleteAbandonedDrafts();
