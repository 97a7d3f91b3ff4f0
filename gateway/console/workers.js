// A card for each worker: its state, what is wrong and what to do, its memory and its kernels.

import { el, show, tone, withAttributes } from "./dom.js";
import { ExpertMap } from "./experts.js";
import { count, facts, percent, whole } from "./format.js";
import { cacheUse, memoryPlan } from "./memory.js";

/** In a larger cluster, the cards of healthy workers start folded. */
const MAX_UNFOLDED = 2;

export class Workers {
  constructor(parent) {
    this.parent = parent;
    this.cards = new Map();
  }

  update(workers) {
    const present = new Set(workers.map((worker) => worker.id));
    for (const [id, card] of this.cards) {
      if (!present.has(id) && this.cards.delete(id)) card.node.remove();
    }
    for (const worker of workers) {
      if (!this.cards.has(worker.id)) {
        const card = new Card(workers.length <= MAX_UNFOLDED || worker.status !== "ok");
        this.cards.set(worker.id, card);
        this.parent.append(card.node);
      }
      this.cards.get(worker.id).update(worker);
    }
  }
}

/** The reason and the remedy of a worker or of the whole server, and its warnings. */
export function notes({ status, reason, remedy, warnings }) {
  const cure = remedy && ["\n", el("b", "Remedy: "), remedy];
  const label = status === "loading" ? "Loading: " : "Reason: ";
  return [
    reason && el(`p.note.${tone(status)}`, el("b", label), reason, cure),
    warnings?.map((warning) => el("p.note.warn", el("b", "Warning: "), warning)),
  ];
}

export function progress({ id, progress }) {
  if (!progress) return null;
  const { stage, done, total } = progress;
  const meter = withAttributes(el("progress"), { "aria-label": `${id}: ${stage}` });
  if (total > 0) meter.value = done / total;
  return el("div.loading", el("p", facts(id, stage, total > 0 && percent(done / total))), meter);
}

/** Whether a worker is given requests, and so counts tokens for its whole replica. */
export const leads = ({ stage }) => !stage || stage.number === 1;
export const layers = (stage) => stage?.layers && `layers ${stage.layers.first} to ${stage.layers.last}`;

class Card {
  constructor(open) {
    [this.title, this.load] = [el("span"), el("span.faint")];
    [this.notes, this.cache, this.plan] = [el("div.part"), el("section.part"), el("section.part")];
    this.experts = new ExpertMap();
    [this.kernelTitle, this.kernelTable] = [el("summary"), el("table")];
    this.kernels = el("details.kernels", this.kernelTitle, this.kernelTable);
    const parts = [this.notes, this.experts.node, this.cache, this.plan, el("div.part", this.kernels)];
    this.node = el("details.worker", el("summary", this.title, this.load), parts);
    this.node.open = open;
  }

  update(worker) {
    const { id, status, reason, remedy, warnings, capacity, cache, kernels, stage } = worker;
    show(this.title, [id, status], () => [el("b", id), " ", el(`span.badge.${tone(status)}`, status)]);
    const place = stage && `stage ${stage.number} of ${stage.count} of ${stage.group}`;
    const running = leads(worker) && capacity && `${whole(worker.active_requests)} of ${count(capacity.max_running, "request")} running`;
    show(this.load, facts(worker.device, place, running, worker.draining && "draining", worker.restarts && count(worker.restarts, "restart"), worker.model));
    const { restarts, last_failure } = worker;
    show(this.notes, { status, reason, remedy, warnings, restarts, last_failure }, (it) => [notes(it), deaths(it)]);
    this.experts.update(worker);
    show(this.cache, { capacity, running: cache?.running_pages, cached: cache?.cached_pages }, cacheUse);
    show(this.plan, worker.memory_plan, memoryPlan);
    this.kernels.hidden = !kernels.length;
    show(this.kernelTitle, kernels, kernelSummary);
    show(this.kernelTable, kernels, (kernels) => {
      this.kernels.open ||= kernels.some(trouble);
      return kernelReport(kernels);
    });
  }
}

function deaths({ restarts, last_failure: failure }) {
  if (!failure) return null;
  const when = new Date(1000 * failure.time).toLocaleString();
  return el("p.note.warn", el("b", `Restarted ${restarts === 1 ? "once" : `${whole(restarts)} times`}: `), `the last failure was on ${when} (${failure.reason})`);
}

const isFault = (rejected) => rejected.degrades;
const trouble = ({ chosen, rejected }) => (chosen ? Number(rejected.some(isFault)) : 2);

function kernelSummary(kernels) {
  const [fallbacks, missing] = [1, 2].map((level) => kernels.filter((kernel) => trouble(kernel) === level).length);
  const tally = facts(
    `${whole(kernels.length - missing)} chosen`,
    fallbacks && count(fallbacks, "fallback"),
    missing && `${whole(missing)} missing`,
  );
  return [el("b", "Kernels"), el("span.faint", tally)];
}

function kernelReport(kernels) {
  const loser = (it) => el(isFault(it) ? "p.warn" : "p.faint", el("code", it.name), ` ${it.reason}`);
  const row = ({ op, format, chosen, rejected }) => {
    const winner = chosen ? el("p", el("code", chosen)) : el("p.bad", "No kernel works");
    return el("tr", el("th", op), el("td", format), el("td", winner, rejected.map(loser)));
  };
  const head = el("tr", ["Operation", "Format", "Chosen, then rejected"].map((name) => el("th", name)));
  return [el("thead", head), el("tbody", kernels.toSorted((a, b) => trouble(b) - trouble(a)).map(row))];
}
