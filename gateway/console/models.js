// The model that questions go to, and a row for each that the server can load or unload.

import * as api from "./api.js";
import { byId, el, fill, show, withAttributes } from "./dom.js";
import { count, facts } from "./format.js";

const picker = byId("model");
const TONES = { loaded: ".good", loading: ".busy", unloading: ".busy", failed: ".bad" };
/** The name that the reader or the open conversation has asked for. */
let wanted = null;
let listed = { state: null, models: [] };
let health = { models: [] };
/** Why the last load or unload failed. */
let refusal = null;

export const chosen = () => picker.value || undefined;
const stateOf = (name) => health.models?.find((model) => model.name === name)?.state;
export const isLoaded = () => [undefined, "loaded"].includes(stateOf(chosen()));

export function choose(name) {
  wanted = name ?? wanted;
  showPicker();
}

picker.onchange = () => choose(picker.value);
// The library may have grown.
picker.onfocus = () => (listed.state = null);

export async function showModels(report) {
  health = report;
  showRows();
  if (!health.models) return;
  const state = JSON.stringify([health.status, health.models.map((it) => [it.name, it.state, it.max_model_len])]);
  const models = state !== listed.state && (await api.models().catch(() => null));
  if (!models) return;
  listed = { state, models };
  showPicker();
}

function showPicker() {
  const chats = (name) => (health.models?.find((model) => model.name === name)?.task ?? "generate") === "generate";
  const names = listed.models.map((model) => model.id).filter(chats);
  // A model that is away while a worker is missing stays chosen: the next question must not go to another unasked.
  const isAway = health.status !== "ok" && wanted && wanted === picker.value && !names.includes(wanted);
  if (isAway) names.push(wanted);
  const label = (name) => facts(name, stateOf(name) === "unloaded" && "not loaded");
  show(picker, names.map(label), () => names.map((name) => withAttributes(el("option", label(name)), { value: name })));
  picker.value = [wanted, health.model, names[0]].find((name) => names.includes(name)) ?? "";
  picker.hidden = !names.length;
  const context = listed.models.find((model) => model.id === picker.value)?.max_model_len;
  show(byId("context"), context ? `context of ${count(context, "token")}` : "");
}

function showRows() {
  const rows = (health.models ?? []).filter((model) => model.state).map(({ name, state, status, reason, waiting_requests }) => {
    const failed = state === "unloaded" && status === "unavailable";
    return { name, state: failed ? "failed" : state, reason: failed && reason, waiting: waiting_requests };
  });
  byId("library").hidden = !rows.length;
  show(byId("models"), [rows, refusal], () => [rows.map(row), refusal && el("li.note.bad", refusal)]);
}

function row({ name, state, reason, waiting }) {
  const verb = ["unloaded", "failed"].includes(state) ? "Load" : "Unload";
  const button = withAttributes(el("button", verb), { "aria-label": `${verb} ${name}` });
  button.disabled = state === "unloading";
  button.onclick = async () => {
    fill(button, `${verb}ing…`).disabled = true;
    if (verb === "Load") choose(name);
    refusal = await api.manage(verb.toLowerCase(), name).then(() => null, (error) => error.message);
    fill(button, verb).disabled = false;
    showRows();
  };
  const badge = el(`span.badge${TONES[state] ?? ""}`, state);
  return el("li", el("b", name), badge, button, el("p.faint", facts(waiting && `${count(waiting, "request")} waiting`, reason)));
}
