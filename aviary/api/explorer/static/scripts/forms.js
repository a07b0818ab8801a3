// Dialogs that are made when they are needed, and leave the page when they close.

import { h } from "./dom.js";

// If `onSubmit(values)` throws, the dialog shows why. Otherwise it closes, and calls the function returned, if any.
export function showDialog(title, content, { submitLabel, onSubmit, isWide = false } = {}) {
  const error = h("p", { class: "error", role: "alert", hidden: true });
  const submit = onSubmit && h("button", { class: "primary" }, submitLabel);
  const close = h("button", { type: "button", onclick: () => dialog.close() }, onSubmit ? "Cancel" : "Close");
  let isSending = false;
  const onsubmit = async (event) => {
    event.preventDefault();
    if (isSending) return;
    isSending = true;
    try {
      const afterwards = await onSubmit(Object.fromEntries(new FormData(form)));
      dialog.close();
      afterwards?.();
    } catch ({ message }) {
      Object.assign(error, { textContent: message, hidden: false });
    }
    isSending = false;
  };
  const form = h("form", { onsubmit }, h("h2", {}, title), content, error, h("div", { class: "dialog-actions" }, close, submit));
  const dialog = h("dialog", { "aria-label": title, class: isWide && "wide", onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

export const field = (label, control) => h("label", { class: "field" }, h("span", {}, label), control);
