// Markdown within a paragraph: code, emphasis and links. It makes one pass, and never searches ahead twice.

import { element } from "./dom.js";

// No more spans than this are open at once, which bounds both the search for an opener and the depth of the result.
const MAX_OPEN = 12;
const TOKEN = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|<?https?:\/\/[^\s<>[\]`*\uFDD0]+>?/g;
const DESTINATION = /\(([^\s()]*(?:\([^\s()]*\)[^\s()]*)?)(?: "[^"\n]*")?\)/y;
const SAFE_SCHEMES = ["http:", "https:", "mailto:"];

export function inline(text) {
  const spans = new OpenSpans();
  const closerOf = backtickFinder(text);
  let at = 0;
  for (let match; (TOKEN.lastIndex = at), (match = TOKEN.exec(text)); ) {
    const [token, start] = [match[0], match.index];
    spans.add(text.slice(at, start));
    at = start + token.length;
    if (token[0] === "\\") {
      spans.add(token[1]);
    } else if (token[0] === "`") {
      const end = closerOf(token.length, at);
      spans.add(end ? element("code", "", unpadded(text.slice(at, end))) : token);
      if (end) at = end + token.length;
    } else if ("*_~".includes(token[0])) {
      spans.emphasise(token, text[start - 1] ?? " ", text[at] ?? " ");
    } else if (token === "[" || token === "![") {
      spans.open(token);
    } else if (token === "]") {
      DESTINATION.lastIndex = at;
      const destination = DESTINATION.exec(text);
      if (spans.closeBracket(destination?.[1])) at += destination[0].length;
    } else if (spans.isInBrackets) {
      spans.add(token);
    } else {
      for (const part of bareLink(token)) spans.add(part);
    }
  }
  spans.add(text.slice(at));
  return spans.finish();
}

class OpenSpans {
  #stack = [{ marker: "", content: new DocumentFragment() }];

  add(part) {
    if (part) this.#stack.at(-1).content.append(part);
  }

  open(marker) {
    if (this.#stack.length > MAX_OPEN) this.add(marker);
    else this.#stack.push({ marker, content: new DocumentFragment() });
  }

  get isInBrackets() {
    return this.#stack.some(isBracket);
  }

  emphasise(run, before, after) {
    if (run[0] === "~" ? run.length !== 2 : run.length > 3) return this.add(run);
    const [isWord, isSpace] = [(char) => /[\p{L}\p{N}]/u.test(char), (char) => /\s/.test(char)];
    // So that snake_case and 2*3*4 stay as they are.
    const isInert = run[0] === "_" ? isWord(before) && isWord(after) : /\d/.test(before) && /\d/.test(after);
    if (isInert) return this.add(run);
    let left = run.length;
    while (left && !isSpace(before) && !(isWord(after) && !isWord(before) && run[0] === "_")) {
      const span = this.#unwindTo(({ marker }) => marker[0] === run[0]);
      if (!span) break;
      const used = Math.min(left, span.marker.length, 2);
      const node = element(run[0] === "~" ? "del" : used === 2 ? "strong" : "em", "", span.content);
      left -= used;
      if (span.marker.length > used) this.open(span.marker.slice(used));
      this.add(node);
    }
    if (left && isSpace(after)) this.add(run.slice(-left));
    else if (left) this.open(run.slice(-left));
  }

  // Gives true if that made a link. A picture becomes a link too, so that nothing is ever fetched for a model.
  closeBracket(address) {
    const span = this.#unwindTo(isBracket);
    if (span && address !== undefined) {
      this.add(link(address, span.content.hasChildNodes() ? span.content : address));
      return true;
    }
    for (const part of [span?.marker, span?.content, "]"]) this.add(part);
    return false;
  }

  finish() {
    return this.#unwindTo(({ marker }) => !marker).content;
  }

  // Takes the innermost span that passes `test`. Those opened after it were never closed, so their markers are text.
  #unwindTo(test) {
    const index = this.#stack.findLastIndex(test);
    if (index < 0) return null;
    const [span, ...unclosed] = this.#stack.splice(index);
    for (const { marker, content } of unclosed) span.content.append(marker, content);
    return span;
  }
}

const isBracket = ({ marker }) => marker.endsWith("[");
const unpadded = (code) => (code.startsWith(" ") && code.endsWith(" ") && code.trim() ? code.slice(1, -1) : code);

// Gives a function that finds the next run of so many backticks. It must be asked in the order of the text.
function backtickFinder(text) {
  const runs = new Map();
  for (const { 0: run, index } of [...text.matchAll(/`+/g)].reverse()) {
    if (!runs.has(run.length)) runs.set(run.length, []);
    runs.get(run.length).push(index);
  }
  return (length, from) => {
    const starts = runs.get(length) ?? [];
    while (starts.at(-1) < from) starts.pop();
    return starts.at(-1);
  };
}

function bareLink(token) {
  if (token.startsWith("<") && token.endsWith(">")) return [link(token.slice(1, -1), token.slice(1, -1))];
  const [start, punctuation] = [token.indexOf("h"), token.includes("(") ? ".,;:!?'\">_~" : ".,;:!?'\">_~)"];
  let end = token.length;
  while (punctuation.includes(token[end - 1])) end -= 1;
  const address = token.slice(start, end);
  return [token.slice(0, start), link(address, address), token.slice(end)];
}

// An address of any other scheme, or of none, leaves only the link's text.
function link(address, content) {
  const url = URL.canParse(address) && new URL(address);
  if (!url || !SAFE_SCHEMES.includes(url.protocol)) return content;
  return Object.assign(element("a", "", content), { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" });
}
