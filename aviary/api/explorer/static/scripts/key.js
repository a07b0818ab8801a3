// The dialog that asks for an API key, or for the admin credential.

import { callAdmin, fetchService, hasAdminKey, hasKey, setAdminKey, setKey } from "./api.js";

const dialog = document.getElementById("key-dialog");
const [button, adminLink] = ["key-button", "admin-link"].map((id) => document.getElementById(id));
const [form, title, error] = ["form", "h2", ".error"].map((selector) => dialog.querySelector(selector));
const { key, forget, cancel } = form.elements;
const asked = new Set(); // Whoever closes the dialog is not asked for the same thing again.
let isForAdmin = false;

function complain(text) {
  error.textContent = text;
  error.hidden = !text;
}

function open(forAdmin) {
  isForAdmin = forAdmin;
  asked.add(forAdmin);
  [button.hidden, forget.hidden] = [false, !(hasKey() || hasAdminKey())];
  title.textContent = forAdmin ? "This view needs the admin credential" : "This service needs an API key";
  form.reset();
  complain("");
  dialog.showModal();
}

export function askForKey({ forAdmin }) {
  if (!asked.has(forAdmin)) open(forAdmin);
}

// On a service with no keys, nothing else would lead an operator to the dialog.
export function showAdminLink(isOffered = false) {
  adminLink.hidden = !(isOffered || hasAdminKey());
}

// Returns what an API key sees, or null for the admin credential. Either may be given, but the admin view takes only its own.
async function check(bearer) {
  try {
    if (!isForAdmin) return await fetchService(bearer);
  } catch (refusal) {
    if (refusal.status !== 401) throw refusal;
  }
  await callAdmin("teams", { bearer });
  return null;
}

// `listener({ service, isAdmin })` gets neither if the keys were forgotten.
export function onKeyChange(listener) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const value = key.value.trim();
    if (!/^[ -~]+$/.test(value)) return complain(value ? "That has a character that no key has." : "Paste a key.");
    let service;
    try {
      service = await check(value);
    } catch ({ status, message }) {
      if (isForAdmin) return complain(status === 401 ? "That is not the admin credential." : message);
      return complain([401, 404].includes(status) ? "The service does not know that key." : message);
    }
    if (!dialog.open) return;
    (service ? setKey : setAdminKey)(value);
    asked.clear();
    dialog.close();
    showAdminLink();
    listener({ service, isAdmin: !service });
  });
  forget.addEventListener("click", () => {
    setKey("");
    setAdminKey("");
    asked.add(false).add(true);
    dialog.close();
    showAdminLink();
    listener({});
  });
}

button.hidden = !(hasKey() || hasAdminKey());
showAdminLink();
button.addEventListener("click", () => open(Boolean(adminLink.ariaCurrent)));
cancel.addEventListener("click", () => dialog.close());
dialog.addEventListener("close", () => dialog.open || form.reset());
