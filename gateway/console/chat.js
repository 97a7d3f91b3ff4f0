// The conversation, the box to write in, and the settings.

import * as api from "./api.js";
import { byId, stored } from "./dom.js";
import { Exchange } from "./exchange.js";

const [log, message, send, settings, tune] = ["log", "message", "send", "settings", "tune"].map(byId);
const keptRecords = stored("sessionStorage", "conversation");
const keptSettings = stored("localStorage", "settings");
const exchanges = [];
/** Stops the reply that is arriving, if one is. */
let running = null;

export function startChat() {
  for (const field of settings.elements) field.value = keptSettings.get()?.[field.name] ?? "";
  settings.oninput = () => keptSettings.set(Object.fromEntries(new FormData(settings)));
  tune.onclick = () => showSettings(settings.hidden);
  for (const record of keptRecords.get() ?? []) add(record).render();
  log.scrollTop = log.scrollHeight;

  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    if (running) running.abort();
    else submit();
  };
  message.onkeydown = (event) => {
    // An input method also uses Enter, to pick a word.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    submit();
  };
  document.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && running?.abort());
  byId("clear").onclick = () => {
    running?.abort();
    exchanges.length = 0;
    log.replaceChildren();
    keep();
    message.focus();
  };
}

function showSettings(open) {
  settings.hidden = !open;
  tune.ariaExpanded = open;
  if (open) settings.elements[0].focus();
}

function canAsk() {
  if (!settings.checkValidity()) showSettings(true);
  return settings.reportValidity() && !running;
}

function submit() {
  if (!message.value.trim() || !canAsk()) return;
  ask(message.value);
  message.value = "";
}

function again() {
  if (!canAsk()) return;
  const last = exchanges.pop();
  last.node.remove();
  ask(last.record.question);
}

function add(record) {
  const exchange = new Exchange(record, again);
  exchanges.push(exchange);
  log.append(exchange.node);
  return exchange;
}

const keep = () => keptRecords.set(exchanges.map((exchange) => exchange.record));

function request(question) {
  const { system, ...sampling } = Object.fromEntries(new FormData(settings));
  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  // Templates want the roles to alternate, so a question that got no answer is left out.
  for (const { record } of exchanges.filter(({ record }) => record.answer)) {
    messages.push({ role: "user", content: record.question }, { role: "assistant", content: record.answer });
  }
  messages.push({ role: "user", content: question });
  const given = Object.entries(sampling).filter(([, value]) => value !== "");
  const typed = given.map(([name, value]) => [name, settings.elements[name].type === "number" ? Number(value) : value]);
  return { model: byId("model").value || undefined, messages, ...Object.fromEntries(typed) };
}

async function ask(question) {
  running = new AbortController();
  const chunks = api.chat(request(question), running.signal);
  const exchange = add({ question });
  log.scrollTop = log.scrollHeight;
  let frame = null;
  const render = () => {
    frame = null;
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 48;
    exchange.render();
    if (following) log.scrollTop = log.scrollHeight;
  };
  send.textContent = "Stop";
  message.focus();
  await exchange.receive(chunks, running.signal, () => (frame ??= requestAnimationFrame(render)));
  running = null;
  send.textContent = "Send";
  render();
  keep();
}
