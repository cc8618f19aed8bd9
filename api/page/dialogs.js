// Dialogs that stay open, and say why, until what they ask for has worked.

import { byId, setText } from "./dom.js";

// Resolves to what `action` gave, or to undefined if the dialog was cancelled.
export function submitted(dialog, action) {
  const [form, error, submit] = ["form", ".error", "button:not([type])"].map((part) => dialog.querySelector(part));
  const opening = new AbortController();
  const { signal } = opening;
  let result, acting;

  async function act() {
    setText(error, "");
    submit.ariaDisabled = true;
    try {
      result = await action(form);
      if (!signal.aborted) dialog.close();
    } catch (refusal) {
      if (!signal.aborted) setText(error, refusal.message);
    }
    submit.ariaDisabled = null;
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    acting ??= act().finally(() => (acting = null));
  }, { signal });
  dialog.querySelector(".cancel").addEventListener("click", () => dialog.close(), { signal });
  setText(error, "");
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", async () => {
      opening.abort();
      await acting; // A request that has left cannot be taken back, and its answer may hold a secret.
      resolve(result);
    }, { signal });
  });
}

export function confirmed({ title, text, verb }, action) {
  setText(byId("confirm-title"), title);
  setText(byId("confirm-text"), text);
  setText(byId("confirm"), verb);
  return submitted(byId("confirm-dialog"), action);
}
