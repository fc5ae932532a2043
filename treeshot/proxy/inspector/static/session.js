// Shared state: the API key's permissions and the server's capabilities.

import { fetchJson } from "./api.js";

export const session = { collections: [] };

/** Receives a "change" event after an example is added, updated or deleted. */
export const exampleEvents = new EventTarget();

export async function loadSession() {
  Object.assign(session, await fetchJson("ui/session"));
}

/** Return the reason that examples in `collectionName` cannot be listed or edited, or null if they can. */
export function getPermissionError(collectionName) {
  if (session.collections.find(({ name }) => name === collectionName)?.writable) return null;
  return session.keyed
    ? "Listing and editing examples requires an API key with write permission on this collection."
    : "Listing and editing examples requires an API key with write permission. Restart treeshot with TREESHOT_API_KEY set to a secret of at least 8 characters, and reload this page.";
}
