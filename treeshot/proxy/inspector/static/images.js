// Render images. Stored images require the API key header, so they are fetched and displayed as data URLs.

import { sendRequest } from "./api.js";
import { createElement } from "./dom.js";

const MAX_CACHED_THUMBNAILS = 400;
/** Maps an image digest to the promise of its data URL. The oldest entry is evicted first. */
const thumbnailCache = new Map();
const queriesByContainer = new WeakMap();
const viewportObserver = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => loadThumbnail(entry.target)),
  { rootMargin: "400px" },
);

export function readDataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

/** `url` is loaded only if it is a data URL. */
export const renderImage = (url, alt) => createElement("img.image", { alt, src: /^data:/.test(url) && url });

/** Render the first image in `digests`. It is fetched when it approaches the viewport. */
export function renderThumbnail(collection, digests = []) {
  const container = createElement(
    "span.thumbnail",
    digests.length > 1 && createElement("small", `+${digests.length - 1}`),
  );
  if (digests.length) {
    queriesByContainer.set(container, { collection, digest: digests[0] });
    viewportObserver.observe(container);
  }
  return container;
}

async function loadThumbnail(container) {
  viewportObserver.unobserve(container);
  const query = queriesByContainer.get(container);
  if (!thumbnailCache.has(query.digest)) {
    if (thumbnailCache.size >= MAX_CACHED_THUMBNAILS) thumbnailCache.delete(thumbnailCache.keys().next().value);
    thumbnailCache.set(query.digest, fetchThumbnail(query));
  }
  try {
    container.prepend(createElement("img", { alt: "", src: await thumbnailCache.get(query.digest) }));
  } catch (error) {
    thumbnailCache.delete(query.digest);
    container.title = error.message;
    container.prepend("?");
  }
}

async function fetchThumbnail(query) {
  const response = await sendRequest("ui/thumbnail", { query });
  return readDataUrl(await response.blob());
}
