// The Examples view: a paginated, searchable list of a collection's examples.

import { fetchJson } from "./api.js";
import {
  createElement,
  formatCount,
  getElement,
  renderButton,
  renderEmptyState,
  renderError,
  renderLoading,
  renderTable,
  setChildren,
} from "./dom.js";
import { correctExample, deleteExample } from "./editor.js";
import { renderThumbnail } from "./images.js";
import { exampleEvents, getPermissionError } from "./session.js";

const PAGE_SIZE = 25;
const MAX_LISTED_FIELDS = 6;
const DEBOUNCE_MS = 250;
const listing = getElement("listing");

/** The `after` cursor (an example id) of each page up to the current page. */
let cursors = [""];
let nextCursor = null;
let activeController = null;
let debounceTimer = null;

export function showExamples() {
  setChildren(listing);
  return loadFirstPage();
}

function loadFirstPage() {
  clearTimeout(debounceTimer);
  cursors = [""];
  return loadPage();
}

async function loadPage() {
  activeController?.abort();
  activeController = new AbortController();
  const { signal } = activeController;
  const collection = getElement("collection").value;
  const search = getElement("search").value.trim();
  const permissionError = getPermissionError(collection);
  getElement("search-form").hidden = Boolean(permissionError);
  if (permissionError) return setChildren(listing, renderEmptyState("Write permission required", permissionError));
  updatePagination(0, null);
  listing.ariaBusy = "true";
  if (!listing.querySelector("table")) setChildren(listing, renderLoading(search ? "Searching" : "Loading"));
  try {
    const examples = await fetchExamples({ collection, search, after: cursors.at(-1), limit: PAGE_SIZE + 1 }, signal);
    if (!examples.length && cursors.length > 1) return changePage(-1); // The page's last example was deleted.
    const page = examples.slice(0, PAGE_SIZE);
    updatePagination(page.length, examples.length > PAGE_SIZE ? page.at(-1).id : null);
    updateListing(page.length ? renderExampleTable(collection, page) : renderNoResults(search));
  } catch (error) {
    if (signal.aborted) return;
    updateListing(
      renderError(
        createElement("span", `The examples cannot be listed: ${error.message}.`),
        renderButton("Retry", loadPage),
      ),
    );
  }
}

/** A 404 is an empty list, because a collection does not exist until its first example is added. */
const fetchExamples = (query, signal) =>
  fetchJson("treeshot/examples", { query, signal }).then(
    (body) => body.examples,
    (error) => (error.status === 404 ? [] : Promise.reject(error)),
  );

/** Replace the listing with `content`. If a button had focus, focus the new button at the same index. */
function updateListing(content) {
  const getButtons = () => [...listing.querySelectorAll("button")];
  const focusIndex = getButtons().indexOf(document.activeElement);
  setChildren(listing, content);
  listing.ariaBusy = "false";
  if (focusIndex >= 0) (getButtons()[focusIndex] ?? getButtons().at(-1) ?? getElement("search")).focus();
}

/** The buttons use `aria-disabled`, because `disabled` would remove their focus. */
function updatePagination(rowCount, nextPageCursor) {
  const offset = (cursors.length - 1) * PAGE_SIZE;
  nextCursor = nextPageCursor;
  setChildren(getElement("range"), rowCount > 0 && `${formatCount(offset + 1)}–${formatCount(offset + rowCount)}`);
  getElement("previous").ariaDisabled = String(cursors.length === 1);
  getElement("next").ariaDisabled = String(nextCursor === null);
}

/** Load the next page if `direction` is 1, or the previous page if it is -1. */
function changePage(direction) {
  if (direction > 0 ? nextCursor === null : cursors.length === 1) return;
  cursors = direction > 0 ? [...cursors, nextCursor] : cursors.slice(0, -1);
  return loadPage();
}

const renderNoResults = (search) =>
  search
    ? renderEmptyState("No example matches", "An example must contain every search term.")
    : renderEmptyState(
        "This collection has no examples",
        "Import examples with ",
        createElement("code", "treeshot kb import PATH"),
        ", or save a corrected answer under Ask.",
      );

/** Render a structured answer as one line per field, for its first MAX_LISTED_FIELDS fields. */
function renderAnswer(answer, answerObject) {
  const entries = Object.entries(answerObject ?? {});
  if (!entries.length) return createElement("strong.clamp", answer);
  const renderField = ([name, value]) =>
    createElement("div.clamp", `${name}: `, createElement("strong", typeof value === "string" ? value : JSON.stringify(value)));
  const hiddenCount = entries.length - MAX_LISTED_FIELDS;
  return createElement(
    "div",
    entries.slice(0, MAX_LISTED_FIELDS).map(renderField),
    hiddenCount > 0 && createElement("div.muted", `and ${hiddenCount} more`),
  );
}

function renderExampleTable(collection, examples) {
  const renderRow = ({ id, images, question, system, schema, answer, answer_object, reasoning }) =>
    createElement(
      "tr",
      createElement("td", renderThumbnail(collection, images)),
      createElement(
        "td.prose",
        createElement("div.id", id),
        createElement("div.clamp", question),
        Boolean(system) && createElement("div.clamp.muted", `System prompt: ${system}`),
        Boolean(schema) && createElement("div.muted", "Has a JSON Schema"),
      ),
      createElement("td.prose", renderAnswer(answer, answer_object), createElement("div.clamp.muted", reasoning)),
      createElement(
        "td.buttons",
        renderButton("Correct", () => correctExample(collection, id), `Correct ${id}`),
        renderButton("Delete", () => deleteExample(collection, id), `Delete ${id}`),
      ),
    );
  return renderTable(["Image", "Example", "Answer", "#Actions"], examples.map(renderRow));
}

getElement("search").addEventListener("input", () => {
  clearTimeout(debounceTimer);
  debounceTimer = setTimeout(loadFirstPage, DEBOUNCE_MS);
});
getElement("search-form").addEventListener("submit", (event) => {
  event.preventDefault();
  loadFirstPage();
});
getElement("previous").addEventListener("click", () => changePage(-1));
getElement("next").addEventListener("click", () => changePage(1));
exampleEvents.addEventListener("change", () => getElement("examples").hidden || loadPage());
