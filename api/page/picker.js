// The choice of a model for one task, and what can be said of that model's state.

import { liveList, setText } from "./dom.js";
import { recall, remember } from "./storage.js";

// Best first, with what is put after the model's name.
const STATES = { ready: "", unknown: "", loading: " (loading)", stopped: " (no worker)", failed: " (failed)" };
const pickers = [];
let queues = new Map();

export function offerModels(served, fleet) {
  queues = new Map(fleet.models.map((model) => [model.id, model]));
  for (const { id, parent } of served) if (queues.has(parent)) queues.set(id, queues.get(parent));
  for (const picker of pickers) picker.offer(served);
}

// A model that has never started has no queue yet.
function stateOf(id) {
  const workers = queues.get(id)?.workers;
  if (!workers) return "unknown";
  return ["ready", "loading", "failed"].find((state) => workers.some((worker) => worker.state === state)) ?? "stopped";
}

// Why a request for this model would have to wait, if that is known.
function obstacleFor(id) {
  const state = stateOf(id);
  const worker = queues.get(id)?.workers.find((one) => one.state === state);
  if (state === "loading") return `The model is loading${worker.progress ? `: ${worker.progress}` : "."}`;
  if (state === "failed") return `The model failed to start. ${worker.error ?? ""}`;
  return state === "stopped" ? "The model has no worker. A request waits for one to start." : "";
}

export const describeWait = (id) => obstacleFor(id) || "Waiting for the model…";

export class Picker {
  #select;
  #note;
  #task;
  #onChange;
  #showOptions;
  #models = [];

  // `onChange` is called at each refresh too, since a model's state may have changed.
  constructor(pane, task, onChange) {
    [this.#select, this.#note] = [pane.querySelector(".picker"), pane.querySelector(".model-note")];
    [this.#task, this.#onChange] = [task, onChange];
    this.#showOptions = liveList(this.#select, ({ id }) => {
      const node = new Option("", id);
      return { node, update: ({ label }) => setText(node, label) };
    });
    this.#select.addEventListener("change", () => {
      this.keep();
      this.#describe();
    });
    pickers.push(this);
  }

  get model() {
    return this.#models.find(({ id }) => id === this.#select.value);
  }

  // Until a model has been chosen or used, the picker follows whichever is best.
  keep() {
    remember(`model-${this.#task}`, this.#select.value);
  }

  offer(served) {
    // A model's task is null until it has been loaded once.
    const models = (this.#models = served.filter(({ task }) => task === this.#task || task === null));
    const shortNames = models.map(({ id }) => id.split("/").at(-1));
    this.#showOptions(models.map(({ id }, index) => {
      const isUnique = shortNames.indexOf(shortNames[index]) === shortNames.lastIndexOf(shortNames[index]);
      return { id, label: (isUnique ? shortNames[index] : id) + STATES[stateOf(id)] };
    }));
    const order = Object.keys(STATES);
    const rank = ({ id, task, parent }) =>
      (stateOf(id) === "failed" ? 100 : 0) + (task ? 0 : 10) + order.indexOf(stateOf(id)) + (parent ? 0.5 : 0);
    const kept = recall(`model-${this.#task}`);
    const chosen = models.find(({ id }) => id === kept) ?? models.toSorted((a, b) => rank(a) - rank(b))[0];
    if (chosen && this.#select.value !== chosen.id) this.#select.value = chosen.id;
    this.#select.disabled = !chosen;
    this.#describe();
  }

  #describe() {
    const { model } = this;
    const unproven = model?.task === null ? "This model has not been loaded yet, so it may be for another task." : "";
    setText(this.#note, model ? obstacleFor(model.id) || unproven : this.#note.dataset.none);
    this.#select.title = model?.id ?? "";
    this.#onChange();
  }
}
