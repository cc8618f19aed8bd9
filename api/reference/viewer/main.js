// The list of routes, and the one that the address names.

import { currentKey, useKey } from "../page/api.js";
import { element } from "../page/dom.js";
import { readDocument } from "./access.js";
import { folded, paragraphs, prose } from "./prose.js";
import { Schemas } from "./fields.js";
import { RequestForm } from "./request.js";

const [main, list, filter, keyInput, state] = ["main", "#routes", "#filter", "#key", "#access-state"]
  .map((one) => document.querySelector(one));
const PLACES = { path: "In the path", query: "In the query", header: "Headers" };

let api, schemas, routes, form;
let latestLoad = 0;

const current = () => routes.find((route) => new URL(route.address, location).hash === location.hash);
const badge = (route) => element("span", { className: `method ${route.method.toLowerCase()}` }, route.method);
const breakable = (path) => path.split(/(?=\/)/).map((part) => [element("wbr"), part]);
const link = (route, ...more) =>
  element("a", { href: route.address, title: route.summary }, badge(route), element("code", "", breakable(route.path)), more);

function sections(wanted) {
  const names = new Set([...api.tags.map((tag) => tag.name), ...routes.map((route) => route.tag)]);
  return [...names]
    .map((name) => ({ ...api.tags.find((tag) => tag.name === name), name, routes: wanted.filter((route) => route.tag === name) }))
    .filter((section) => section.routes.length);
}

function showList() {
  const words = filter.value.toLowerCase().split(/\s+/);
  const matches = (route) =>
    words.every((word) => `${route.method} ${route.path} ${route.summary} ${route.tag}`.toLowerCase().includes(word));
  const found = sections(routes.filter(matches))
    .flatMap((section) => [element("h2", "", section.name), ...section.routes.map((route) => link(route))]);
  list.replaceChildren(...(found.length ? found : [element("p", "faint", "No route matches.")]));
  markCurrent();
}

function markCurrent() {
  for (const one of list.querySelectorAll("a")) one.ariaCurrent = one.hash === location.hash ? "page" : null;
}

function overview() {
  return element("article", "overview",
    element("h1", "", `${api.info.title}'s API`),
    paragraphs(api.info.description),
    element("p", "faint", `Version ${api.info.version} · `, element("a", { href: "docs/openapi.json" }, "As OpenAPI")),
    sections(routes).map((section) => [
      element("h2", "", section.name),
      paragraphs(section.description),
      element("div", "card index", section.routes.map((route) => link(route, element("span", "", route.summary)))),
    ]),
  );
}

function parametersIn(place, route) {
  const own = (route.parameters ?? []).filter((one) => one.in === place);
  const fields = own.map(({ name, schema, required, description }) => schemas.field(name, schema, required, { description }));
  return own.length > 0 && [element("h2", "", PLACES[place]), fields];
}

function requestBody([type, { schema, examples = {} }]) {
  const first = [...Object.values(examples).flatMap((one) => Object.keys(one.value)), "temperature"];
  const unsupported = schemas.resolve(schema)["x-unsupported"] ?? [];
  return [
    element("h2", "", "Body ", element("span", "type", type)),
    schemas.body(schema, { first }),
    unsupported.length > 0 && folded("Fields that are not supported", () => [
      element("p", "", "Each gets a 400, unless its value asks for nothing."),
      element("p", "", prose(unsupported.map((name) => `\`${name}\``).join(", "))),
    ]),
  ];
}

function replies(route) {
  return Object.entries(route.responses).map(([status, { description, content = {} }]) =>
    element("div", "field",
      element("p", "", element("code", "name", status), " ", prose(description)),
      Object.entries(content).map(([type, { schema }]) => folded(type, () => schemas.body(schema, { isReply: true }))),
    ),
  );
}

function describe(route) {
  const { description: ofSection } = api.tags.find((tag) => tag.name === route.tag) ?? {};
  form = new RequestForm(route, schemas, load);
  return element("article", "route",
    element("div", "heading",
      element("p", "faint", route.tag, ofSection && [" · ", prose(ofSection)]),
      element("h1", "", route.summary),
      element("p", "address", badge(route), element("code", "", route.path)),
      paragraphs(route.description),
    ),
    form.element,
    element("div", "fields",
      parametersIn("path", route),
      parametersIn("query", route),
      Object.entries(route.requestBody?.content ?? {}).map(requestBody),
      parametersIn("header", route),
      element("h2", "", "Replies"),
      replies(route),
    ),
  );
}

function showPage() {
  const route = current();
  form?.close();
  form = undefined;
  main.replaceChildren(route ? describe(route) : overview());
  document.title = `${route ? `${route.method} ${route.path} · ` : ""}Baton's API`;
  markCurrent();
}

async function load() {
  const number = ++latestLoad;
  const read = await readDocument().catch(() => ({ problem: "The gateway does not answer." }));
  if (number !== latestLoad) return;
  const isFirst = !api;
  if (read.api) {
    api = read.api;
    schemas = new Schemas(api.components.schemas);
    routes = Object.entries(api.paths).flatMap(([path, operations]) =>
      Object.entries(operations).map(([name, operation]) => {
        const method = name.toUpperCase();
        return { ...operation, path, method, tag: operation.tags?.[0] ?? "Other", address: `#${method}${path}` };
      }),
    );
    if (isFirst) {
      showList();
      showPage();
    } else form?.offer(current());
  }
  document.querySelector("#loading")?.remove();
  const needsKey = routes?.some((route) => route.security?.length);
  state.className = read.problem ? "bad" : "good";
  state.textContent = read.problem ?? (needsKey ? "Key accepted." : "This server needs no key.");
}

document.querySelector("#access").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(keyInput.value.trim());
  load();
});
filter.addEventListener("input", () => api && showList());
addEventListener("hashchange", () => {
  if (!api) return;
  showPage();
  main.focus({ preventScroll: true });
  // On a phone the list of routes is above it.
  main.scrollIntoView();
});
keyInput.value = currentKey();
load();
