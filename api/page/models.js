// For an admin: the models, with their downloads and failures, and the means to add, load and remove them.

import { adminLoader } from "./access.js";
import { call, poll } from "./api.js";
import { confirmed, submitted } from "./dialogs.js";
import { button, byId, element, fill, liveList, setText, showPill, valuesOf } from "./dom.js";
import { counted, facts, size } from "./format.js";
import { hostsKeeping } from "./nodes.js";

const dialog = byId("model-dialog");
const showRows = liveList(byId("definitions"), modelRow);
const pathOf = (name) => `v1/admin/models/${encodeURIComponent(name)}`;
const change = (name, json) => call(pathOf(name), { method: "PATCH", json });
const isLoaded = (model) => model.replicas > 0 || model.ready_workers > 0;

export const loadModels = adminLoader(byId("models-view"), () => poll("v1/admin/models"), (models) => {
  showRows(models.map((model) => ({ ...model, id: model.name })));
});

function modelRow(model) {
  const { name } = model;
  const [state, about, progress] = [element("span", "pill"), element("p", "faint"), element("p", "faint")];
  const [meter, cause, refusal] = [element("progress"), element("p", "error cause"), element("p", "error")];
  meter.ariaLabel = `Progress of ${name}`;
  refusal.role = "alert";

  async function act(action) {
    setText(refusal, "");
    await action.catch((error) => setText(refusal, error.message));
    loadModels();
  }

  const load = button("", () => act(isLoaded(model) ? unload(model) : change(name, { replicas: 1 })), "quiet small");
  // Nodes try a definition afresh whenever it is written.
  const retry = button("Try again", () => act(change(name, {})), "quiet small");
  const edit = button("Edit", () => editModel(model), "quiet small");
  const remove = button("Remove", () => removeModel(name), "quiet small danger");
  const details = element("div", "grow", element("div", "bar", element("h3", "", name), state), about, progress, meter, cause, refusal);
  return {
    node: element("li", "entry", details, element("div", "bar", retry, load, edit, remove)),
    update(latest) {
      model = latest;
      const isMoving = ["downloading", "loading", "changing"].includes(model.state);
      const hasSize = model.state === "downloading" && model.total > 0;
      showPill(state, model.state);
      setText(about, describe(model));
      setText(progress, hasSize ? `${size(model.completed)} of ${size(model.total)}` : (model.progress ?? ""));
      setText(cause, model.error ?? "");
      meter.hidden = !isMoving;
      if (hasSize) meter.value = model.completed / model.total;
      else meter.removeAttribute("value");
      setText(load, isLoaded(model) ? "Unload" : "Load");
      edit.hidden = !model.source;
      load.hidden = edit.hidden || (!model.replicas && hostsKeeping(name).length > 0);
      retry.hidden = !(model.source && model.state === "failed");
      for (const action of [retry, load, edit, remove]) action.ariaLabel = `${action.textContent} ${name}`;
    },
  };
}

// A model's last worker would stay until --idle-timeout. Ollama's way to unload has it stop as soon as it is idle.
async function unload({ name, replicas, ready_workers: ready }) {
  if (replicas) await change(name, { replicas: 0 });
  if (ready) await call("api/generate", { method: "POST", json: { model: name, keep_alive: 0 } });
}

function describe({ name, source, file, aliases, replicas, ready_workers: ready, worker }) {
  const hosts = hostsKeeping(name).join(", ");
  return facts(
    source ?? "Its workers were started by hand",
    worker.quantize,
    `${counted(ready, "worker")} ready`,
    source && (replicas ? `${replicas} to keep loaded` : !hosts && "starts on request"),
    hosts && `kept loaded by the command line on ${hosts}`,
    aliases.length && `also ${aliases.join(", ")}`,
    file && `defined by ${file}`,
  );
}

function openDialog(title, verb, values, action) {
  setText(byId("model-title"), title);
  setText(byId("save-model"), verb);
  fill(dialog, values);
  byId("model-name").readOnly = Boolean(values.name);
  return submitted(dialog, action).then(loadModels);
}

function definitionIn(form, blank) {
  const { name, source, replicas, aliases, quantize, max_model_len } = valuesOf(form, blank);
  if (!source) throw new Error("A model needs a source.");
  return { name, source, replicas: replicas ?? 0, aliases: aliases?.match(/[^\s,]+/g) ?? [], worker: { quantize, max_model_len } };
}

function addModel() {
  openDialog("Add a model", "Add", { replicas: 1 }, async (form) => {
    const json = definitionIn(form);
    json.name ??= json.source.split("/").findLast(Boolean)?.replace(/[^\w.-]+/g, "-");
    // The gateway would never see such a name, since a browser takes it for a step in the path.
    if (/^\.\.?$/.test(json.name)) throw new Error("A name must start with a letter or a digit.");
    // PUT would replace a model of that name without a word.
    const { data } = await poll("v1/admin/models");
    if (data.some(({ name }) => name === json.name)) throw new Error(`There is a model named ${json.name} already.`);
    await call(pathOf(json.name), { method: "PUT", json });
  });
}

function editModel(model) {
  const values = { ...model.worker, ...model, aliases: model.aliases.join(", ") };
  openDialog(`Edit ${model.name}`, "Save", values, (form) => change(model.name, definitionIn(form, null)));
}

async function removeModel(name) {
  const text = "Requests for it are refused at once. Replies that have begun are finished, and its files stay on disk.";
  await confirmed({ title: `Remove ${name}?`, text, verb: "Remove" }, () => call(pathOf(name), { method: "DELETE" }));
  loadModels();
}

byId("add-model").addEventListener("click", addModel);
