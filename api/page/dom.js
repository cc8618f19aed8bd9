// Everything is put into the page through these, as text. Nothing is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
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

// Resolves to the value of the button that closed the dialog.
export function ask(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}
