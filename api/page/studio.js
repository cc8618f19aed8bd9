// What speaking, transcribing and drawing share: a form whose request runs as one job, with its state and a Cancel.

import { setText } from "./dom.js";
import { timingsOf } from "./format.js";
import { follow, newJob } from "./jobs.js";
import { describeWait, Picker } from "./picker.js";
import { recall, remember } from "./storage.js";

// `requestFor(model)` gives the `path`, and `json` or `body`. `begin(request)` clears the last result, and gives the
// function that takes each event; that one is given `report`, to say how far the job has got.
export function studio(pane, task, { requestFor, begin, onModel }) {
  const [form, submit, cancel, status, error, meter] = ["form", ".start", ".cancel", ".status", ".error", "progress"].map(
    (part) => pane.querySelector(part),
  );
  const picker = new Picker(pane, task, () => {
    onModel?.(picker.model);
    refresh();
  });
  let current = null;

  function refresh() {
    submit.disabled = !picker.model;
    submit.ariaDisabled = pane.ariaBusy = Boolean(current);
    cancel.hidden = meter.hidden = !current;
    if (!current) return;
    const lost = current.isLost && "The connection was lost. It goes on when the gateway is back…";
    setText(status, lost || current.progress || describeWait(current.model));
  }

  function report(text, share) {
    current.progress = text;
    if (share !== undefined) meter.value = share;
    refresh();
  }

  async function run(job, model, { json, body }) {
    const stopping = new AbortController();
    const take = begin(json);
    current = { model, stopping };
    meter.removeAttribute("value");
    refresh();
    // After a reload the job is read again from its start. A file cannot be stored for that.
    remember(task, json ? { job: { ...job, attempts: 1 }, model, json } : null);
    try {
      const isWhole = await follow(job, { json, body }, {
        signal: stopping.signal,
        onEvent: (event) => take(event, report),
        onState(state) {
          current.isLost = state === "reconnecting";
          refresh();
        },
      });
      setText(status, isWhole ? `Done. ${timingsOf(job)}` : "Cancelled.");
    } catch (failure) {
      setText(status, "");
      setText(error, failure.message);
    }
    remember(task, null);
    current = null;
    if (document.activeElement === cancel) submit.focus();
    refresh();
  }

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (!picker.model) return;
    const model = picker.model.id;
    setText(error, "");
    picker.keep();
    try {
      const { path, ...request } = await requestFor(model);
      if (!current) run(newJob(path), model, request);
    } catch (failure) {
      setText(error, failure.message);
    }
  });
  cancel.addEventListener("click", () => current?.stopping.abort());
  addEventListener("signout", () => current?.stopping.abort());

  const unfinished = recall(task);
  if (unfinished) run(unfinished.job, unfinished.model, unfinished);
}
