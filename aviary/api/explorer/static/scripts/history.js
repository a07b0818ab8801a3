// The dialog that lists earlier conversations, to search, open and delete.

import { deleteConversation, listConversations, saveConversation } from "./archive.js";
import { textOf } from "./conversation.js";
import { h, iconButton } from "./dom.js";

const dialog = document.getElementById("history-dialog");
const [form, list] = [dialog.querySelector("form"), dialog.querySelector("ul")];
const { search, close } = form.elements;
const when = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
let conversations = [];
const deleted = new Set(); // They stay in the list until it closes, to be undone, and so that no row moves under a second tap.
let listeners;

const titleOf = ({ rounds }) => rounds[0].prompt.slice(0, 120) || "An image";
const row = (conversation) => (deleted.has(conversation) ? deletedRow : keptRow)(conversation);

function redrawRow(button, conversation) {
  const fresh = row(conversation);
  button.closest("li").replaceWith(fresh);
  fresh.querySelector("button").focus();
}

function keptRow(conversation) {
  const { id, view, rounds, saved } = conversation;
  const open = () => {
    dialog.close();
    listeners.onOpen(conversation);
  };
  const remove = ({ currentTarget }) => {
    Object.assign(conversation, listeners.onDelete(id));
    deleted.add(conversation);
    redrawRow(currentTarget, conversation);
    deleteConversation(id);
  };
  const details = [when.format(saved), view === "compare" && "Compare", ...rounds.at(-1).answers.map((answer) => answer.name)];
  const summary = [h("span", {}, titleOf(conversation)), h("small", { class: "hint" }, details.filter(Boolean).join(" · "))];
  const bin = iconButton("bin", `Delete "${titleOf(conversation)}"`, remove);
  return h("li", {}, h("button", { type: "button", class: "quiet", onclick: open }, summary), bin);
}

function deletedRow(conversation) {
  const undo = async ({ currentTarget }) => {
    await saveConversation(conversation);
    deleted.delete(conversation);
    redrawRow(currentTarget, conversation);
  };
  const summary = h("div", { class: "hint" }, h("span", {}, titleOf(conversation)), h("small", {}, "Deleted"));
  return h("li", { class: "deleted" }, summary, h("button", { type: "button", onclick: undo }, "Undo"));
}

function draw() {
  const words = search.value.toLowerCase().split(/\s+/);
  const holdsAll = (text) => words.every((word) => text.includes(word));
  const found = conversations.filter((conversation) => holdsAll(textOf(conversation).toLowerCase()));
  const none = h("li", { class: "hint" }, conversations.length ? "No conversation has those words." : "No conversations yet.");
  list.replaceChildren(...(found.length ? found.map(row) : [none]));
}

// `onDelete(id)` returns the conversation if it is on the page, since that copy is the newest.
export async function showHistory(owner, given) {
  listeners = given;
  conversations = await listConversations(owner);
  deleted.clear();
  search.value = "";
  draw();
  dialog.showModal();
}

search.addEventListener("input", draw);
form.addEventListener("submit", (event) => event.preventDefault());
close.addEventListener("click", () => dialog.close());
dialog.addEventListener("close", () => dialog.open || list.replaceChildren());
