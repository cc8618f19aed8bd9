// A chat with any served model. It is stored as it goes, so that a reload picks a reply up where it was.

import { byId, fill, setText, valuesOf } from "./dom.js";
import { timingsOf } from "./format.js";
import { follow, newJob } from "./jobs.js";
import { Picker } from "./picker.js";
import { pictureOf } from "./pictures.js";
import { recall, remember } from "./storage.js";
import { isInConversation, isUnderWay, TurnView } from "./turn.js";

const STALL_MS = 2000;
const [log, list, message, image, send, settings] = ["log", "turns", "message", "image", "send", "settings"].map(byId);
const picker = new Picker(byId("chat-pane"), "generate", refresh);
// Each turn, which is plain data, and its view. In the order of the conversation.
const turns = new Map();
// The reply that is under way.
let current = null;
// The picture that goes with the next message, and the reading of it.
let attached = null;
let attaching;
let isFollowing = true;

function save() {
  byId("too-large").hidden = remember("chat", [...turns.keys()]);
}

function refresh() {
  byId("attach").hidden = picker.model?.vision === false;
  byId("attached").hidden = !attached || byId("attach").hidden;
  send.disabled = !picker.model && !current;
  setText(send, current ? "Stop" : "Send");
  list.classList.toggle("is-busy", Boolean(current));
  if (!current) return;
  current.turn.isStalled = performance.now() - current.heardAt > STALL_MS;
  turns.get(current.turn).showSoon();
}

function add(turn) {
  turns.set(turn, new TurnView(turn, () => retry(turn)));
  list.append(turns.get(turn).node);
}

// Gives false if it cannot be asked now.
function ask({ text, picture }, replaced) {
  if (current || !picker.model) return false;
  if (!settings.checkValidity()) {
    showSettings(true);
    return settings.reportValidity();
  }
  turns.get(replaced)?.node.remove();
  turns.delete(replaced);
  const { id: model, vision } = picker.model;
  // All that the request is made from is kept with it, since only the very same request resumes a job.
  const request = { job: newJob("v1/chat/completions"), settings: valuesOf(settings), seesPictures: vision !== false };
  const turn = { text, picture, model, request, state: "waiting", content: "", reasoning: "", handovers: [] };
  picker.keep();
  add(turn);
  isFollowing = true;
  answer(turn);
  return true;
}

function retry(turn) {
  if (ask(turn, turn)) message.focus();
}

function bodyFor(turn) {
  const { settings: { system, ...sampling }, seesPictures } = turn.request;
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const earlier of [...turns.keys()].filter(isInConversation)) {
    messages.push(questionOf(earlier, seesPictures), { role: "assistant", content: earlier.content });
  }
  messages.push(questionOf(turn, seesPictures));
  return { ...sampling, model: turn.model, messages, stream: true, stream_options: { include_usage: true } };
}

function questionOf({ text, picture }, seesPictures) {
  if (!picture) return { role: "user", content: text };
  if (!seesPictures) return { role: "user", content: `[A picture, which this model cannot see.]\n${text}` };
  return { role: "user", content: [{ type: "image_url", image_url: { url: picture.url } }, { type: "text", text }] };
}

async function answer(turn) {
  const [{ job }, view, stopping] = [turn.request, turns.get(turn), new AbortController()];
  current = { turn, stopping, heardAt: performance.now() };
  refresh();
  save();
  try {
    const isWhole = await follow(job, { json: bodyFor(turn) }, {
      signal: stopping.signal,
      onEvent(event, worker) {
        take(turn, event, worker);
        current.heardAt = performance.now();
        view.showSoon();
      },
      onState(state) {
        if (state === "reconnecting") turn.state = state;
        else turn.state = turn.content || turn.reasoning ? "writing" : "waiting";
        view.showSoon();
      },
    });
    turn.state = isWhole ? "done" : "stopped";
    if (isWhole) turn.timings = timingsOf(job, turn.tokens);
  } catch (error) {
    Object.assign(turn, { state: "failed", error: error.message });
  }
  delete turn.request;
  current = null;
  view.show();
  refresh();
  save();
}

function take(turn, { choices, usage }, worker = turn.worker) {
  if (turn.worker && worker !== turn.worker) turn.handovers.push({ at: turn.content.length, worker });
  turn.worker = worker;
  turn.content += choices[0]?.delta.content ?? "";
  turn.reasoning += choices[0]?.delta.reasoning_content ?? "";
  turn.finishReason = choices[0]?.finish_reason ?? turn.finishReason;
  turn.tokens = usage?.completion_tokens ?? turn.tokens;
  turn.isStalled = false;
  if (turn.content || turn.reasoning) turn.state = "writing";
}

async function attach(file) {
  setText(byId("composer-error"), "");
  try {
    attached = file ? { name: file.name, url: await pictureOf(file) } : null;
    if (attached) byId("attached").querySelector("img").src = attached.url;
    setText(byId("attached").querySelector("span"), attached?.name ?? "");
  } catch (error) {
    setText(byId("composer-error"), error.message);
  }
  image.value = "";
  refresh();
}

function showSettings(isShown) {
  settings.hidden = !isShown;
  byId("toggle-settings").ariaExpanded = isShown;
}

byId("composer").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (current) return current.stopping.abort();
  await attaching;
  const picture = byId("attached").hidden ? null : attached;
  if (!(message.value.trim() || picture) || !ask({ text: message.value, picture })) return;
  message.value = "";
  attach(null);
});

message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!current) message.form.requestSubmit();
});

image.addEventListener("change", () => (attaching = attach(image.files[0])));
byId("detach").addEventListener("click", () => attach(null));
byId("toggle-settings").addEventListener("click", () => showSettings(settings.hidden));
settings.addEventListener("input", () => remember("settings", valuesOf(settings)));
settings.addEventListener("reset", () => remember("settings", {}));
settings.addEventListener("submit", (event) => event.preventDefault());

byId("clear").addEventListener("click", () => {
  current?.stopping.abort();
  turns.clear();
  list.replaceChildren();
  save();
});

// The log follows whatever makes it longer, a picture that has loaded too, unless its reader has scrolled back.
let lastTop = 0;
log.addEventListener("scroll", () => {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
  isFollowing = isAtEnd || (isFollowing && log.scrollTop >= lastTop);
  lastTop = log.scrollTop;
});
const growth = new ResizeObserver(() => isFollowing && log.scrollTo(0, log.scrollHeight));
for (const node of [log, list]) growth.observe(node);

// A reply's text and its last event's id are stored together, so any stored state is a right one to resume from.
addEventListener("pagehide", save);
addEventListener("signout", () => {
  current?.stopping.abort();
  turns.clear();
});

fill(settings, recall("settings") ?? {});
for (const turn of recall("chat") ?? []) add(turn);
const unfinished = [...turns.keys()].find(isUnderWay);
if (unfinished) answer(unfinished);
