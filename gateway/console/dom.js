// Builds nodes. Strings only ever become text: the page's policy forbids parsing any as HTML.

export const byId = (id) => document.getElementById(id);

/** An element from "tag.class.class". Children are nodes, strings or lists of them; null and false are left out. */
export function el(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  return fill(node, children);
}

export function fill(node, children) {
  node.replaceChildren();
  for (const child of [children].flat(Infinity)) {
    if (child != null && child !== false && child !== "") node.append(child);
  }
  return node;
}

export function withAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

const shown = new WeakMap();

/** Fills `node` from `data` unless it shows that already, so that a selection or the focus survives an update. */
export function show(node, data, render = (text) => text) {
  const signature = JSON.stringify(data ?? null);
  if (shown.get(node) === signature) return;
  shown.set(node, signature);
  fill(node, render(data));
}

/** The classes that colour a status. */
export function tone(status) {
  return new Map([["ok", "good"], ["degraded", "warn"], ["loading", "busy"]]).get(status) ?? "bad";
}

export function copyButton(text) {
  const button = el("button.plain", "Copy");
  button.onclick = async () => {
    button.textContent = await copy(text()).then(() => "Copied", () => "Not allowed");
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page that came over plain HTTP from another machine has only the older way.
  const fillIn = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fillIn);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fillIn);
  if (!copied) throw new Error("the browser did not copy");
}

/** Enter acts, and Shift-Enter adds a line. */
export function onEnter(field, act) {
  field.onkeydown = (event) => {
    // An input method also uses Enter, to pick a word. Safari ends the composition first, and leaves only this code.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    act();
  };
}

/** A narrow screen shows one pane at a time. */
export function showPane(name) {
  document.body.dataset.pane = name;
  for (const button of document.querySelectorAll("nav button")) button.ariaPressed = button.value === name;
}

/** A JSON value in the browser's "localStorage" or "sessionStorage", either of which may be off or full. Null removes it. */
export function stored(storage, name) {
  const key = `spillway.${name}`;
  const attempt = (action) => {
    try {
      return action(window[storage]);
    } catch {
      return null;
    }
  };
  return {
    key,
    get: () => attempt((store) => JSON.parse(store.getItem(key))),
    set: (value) => attempt((store) => (value === null ? store.removeItem(key) : store.setItem(key, JSON.stringify(value)))),
  };
}
