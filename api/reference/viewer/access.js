// Reads the document with the API key that the page at / has.

import { currentKey, keyHeader } from "../page/api.js";

// The document with this caller's models in its examples; or else the one for anyone, and why.
export async function readDocument() {
  if (/[^ -~]/.test(currentKey())) return forAnyone("This is no API key: it has a character that no key has.");
  const response = await fetch("openapi.json", { headers: keyHeader() });
  const body = await response.json();
  if (response.ok) return { api: body };
  if (response.status !== 401) return forAnyone(body.error.message);
  return forAnyone(currentKey() ? `This key was refused. ${body.error.message}` : "Enter a key to send requests.");
}

async function forAnyone(problem) {
  return { api: await (await fetch("docs/openapi.json")).json(), problem };
}
