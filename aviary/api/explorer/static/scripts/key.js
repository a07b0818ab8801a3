// The dialog that asks for an API key.

import { fetchService, hasKey, setKey } from "./api.js";

const dialog = document.getElementById("key-dialog");
const button = document.getElementById("key-button");
const [form, error] = [dialog.querySelector("form"), dialog.querySelector(".error")];
const { key, forget, cancel } = form.elements;
let hasAsked = false; // Whoever closes the dialog is not asked again.

function complain(text) {
  error.textContent = text;
  error.hidden = !text;
}

function open() {
  [hasAsked, button.hidden, forget.hidden] = [true, false, !hasKey()];
  form.reset();
  complain("");
  dialog.showModal();
}

export function askForKey() {
  if (!hasAsked) open();
}

export function onKeyChange(listener) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const value = key.value.trim();
    if (!/^[ -~]+$/.test(value)) return complain(value ? "That has a character that no key has." : "Paste a key.");
    let service;
    try {
      service = await fetchService(value);
    } catch ({ status, message }) {
      return complain(status === 401 ? "The service does not know that key." : message);
    }
    if (!dialog.open) return;
    setKey(value);
    hasAsked = false;
    dialog.close();
    listener(service);
  });
  forget.addEventListener("click", () => {
    setKey("");
    dialog.close();
    listener();
  });
}

button.hidden = !hasKey();
button.addEventListener("click", open);
cancel.addEventListener("click", () => dialog.close());
dialog.addEventListener("close", () => dialog.open || form.reset());
