// A recording, from a file or the microphone, written down.

import { byId, copyButton, setText, valuesOf } from "./dom.js";
import { studio } from "./studio.js";

const [pane, recording, record, result, transcript] = ["transcribe-pane", "recording", "record", "heard", "transcript"].map(byId);
let recorder = null;

function requestFor(model) {
  const { translate, ...fields } = valuesOf(pane);
  const body = new FormData();
  for (const [name, value] of Object.entries({ ...fields, model, stream: true })) body.set(name, value);
  body.set("file", recording.files[0]);
  return { path: `v1/audio/${translate ? "translations" : "transcriptions"}`, body };
}

function begin() {
  result.hidden = true;
  transcript.replaceChildren();
  return (event, report) => {
    result.hidden = false;
    if (event.type === "transcript.text.done") setText(transcript, event.text);
    else transcript.append(event.delta);
    report("Transcribing…");
    return false;
  };
}

async function startRecording() {
  const microphone = await navigator.mediaDevices.getUserMedia({ audio: true });
  recorder = new MediaRecorder(microphone);
  recorder.addEventListener("dataavailable", ({ data }) => {
    for (const track of microphone.getTracks()) track.stop();
    const chosen = new DataTransfer();
    chosen.items.add(new File([data], "recording", { type: data.type }));
    recording.files = chosen.files;
    recorder = null;
    setText(record, "Record");
  });
  recorder.start();
  setText(record, "Stop recording");
}

// A browser offers the microphone only over HTTPS, or on this machine.
record.hidden = !navigator.mediaDevices;
record.addEventListener("click", async () => {
  if (recorder) return recorder.stop();
  if (record.ariaDisabled) return;
  record.ariaDisabled = true;
  await startRecording().catch((error) => setText(pane.querySelector(".error"), `The microphone cannot be used: ${error.message}`));
  record.ariaDisabled = null;
});

result.append(copyButton("Copy the transcript", () => transcript.textContent));
studio(pane, "transcribe", { requestFor, begin });
