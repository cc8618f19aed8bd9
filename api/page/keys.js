// For an admin: the API keys, and the means to make, change, rotate and revoke them.

import { adminLoader } from "./access.js";
import { call, read } from "./api.js";
import { confirmed, submitted } from "./dialogs.js";
import { button, byId, copyButton, element, fill, liveList, setText, showPill, valuesOf } from "./dom.js";
import { count, facts, moment } from "./format.js";

const PATH = "v1/admin/keys";
const [dialog, secretDialog, secret] = ["limits-dialog", "secret-dialog", "secret"].map(byId);

export const loadKeys = adminLoader(byId("keys-view"), () => read(PATH), liveList(byId("key-list"), keyRow));

function keyRow(key) {
  const [name, role, about] = [element("h3"), element("span", "pill"), element("p", "faint")];
  const actions = [
    button("Edit", () => editKey(key), "quiet small"),
    button("Rotate", () => rotateKey(key), "quiet small"),
    button("Revoke", () => revokeKey(key), "quiet small danger"),
  ];
  const details = element("div", "grow", element("div", "bar", name, element("code", "faint", key.id), role), about);
  return {
    node: element("li", "entry", details, element("div", "bar", ...actions)),
    update(latest) {
      key = latest;
      const hasExpired = key.expires_at * 1000 < Date.now();
      setText(name, key.name);
      showPill(role, hasExpired ? "failed" : "admin", hasExpired ? "expired" : "admin");
      role.hidden = !(hasExpired || key.is_admin);
      setText(about, describe(key));
      for (const action of actions) action.ariaLabel = `${action.textContent} ${key.name}`;
    },
  };
}

function describe(key) {
  return facts(
    key.models ? key.models.join(", ") || "No model" : "All models",
    key.requests_per_minute && `${count(key.requests_per_minute)} requests a minute`,
    key.tokens_per_minute && `${count(key.tokens_per_minute)} tokens a minute`,
    key.concurrency && `${count(key.concurrency)} at once`,
    key.tokens_per_day && `${count(key.spent.day)} of ${count(key.tokens_per_day)} tokens today`,
    key.tokens_per_month && `${count(key.spent.month)} of ${count(key.tokens_per_month)} tokens this month`,
    key.priority && `priority ${key.priority}`,
    key.expires_at && `expires ${moment(key.expires_at)}`,
    key.overlap_ends_at && `its old secret works until ${moment(key.overlap_ends_at)}`,
  );
}

// Only what was changed is sent, so that a field which the form cannot show, such as a list of no models, stays.
async function openDialog(title, verb, values, path, method) {
  setText(byId("limits-title"), title);
  setText(byId("save-key"), verb);
  fill(dialog, values);
  const before = valuesOf(dialog, null);
  const key = await submitted(dialog, (form) => {
    const json = Object.fromEntries(Object.entries(valuesOf(form, null)).filter(([name, value]) => value !== before[name]));
    if (json.models) json.models = json.models.match(/[^\s,]+/g) ?? [];
    if (json.priority === null) json.priority = 0;
    return read(path, { method, json });
  });
  showChange(key);
}

function editKey(key) {
  const expiry = key.expires_at && new Date(key.expires_at * 1000).toISOString().replace(".000", "");
  openDialog(`Edit ${key.name}`, "Save", { ...key, models: key.models?.join(", "), expires_at: expiry }, `${PATH}/${key.id}`, "PATCH");
}

async function rotateKey({ id, name }) {
  setText(byId("rotate-title"), `Give ${name} a new secret?`);
  showChange(await submitted(byId("rotate-dialog"), (form) => read(`${PATH}/${id}/rotate`, { method: "POST", json: valuesOf(form) })));
}

async function revokeKey({ id, name }) {
  const question = { title: `Revoke ${name}?`, text: "It stops working within a second, for good. Its usage stays.", verb: "Revoke" };
  await confirmed(question, () => call(`${PATH}/${id}`, { method: "DELETE" }));
  loadKeys();
}

function showChange(key) {
  loadKeys();
  if (!key?.secret) return;
  setText(byId("secret-title"), `The key of ${key.name}`);
  setText(secret, key.secret);
  secretDialog.showModal();
}

secret.after(copyButton("Copy the key", () => secret.textContent));
secretDialog.addEventListener("close", () => setText(secret, ""));
byId("close-secret").addEventListener("click", () => secretDialog.close());
byId("add-key").addEventListener("click", () => openDialog("Make a key", "Make it", {}, PATH, "POST"));
