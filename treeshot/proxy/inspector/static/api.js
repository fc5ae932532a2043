// HTTP client for the proxy. URLs are relative, so any path prefix works. The API key is sent only in a header.

const BASE_URL = new URL("..", import.meta.url);
const STORAGE_KEY = `treeshot key for ${BASE_URL.pathname}`;

export const getApiKey = () => sessionStorage.getItem(STORAGE_KEY);
export const setApiKey = (apiKey) => sessionStorage.setItem(STORAGE_KEY, apiKey);
export const clearApiKey = () => sessionStorage.removeItem(STORAGE_KEY);

/** A failed request. `status` is the HTTP status, or 0 for a network error. */
export class HttpError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Return the response if its status is 2xx. Throw `signal.reason` on abort, and HttpError on any other failure. */
export async function sendRequest(path, { method = "GET", query = {}, headers = {}, body, signal } = {}) {
  const url = new URL(path, BASE_URL);
  url.search = new URLSearchParams(query);
  const allHeaders = { "x-treeshot-key": getApiKey(), "content-type": body && "application/json", ...headers };
  const encodedHeaders = Object.entries(allHeaders)
    .filter(([, value]) => value)
    .map(([name, value]) => [name, encodeHeaderValue(value)]);
  const response = await fetch(url, {
    method,
    signal,
    headers: encodedHeaders,
    body: body && JSON.stringify(body),
    cache: "no-store",
    redirect: "error", // A redirect would forward the API key.
  }).catch(() => {
    signal?.throwIfAborted();
    throw new HttpError(0, "treeshot cannot be reached");
  });
  if (response.ok) return response;
  throw new HttpError(response.status, await readErrorMessage(response));
}

export const fetchJson = async (path, options) => (await sendRequest(path, options)).json();

/** `id` is a query parameter because URL normalisation would remove ".." from a path. */
export const sendExampleRequest = (method, collection, id, body, query = {}) =>
  sendRequest("treeshot/examples/", { method, body, query: { collection, id, ...query } });

/** Return the UTF-8 bytes of `text`, one per character: fetch requires header values to be byte strings. */
const encodeHeaderValue = (text) => String.fromCharCode(...new TextEncoder().encode(text));

async function readErrorMessage(response) {
  const body = await response.json().catch(() => null);
  const messages = [body?.error?.message, body?.error, body?.message, body?.detail];
  return messages.find((message) => typeof message === "string") ?? `the server returned HTTP ${response.status}`;
}
