// Entry point: prompt for an API key if the server requires one, and switch between the two views.

import { clearApiKey, getApiKey, setApiKey } from "./api.js";
import { populateOptions } from "./ask.js";
import {
  createElement,
  formatCount,
  getElement,
  renderButton,
  renderError,
  renderLoading,
  setChildren,
} from "./dom.js";
import { showExamples } from "./examples.js";
import { exampleEvents, loadSession, session } from "./session.js";

const navigationBar = document.querySelector("nav");
const collectionSelect = getElement("collection");
const loginForm = getElement("login-form");
const apiKeyInput = getElement("api-key");
const clearKeyButton = getElement("clear-key");

async function initialisePage() {
  setChildren(getElement("page-error"), renderLoading("Connecting"));
  try {
    await loadSession();
  } catch (error) {
    return error.status === 401 ? showLoginForm() : showSessionError(error.message);
  }
  const wasLoginVisible = !loginForm.hidden;
  loginForm.hidden = true;
  apiKeyInput.value = "";
  navigationBar.hidden = false;
  getElement("session-controls").hidden = false;
  clearKeyButton.hidden = !session.keyed;
  clearKeyButton.title = session.caller;
  populateCollections();
  populateOptions();
  showCurrentView();
  if (wasLoginVisible) document.querySelector("main > :not([hidden]) :is([name=question], #search)").focus();
}

function showLoginForm() {
  setChildren(getElement("page-error"));
  setChildren(getElement("login-error"), getApiKey() && renderError("The API key is not valid for this server."));
  clearApiKey();
  loginForm.hidden = false;
  apiKeyInput.select();
}

/** Show `message` with a retry button, or clear the error if `message` is null. */
function showSessionError(message) {
  setChildren(
    getElement("page-error"),
    message &&
      renderError(
        createElement("span", `The inspector cannot list the collections: ${message}.`),
        renderButton("Retry", initialisePage),
      ),
  );
}

function populateCollections() {
  showSessionError(session.fault);
  const { collections } = session;
  const selectedCollection =
    collections.find(({ name }) => name === collectionSelect.value) ??
    collections.find(({ examples }) => examples !== null);
  const formatLabel = ({ name, examples }) => (examples ? `${name} (${formatCount(examples)})` : name);
  const createOption = (collection) =>
    new Option(formatLabel(collection), collection.name, false, collection === selectedCollection);
  setChildren(collectionSelect, collections.map(createOption));
}

function showCurrentView() {
  if (navigationBar.hidden) return;
  const view = location.hash === "#examples" ? "examples" : "ask";
  for (const link of navigationBar.children) {
    const isCurrent = link.hash === `#${view}`;
    link.ariaCurrent = isCurrent ? "page" : null;
    getElement(link.hash.slice(1)).hidden = !isCurrent;
  }
  if (view === "examples") showExamples();
}

loginForm.addEventListener("submit", (event) => {
  event.preventDefault();
  setApiKey(apiKeyInput.value.trim());
  initialisePage();
});
clearKeyButton.addEventListener("click", () => {
  clearApiKey();
  location.reload();
});
collectionSelect.addEventListener("change", showCurrentView);
addEventListener("hashchange", showCurrentView);
exampleEvents.addEventListener("change", () =>
  loadSession().then(populateCollections, (error) => showSessionError(error.message)),
);
initialisePage();
