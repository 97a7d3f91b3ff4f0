// A card for each group of workers that split a model by layers, with its stages in the order that a token passes them.

import { el, show, tone } from "./dom.js";
import { count, facts } from "./format.js";
import { layers, notes } from "./workers.js";

export function showGroups(node, { groups = [], workers }) {
  const stage = (id) => {
    const worker = workers.find((it) => it.id === id);
    return worker && { id, about: facts(worker.device, layers(worker.stage)) };
  };
  node.hidden = !groups.length;
  const cards = groups.map((group) => ({ ...group, stages: group.workers.map(stage) }));
  show(node, cards, () => [el("h2", "Groups"), cards.map(card)]);
}

function card({ name, status, reason, remedy, stages }) {
  const box = (stage, index) => {
    const about = stage ? [el("span", stage.id), el("span.faint", stage.about)] : el("span", "missing");
    return el(stage ? "li" : "li.bad", el("b", `Stage ${index + 1}`), about);
  };
  const badge = el(`span.badge.${tone(status)}`, status);
  const title = el("div.row", el("b", name), badge, el("span.faint", count(stages.length, "stage")));
  return el("section.group", title, el("ol", stages.map(box)), notes({ status, reason, remedy }));
}
