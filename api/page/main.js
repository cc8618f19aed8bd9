// Shows the view that the address names, and keeps it up to date.

import { askForKey } from "./access.js";
import { currentKey, poll } from "./api.js";
import "./chat.js";
import { byId, setText, showPill } from "./dom.js";
import "./draw.js";
import { showDeadJobs, showWorkers } from "./fleet.js";
import { loadKeys } from "./keys.js";
import { loadModels } from "./models.js";
import { showNodes } from "./nodes.js";
import { offerModels } from "./picker.js";
import { interruptPlots, plot } from "./plots.js";
import "./speak.js";
import "./transcribe.js";
import { loadUsage } from "./usage.js";

const REFRESH_MS = 1000;
const MODES = ["chat", "speak", "transcribe", "draw"];
const LOADERS = new Map([["models", loadModels], ["keys", loadKeys], ["usage", loadUsage]]);
let view, answeredAt, timer;
let latest = 0;

function showView() {
  const asked = location.hash.slice(1);
  view = MODES.includes(asked) || LOADERS.has(asked) ? asked : "chat";
  for (const node of document.querySelectorAll("[data-views]")) {
    const isCurrent = node.dataset.views.split(" ").includes(view);
    if (node.matches("a")) node.ariaCurrent = isCurrent ? "page" : null;
    else node.hidden = !isCurrent;
  }
  LOADERS.get(view)?.();
}

async function refresh() {
  clearTimeout(timer);
  const number = ++latest;
  const answers = await Promise.all(["v1/fleet", "v1/fleet/dead", "v1/models"].map(poll)).catch((error) => error);
  if (number !== latest) return; // It was asked with an earlier key.
  timer = setTimeout(refresh, REFRESH_MS);
  if (answers.status === 401) showLocked(answers);
  else if (answers instanceof Error) showStale(answers);
  else showLive(...answers);
}

function showLive(fleet, deadJobs, served) {
  if (view === "models" || document.body.dataset.connection !== "live") LOADERS.get(view)?.();
  answeredAt = new Date();
  showConnection("live", "ready", "Live");
  showWorkers(fleet.models);
  showDeadJobs(deadJobs);
  showNodes(fleet);
  offerModels(served.data, fleet);
  plot(fleet.models);
}

function showStale(error) {
  const age = answeredAt ? ` What you see is from ${answeredAt.toLocaleTimeString()}.` : "";
  setText(byId("outage"), `${error.message}${age} Trying again…`);
  showConnection("stale", "failed", answeredAt ? "Stale" : "Offline");
}

function showLocked(error) {
  // An admin who has rotated this very key must first copy its new secret, which the dialog would cover.
  if (document.body.dataset.connection !== "locked" && !byId("secret-dialog").open) askForKey();
  setText(byId("locked-reason"), currentKey() ? `Your key was refused. ${error.message}` : "");
  showConnection("locked", "failed", "Needs a key");
}

function showConnection(connection, state, text) {
  document.body.dataset.connection = connection;
  showPill(byId("connection"), state, text);
  byId("sign-out").hidden = !currentKey();
  if (connection !== "live") interruptPlots();
}

byId("skip").addEventListener("click", (event) => {
  event.preventDefault(); // The address names the view, so it must stay.
  document.querySelector("main").focus();
});
// A first click turns Send into Stop and Load into Unload, so the second of a double click would undo it.
addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });
addEventListener("hashchange", showView);
addEventListener("keychange", () => {
  interruptPlots();
  refresh();
  showView();
});
showView();
refresh();
