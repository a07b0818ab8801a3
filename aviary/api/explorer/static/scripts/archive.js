// Conversations, in the browser's database. It may refuse, and the page then works without.

import { newId } from "./conversation.js";

const VERSION = 1; // A browser does not open a database of a later one.
const STORE = "conversations";
const DRAFTS = "drafts";
const DRAFT_KEPT_MS = 24 * 3600 * 1000;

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

// A draft's images are too large for the tab's own storage. They lie among the conversations, under an owner of their own.
export const loadDraftImages = async (id) => (await loadConversation(id))?.images ?? [];

export function saveDraftImages(id, images) {
  const record = { id, owner: DRAFTS, images, saved: Date.now() };
  return transact("readwrite", (store) => (images.length ? store.put(record) : store.delete(id))).catch(() => {});
}

// A tab that is closed cannot clear its own.
export async function deleteAbandonedDrafts() {
  for (const { id, saved } of await listConversations(DRAFTS)) if (Date.now() - saved > DRAFT_KEPT_MS) await saveDraftImages(id, []);
}
