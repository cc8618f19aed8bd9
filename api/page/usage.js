// For an admin: who used what.

import { adminLoader } from "./access.js";
import { call, read } from "./api.js";
import { byId, element, setText, valuesOf } from "./dom.js";
import { count } from "./format.js";

const MAX_ROWS = 1000;
const LABELS = { month: "Month", day: "Day", key: "Key", model: "Model", user: "End user" };
const COUNTS = {
  requests: "Requests",
  prompt_tokens: "Prompt tokens",
  completion_tokens: "Reply tokens",
  audio_seconds: "Seconds heard",
  characters: "Characters spoken",
  images: "Pictures",
};
const [form, table, note] = ["usage-form", "usage-table", "usage-note"].map(byId);
const pathFor = (more) => `v1/admin/usage?${new URLSearchParams({ ...valuesOf(form), ...more })}`;

export const loadUsage = adminLoader(byId("usage-view"), () => read(pathFor()), showRows);

function showRows(rows) {
  const cut = rows.length > MAX_ROWS ? `The first ${count(MAX_ROWS)} of ${count(rows.length)} rows. The total and the CSV have all.` : "";
  setText(note, rows.length ? cut : "Nothing was used in this time.");
  table.hidden = !rows.length;
  if (!rows.length) return;
  const labels = Object.keys(rows[0]).filter((name) => name in LABELS);
  const counts = Object.keys(COUNTS).filter((name) => name in rows[0]);
  const line = (tag, texts, numbers) =>
    element("tr", "", ...texts.map((text) => element(tag, "", text)), ...numbers.map((text) => element(tag, "number", text)));
  const labelOf = (row, name) => (name === "key" ? row.name || row.key || "no key" : row[name] || "–");
  const lineOf = (row) => line("td", labels.map((name) => labelOf(row, name)), counts.map((name) => count(row[name])));
  const totals = counts.map((name) => count(rows.reduce((sum, row) => sum + row[name], 0)));
  table.replaceChildren(
    element("thead", "", line("th", labels.map((name) => LABELS[name]), counts.map((name) => COUNTS[name]))),
    element("tbody", "", ...rows.slice(0, MAX_ROWS).map(lineOf)),
    element("tfoot", "", line("td", labels.map((_, index) => (index ? "" : "Total")), totals)),
  );
}

// A plain link could not carry the key.
async function download() {
  const href = URL.createObjectURL(await (await call(pathFor({ format: "csv" }))).blob());
  Object.assign(element("a"), { href, download: "usage.csv" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

form.addEventListener("change", loadUsage);
form.addEventListener("submit", (event) => {
  event.preventDefault();
  loadUsage();
});
byId("save-usage").addEventListener("click", () => download().catch((error) => setText(note, error.message)));
