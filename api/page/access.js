// The API key that the page uses, and what is shown in place of a view that the key may not see.

import { call, useKey } from "./api.js";
import { submitted } from "./dialogs.js";
import { byId, setText } from "./dom.js";

// A key is tried before it is kept. The window gets a `keychange` event if one is.
export async function askForKey() {
  if (byId("key-dialog").open) return;
  await submitted(byId("key-dialog"), async () => {
    const key = byId("key").value.trim();
    if (!/^[!-~]*$/.test(key)) throw new Error("That is not a key: a key has no spaces, and only ASCII characters.");
    await call("v1/models", { key }).catch((error) => {
      byId("key").select();
      throw error.status === 401 && key ? new Error(`That key was refused. ${error.message}`) : error;
    });
    useKey(key);
    dispatchEvent(new Event("keychange"));
  });
  byId("key").value = "";
}

function signOut() {
  sessionStorage.clear();
  dispatchEvent(new Event("signout"));
  location.reload();
}

// Gives a function that fills an admin's view from `load`, or else says why it cannot.
export function adminLoader(view, load, show) {
  const [notice, content] = [view.querySelector(".notice"), view.querySelector(".content")];
  let [asked, shown] = [0, 0];
  return async () => {
    const number = ++asked;
    const { data, error } = await load().catch((error) => ({ error }));
    if (number < shown) return; // A later answer has overtaken it.
    shown = number;
    if (!error) show(data);
    // After any other failure the controls stay, so that the request can be put right.
    view.dataset.refused = [401, 403].includes(error?.status);
    content.hidden = Boolean(error);
    notice.hidden = !error;
    setText(notice.querySelector("p"), error?.message ?? "");
  };
}

for (const opener of document.querySelectorAll(".ask-for-key")) opener.addEventListener("click", askForKey);
byId("sign-out").addEventListener("click", signOut);
