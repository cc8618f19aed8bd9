// A model's Markdown, built as DOM nodes. HTML in it is text. The work grows with the text's length and no faster.

import { copyButton, element } from "./dom.js";
import { inline } from "./inline.js";

// Lists and quotes that are nested deeper than this are shown as text. Each level reads its lines once more.
const MAX_DEPTH = 8;
// It stands where a mark is to go. Unicode keeps this character for a program's own use.
const PLACE = "\uFDD0";
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})(.*)$/s;
const HEADING = /^ {0,3}(#{1,6}) (.*)$/s;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)])(?: {1,4}|$)/;

// Shows a text that grows. The blocks that can no longer change are neither read nor built again.
export class MarkdownView {
  #parent;
  #settled = "";
  #settledMarks = 0;
  #open = [];

  constructor(parent) {
    this.#parent = parent;
  }

  // Each of `marks` has a `node`, to be shown at about the offset `at`.
  show(text, marks = []) {
    const source = withPlaces(text, marks).replaceAll("\r\n", "\n");
    if (!source.startsWith(this.#settled)) {
      this.#parent.replaceChildren();
      [this.#settled, this.#settledMarks, this.#open] = ["", 0, []];
    }
    const lines = source.slice(this.#settled.length).split("\n");
    const [before, blocks] = [this.#open, []];
    let marksUsed = this.#settledMarks;
    for (const { start, end, build } of blocksOf(lines, 0)) {
      const own = lines.slice(start, end).join("\n");
      const [firstMark, old] = [marksUsed, before[blocks.length]];
      marksUsed += own.split(PLACE).length - 1;
      const node = old?.own === own ? old.node : withMarks(build(), marks.slice(firstMark, marksUsed));
      if (!old) this.#parent.append(node);
      else if (node !== old.node) old.node.replaceWith(node);
      blocks.push({ start, own, node, firstMark });
    }
    for (const { node } of before.slice(blocks.length)) node.remove();
    // A line that is half written may yet join the block before it, so two stay open.
    this.#open = blocks.slice(-2);
    if (blocks.length > 2) {
      this.#settled += lines.slice(0, this.#open[0].start).join("\n") + "\n";
      this.#settledMarks = this.#open[0].firstMark;
    }
    for (const { node } of marks.slice(marksUsed)) this.#parent.append(node);
  }
}

// A place is put at the end of a word, where it cannot break any syntax. A mark with no word after it gets none yet.
function withPlaces(text, marks) {
  const wordEnd = /\p{L}[.,;:!?]?(?=\s)|[\p{sc=Han}\p{sc=Hiragana}\p{sc=Thai}]/gu;
  const clean = text.replaceAll(PLACE, "\uFFFD");
  let [placed, from] = ["", 0];
  for (const { at } of marks) {
    wordEnd.lastIndex = Math.max(at - 1, from - 1, 0);
    if (!wordEnd.test(clean)) break;
    placed += clean.slice(from, wordEnd.lastIndex) + PLACE;
    from = wordEnd.lastIndex;
  }
  return placed + clean.slice(from);
}

function withMarks(block, marks) {
  const walker = document.createTreeWalker(block, NodeFilter.SHOW_TEXT);
  for (const { node } of marks) {
    while (!walker.currentNode.data?.includes(PLACE) && walker.nextNode());
    const text = walker.currentNode;
    const index = text.data?.indexOf(PLACE) ?? -1;
    if (index < 0) {
      block.append(node); // Its word is not shown, as in a link's title.
      continue;
    }
    const after = text.splitText(index);
    after.deleteData(0, 1);
    after.before(node);
    walker.currentNode = after;
  }
  return block;
}

// Each reader gives the line after its block, and a function that builds it; or nothing, if no such block starts there.
function* blocksOf(lines, depth) {
  const readers = depth < MAX_DEPTH ? [code, heading, rule, quote, list, table, paragraph] : [rest];
  for (let start = 0; start < lines.length; ) {
    if (isBlank(lines[start])) {
      start += 1;
      continue;
    }
    let block;
    readers.some((reader) => (block = reader(lines, start, depth)));
    yield { start, ...block };
    start = block.end;
  }
}

function container(tag, lines, depth) {
  const node = element(tag);
  for (const { build } of blocksOf(lines, depth + 1)) node.append(build());
  return node;
}

const isBlank = (line) => !line.trim();
const indentOf = (line) => line.length - line.trimStart().length;
const dedented = (line, width) => line.slice(Math.min(width, indentOf(line)));
const isRule = (line) => /^(-{3,}|\*{3,}|_{3,})$/.test(line.replaceAll(" ", ""));
const startsBlock = (line) => [FENCE, HEADING, QUOTE, ITEM].some((pattern) => pattern.test(line)) || isRule(line);

function endOf(lines, start, belongs) {
  let end = start;
  while (end < lines.length && belongs(lines[end], end)) end += 1;
  return end;
}

// A fence that is still open runs to the end.
function code(lines, start) {
  const [, indent, fence, language] = FENCE.exec(lines[start]) ?? [];
  if (!fence) return null;
  const closes = (line) => line.startsWith(fence) && !line.replaceAll(fence[0], "");
  const last = endOf(lines, start + 1, (line) => !closes(line.trim()));
  function build() {
    const text = lines.slice(start + 1, last).map((line) => dedented(line, indent.length)).join("\n");
    const bar = element("div", "bar", element("span", "faint grow", language.trim()));
    bar.append(copyButton("Copy the code", () => text.replaceAll(PLACE, "")));
    return element("div", "code", bar, Object.assign(element("pre", "", element("code", "", text)), { tabIndex: 0 }));
  }
  return { end: last + 1, build };
}

// The page's own headings take the first two levels.
function heading(lines, start) {
  const [, hashes, text] = HEADING.exec(lines[start]) ?? [];
  return hashes && { end: start + 1, build: () => element(`h${Math.min(hashes.length + 2, 6)}`, "", inline(text.trim())) };
}

function rule(lines, start) {
  return isRule(lines[start]) && { end: start + 1, build: () => element("hr") };
}

function quote(lines, start, depth) {
  const end = endOf(lines, start, (line) => QUOTE.test(line));
  const build = () => container("blockquote", lines.slice(start, end).map((line) => line.replace(QUOTE, "")), depth);
  return end > start && { end, build };
}

// Models indent by two spaces or by four, whatever the marker's width, so two are enough to belong to an item.
function list(lines, start, depth) {
  const [, indent, marker] = ITEM.exec(lines[start]) ?? [];
  if (!marker) return null;
  const items = [];
  let [end, width] = [start, 0];
  for (let at = start; at < lines.length; at += 1) {
    const line = lines[at].replace(/^\t+/, (tabs) => "    ".repeat(tabs.length));
    const item = ITEM.exec(line);
    if (at > start && (isBlank(line) || indentOf(line) >= indent.length + 2)) {
      items.at(-1).push(dedented(line, width));
    } else if (item && item[2].at(-1) === marker.at(-1) && !isRule(line)) {
      width = item[0].length;
      items.push([line.slice(width)]);
    } else if (end === at && !startsBlock(line) && !FENCE.test(lines[at - 1])) {
      items.at(-1).push(line);
    } else {
      break;
    }
    if (!isBlank(line)) end = at + 1;
  }
  function build() {
    const node = marker.length > 1 ? Object.assign(element("ol"), { start: parseInt(marker, 10) }) : element("ul");
    for (const item of items) node.append(container("li", item, depth));
    return node;
  }
  return { end, build };
}

function cellsOf(line) {
  const cells = line.trim().split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
  return cells.slice(cells[0] ? 0 : 1, cells.at(-1) ? undefined : -1);
}

function startsTable(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return false;
  const dashes = cellsOf(lines[at + 1]);
  return dashes.length > 0 && dashes.every((cell) => /^:?-+:?$/.test(cell)) && dashes.length === cellsOf(lines[at]).length;
}

// A short row is not filled up: a wide head over many such rows would make cells by the million.
function table(lines, start) {
  if (!startsTable(lines, start)) return null;
  const end = endOf(lines, start + 2, (line) => line.includes("|"));
  function build() {
    const sides = cellsOf(lines[start + 1]).map((cell) => (cell.endsWith(":") ? (cell[0] === ":" ? "centre" : "number") : ""));
    function row(line, tag) {
      const node = element("tr");
      cellsOf(line).forEach((cell, index) => node.append(element(tag, sides[index], inline(cell))));
      return node;
    }
    const body = element("tbody");
    for (const line of lines.slice(start + 2, end)) body.append(row(line, "td"));
    const whole = element("table", "", element("thead", "", row(lines[start], "th")), body);
    return Object.assign(element("div", "scrolls", whole), { tabIndex: 0 });
  }
  return { end, build };
}

function paragraph(lines, start) {
  const end = endOf(lines, start + 1, (line, at) => !(isBlank(line) || startsBlock(line) || startsTable(lines, at)));
  return { end, build: () => element("p", "", inline(lines.slice(start, end).join("\n").trim())) };
}

function rest(lines, start) {
  return { end: lines.length, build: () => element("p", "", lines.slice(start).join("\n")) };
}
