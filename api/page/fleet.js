// Each model's queue and workers, and dead jobs.

import { call } from "./api.js";
import { confirmed } from "./dialogs.js";
import { button, byId, element, liveList, setText, showPill } from "./dom.js";
import { facts, moment } from "./format.js";

export const showWorkers = liveList(byId("workers"), (model) => {
  const queue = element("p", "faint");
  const rows = element("ul", "rows");
  rows.dataset.empty = "No worker is running.";
  const showRows = liveList(rows, workerRow);
  return {
    node: element("article", "card model", element("div", "bar", element("h3", "", model.id), queue), rows),
    update({ running, waiting, oldest_wait, workers }) {
      const wait = waiting ? `, the oldest for ${Math.round(oldest_wait)} s` : "";
      setText(queue, `${running} running · ${waiting} waiting${wait}`);
      showRows(workers);
    },
  };
});

export const showDeadJobs = liveList(byId("dead"), (job) => {
  const about = facts(job.model, moment(job.time), `last on ${job.worker}`);
  return { node: element("li", "", element("code", "", job.id), element("p", "", job.cause), element("p", "faint", about)) };
});

function workerRow({ id }) {
  const [state, detail, meter] = [element("span", "pill"), element("p", "faint"), element("progress")];
  const question = { title: "Drain this worker?", text: `${id} hands its replies to another worker, and exits.`, verb: "Drain" };
  const path = `v1/fleet/workers/${encodeURIComponent(id)}/drain`;
  const drain = button("Drain", () => confirmed(question, () => call(path, { method: "POST" })), "quiet small");
  drain.ariaLabel = `Drain ${id}`;
  meter.ariaLabel = "Places in use";
  return {
    node: element("li", "worker", element("div", "bar", state, element("code", "grow", id), drain), detail, meter),
    update(worker) {
      showPill(state, worker.state);
      setText(detail, worker.error ?? worker.progress ?? describe(worker));
      meter.hidden = !worker.capacity;
      meter.value = worker.running / (worker.capacity || 1);
      drain.hidden = !worker.pid; // Only an admin is told that, and only an admin may drain.
      drain.disabled = ["draining", "failed"].includes(worker.state);
    },
  };
}

function describe(worker) {
  return facts(
    worker.capacity && `${worker.running} of ${worker.capacity} in use`,
    worker.device,
    worker.dtype,
    worker.path,
    worker.kv_pages && `cache ${Math.round((100 * worker.kv_pages_used) / worker.kv_pages)}%`,
    `${worker.served} served`,
    worker.fallback,
  );
}
