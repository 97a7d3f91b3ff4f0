// Follows /health, and asks for the API key when the server wants one.

import * as api from "./api.js";
import { renderAgain, startChat } from "./chat.js";
import { byId, show, showPane, tone } from "./dom.js";
import { count, facts, sum, whole } from "./format.js";
import { showGroups } from "./groups.js";
import { showModels } from "./models.js";
import { Plots } from "./plots.js";
import { notes, progress, Workers } from "./workers.js";

const PERIOD = 1000;
const [dialog, unlock] = ["key", "unlock"].map(byId);
const plots = new Plots(byId("plots"));
const workers = new Workers(byId("workers"));
/** Whether the last poll got a full report. */
let wasAnswered = true;
let polls = 0;

/** Polls now and from now on. An earlier poll that is still under way is dropped. */
async function poll() {
  const turn = ++polls;
  const health = await api.health().catch((error) => ({
    status: "unreachable",
    reason: `the gateway gives no report (${error.message})`,
    remedy: "check that it is running; this page keeps trying",
    workers: [],
  }));
  if (turn !== polls) return;
  setTimeout(() => turn === polls && !document.hidden && poll(), PERIOD);
  showKey(!health.workers);
  showHealth({ workers: [], ...health });
  if (health.models && !wasAnswered) renderAgain();
  wasAnswered = Boolean(health.models);
  await showModels(health);
}

function showHealth(health) {
  const { status, reason, remedy, warnings } = health;
  byId("status").className = `badge ${tone(status)}`;
  show(byId("status"), status);
  const loading = health.workers.filter((it) => it.status === "loading").map(({ id, progress }) => ({ id, progress }));
  const said = status === "loading" && loading.some((worker) => worker.progress) ? null : reason;
  show(byId("trouble"), [status, said, remedy, warnings, loading], () => [
    notes({ status, reason: said, remedy, warnings }),
    loading.map(progress),
  ]);
  const running = sum(health.workers.map((worker) => worker.active_requests));
  const load = facts(`${count(running, "request")} running`, `${whole(health.scheduler?.queued_requests ?? 0)} queued`);
  show(byId("queue"), health.workers.length ? load : "None to show");
  plots.update(health.workers);
  showGroups(byId("groups"), health);
  workers.update(health.workers);
}

function showKey(needed) {
  // The dialog opens once. Whoever closes it can come back by the button.
  if (needed && unlock.hidden) dialog.showModal();
  if (!needed) dialog.close();
  unlock.hidden = !needed;
  byId("key-refused").hidden = !needed || !api.hasKey();
}

unlock.onclick = () => dialog.showModal();
dialog.onsubmit = (event) => {
  event.preventDefault();
  api.setKey(event.target.elements.key.value.trim());
  event.target.reset();
  byId("key-refused").hidden = true;
  poll();
};

for (const button of document.querySelectorAll("nav button")) button.onclick = () => showPane(button.value);

document.addEventListener("visibilitychange", () => document.hidden || poll());
startChat();
poll();
