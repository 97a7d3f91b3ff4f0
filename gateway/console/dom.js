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
  // Browsers keep the clipboard from pages that come over plain HTTP from another machine.
  button.hidden = !navigator.clipboard;
  button.onclick = async () => {
    button.textContent = await navigator.clipboard.writeText(text()).then(() => "Copied", () => "Not allowed");
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}

/** A JSON value in the browser's "localStorage" or "sessionStorage", either of which may be off or full. */
export function stored(storage, name) {
  const attempt = (action) => {
    try {
      return action(window[storage], `spillway.${name}`);
    } catch {
      return null;
    }
  };
  return {
    get: () => attempt((store, key) => JSON.parse(store.getItem(key))),
    set: (value) => attempt((store, key) => store.setItem(key, JSON.stringify(value))),
  };
}
