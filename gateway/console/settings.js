// The system prompt and the sampling parameters. The last ones entered, in any tab, are those of a new conversation.

import { byId, stored } from "./dom.js";

const [form, toggle] = ["settings", "tune"].map(byId);
const kept = stored("localStorage", "settings");

export const system = () => form.elements.system.value;

/** Shows a conversation's own system prompt, or else the last one entered. */
export function setSystem(text) {
  form.elements.system.value = text ?? kept.get()?.system ?? "";
}

export function startSettings(systemChanged) {
  const load = () => {
    for (const field of form.elements) {
      if (field.name !== "system") field.value = kept.get()?.[field.name] ?? "";
    }
  };
  load();
  addEventListener("storage", ({ key }) => key === kept.key && load());
  form.oninput = ({ target }) => {
    kept.set({ ...kept.get(), [target.name]: target.value });
    if (target.name === "system") systemChanged();
  };
  toggle.onclick = () => show(form.hidden);
}

function show(open) {
  form.hidden = !open;
  toggle.ariaExpanded = open;
  if (open) form.elements[0].focus();
}

/** Points at any value that is wrong. */
export function areValid() {
  if (!form.checkValidity()) show(true);
  return form.reportValidity();
}

/** The fields of a request. */
export function sampling() {
  const given = [...new FormData(form)].filter(([name, value]) => name !== "system" && value !== "");
  return Object.fromEntries(given.map(([name, value]) => [name, form.elements[name].type === "number" ? Number(value) : value]));
}
