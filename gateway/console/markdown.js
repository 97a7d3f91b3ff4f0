// Shows Markdown, which the gateway parses. HTML in the source stays text.

import * as api from "./api.js";
import { copyButton, el, withAttributes } from "./dom.js";

/** Milliseconds between two calls for a reply that grows. */
const PAUSE = 40;
/** Only ASCII, so that a link ends where a Chinese sentence goes on. */
const ADDRESS = /(https?:\/\/[!#-;=?-Z_a-z~]+)/;
const TAGS = new Set("p h3 h4 h5 h6 blockquote ol ul li tr th td em strong del code br hr".split(" "));

/** What each node was built from. */
const specs = new WeakMap();

export class Markdown {
  constructor(kind) {
    this.node = el(`${kind}.markdown`);
    this.blocks = [];
    /** Where each block starts in `parsed`. */
    this.starts = [];
    this.parsed = "";
    /** Whether `parsed` was parsed at once, which a link to a later definition needs. */
    this.isWhole = true;
  }

  /** Resolves once `text`, or a later one, is shown. Of one that is `growing`, only the last blocks are parsed again. */
  show(text, growing = false) {
    this.wanted = { text, growing };
    return (this.work ??= this.catchUp().finally(() => (this.work = null)));
  }

  async catchUp() {
    for (let done; done !== this.wanted; ) {
      const { text, growing } = (done = this.wanted);
      if (text === this.parsed && (growing || this.isWhole)) continue;
      // The last block may yet turn out to belong to the one before it.
      const kept = growing && text.startsWith(this.parsed) ? Math.max(0, this.starts.length - 2) : 0;
      const from = kept && this.starts[kept];
      const tail = text ? await api.markdown(text.slice(from)).catch(() => null) : { blocks: [], starts: [] };
      if (tail) {
        this.blocks = this.blocks.slice(0, kept).concat(tail.blocks);
        this.starts = this.starts.slice(0, kept).concat(tail.starts.map((start) => from + start));
        [this.parsed, this.isWhole] = [text, !kept];
      } else {
        // It is parsed at the next call, by when the server may be back or have its key.
        [this.blocks, this.starts, this.parsed, this.isWhole] = [[{ tag: "p", children: [text] }], [], "", false];
      }
      patch(this.node, this.blocks);
      if (growing) await new Promise((resume) => setTimeout(resume, PAUSE));
    }
  }
}

/** Keeps the nodes that it can, so that a selection or a click survives a reply that grows. */
function patch(parent, children, isLiteral = false) {
  let old = parent.firstChild;
  for (const spec of children.flatMap((child) => (isLiteral ? child : withLinks(child)))) {
    const next = old?.nextSibling;
    if (!old || specs.get(old) !== spec) {
      const node = old && kindOf(specs.get(old)) === kindOf(spec) ? old : build(spec);
      if (typeof spec === "string") setText(node, spec);
      else patch(holderOf(node, spec), contentOf(spec), isLiteral || ["a", "code", "pre"].includes(spec.tag));
      specs.set(node, spec);
      if (!old) parent.append(node);
      else if (node !== old) old.replaceWith(node);
    }
    old = next;
  }
  while (old?.nextSibling) old.nextSibling.remove();
  old?.remove();
}

const kindOf = (spec) => (typeof spec === "string" ? "text" : JSON.stringify({ ...spec, children: null }));
const holderOf = (node, { tag }) => (tag === "pre" ? node.querySelector("code") : tag === "table" ? node.firstChild : node);

function contentOf({ tag, href, children = [] }) {
  if (tag === "pre") return [children.join("").replace(/\n$/, "")];
  return tag === "a" && !children.length ? [href] : children;
}

function setText(node, text) {
  if (text.startsWith(node.data)) node.appendData(text.slice(node.length));
  else node.data = text;
}

function build(spec) {
  if (typeof spec === "string") return new Text();
  const { tag, href, language, start, align } = spec;
  if (tag === "table") return el("div.table", el("table"));
  if (tag === "pre") {
    const code = el("code");
    const header = el("header", el("span", language?.slice(0, 32)), copyButton(() => code.textContent));
    return el("div.code", header, el("pre", code));
  }
  if (tag === "a") {
    const target = new URL(href).href;
    return withAttributes(el("a"), { href: target, title: target, target: "_blank", rel: "noopener noreferrer" });
  }
  const node = el(TAGS.has(tag) ? tag : "span");
  if (tag === "p" || tag === "li") node.dir = "auto";
  if (tag === "ol") node.start = start;
  if (align) node.style.textAlign = align;
  return node;
}

const isSafe = (url) => /^(https?:\/\/|mailto:)/i.test(url) && URL.canParse(url);

/** Makes links of the addresses in a text, and text of a link that leads nowhere safe. */
function withLinks(spec) {
  if (typeof spec !== "string") return spec.tag === "a" && !isSafe(spec.href) ? spec.written : spec;
  const parts = spec.split(ADDRESS).flatMap((part, index) => {
    if (index % 2 === 0) return part;
    const trailing = part.includes("(") ? ".,;:!?'*_~" : ".,;:!?'*_~)";
    let length = part.length;
    while (trailing.includes(part[length - 1])) length--;
    const href = part.slice(0, length);
    return isSafe(href) ? [{ tag: "a", href }, part.slice(length)] : part;
  });
  return parts.filter(Boolean);
}
