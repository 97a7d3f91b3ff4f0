// Throughput and hit rates over the last two minutes, from the growth of the workers' counters.

import { el, show, withAttributes } from "./dom.js";
import { percent, rate, sum } from "./format.js";
import { leads } from "./workers.js";

/** Milliseconds across a plot: the least, and the most once there are samples to fill it. */
const [FIRST_SPAN, SPAN] = [20_000, 120_000];
/** Samples further apart than this, as when the tab was hidden, say nothing of the time between them. */
const LONGEST_GAP = 15_000;

const expertUses = ({ experts }) => experts && experts.hits + experts.pulls + experts.cpu_runs;
const MEASURES = [
  { name: "Decode", counter: (worker) => leads(worker) && worker.work?.decode?.tokens },
  { name: "Prefill", counter: (worker) => leads(worker) && worker.work?.prefill?.tokens },
  {
    name: "Expert hit rate",
    counter: (worker) => worker.experts?.hits,
    outOf: expertUses,
    absent: (workers) => workers.every((worker) => worker.device === "cpu") && "no cache on a CPU",
  },
  {
    name: "Prefix hit rate",
    counter: (worker) => worker.cache?.cached_tokens,
    outOf: (worker) => worker.cache?.prompt_tokens,
  },
  ...[["Lookup", "lookup_drafts"], ["Head", "head_drafts"]].map(([source, field]) => ({
    name: `${source} drafts accepted`,
    counter: (worker) => worker.work?.[field]?.accepted,
    outOf: (worker) => worker.work?.[field]?.drafted,
  })),
];

export class Plots {
  constructor(parent) {
    this.plots = MEASURES.map((measure) => new Plot(measure));
    parent.append(...this.plots.map((plot) => plot.node));
  }

  update(workers) {
    const now = { time: performance.now(), workers: new Map(workers.map((worker) => [worker.id, worker])) };
    const then = now.time - this.last?.time < LONGEST_GAP ? this.last : null;
    // A worker that is new, or whose counters started over, adds nothing this time.
    const gain = (counter, worker) => {
      const earlier = then.workers.get(worker.id);
      return earlier ? Math.max(0, (counter(worker) ?? 0) - (counter(earlier) ?? 0)) : 0;
    };
    const growth = (counter) => sum(workers.map((worker) => gain(counter, worker)));
    for (const plot of this.plots) {
      const { counter, outOf, absent } = plot.measure;
      const value = then ? growth(counter) / (outOf ? growth(outOf) : (now.time - then.time) / 1000) : NaN;
      plot.add(now.time, value, workers.length > 0 && absent?.(workers));
    }
    this.last = now;
  }
}

function svg(tag, attributes) {
  return withAttributes(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);
}

class Plot {
  constructor(measure) {
    this.measure = measure;
    this.points = [];
    [this.value, this.span, this.scale] = [el("b"), el("span"), el("span")];
    [this.area, this.line] = [svg("path", { class: "area" }), svg("path", { class: "line" })];
    const drawing = svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true });
    drawing.append(this.area, this.line);
    const footer = el("footer", this.span, this.scale);
    this.node = el("figure.plot", el("figcaption", measure.name, this.value), drawing, footer);
  }

  /** A value that is not a number, such as the hit rate of an idle server, leaves a gap. */
  add(now, value, absent) {
    this.points = [...this.points.filter((point) => now - point.time <= SPAN), { time: now, value }];
    const known = this.points.map((point) => point.value).filter(Number.isFinite);
    const [isShare, peak] = [Boolean(this.measure.outOf), Math.max(0, ...known)];
    const format = isShare ? percent : rate;
    show(this.value, known.length ? format(known.at(-1)) : "–");
    show(this.scale, known.length ? `peak ${format(peak)}` : absent || "nothing yet");

    const span = Math.max(FIRST_SPAN, now - this.points[0].time);
    show(this.span, `last ${Math.round(span / 1000)} s`);
    const top = isShare ? 1 : peak || 1;
    const runs = [[]];
    for (const { time, value } of this.points) {
      if (Number.isFinite(value)) runs.at(-1).push([100 - (100 * (now - time)) / span, 100 - (100 * value) / top]);
      else runs.push([]);
    }
    const drawn = runs.filter((run) => run.length);
    // A lone sample is given a width, so that it shows as a column.
    const widened = drawn.map((run) => (run.length > 1 ? run : [[run[0][0] - 100_000 / span, run[0][1]], run[0]]));
    this.line.setAttribute("d", widened.map((run) => `M${run.join("L")}`).join(""));
    this.area.setAttribute("d", widened.map((run) => `M${run[0][0]},100L${run.join("L")}V100Z`).join(""));
  }
}
