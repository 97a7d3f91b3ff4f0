// A worker's memory plan, and the use of its KV cache.

import { el } from "./dom.js";
import { size, sum, whole } from "./format.js";

const COLOURS = ["var(--accent)", "var(--violet)", "#e0952b", "#3aa76d", "#d9648a", "#7f93a6", "#b0a23a"];

function coloured(node, colour) {
  node.style.setProperty("--colour", colour);
  return node;
}

export const swatch = (colour) => coloured(el("span.swatch"), colour);

function bar(parts, total) {
  const piece = ({ amount, colour }) => {
    const node = coloured(el("span"), colour);
    node.style.width = `${(100 * amount) / total}%`;
    return node;
  };
  return el("div.bar", parts.filter((part) => part.amount > 0).map(piece));
}

/** A bar and a table for each place, with one colour for a name wherever it appears. */
export function memoryPlan(plan) {
  const names = [...new Set(plan.map((line) => line.name))];
  const colour = (line) => COLOURS[names.indexOf(line.name) % COLOURS.length];
  const row = (line) =>
    el("tr", el("th", swatch(colour(line)), line.name), el("td.size", size(line.bytes)), el("td.faint", line.detail));
  return [...new Set(plan.map((line) => line.place))].map((place) => {
    const lines = plan.filter((line) => line.place === place);
    const total = sum(lines.map((line) => line.bytes));
    return [
      el("h3", `Memory plan: ${place}`, el("span.faint", size(total))),
      bar(lines.map((line) => ({ amount: line.bytes, colour: colour(line) })), total),
      el("table.plan", el("tbody", lines.map(row))),
    ];
  });
}

export function cacheUse({ capacity, running, cached }) {
  if (!capacity || running === undefined) return null;
  const tokens = (pages) => whole(pages * capacity.page_tokens);
  const parts = [
    { amount: running, colour: COLOURS[0], name: "in running requests" },
    { amount: cached, colour: COLOURS[1], name: "kept for reuse" },
  ];
  const keys = parts.map(({ amount, colour, name }) => el("span", swatch(colour), `${tokens(amount)} ${name}`));
  const title = el("h3", "KV cache", el("span.faint", `${tokens(capacity.pages)} tokens`));
  return [title, bar(parts, capacity.pages), el("div.row.legend", keys)];
}
