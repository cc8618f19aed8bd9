// A chat with any served model, which marks where a reply changed workers.

import { call, linesOf } from "./api.js";
import { byId, element, liveList, setText } from "./dom.js";

const [chat, picker, message, image, send] = ["chat", "model", "message", "image", "send"].map(byId);
const showOptions = liveList(picker, ({ id }) => ({ node: new Option(id, id) }));
let offered = [];
let history = [];
// Set while a reply is under way.
let stop = null;

export function offerModels(models) {
  offered = models.filter((model) => [null, "generate"].includes(model.task));
  showOptions(offered);
  fitControls();
}

function fitControls() {
  image.hidden = offered.find((model) => model.id === picker.value)?.vision === false;
  send.disabled = !offered.length && !stop;
  setText(send, stop ? "Stop" : "Send");
}

async function converse(text, file) {
  const stopping = new AbortController();
  stop = () => stopping.abort();
  fitControls();
  const url = file && (await asDataUrl(file));
  const parts = [{ type: "image_url", image_url: { url } }, { type: "text", text }];
  const [earlier, question] = [history, { role: "user", content: url ? parts : text }];
  const [picture, turn] = [url ? [Object.assign(new Image(), { src: url, alt: file.name })] : [], element("div", "turn")];
  add(chat, element("div", "turn user", ...picture, text), turn);
  turn.ariaBusy = true;
  const answer = { role: "assistant", content: "" };
  const stopped = new Promise((resolve) => stopping.signal.addEventListener("abort", resolve));
  await Promise.race([stream([...earlier, question], answer, turn, stopping.signal), stopped]).catch((error) => {
    add(turn, element("p", "error", error.message));
  });
  if (answer.content) earlier.push(question, answer);
  turn.ariaBusy = false;
  stop = null;
  fitControls();
}

async function stream(messages, answer, turn, signal) {
  const response = await call("v1/chat/completions", {
    method: "POST",
    // Only a stream that can be resumed says which worker wrote what.
    headers: {
      "content-type": "application/json",
      "idempotency-key": crypto.getRandomValues(new Uint32Array(4)).join("-"),
      prefer: "mark-workers",
    },
    body: JSON.stringify({ model: picker.value, messages, stream: true }),
  });
  // Such a job outlives its connection, so hanging up would not stop it.
  const cancel = () => call(`v1/jobs/${response.headers.get("x-request-id")}`, { method: "DELETE" }).catch(() => {});
  if (signal.aborted) return cancel();
  signal.addEventListener("abort", cancel);
  let worker;
  for await (const line of linesOf(response)) {
    if (signal.aborted || line === "data: [DONE]") return;
    if (line.startsWith(": worker ")) {
      const next = line.slice(": worker ".length);
      if (worker && next !== worker) add(turn, element("mark", "handover", `taken over by ${next}`));
      worker = next;
    } else if (line.startsWith("data: ")) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      const { content, reasoning_content: reasoning } = event.choices[0]?.delta ?? {};
      if (reasoning) add(turn, element("span", "faint", reasoning));
      if (content) add(turn, content);
      answer.content += content ?? "";
    }
  }
  throw new Error("The connection was lost.");
}

// The chat follows what is added, unless its reader has scrolled back.
function add(parent, ...children) {
  const isAtEnd = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 40;
  parent.append(...children);
  if (isAtEnd) chat.scrollTop = chat.scrollHeight;
}

// A file that cannot be read gives null.
function asDataUrl(file) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.addEventListener("loadend", () => resolve(reader.result));
    reader.readAsDataURL(file);
  });
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const file = image.hidden ? undefined : image.files[0];
  if (stop) return stop();
  if (!picker.value || !(message.value.trim() || file)) return;
  converse(message.value, file);
  event.target.reset();
});

message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!stop) message.form.requestSubmit();
});

byId("clear").addEventListener("click", () => {
  stop?.();
  history = [];
  chat.replaceChildren();
});

picker.addEventListener("change", fitControls);
