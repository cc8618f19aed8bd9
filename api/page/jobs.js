// A streamed request that survives its connection, its gateway and a reload, and gives each event once.

import { ApiError, call, currentKey } from "./api.js";

const RETRY_MS = 500;
const LONGEST_RETRY_MS = 2000;
// Three of the gateway's keep-alives.
const SILENCE_MS = 45_000;
// By then a job that nobody reads has lapsed, under the default --resume-grace.
const CANCEL_FOR_MS = 90_000;

// Plain data, so that it can be stored. A job belongs to the API key that made it, so it keeps that key.
export function newJob(path) {
  return { path, key: currentKey(), idempotencyKey: crypto.getRandomValues(new Uint32Array(4)).join("-"), attempts: 0 };
}

// Resolves to true when the reply is whole, or to false at once when `signal` stops it. Rejects if the request fails.
//   request:  `json` or `body`. It must be the same each time that the job is followed.
//   onEvent:  gets each event and its worker. It returns true for the last, where a stream has no [DONE].
//   onState:  gets "connected" or "reconnecting".
export function follow(job, request, { signal, onEvent, onState }) {
  const stopped = new Promise((resolve) => signal.addEventListener("abort", () => resolve(false)));
  return Promise.race([stopped, keepReading(job, request, { signal, onEvent, onState })]);
}

async function keepReading(job, request, listener) {
  const { signal, onState } = listener;
  let opening;
  signal.addEventListener("abort", () => cancel(job, opening)); // Hanging up does not stop such a job.
  for (let wait = RETRY_MS; !signal.aborted; wait = Math.min(2 * wait, LONGEST_RETRY_MS)) {
    const connection = new AbortController();
    try {
      const response = await (opening = open(job, request, connection.signal));
      if (signal.aborted) break;
      wait = RETRY_MS;
      onState("connected");
      if (await readEvents(job, linesOf(response, connection), listener)) return true;
    } catch (error) {
      if (!isPassing(error)) throw error;
    } finally {
      connection.abort();
    }
    if (!signal.aborted) onState("reconnecting");
    await sleep(wait);
  }
  return false;
}

function open(job, request, signal) {
  job.attempts += 1;
  const headers = { "idempotency-key": job.idempotencyKey, prefer: "mark-workers, timings" };
  if (job.lastEventId) headers["last-event-id"] = job.lastEventId;
  return call(job.path, { ...request, method: "POST", key: job.key, headers, signal });
}

// An event counts only once its blank line has come, so one that was cut off is asked for again.
async function readEvents(job, lines, { signal, onEvent }) {
  let id, data, worker;
  let isWhole = false;
  for await (const line of lines) {
    if (signal.aborted) break;
    if (line.startsWith("id: ")) id = line.slice("id: ".length);
    else if (line.startsWith("data: ")) data = line.slice("data: ".length);
    else if (line.startsWith(": worker ")) worker = line.slice(": worker ".length);
    else if (line.startsWith(": timings ")) job.timings = JSON.parse(line.slice(": timings ".length));
    else if (!line && data) {
      if (data === "[DONE]") return true;
      const event = JSON.parse(data);
      if (event.error) throw new ApiError(event.error.message, { status: 200, code: event.error.code });
      job.lastEventId = id ?? job.lastEventId;
      isWhole = onEvent(event, worker); // The timings may still follow.
      id = data = undefined;
    }
  }
  return isWhole;
}

// Ends when the connection does, however that happens.
async function* linesOf(response, connection) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const silence = setTimeout(() => connection.abort(), SILENCE_MS);
    const { value } = await reader.read().catch(() => ({}));
    clearTimeout(silence);
    if (value === undefined) return;
    const lines = value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    yield* lines;
  }
}

// A stop may overtake its request, so "no such job" is believed only once `opening` has settled.
async function cancel({ key, idempotencyKey }, opening) {
  let hasSettled = false;
  Promise.allSettled([opening]).then(() => (hasSettled = true));
  const headers = { "idempotency-key": idempotencyKey };
  for (const deadline = Date.now() + CANCEL_FOR_MS; Date.now() < deadline; await sleep(RETRY_MS)) {
    const mayOvertake = !hasSettled;
    try {
      return await call("v1/jobs", { method: "DELETE", key, headers, keepalive: true });
    } catch (error) {
      if (!isPassing(error) && !(mayOvertake && error.status === 404)) return;
    }
  }
}

// The job may be alive and well: it is the way to it that has failed.
function isPassing(error) {
  if (!(error instanceof ApiError)) return false;
  if (error.code) return ["shutting_down", "redis_unavailable"].includes(error.code);
  return [undefined, 502, 503, 504].includes(error.status);
}

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
