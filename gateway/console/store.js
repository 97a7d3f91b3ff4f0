// The conversations that this browser keeps, in IndexedDB.
//
// One is { version, id, revision, title, updated, model, system, turns }. A turn is { attempts, shown, leftOut }, and an
// attempt { question, reasoning, answer, figures, notice, error }.

const VERSION = 1;
const STORE = "conversations";
const otherTabs = new BroadcastChannel("spillway.conversations");
const listeners = [];
let database = null;

const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(3)), (part) => part.toString(36)).join("-");
export const create = (fields) => ({ title: "", turns: [], ...fields, version: VERSION, id: newId(), revision: 0 });

/** `listener` gets the id of each conversation that is saved or deleted, and whether another tab did it. */
export const onChange = (listener) => listeners.push(listener);
otherTabs.onmessage = ({ data }) => listeners.forEach((listener) => listener(data, true));

function announce(id) {
  otherTabs.postMessage(id);
  listeners.forEach((listener) => listener(id, false));
}

function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("spillway", VERSION);
    request.onupgradeneeded = () => request.result.createObjectStore(STORE, { keyPath: "id" });
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** Runs `work` in a transaction, and resolves to the result of the request that it returns. */
async function transact(mode, work) {
  const transaction = (await (database ??= open())).transaction(STORE, mode);
  const request = work(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export const get = (id) => transact("readonly", (store) => store.get(id));

/** The latest first. */
export async function all() {
  return (await transact("readonly", (store) => store.getAll())).sort((a, b) => b.updated - a.updated);
}

/** If another tab has changed it meanwhile, both are kept, and this one gets a new id. */
export async function save(conversation) {
  await transact("readwrite", (store) => {
    const request = store.get(conversation.id);
    request.onsuccess = () => {
      if (request.result?.revision > conversation.revision) conversation.id = newId();
      conversation.revision++;
      store.put(conversation);
    };
    return request;
  });
  announce(conversation.id);
}

export async function remove(id) {
  await transact("readwrite", (store) => store.delete(id));
  announce(id);
}
