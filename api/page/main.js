// Keeps the page up to date.

import { poll, useKey } from "./api.js";
import { ask, byId, setText } from "./dom.js";
import { showDeadJobs, showModels } from "./fleet.js";
import { offerModels } from "./playground.js";
import { plot } from "./plots.js";

const REFRESH_MS = 1000;
let hasAskedForKey = false;

async function askForKey() {
  hasAskedForKey = true;
  if ((await ask(byId("key-dialog"))) === "save") {
    useKey(byId("key").value);
    hasAskedForKey = false;
  }
  byId("key").value = "";
}

function showConnection(state, text) {
  byId("connection").dataset.state = state;
  setText(byId("connection"), text);
}

async function refresh() {
  const mayAsk = !hasAskedForKey;
  try {
    const [fleet, deadJobs, served] = await Promise.all(["v1/fleet", "v1/fleet/dead", "v1/models"].map(poll));
    showModels(fleet.models);
    showDeadJobs(deadJobs);
    offerModels(served.data);
    plot(fleet.models);
    showConnection("ready", "Live");
  } catch (error) {
    showConnection("failed", error.status === 401 ? "It needs a valid key" : error.message);
    if (error.status === 401 && mayAsk && !hasAskedForKey) askForKey();
  }
  setTimeout(refresh, REFRESH_MS);
}

byId("change-key").addEventListener("click", askForKey);
refresh();
