// The form in which a route is tried.

import { keyHeader } from "../page/api.js";
import { element } from "../page/dom.js";
import { folded, prose } from "./prose.js";
import { bytesOf, ReplyView } from "./reply.js";

const FORM = "multipart/form-data";
// A proxy may serve the gateway under a prefix.
const ROOT = new URL(".", location).href.slice(0, -1);

export class RequestForm {
  // `afterChange` is called when a request may have changed what the examples can use.
  constructor(route, schemas, afterChange) {
    const [type, content] = Object.entries(route.requestBody?.content ?? {})[0] ?? [];
    Object.assign(this, { route, type, afterChange, reply: new ReplyView() });
    this.inputs = (route.parameters ?? []).map((parameter) => {
      const { example = "", required = false, schema } = parameter;
      return { parameter, input: element("input", { value: example, required, placeholder: schema.default ?? "" }) };
    });
    const fields = type === FORM ? Object.entries(schemas.resolve(content.schema).properties) : [];
    this.files = fields.filter(([, one]) => schemas.isFile(one)).map(([name]) => ({ name, input: element("input", { type: "file" }) }));
    this.choice = element("select", { onchange: () => this.fill() });
    this.note = element("p", "note");
    this.text = element("textarea", { spellcheck: false });
    this.curl = element("pre", { tabIndex: 0 });
    this.send = element("button", "", "Send");
    this.stop = element("button", { type: "button", className: "quiet", hidden: true, onclick: () => this.running.abort() }, "Stop");

    const rows = (isWanted) => this.inputs
      .filter(({ parameter }) => isWanted(parameter.in))
      .map(({ parameter, input }) => labelled(parameter.name, input));
    const headers = rows((place) => place === "header");
    const form = element("form", { oninput: () => this.showCurl(), onsubmit: (event) => (event.preventDefault(), this.submit()) },
      (this.choiceRow = labelled("Example", this.choice)),
      this.note,
      rows((place) => place !== "header"),
      this.files.map(({ name, input }) => labelled(name, input)),
      type && labelled(type === FORM ? "Other fields, as JSON" : "Body", this.text),
      headers.length > 0 && folded("Headers", () => headers),
      folded("As curl", () => this.curl),
      element("div", "bar", this.send, this.stop),
    );
    this.element = element("aside", { className: "card", ariaLabel: "Try it" }, element("h2", "", "Try it"), form, this.reply.element);
    this.offer(route);
  }

  // Takes a route's newest examples, and keeps whatever has been typed or chosen.
  offer(route) {
    const [content] = Object.values(route.requestBody?.content ?? {});
    const isEdited = this.filled && this.filled !== this.entries();
    const chosen = Math.max(this.choice.selectedIndex, 0);
    this.route = route;
    this.examples = Object.values(content?.examples ?? {});
    this.choice.replaceChildren(...this.examples.map((one, index) => new Option(one.summary, index, false, index === chosen)));
    this.choiceRow.hidden = this.examples.length < 2;
    if (isEdited) return this.showCurl();
    this.inputs.forEach(({ input }, index) => (input.value = route.parameters[index].example ?? ""));
    this.fill();
  }

  fill() {
    const example = this.examples[this.choice.selectedIndex] ?? { value: {} };
    this.note.replaceChildren(...prose(example.description));
    this.note.hidden = !example.description;
    this.text.value = JSON.stringify(example.value, null, 2);
    this.text.rows = Math.min(this.text.value.split("\n").length + 1, 18);
    for (const { name, input } of this.files) {
      const chosen = new DataTransfer();
      const sample = example["x-files"]?.[name];
      if (sample) chosen.items.add(new File([bytesOf(sample.base64)], sample.name));
      input.files = chosen.files;
    }
    this.filled = this.entries();
    this.showCurl();
  }

  entries() {
    return JSON.stringify([this.text.value, ...[...this.inputs, ...this.files].map(({ input }) => input.value)]);
  }

  read() {
    const given = (place) => this.inputs
      .filter(({ parameter, input }) => parameter.in === place && input.value)
      .map(({ parameter, input }) => [parameter.name, input.value]);
    const inPath = Object.fromEntries(given("path"));
    const path = this.route.path.replace(/\{(\w+)\}/g, (whole, name) => (name in inPath ? encodeURIComponent(inPath[name]) : whole));
    const query = String(new URLSearchParams(given("query")));
    const request = { url: ROOT + path + (query && `?${query}`), method: this.route.method, headers: Object.fromEntries(given("header")) };
    if (this.type === FORM) return { ...request, body: this.formData() };
    if (!this.type || !this.text.value.trim()) return request;
    // It is sent as it was typed, so that the server's own answer to a mistake can be seen.
    return { ...request, headers: { "Content-Type": this.type, ...request.headers }, body: this.text.value };
  }

  formData() {
    const data = new FormData();
    const add = (name, value) => {
      if (Array.isArray(value)) value.forEach((one) => add(`${name}[]`, one));
      else if (value && typeof value === "object") Object.entries(value).forEach(([member, one]) => add(`${name}[${member}]`, one));
      else if (value !== null) data.append(name, value);
    };
    let fields;
    try {
      fields = Object.entries(JSON.parse(this.text.value.trim() || "{}"));
    } catch (error) {
      throw new Error(`The other fields must be a JSON object. ${error.message}`);
    }
    fields.forEach(([name, value]) => add(name, value));
    for (const { name, input } of this.files) if (input.files[0]) data.append(name, input.files[0]);
    return data;
  }

  showCurl() {
    try {
      this.curl.textContent = asCurl(this.read(), this.route.security?.length > 0);
    } catch (error) {
      this.curl.textContent = error.message;
    }
  }

  close() {
    this.running?.abort();
    this.reply.release();
  }

  async submit() {
    const { signal } = (this.running = new AbortController());
    this.send.disabled = true;
    this.stop.hidden = false;
    this.reply.begin();
    let failure = "The request was not sent.";
    try {
      const { url, headers, ...rest } = this.read();
      const request = new Request(url, { ...rest, headers: { ...headers, ...keyHeader() }, signal, cache: "no-store" });
      failure = "The gateway does not answer.";
      const response = await fetch(request);
      failure = "The reply broke off.";
      await this.reply.show(response);
      if (response.ok && request.method !== "GET") this.afterChange();
    } catch (error) {
      this.reply.fail(signal.aborted ? "Stopped." : `${failure} ${error.message}`);
    } finally {
      this.send.disabled = false;
      this.stop.hidden = true;
    }
  }
}

const labelled = (text, control) => element("label", "", element("span", "", text), control);

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// The key is left to a variable, so that the command can be shared.
function asCurl({ url, method, headers, body }, needsKey) {
  const isImplied = method === (body ? "POST" : "GET");
  const words = [`curl ${isImplied ? "" : `-X ${method} `}${quoted(url)}`];
  if (needsKey) words.push('-H "Authorization: Bearer $API_KEY"');
  words.push(...Object.entries(headers).map((pair) => `-H ${quoted(pair.join(": "))}`));
  if (typeof body === "string") words.push(`--data-raw ${quoted(body)}`);
  for (const [name, value] of body instanceof FormData ? body : []) {
    words.push(value instanceof File ? `-F ${quoted(`${name}=@${JSON.stringify(value.name)}`)}` : `--form-string ${quoted(`${name}=${value}`)}`);
  }
  return words.join(" \\\n  ");
}
