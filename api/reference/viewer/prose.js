// Descriptions, and sections that open.

import { element } from "../page/dom.js";

// Descriptions use nothing of Markdown but `code`.
export function prose(text = "") {
  return text.split("`").map((part, index) => (index % 2 ? element("code", "", part) : part));
}

export const paragraphs = (text = "") => text.split("\n\n").map((one) => one && element("p", "", prose(one)));

// `fill` is called when it is first opened, since a request's fields run to thousands with all that they nest.
export function folded(label, fill) {
  const details = element("details", "", element("summary", "", label));
  details.addEventListener("toggle", () => details.append(element("div", "", fill())), { once: true });
  return details;
}
