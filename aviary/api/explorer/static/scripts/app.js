// Shows the view that the address names, and keeps its data fresh.

import { fetchLeaderboard, fetchModels, fetchUsage } from "./api.js";
import { askForKey, onNewKey } from "./key.js";
import { drawLeaderboard } from "./leaderboard.js";
import { drawModels } from "./models.js";
import { Playground } from "./playground.js";
import { showSettings } from "./settings.js";
import { drawUsage } from "./usage.js";

const REFRESH_S = { chat: 15, compare: 15, leaderboard: 10, models: 2, usage: 10 };

const viewOf = (name) => document.getElementById(`${name}-view`);
const problem = document.getElementById("problem");
const playgrounds = {
  chat: new Playground(viewOf("chat"), [1, 1], "What's on your mind?", "Pick a model, and start talking."),
  compare: new Playground(viewOf("compare"), [2, 3], "Let them compete", "Ask once, read side by side, and vote."),
};

let current;
let timer;
let refreshes = 0;

async function refresh() {
  clearTimeout(timer);
  const mine = ++refreshes;
  let failure;
  try {
    if (current === "leaderboard") {
      drawLeaderboard(viewOf("leaderboard"), await fetchLeaderboard());
    } else if (current === "usage") {
      drawUsage(viewOf("usage"), await fetchUsage());
    } else {
      const models = await fetchModels();
      drawModels(viewOf("models"), models);
      for (const playground of Object.values(playgrounds)) playground.update(models);
    }
  } catch (error) {
    failure = error;
  }
  if (mine !== refreshes) return;
  const needsKey = failure?.status === 401;
  problem.textContent = needsKey ? "This service needs an API key." : failure?.message;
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

onNewKey(navigate);
addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !document.querySelector("dialog[open]")) playgrounds[current]?.stop();
});
navigate();
