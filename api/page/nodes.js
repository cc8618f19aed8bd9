// For an admin: the machines that start workers, and what is wrong with any model file.

import { byId, element, liveList, setText } from "./dom.js";
import { counted, facts, gibibytes } from "./format.js";

const showRows = liveList(byId("nodes"), ({ id, host }) => {
  const [about, memory, meter] = [element("p", "faint"), element("p", "faint"), element("progress")];
  meter.ariaLabel = `Memory in use on ${host}`;
  const name = element("div", "bar", element("h3", "", host), element("code", "faint", id));
  return {
    node: element("li", "entry", element("div", "grow", name, about), element("div", "memory", memory, meter)),
    update(node) {
      const models = Object.entries(node.models).map(([model, { workers, lacks_room: lacksRoom }]) =>
        workers ? `${model}: ${counted(workers, "worker")}` : lacksRoom && `${model}: no room`);
      setText(about, facts(...models) || "No model is loaded.");
      setText(memory, `Memory: ${gibibytes(node.memory_used)} of ${gibibytes(node.memory)} GiB`);
      meter.value = node.memory_used / (node.memory || 1);
    },
  };
});

const showProblems = liveList(byId("file-problems"), ({ id }) => ({ node: element("li", "error", id) }));

let latest = [];

// The hosts that were given the model on their command line, and so keep it loaded whatever its definition says.
export const hostsKeeping = (name) => latest.filter(({ models }) => models[name]?.kept > models[name]?.replicas).map(({ host }) => host);

export function showNodes({ nodes, folders }) {
  latest = nodes;
  showRows(nodes);
  showProblems(folders.flatMap(({ problems, warnings }) => [...problems, ...warnings]).map((id) => ({ id })));
}
