// Everything is put into the page and the reference through these, as text. Nothing is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

// `properties` may be just a class name. Children may be in lists, and a false one is left out.
export function element(tag, properties, ...children) {
  const node = document.createElement(tag);
  if (properties) Object.assign(node, typeof properties === "string" ? { className: properties } : properties);
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}

export function button(text, onClick, className = "quiet") {
  const node = element("button", className, text);
  node.type = "button";
  node.addEventListener("click", onClick);
  return node;
}

export function copyButton(label, textOf) {
  const node = button("Copy", async () => {
    setText(node, (await copy(textOf(), node)) ? "Copied" : "Not copied");
    setTimeout(() => setText(node, "Copy"), 1500);
  }, "quiet small");
  node.ariaLabel = label;
  return node;
}

async function copy(text, beside) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  // A page that came over plain HTTP from another machine has no clipboard API.
  const field = element("textarea", { className: "unseen", value: text });
  beside.after(field);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  beside.focus();
  return isCopied;
}

export function showPill(node, state, text = state.replaceAll("_", " ")) {
  node.dataset.state = state;
  setText(node, text);
}

// The named fields of a form that are filled in, with numbers as numbers. An empty one gives `blank`, or is left out.
export function valuesOf(form, blank) {
  const values = {};
  for (const field of form.querySelectorAll("[name]")) {
    if (field.type === "checkbox") values[field.name] = field.checked;
    else if (field.value.trim()) values[field.name] = field.type === "number" ? field.valueAsNumber : field.value.trim();
    else if (blank !== undefined) values[field.name] = blank;
  }
  return values;
}

export function fill(form, values) {
  for (const field of form.querySelectorAll("[name]")) {
    if (field.type === "checkbox") field.checked = Boolean(values[field.name]);
    else field.value = values[field.name] ?? "";
  }
}

// An unchanged text is left alone, or a selection in it would be lost at each refresh.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// Gives a function that shows a list of items in `parent`. A row lives as long as its item's id does, so it keeps
// the keyboard's focus. `create` gives a row's node, and a function that fills it in.
export function liveList(parent, create) {
  const rows = new Map();
  return (items) => {
    const ids = new Set(items.map((item) => item.id));
    for (const [id, row] of rows) {
      if (!ids.has(id)) {
        row.node.remove();
        rows.delete(id);
      }
    }
    items.forEach((item, index) => {
      if (!rows.has(item.id)) {
        rows.set(item.id, create(item));
        parent.insertBefore(rows.get(item.id).node, parent.children[index] ?? null);
      }
      rows.get(item.id).update?.(item);
    });
  };
}
