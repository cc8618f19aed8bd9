// Shows a JSON Schema as a list of fields.

import { element } from "../page/dom.js";
import { folded, prose } from "./prose.js";

const BOUNDS = {
  minimum: ["at least"], exclusiveMinimum: ["above"], maximum: ["at most"], exclusiveMaximum: ["below"],
  maxLength: ["up to", "characters"], maxItems: ["up to", "items"], pattern: ["matches"],
};

export class Schemas {
  constructor(named) {
    this.named = named;
  }

  resolve({ $ref, ...own } = {}) {
    return $ref ? { ...this.named[$ref.split("/").pop()], ...own } : own;
  }

  // What a value may be, with unions flattened and null left out.
  choices(given) {
    const schema = this.resolve(given);
    const union = schema.anyOf ?? schema.oneOf;
    return union ? union.flatMap((one) => this.choices(one)) : schema.type === "null" ? [] : [schema];
  }

  // The objects that a value may be, or be a list of.
  objects(given) {
    return this.choices(given).flatMap((one) => (one.properties ? [one] : one.items ? this.objects(one.items) : []));
  }

  isFile(given) {
    return this.choices(given).some((one) => one.format === "binary" || (one.items && this.isFile(one.items)));
  }

  typeOf(given) {
    const names = this.choices(given).flatMap((one) => {
      if ("const" in one || one.enum) return (one.enum ?? [one.const]).map((value) => JSON.stringify(value));
      if (!one.items) return one.format === "binary" ? "file" : (one.type ?? "any");
      const inner = this.typeOf(one.items);
      return inner.includes(" | ") ? `(${inner})[]` : `${inner}[]`;
    });
    return [...new Set(names)].join(" | ") || "null";
  }

  field(name, schema, isRequired, { description = schema.description, isReply = false } = {}) {
    const bounds = [schema, ...this.choices(schema)].flatMap((one) =>
      // A bound of 64 bits says nothing useful, and JavaScript would round it.
      Object.entries(BOUNDS)
        .filter(([key]) => key in one && !(Math.abs(one[key]) >= 2 ** 53))
        .map(([key, [words, ...unit]]) => [words, one[key], ...unit].join(" ")),
    );
    const isPlain = ["boolean", "number", "string"].includes(typeof schema.default) && schema.default !== "";
    // Where a description says what an unset field means, the schema's default is only a placeholder.
    const hasDefault = isPlain && !description?.includes("Unset");
    const facts = [...(hasDefault ? [`default ${JSON.stringify(schema.default)}`] : []), ...new Set(bounds)];
    const objects = this.objects(schema);
    return element("div", "field",
      element("div", "signature",
        element("code", "name", name),
        element("span", "type", this.typeOf(schema)),
        isRequired && element("span", "required", "required"),
      ),
      description && element("p", "", prose(description)),
      facts.length > 0 && element("p", "faint", facts.join(" · ")),
      objects.length > 0 && folded(objects.length > 1 ? `Its ${objects.length} forms` : "Its fields", () => this.body(schema, { isReply })),
    );
  }

  // `first` names the fields to put at the top, after those that are required.
  body(given, { first = [], isReply = false } = {}) {
    const objects = this.objects(given);
    const list = (object) => {
      const isRequired = (name) => !isReply && (object.required ?? []).includes(name);
      const rank = (name) => (isRequired(name) ? 0 : first.includes(name) ? 1 : 2);
      const names = Object.keys(object.properties).sort((one, other) => rank(one) - rank(other));
      return names.map((name) => this.field(name, object.properties[name], isRequired(name), { isReply }));
    };
    if (objects.length < 2) return objects.length ? list(objects[0]) : element("p", "type", this.typeOf(given));
    return objects.map((object) => {
      const label = object.properties.type ? element("code", "", this.typeOf(object.properties.type)) : object.title;
      return folded(label, () => [object.description && element("p", "", prose(object.description)), list(object)]);
    });
  }
}
