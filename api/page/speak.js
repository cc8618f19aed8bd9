// Text, read aloud.

import { read } from "./api.js";
import { byId, valuesOf } from "./dom.js";
import { count } from "./format.js";
import { studio } from "./studio.js";

const [pane, voices, result, player, download] = ["speak-pane", "voice", "speech", "player", "save-speech"].map(byId);
let listedFor;

// A model's voices are known once it has been loaded, which is when it gets a task.
async function listVoices(model) {
  const id = model?.task ? model.id : null;
  if (id === listedFor) return;
  listedFor = id;
  voices.length = 1;
  if (!id) return;
  try {
    const { data } = await read(`v1/audio/voices?${new URLSearchParams({ model: id })}`);
    if (id === listedFor) for (const voice of data) voices.add(new Option(voice.id));
  } catch {
    listedFor = undefined; // The next refresh asks again.
  }
}

function begin() {
  const pieces = [];
  let bytes = 0;
  result.hidden = true;
  player.pause();
  return (event, report) => {
    if (event.type === "speech.audio.done") {
      URL.revokeObjectURL(player.src);
      player.src = download.href = URL.createObjectURL(new Blob(pieces, { type: "audio/mpeg" }));
      result.hidden = false;
      player.play().catch(() => {}); // A browser may want a click first, and the player is there for that.
      return true;
    }
    pieces.push(Uint8Array.from(atob(event.audio), (char) => char.charCodeAt(0)));
    bytes += pieces.at(-1).length;
    report(`Speaking: ${count(bytes / 1000)} kB so far…`);
    return false;
  };
}

studio(pane, "speak", {
  requestFor: (model) => ({ path: "v1/audio/speech", json: { ...valuesOf(pane), model, stream_format: "sse" } }),
  begin,
  onModel: listVoices,
});
