// Models, their workers, and dead jobs.

import { call } from "./api.js";
import { ask, byId, element, liveList, setText } from "./dom.js";

export const showModels = liveList(byId("models"), (model) => {
  const queue = element("p", "faint");
  const workers = element("ul", "rows");
  workers.dataset.empty = "No worker is running.";
  const showWorkers = liveList(workers, workerRow);
  return {
    node: element("article", "card model", element("div", "bar", element("h3", "", model.id), queue), workers),
    update({ running, waiting, oldest_wait, workers }) {
      const wait = waiting ? `, the oldest for ${Math.round(oldest_wait)} s` : "";
      setText(queue, `${running} running · ${waiting} waiting${wait}`);
      showWorkers(workers);
    },
  };
});

export const showDeadJobs = liveList(byId("dead"), (job) => {
  const about = `${job.model} · ${new Date(job.time * 1000).toLocaleString()} · last on ${job.worker}`;
  return { node: element("li", "", element("code", "", job.id), element("p", "", job.cause), element("p", "faint", about)) };
});

function workerRow({ id }) {
  const [state, detail, refusal] = [element("span", "pill"), element("p", "faint"), element("p", "error")];
  const [load, meter, drain] = [element("span"), element("progress"), element("button", "quiet", "Drain")];
  refusal.role = "alert";
  meter.ariaLabel = "Places in use";
  drain.ariaLabel = `Drain ${id}`;
  drain.addEventListener("click", async () => {
    setText(byId("drain-worker"), id);
    setText(refusal, "");
    if ((await ask(byId("drain-dialog"))) !== "drain") return;
    const path = `v1/fleet/workers/${encodeURIComponent(id)}/drain`;
    await call(path, { method: "POST" }).catch((error) => setText(refusal, error.message));
  });
  const about = element("div", "about", element("code", "", id), detail, refusal);
  return {
    node: element("li", "worker", state, about, element("div", "faint", load, meter), drain),
    update(worker) {
      state.dataset.state = worker.state;
      setText(state, worker.state);
      setText(detail, worker.error ?? worker.progress ?? describe(worker));
      setText(load, worker.capacity ? `${worker.running} of ${worker.capacity} in use` : "");
      meter.hidden = !worker.capacity;
      meter.value = worker.running / (worker.capacity || 1);
      drain.disabled = ["draining", "failed"].includes(worker.state);
    },
  };
}

function describe(worker) {
  const cache = worker.kv_pages && `cache ${Math.round((100 * worker.kv_pages_used) / worker.kv_pages)}%`;
  const facts = [worker.device, worker.dtype, worker.path, cache, `${worker.served} served`, worker.fallback];
  return facts.filter(Boolean).join(" · ");
}
