// Conversations, in the browser's database. It may refuse, and the page then works without.

import { newId } from "./conversation.js";

const VERSION = 1; // A browser does not open a database of a later one.
const STORE = "conversations";

let opening;

function open() {
  return (opening ??= new Promise((resolve, reject) => {
    const request = indexedDB.open("aviary-v1-conversations", VERSION);
    request.onupgradeneeded = () => request.result.createObjectStore(STORE, { keyPath: "id" }).createIndex("owner", "owner");
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  }));
}

async function transact(mode, act) {
  const transaction = (await open()).transaction(STORE, mode);
  const request = act(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export const loadConversation = (id) => transact("readonly", (store) => store.get(id)).catch(() => undefined);
export const deleteConversation = (id) => transact("readwrite", (store) => store.delete(id));

// The latest come first.
export async function listConversations(owner) {
  const all = await transact("readonly", (store) => store.index("owner").getAll(owner)).catch(() => []);
  return all.sort((one, other) => other.saved - one.saved);
}

// If another tab has gone on with it meanwhile, both are kept.
export function saveConversation(conversation) {
  return transact("readwrite", (store) => {
    const reading = store.get(conversation.id);
    reading.onsuccess = () => {
      if (reading.result?.saved > conversation.saved) conversation.id = newId();
      conversation.saved = Date.now();
      store.put(conversation);
    };
    return reading;
  });
}
