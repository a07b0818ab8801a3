// The dialog that asks for an API key.

import { checkKey, hasKey, setKey } from "./api.js";

const dialog = document.getElementById("key-dialog");
const button = document.getElementById("key-button");
const [form, error] = [dialog.querySelector("form"), dialog.querySelector(".error")];
const { key, forget } = form.elements;

function complain(text) {
  error.textContent = text;
  error.hidden = !text;
}

export function askForKey() {
  button.hidden = false;
  if (dialog.open) return;
  forget.hidden = !hasKey();
  complain("");
  dialog.showModal();
}

export function onNewKey(listener) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const value = key.value.trim();
    if (!/^[ -~]+$/.test(value)) return complain(value ? "That has a character that no key has." : "Paste a key.");
    try {
      await checkKey(value);
    } catch ({ status, message }) {
      return complain(status === 401 ? "The service does not know that key." : message);
    }
    setKey(value);
    form.reset();
    dialog.close();
    listener();
  });
}

button.hidden = !hasKey();
button.addEventListener("click", askForKey);
forget.addEventListener("click", () => {
  setKey("");
  location.reload();
});
