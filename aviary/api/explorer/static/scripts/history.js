// The dialog that lists earlier conversations, to search, open and delete.

import { deleteConversation, listConversations } from "./archive.js";
import { textOf } from "./conversation.js";
import { h, iconButton } from "./dom.js";

const dialog = document.getElementById("history-dialog");
const [form, list] = [dialog.querySelector("form"), dialog.querySelector("ul")];
const { search, close } = form.elements;
const when = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
let conversations = [];
let listeners;

function row(conversation) {
  const { id, view, rounds, saved } = conversation;
  const title = rounds[0].prompt.slice(0, 120) || "An image";
  const open = () => {
    dialog.close();
    listeners.onOpen(conversation);
  };
  const remove = async () => {
    listeners.onDelete(id);
    await deleteConversation(id);
    conversations = conversations.filter((other) => other !== conversation);
    draw();
    search.focus();
  };
  const details = [when.format(saved), view === "compare" && "Compare", ...rounds.at(-1).answers.map((answer) => answer.name)];
  const summary = [h("span", {}, title), h("small", { class: "hint" }, details.filter(Boolean).join(" · "))];
  return h("li", {}, h("button", { type: "button", class: "quiet", onclick: open }, summary), iconButton("bin", `Delete "${title}"`, remove));
}

function draw() {
  const words = search.value.toLowerCase().split(/\s+/);
  const holdsAll = (text) => words.every((word) => text.includes(word));
  const found = conversations.filter((conversation) => holdsAll(textOf(conversation).toLowerCase()));
  const none = h("li", { class: "hint" }, conversations.length ? "No conversation has those words." : "No conversations yet.");
  list.replaceChildren(...(found.length ? found.map(row) : [none]));
}

export async function showHistory(owner, given) {
  listeners = given;
  conversations = await listConversations(owner);
  search.value = "";
  draw();
  dialog.showModal();
}

search.addEventListener("input", draw);
form.addEventListener("submit", (event) => event.preventDefault());
close.addEventListener("click", () => dialog.close());
