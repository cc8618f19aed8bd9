// Builds elements. Strings only ever become text.

export function el(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

// Descriptions use nothing of Markdown but `code`.
export function prose(text = "") {
  return text.split("`").map((part, index) => (index % 2 ? el("code", {}, part) : part));
}

export const paragraphs = (text = "") => text.split("\n\n").map((one) => one && el("p", {}, prose(one)));

// `fill` is called when it is first opened, since a request's fields run to thousands with all that they nest.
export function folded(label, fill) {
  const details = el("details", {}, el("summary", {}, label));
  details.addEventListener("toggle", () => details.append(el("div", {}, fill())), { once: true });
  return details;
}
