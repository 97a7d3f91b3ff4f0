// The open conversation, and the box to write in.

import * as api from "./api.js";
import { byId, el, fill, onEnter, showPane, stored } from "./dom.js";
import { Exchange } from "./exchange.js";
import { showHistory, startHistory } from "./history.js";
import * as models from "./models.js";
import * as settings from "./settings.js";
import * as store from "./store.js";

/** Milliseconds between saves of a reply that grows. */
const SAVE_PERIOD = 1000;
const TITLE_LENGTH = 60;
const [log, message, send] = ["log", "message", "send"].map(byId);
const openId = stored("sessionStorage", "open");
let conversation = store.create();
let exchanges = [];
/** The reply that is arriving, if one is: its `controller`, and a promise that it has `ended`. */
let running = null;
/** Whether the log keeps to its end as it grows. */
let following = true;
const growth = new ResizeObserver(() => following && (log.scrollTop = log.scrollHeight));

/** Written at each key, and so kept where that is done before the page can close. */
const draft = () => stored("localStorage", `draft.${conversation.turns.length ? conversation.id : "new"}`);
const stop = () => running?.controller.abort();

export async function startChat() {
  settings.startSettings(() => {
    conversation.system = settings.system();
    keep(conversation);
  });
  settings.setSystem();
  // The second click of a double one would stop what the first has sent.
  send.onclick = ({ detail }) => detail <= 1 && (running ? stop() : submit());
  onEnter(message, submit);
  message.oninput = () => draft().set(message.value || null);
  message.value ||= draft().get() ?? "";
  document.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && stop());
  byId("clear").onclick = () => open(store.create());
  let lastTop = 0;
  log.onscroll = () => {
    following = log.scrollHeight - log.scrollTop - log.clientHeight < 48 || (following && log.scrollTop >= lastTop);
    lastTop = log.scrollTop;
  };
  store.onChange(async (id, elsewhere) => {
    const newer = elsewhere && id === conversation.id && !running && (await store.get(id));
    if (newer && id === conversation.id && !running && !log.querySelector("textarea")) present(newer);
  });
  await restore().catch(showUnsaved);
}

async function restore() {
  const rename = (title) => keep(Object.assign(conversation, { title }));
  const listed = startHistory({ current: () => conversation, open, rename, remove });
  // The first release kept one conversation, for as long as its tab.
  const earlier = stored("sessionStorage", "conversation");
  if (Array.isArray(earlier.get()) && earlier.get().length) {
    const turns = earlier.get().map((attempt) => ({ attempts: [attempt], shown: 0 }));
    const kept = store.create({ turns, title: titleOf(turns[0].attempts[0].question), updated: Date.now() });
    await store.save(kept);
    openId.set(kept.id);
    earlier.set(null);
  }
  const last = openId.get() && (await store.get(openId.get()));
  if (last && !conversation.turns.length) open(last);
  await listed;
}

/** Shows the Markdown that could not be parsed while the server was away or wanted its key. */
export const renderAgain = () => exchanges.forEach((exchange) => exchange.render());

function open(next) {
  showPane("chat");
  message.focus();
  if (next.id === conversation.id) return;
  stop();
  following = true;
  present(next);
  models.choose(next.model);
  message.value = draft().get() ?? "";
}

function present(next) {
  conversation = next;
  openId.set(next.id);
  settings.setSystem(next.system);
  growth.disconnect();
  log.replaceChildren();
  exchanges = [];
  for (const turn of next.turns) add(turn).render();
  showHistory();
}

async function remove() {
  const removed = conversation;
  open(store.create());
  await running?.ended;
  await store.remove(removed.id);
  return removed;
}

async function keep(changed) {
  if (!changed.turns.length) return;
  await store.save(changed).then(() => (byId("unsaved").hidden = true), showUnsaved);
  if (changed === conversation) openId.set(changed.id);
}

function showUnsaved(error) {
  fill(byId("unsaved"), [el("b", "Not saved: "), `this browser cannot keep conversations (${error?.message ?? error}).`]);
  byId("unsaved").hidden = false;
}

const titleOf = (question) => Array.from(question.slice(0, 999).trim().replace(/\s+/g, " ")).slice(0, TITLE_LENGTH).join("");
const canAsk = () => settings.areValid() && !running;

function submit() {
  const question = message.value;
  if (!question.trim() || !canAsk()) return;
  draft().set(null);
  message.value = "";
  append(question);
}

function append(question) {
  const turn = { attempts: [], shown: 0 };
  conversation.title ||= titleOf(question);
  conversation.turns.push(turn);
  ask(add(turn), question);
}

function add(turn) {
  const exchange = new Exchange(turn, { ask: (question) => askAgain(exchange, question), changed: () => keep(conversation) });
  exchanges.push(exchange);
  log.append(exchange.node);
  growth.observe(exchange.node);
  return exchange;
}

/** Later turns answer the old question, so an earlier one goes on as a new conversation. Returns whether it has asked. */
function askAgain(exchange, question) {
  if (!canAsk()) return false;
  if (exchange === exchanges.at(-1)) {
    ask(exchange, question);
  } else {
    const turns = structuredClone(conversation.turns.slice(0, exchanges.indexOf(exchange)));
    present(store.create({ turns, system: settings.system(), title: `${conversation.title} (edited)` }));
    append(question);
  }
  return true;
}

function request(earlier, question) {
  const messages = settings.system().trim() ? [{ role: "system", content: settings.system() }] : [];
  for (const { attempts, shown, leftOut } of earlier) {
    const { question, answer } = attempts[shown];
    // Templates want the roles to alternate, so a question that got no answer is left out.
    if (answer && !leftOut) messages.push({ role: "user", content: question }, { role: "assistant", content: answer });
  }
  messages.push({ role: "user", content: question });
  return { model: models.chosen(), messages, ...settings.sampling() };
}

function ask(exchange, question) {
  const [asked, controller] = [conversation, new AbortController()];
  Object.assign(asked, { model: models.chosen(), system: settings.system(), updated: Date.now() });
  const chunks = api.chat(request(asked.turns.slice(0, -1), question), controller.signal);
  const waiting = models.isLoaded() ? "Waiting for the first token…" : "Loading the model…";
  const saving = setInterval(() => keep(asked), SAVE_PERIOD);
  const ended = exchange.receive(question, waiting, chunks, controller.signal).then(async () => {
    clearInterval(saving);
    await keep(asked);
    running = null;
    send.textContent = "Send";
    exchange.node.ariaBusy = false;
  });
  running = { controller, ended };
  following = true;
  exchange.node.ariaBusy = true;
  send.textContent = "Stop";
  message.focus();
  keep(asked);
}
