// The heat map: a row for each layer and a cell for each expert, stronger the longer it has stayed in VRAM.

import { el, show, withAttributes } from "./dom.js";
import { count, facts, percent, whole } from "./format.js";
import { swatch } from "./memory.js";

/** The share of its heat that a cell keeps from one sample to the next. */
const MEMORY = 0.9;
const [ABSENT, FRESH] = [0.08, 0.4];
const MOVES = new Map([["ArrowUp", [-1, 0]], ["ArrowDown", [1, 0]], ["ArrowLeft", [0, -1]], ["ArrowRight", [0, 1]]]);
const tint = (strength) => `color-mix(in srgb, var(--accent) ${100 * strength}%, transparent)`;
const clamp = (index, length) => Math.max(0, Math.min(length - 1, Math.floor(index)));

export class ExpertMap {
  constructor() {
    [this.summary, this.absence] = [el("span.faint"), el("p.faint")];
    this.readout = withAttributes(el("span.readout"), { "aria-live": "polite" });
    this.canvas = withAttributes(el("canvas.experts"), { tabindex: 0, role: "img" });
    const shades = [["stays in VRAM", 1], ["just arrived", FRESH], ["on the host only", ABSENT]];
    const keys = shades.map(([name, strength]) => el("span", swatch(tint(strength)), name));
    this.legend = el("div.row.legend", keys, this.readout);
    this.node = el("section.part", el("h3", "Experts in VRAM", this.summary), this.absence, this.canvas, this.legend);

    this.canvas.onpointermove = ({ offsetX, offsetY }) => {
      const { clientWidth, clientHeight } = this.canvas;
      this.point((offsetY / clientHeight) * this.layers, (offsetX / clientWidth) * this.experts);
    };
    this.canvas.onfocus = () => this.cursor || this.point(0, 0);
    this.canvas.onpointerleave = this.canvas.onblur = () => this.point();
    this.canvas.onkeydown = (event) => {
      const [move, [layer, expert]] = [MOVES.get(event.key), this.cursor ?? [0, 0]];
      if (!move) return;
      event.preventDefault();
      this.point(layer + move[0], expert + move[1]);
    };
    new ResizeObserver(() => requestAnimationFrame(() => this.draw())).observe(this.node);
  }

  update(worker) {
    this.firstLayer = worker.stage?.layers?.first ?? 0;
    const { layers, experts_per_layer: experts, resident = "" } = worker.residency ?? {};
    const [bytes, total] = [atob(resident), layers * experts];
    const known = total > 0 && total <= 8 * bytes.length;
    this.node.hidden = !known && !worker.reads;
    this.canvas.hidden = this.legend.hidden = !known;
    this.absence.hidden = known;
    if (!known) {
      this.heat = null;
      show(this.summary, "");
      show(this.absence, whyNone(worker));
      return;
    }
    this.resident = Uint8Array.from({ length: total }, (_, cell) => (bytes.charCodeAt(cell >> 3) >> (cell & 7)) & 1);
    const past = layers === this.layers && experts === this.experts ? this.heat : null;
    this.heat = Float32Array.from(this.resident, (now, cell) => now && (past ? 1 - MEMORY * (1 - past[cell]) : 1));
    if (!past) this.cursor = null;
    [this.layers, this.experts] = [layers, experts];
    const held = this.resident.reduce((held, bit) => held + bit, 0);
    const shape = `${count(layers, "layer")} down, ${count(experts, "expert")} across`;
    const summary = facts(`${whole(held)} of ${whole(total)} (${percent(held / total)})`, shape);
    show(this.summary, summary);
    this.canvas.ariaLabel = `Experts in VRAM: ${summary}. The arrow keys read each cell.`;
    this.draw();
  }

  point(layer, expert) {
    this.cursor = layer === undefined ? null : [clamp(layer, this.layers), clamp(expert, this.experts)];
    this.draw();
  }

  draw() {
    const { canvas, layers, experts, heat, cursor } = this;
    if (!heat || !canvas.clientWidth) return;
    const height = Math.min(layers * 14, Math.max(120, Math.min(240, (layers * canvas.clientWidth) / experts)));
    canvas.style.height = `${height}px`;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const [across, down] = [canvas.width / experts, canvas.height / layers];
    const box = (layer, expert) => {
      const [x, y] = [Math.round(expert * across), Math.round(layer * down)];
      const side = (start, end, pitch) => Math.max(1, Math.round(end) - start - (pitch >= 4 ? 1 : 0));
      return [x, y, side(x, (expert + 1) * across, across), side(y, (layer + 1) * down, down)];
    };
    const pen = canvas.getContext("2d");
    pen.fillStyle = getComputedStyle(canvas).color;
    heat.forEach((warmth, cell) => {
      pen.globalAlpha = warmth ? FRESH + (1 - FRESH) * warmth : ABSENT;
      pen.fillRect(...box(Math.floor(cell / experts), cell % experts));
    });
    if (!cursor) return show(this.readout, "");
    Object.assign(pen, { globalAlpha: 1, lineWidth: 2, strokeStyle: getComputedStyle(this.node).color });
    pen.strokeRect(...box(...cursor));
    const place = this.resident[cursor[0] * experts + cursor[1]] ? "in VRAM" : "on the host";
    show(this.readout, `Layer ${this.firstLayer + cursor[0]}, expert ${cursor[1]}: ${place}`);
  }
}

function whyNone({ device, reads }) {
  if (reads?.experts === 0) return "This model has no routed experts.";
  if (device === "cpu") return "None: this worker runs on the CPU, with every expert in host memory.";
  return "The worker has not reported them yet. It does once it has served a request.";
}
