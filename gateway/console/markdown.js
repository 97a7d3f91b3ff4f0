// Markdown's blocks, as DOM nodes. HTML in the source stays text.

import { copyButton, el, withAttributes } from "./dom.js";
import { inline } from "./inline.js";

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})(.*)/s;
const HEADING = /^ {0,3}(#{1,6}) (.*)/s;
const RULE = /^ {0,3}([-*_])(?: *\1){2,200} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const DEEPEST = 12;

const sources = new WeakMap();

/** Makes `node` show `text`. Blocks that are as they were keep their nodes, so a growing reply is cheap to show. */
export function renderMarkdown(node, text) {
  let old = node.firstChild;
  for (const { source, build } of blocks(text.split(/\r?\n/), 0)) {
    const next = old?.nextSibling;
    if (!old || sources.get(old) !== source) {
      const fresh = build();
      sources.set(fresh, source);
      if (old) old.replaceWith(fresh);
      else node.append(fresh);
    }
    old = next;
  }
  while (old?.nextSibling) old.nextSibling.remove();
  old?.remove();
}

/** Each reader takes the lines and where to start, and gives where its block ends and how to build it, or nothing. */
function* blocks(lines, depth) {
  const readers = depth < DEEPEST ? [fenced, heading, rule, quote, list, table, paragraph] : [fenced, paragraph];
  for (let start = 0; start < lines.length; ) {
    if (isBlank(lines[start])) {
      start++;
      continue;
    }
    let block;
    readers.some((read) => (block = read(lines, start, depth)));
    yield { source: lines.slice(start, block.end).join("\n"), build: block.build };
    start = block.end;
  }
}

const nested = (lines, depth) => Array.from(blocks(lines, depth + 1), (block) => block.build());
const isBlank = (line) => !/\S/.test(line);
const indentOf = (line) => line.search(/[^ ]|$/);
const outdent = (line, spaces) => line.slice(Math.min(spaces, indentOf(line)));

/** The first line after `start` that does not belong. */
function extent(lines, start, belongs) {
  let end = start + 1;
  while (end < lines.length && belongs(lines[end], end)) end++;
  return end;
}

function fenced(lines, start) {
  const [, indent, fence, info] = FENCE.exec(lines[start]) ?? [];
  if (!fence) return null;
  const end = extent(lines, start, (line) => !(line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim())));
  const build = () => {
    const text = lines.slice(start + 1, end).map((line) => outdent(line, indent.length)).join("\n");
    const language = info.trim().split(" ")[0].slice(0, 32);
    return el("div.code", el("header", el("span", language), copyButton(() => text)), el("pre", el("code", text)));
  };
  return { end: end + 1, build };
}

function heading(lines, start) {
  const [, marks, text] = HEADING.exec(lines[start]) ?? [];
  // The page has the first two levels.
  return marks && { end: start + 1, build: () => el(`h${Math.min(6, marks.length + 2)}`, inline(text.trim())) };
}

function rule(lines, start) {
  return RULE.test(lines[start]) && { end: start + 1, build: () => el("hr") };
}

function quote(lines, start, depth) {
  if (!QUOTE.test(lines[start])) return null;
  const end = extent(lines, start, (line) => QUOTE.test(line));
  const inside = () => lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return { end, build: () => el("blockquote", nested(inside(), depth)) };
}

function list(lines, start, depth) {
  const [, indent, first] = ITEM.exec(lines[start]) ?? [];
  if (indent === undefined) return null;
  const isInside = (line) => isBlank(line) || indentOf(line) > indent.length + 1;
  const items = [];
  let end = start;
  for (let item; (item = ITEM.exec(lines[end] ?? "")) && !item[2] === !first && !RULE.test(lines[end]); ) {
    const [from, width] = [end, item[0].length];
    end = extent(lines, from, isInside);
    items.push([lines[from].slice(width), ...lines.slice(from + 1, end).map((line) => outdent(line, width))]);
  }
  const build = () => {
    const node = el(first ? "ol" : "ul", items.map((item) => el("li", nested(item, depth))));
    return first ? withAttributes(node, { start: Number(first) }) : node;
  };
  return { end, build };
}

function cells(line) {
  const parts = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return parts.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function isTable(lines, start) {
  const [head, ruler = ""] = [lines[start], lines[start + 1]];
  return head.includes("|") && ruler.includes("|") && cells(ruler).every((cell) => /^:?-+:?$/.test(cell));
}

function table(lines, start) {
  if (!isTable(lines, start)) return null;
  const end = extent(lines, start + 1, (line) => line.includes("|"));
  const build = () => {
    const sides = cells(lines[start + 1]).map((cell) => cell.endsWith(":") && (cell[0] === ":" ? "center" : "right"));
    const cell = (tag) => (text, column) => {
      const node = el(tag, inline(text));
      if (sides[column]) node.style.textAlign = sides[column];
      return node;
    };
    const row = (line, tag) => el("tr", cells(line).map(cell(tag)));
    const body = lines.slice(start + 2, end).map((line) => row(line, "td"));
    return el("div.table", el("table", el("thead", row(lines[start], "th")), el("tbody", body)));
  };
  return { end, build };
}

function paragraph(lines, start) {
  const interrupts = (line) => isBlank(line) || [FENCE, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(line));
  const end = extent(lines, start, (line, index) => !interrupts(line) && !isTable(lines, index));
  const text = () => lines.slice(start, end).map((line) => line.trim()).join("\n");
  return { end, build: () => withAttributes(el("p", inline(text())), { dir: "auto" }) };
}
