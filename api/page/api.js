// Calls to the gateway that served the page.

const KEY = "baton-key";

export const currentKey = () => sessionStorage.getItem(KEY) ?? "";
export const keyHeader = (key = currentKey()) => (key ? { authorization: `Bearer ${key}` } : {});
export const useKey = (key) => sessionStorage.setItem(KEY, key);

// `status` is unset if no answer came, and `code` if the answer was not Baton's, as when a proxy gives it.
export class ApiError extends Error {
  constructor(message, { status, code } = {}) {
    super(message);
    Object.assign(this, { status, code });
  }
}

export async function call(path, { key, json, ...options } = {}) {
  const headers = { ...options.headers, ...keyHeader(key) };
  if (json) headers["content-type"] = "application/json";
  const body = json ? JSON.stringify(json) : options.body;
  const response = await fetch(path, { ...options, headers, body, cache: "no-store" }).catch(() => {
    throw new ApiError("The gateway does not answer.");
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  // On Ollama's routes, an error is only its text.
  const message = error?.message ?? error ?? `The gateway answered with status ${response.status}.`;
  throw new ApiError(message, { status: response.status, code: error?.code });
}

export async function read(path, options = {}) {
  return (await call(path, options)).json();
}

// The header keeps a call that is made every second out of the gateway's log.
export const poll = (path) => read(path, { headers: { "x-baton-poll": "1" }, signal: AbortSignal.timeout(5000) });
