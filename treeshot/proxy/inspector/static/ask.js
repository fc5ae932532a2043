// The Ask view: read the question form, then start or cancel a comparison.

import { getAttachmentUrls } from "./attachments.js";
import { listModels, runComparison } from "./comparison.js";
import { announceStatus, createElement, getElement, renderError, setChildren } from "./dom.js";
import { Report } from "./report.js";
import { session } from "./session.js";

const form = getElement("ask-form");
const fields = form.elements;
let activeController = null;

/** Populate the form with the session's rerankers, shot counts, sources and default model. */
export function populateOptions() {
  const createOptions = (values) => [new Option("default", ""), values.map((value) => new Option(value))];
  const renderSource = (name) =>
    createElement("label.chip", createElement("input", { type: "checkbox", name: "sources", value: name }), name);
  setChildren(fields.rerank, createOptions(session.rerankers));
  setChildren(fields.shots, createOptions([...Array(session.max_shots + 1).keys()]));
  setChildren(getElement("sources"), session.sources.map(renderSource));
  fields.model.value ||= session.model ?? "";
}

function readQuestion() {
  const formData = new FormData(form);
  return {
    text: fields.question.value.trim(),
    systemPrompt: fields.systemPrompt.value.trim(),
    model: fields.model.value.trim(),
    targetKey: fields.targetKey.value.trim(),
    rerank: formData.get("rerank"),
    shots: formData.get("shots"),
    temperature: formData.get("temperature"),
    images: getAttachmentUrls(),
    collection: getElement("collection").value,
    sources: formData.getAll("sources"),
  };
}

async function submitQuestion(event) {
  event.preventDefault();
  const question = readQuestion();
  const isEmpty = !question.text && !question.images.length;
  setChildren(getElement("question-error"), isEmpty && renderError("Type a question or add an image."));
  if (isEmpty) return fields.question.focus();
  activeController?.abort();
  const controller = new AbortController();
  activeController = controller;
  const comparison = { question };
  const report = new Report(comparison);
  setChildren(getElement("report"), report.element);
  report.element.scrollIntoView({ block: "nearest" });
  setBusyState(true);
  announceStatus("Searching");
  try {
    for await (const _ of runComparison(comparison, controller.signal)) report.updatePanels();
    report.updatePanels();
  } catch (error) {
    setChildren(report.element, renderError(`The result cannot be rendered: ${error.message}`));
    throw error;
  } finally {
    if (activeController === controller) {
      setBusyState(false);
      announceStatus(controller.signal.aborted ? "Cancelled" : "Finished");
    }
  }
}

function setBusyState(isBusy) {
  if (document.activeElement === getElement("cancel")) getElement("compare").focus();
  getElement("cancel").hidden = !isBusy;
  getElement("shortcut").hidden = isBusy;
  getElement("report").ariaBusy = String(isBusy);
}

form.addEventListener("submit", submitQuestion);
form.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    form.requestSubmit();
  }
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !getElement("ask").hidden && !document.querySelector("dialog[open]")) {
    activeController?.abort();
  }
});
getElement("cancel").addEventListener("click", () => activeController.abort());
fields.model.addEventListener("focus", async () => {
  const modelNames = await listModels(fields.targetKey.value.trim());
  setChildren(
    getElement("models"),
    modelNames.map((name) => new Option(name)),
  );
});
