// The API key. The page at / keeps it in the same place, so one that is entered there holds here too.

const KEY = "baton-key";

export const storedKey = () => sessionStorage.getItem(KEY) ?? "";

export const storeKey = (key) => (key ? sessionStorage.setItem(KEY, key) : sessionStorage.removeItem(KEY));

export const keyHeader = () => (storedKey() ? { authorization: `Bearer ${storedKey()}` } : {});

// The document with this caller's models in its examples; or else the one for anyone, and why.
export async function readDocument() {
  if (/[^ -~]/.test(storedKey())) return forAnyone("This is no API key: it has a character that no key has.");
  const response = await fetch("openapi.json", { headers: keyHeader() });
  const body = await response.json();
  if (response.ok) return { api: body };
  if (response.status !== 401) return forAnyone(body.error.message);
  return forAnyone(storedKey() ? `This key was refused. ${body.error.message}` : "Enter a key to send requests.");
}

async function forAnyone(problem) {
  return { api: await (await fetch("docs/openapi.json")).json(), problem };
}
