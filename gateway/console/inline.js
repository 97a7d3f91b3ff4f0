// Markdown within a paragraph. One pass with a bounded stack, since a model may write anything.

import { el, withAttributes } from "./dom.js";

const MARKUP = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|https?:\/\/[^\s<>[\]`]+|\n|<br ?\/?>/g;
const TARGET = /\(((?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"\n]{0,200}")?\)/y;
const MAX_OPEN = 16;
const WORD = /[\p{L}\p{N}]/u;

export function inline(text) {
  // Each of `open` is a mark that may yet be closed, with the place in `nodes` where it stands as text meanwhile.
  const state = { text, at: 0, nodes: [], open: [], unmatched: new Set() };
  for (;;) {
    MARKUP.lastIndex = state.at;
    const match = MARKUP.exec(text);
    state.nodes.push(text.slice(state.at, match?.index));
    if (!match) return state.nodes;
    const [mark] = match;
    state.at = match.index + mark.length;
    if (mark[0] === "\\") state.nodes.push(mark[1]);
    else if (mark[0] === "`") code(state, mark);
    else if (mark[0] === "h") address(state, mark);
    else if (mark[0] === "\n" || mark[0] === "<") state.nodes.push(el("br"));
    else if (mark === "]") closeLink(state);
    else if (mark.endsWith("[")) begin(state, "[", mark);
    else emphasis(state, mark);
  }
}

function begin({ nodes, open }, kind, mark) {
  if (open.push({ kind, place: nodes.push(mark) - 1 }) > MAX_OPEN) open.shift();
}

/** Takes out all that follows the latest open mark of a kind. */
function end({ nodes, open }, kind) {
  const index = open.findLastIndex((mark) => mark.kind === kind);
  if (index < 0) return null;
  const [mark, ...inside] = nodes.splice(open.splice(index)[0].place);
  return { mark, inside };
}

function code(state, fence) {
  const runs = /`+/g;
  runs.lastIndex = state.at;
  for (let run; !state.unmatched.has(fence) && (run = runs.exec(state.text)); ) {
    if (run[0] !== fence) continue;
    state.nodes.push(el("code", state.text.slice(state.at, run.index).replace(/^ (.+) $/s, "$1")));
    state.at = runs.lastIndex;
    return;
  }
  state.unmatched.add(fence);
  state.nodes.push(fence);
}

function emphasis(state, run) {
  const [kind] = run;
  const [before, after] = [state.text[state.at - run.length - 1] ?? " ", state.text[state.at] ?? " "];
  // In `snake_case` and `2*3*4` the marks are meant as they stand.
  const literal = kind === "_" ? WORD : /\d/;
  const isMark = (kind === "~" ? run.length === 2 : run.length <= 3) && !(literal.test(before) && literal.test(after));
  const mayOpen = isMark && /\S/.test(after);
  const opensOnly = mayOpen && WORD.test(after) && /[([{"]/.test(before);
  for (let closed; isMark && !opensOnly && run && /\S/.test(before) && (closed = end(state, kind)); ) {
    const used = Math.min(run.length, closed.mark.length);
    const strong = used > 1 ? el(kind === "~" ? "del" : "strong", closed.inside) : closed.inside;
    if (closed.mark.length > used) begin(state, kind, closed.mark.slice(used));
    state.nodes.push(used === 2 ? strong : el("em", strong));
    run = run.slice(used);
  }
  if (run && mayOpen) begin(state, kind, run);
  else state.nodes.push(run);
}

/** An image becomes a link too: fetching it unasked would let a reply carry the conversation elsewhere. */
function closeLink(state) {
  TARGET.lastIndex = state.at;
  const target = state.open.some((mark) => mark.kind === "[") && TARGET.exec(state.text);
  if (!target || !isSafe(target[1])) {
    const index = state.open.findLastIndex((mark) => mark.kind === "[");
    if (index >= 0) state.open.splice(index, 1);
    state.nodes.push("]");
    return;
  }
  state.at = TARGET.lastIndex;
  const { inside } = end(state, "[");
  state.nodes.push(link(target[1], inside.some(Boolean) ? inside : target[1]));
  state.open = state.open.filter((mark) => mark.kind !== "[");
}

function address(state, match) {
  const trailing = match.includes("(") ? /[.,;:!?'"*_~。，]/ : /[.,;:!?'"*_~。，)]/;
  let length = match.length;
  while (trailing.test(match[length - 1])) length--;
  const url = match.slice(0, length);
  state.at -= match.length - length;
  state.nodes.push(isSafe(url) && !state.open.some((mark) => mark.kind === "[") ? link(url, url) : url);
}

const isSafe = (url) => /^(https?:\/\/|mailto:)/i.test(url) && URL.canParse(url);

function link(url, label) {
  const { href } = new URL(url);
  return withAttributes(el("a", label), { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}
