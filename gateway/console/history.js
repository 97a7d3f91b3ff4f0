// The list of conversations: open, search, rename, export and delete.

import { byId, el, fill, withAttributes } from "./dom.js";
import * as store from "./store.js";

const [list, search, undo] = ["conversations", "search", "undo"].map(byId);
/** By id. */
const conversations = new Map();
let chat;
let shown = null;

/** `actions` has `open(conversation)`, and `current()`, `rename(title)` and `remove()` for the one that is open. */
export async function startHistory(actions) {
  chat = actions;
  search.oninput = showHistory;
  byId("export-all").onclick = async () => download("spillway-conversations.json", JSON.stringify(await store.all(), null, 1));
  store.onChange(async (id) => {
    const conversation = await store.get(id);
    if (conversation) conversations.set(id, conversation);
    else conversations.delete(id);
    showHistory();
  });
  for (const conversation of await store.all()) conversations.set(conversation.id, conversation);
  showHistory();
}

export function showHistory() {
  const words = search.value.trim().toLowerCase();
  const has = (text) => text?.toLowerCase().includes(words);
  const mentions = ({ attempts }) => attempts.some(({ question, answer }) => has(question) || has(answer));
  const found = [...conversations.values()].filter(({ title, turns }) => !words || has(title) || turns.some(mentions));
  found.sort((a, b) => b.updated - a.updated);
  byId("export-all").hidden = !conversations.size;
  // A reply is saved as it grows, which must not take a button or a field from under the reader.
  const state = JSON.stringify([chat.current().id, words, found.map(({ id, title }) => [id, title])]);
  if (state === shown) return;
  shown = state;
  fill(list, found.length ? found.map(row) : el("li.faint", words ? "Nothing matches." : "Conversations are kept in this browser."));
}

function row({ id, title }) {
  const button = (label, act, kind = "button.plain") => {
    const node = el(kind, label);
    node.onclick = () => act(structuredClone(conversations.get(id)));
    return node;
  };
  const name = withAttributes(button(title, chat.open, "button.plain.title"), { dir: "auto", title });
  if (id !== chat.current().id) return el("li", name);
  const tools = [button("Rename", () => rename(name, title)), button("Export", exportMarkdown), button("Delete", remove)];
  return withAttributes(el("li", name, el("div.row", tools)), { "aria-current": "true" });
}

function rename(name, title) {
  const field = withAttributes(el("input"), { value: title, "aria-label": "Title", maxlength: 200 });
  field.onkeydown = ({ key, isComposing }) => {
    if (key === "Escape") field.value = title;
    if (["Enter", "Escape"].includes(key) && !isComposing) field.blur();
  };
  field.onblur = () => {
    field.onblur = null;
    field.replaceWith(name);
    if (field.value.trim()) chat.rename(field.value.trim());
  };
  name.replaceWith(field);
  field.select();
}

async function remove() {
  const conversation = await chat.remove();
  const button = el("button.plain", "Undo");
  button.onclick = async () => {
    undo.hidden = true;
    await store.save(conversation);
    chat.open(conversation);
  };
  fill(undo, [el("span", `Deleted “${conversation.title}”`), button]).hidden = false;
}

function exportMarkdown({ title, system, turns }) {
  const parts = [`# ${title}`, system?.trim() && `## System\n\n${system}`];
  for (const { attempts, shown } of turns) {
    const { question, answer } = attempts[shown];
    parts.push(`## User\n\n${question}`, answer && `## Assistant\n\n${answer}`);
  }
  download(`${title}.md`, `${parts.filter(Boolean).join("\n\n")}\n`);
}

/** The browser makes the name one that a file may have. */
function download(name, text) {
  const href = URL.createObjectURL(new Blob([text]));
  withAttributes(el("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
