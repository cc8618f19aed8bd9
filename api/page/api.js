// Calls to the gateway that served the page.

const KEY = "baton-key";

export const useKey = (key) => sessionStorage.setItem(KEY, key.trim());

export async function call(path, options = {}) {
  const key = sessionStorage.getItem(KEY);
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The gateway does not answer.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const message = body.error?.message ?? `The gateway answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

// The header keeps a call that is made every second out of the gateway's log.
export async function poll(path) {
  return (await call(path, { headers: { "x-baton-poll": "1" }, signal: AbortSignal.timeout(10_000) })).json();
}

export async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    yield* lines;
  }
}
