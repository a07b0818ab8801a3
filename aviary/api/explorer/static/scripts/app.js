// Shows the view that the address names, and keeps its data fresh.

import { fetchLeaderboard, fetchService, fetchUsage } from "./api.js";
import { deleteAbandonedDrafts } from "./archive.js";
import { showHistory } from "./history.js";
import { askForKey, onKeyChange } from "./key.js";
import { drawLeaderboard } from "./leaderboard.js";
import { drawModels } from "./models.js";
import { Playground } from "./playground.js";
import { leaveSettings, showSettings } from "./settings.js";
import { drawUsage } from "./usage.js";

const REFRESH_S = { chat: 15, compare: 15, leaderboard: 10, models: 2, usage: 10 };

const viewOf = (name) => document.getElementById(`${name}-view`);
const problem = document.getElementById("problem");
const playgrounds = {
  chat: new Playground("chat", { lanes: [1, 1], title: "What's on your mind?", subtitle: "Pick a model, and start talking.", onHistory, onAnswered: refresh }),
  compare: new Playground("compare", { lanes: [2, 3], title: "Let them compete", subtitle: "Ask once, read side by side, and vote.", onHistory, onAnswered: refresh }),
};

let current;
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
  drawModels(viewOf("models"), service.models);
  await Promise.all(Object.values(playgrounds).map((playground) => playground.update(service)));
}

const REPORTS = {
  leaderboard: [fetchLeaderboard, (rows) => drawLeaderboard(viewOf("leaderboard"), rows)],
  usage: [fetchUsage, (usage) => drawUsage(viewOf("usage"), usage)],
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
  const needsKey = failure?.status === 401;
  problem.textContent = needsKey ? "This service needs an API key. Give one with the key button." : failure?.message;
  problem.hidden = !failure;
  if (needsKey) askForKey();
  else if (!document.hidden) timer = setTimeout(refresh, 1000 * (failure ? 3 : REFRESH_S[current]));
}

async function navigate() {
  const [name, query] = location.hash.slice(1).split("?");
  const model = new URLSearchParams(query).get("model");
  current = Object.hasOwn(REFRESH_S, name) ? name : "chat";
  for (const tab of document.querySelectorAll("nav a")) {
    const isCurrent = tab.hash === `#${current}`;
    tab.ariaCurrent = isCurrent ? "page" : null;
    viewOf(tab.hash.slice(1)).hidden = !isCurrent;
    if (isCurrent) document.title = `${tab.textContent} · Aviary Explorer`;
  }
  const playground = playgrounds[current];
  showSettings(Boolean(playground));
  playground?.focus();
  await refresh();
  if (model) playground?.lanes.lead(model);
}

// `service` is what the new key sees, if there is one.
onKeyChange(async (service) => {
  for (const report of document.querySelectorAll(".report")) report.replaceChildren();
  if (service) await drawService(service);
  else for (const playground of Object.values(playgrounds)) playground.signOut();
  navigate();
});
addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("keydown", ({ key, target }) => {
  if (key === "Escape" && !document.querySelector("dialog[open]") && !playgrounds[current]?.stop()) leaveSettings(target);
});
navigate();
deleteAbandonedDrafts();
