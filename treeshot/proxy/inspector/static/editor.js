// The dialogs that correct, add and delete an example.

import { sendExampleRequest, sendRequest } from "./api.js";
import { createElement, getElement, renderError, setChildren, showToast } from "./dom.js";
import { renderImage } from "./images.js";
import { exampleEvents } from "./session.js";

const TEXT_FIELDS = ["question", "hint", "system", "schema", "reasoning"];

const editor = getElement("editor");
const editorForm = editor.querySelector("form");
const fields = editorForm.elements;
const staleReasoningPrompt = getElement("stale-reasoning");

/** The example that the editor was opened with, and the form's initial values. */
let originalExample = null;
let initialValues = null;
const savedDraftIds = new Set();

export async function correctExample(collection, id) {
  let example;
  try {
    const response = await sendExampleRequest("GET", collection, id, undefined, { images: "full" });
    example = await response.json();
  } catch (error) {
    return showToast(`The example cannot be loaded: ${error.message}.`);
  }
  openEditor("Correct an example", `${id} in ${collection}`, example, async () => {
    const patch = buildPatch();
    if (patch.answer && example.answer_object) validateJsonAnswer(patch.answer);
    if (Object.keys(patch).length) await sendExampleRequest("PATCH", collection, id, patch);
    return `Saved ${id}`;
  });
}

/** Open the editor on `draft`, or on the stored example if `draft.id` has already been saved. */
export function addExample(collection, draft) {
  if (savedDraftIds.has(draft.id)) return correctExample(collection, draft.id);
  const example = { hint: "", system: "", schema: "", reasoning: "", ...draft };
  openEditor("Save as a new example", `${draft.id} in ${collection}`, example, async () => {
    const { choices, answer, otherAnswers, ...textFields } = readFormValues();
    if (!textFields.question.trim() && !draft.images.length) {
      throw new Error("an example requires a question or an image");
    }
    validateJsonAnswer(answer);
    const answers = [answer.trim(), ...splitLines(otherAnswers)];
    const row = { id: draft.id, image: draft.images, ...textFields, choices: splitLines(choices), answers };
    await sendRequest("treeshot/examples", { method: "POST", query: { collection }, body: { ...row, verbatim: true } });
    savedDraftIds.add(draft.id);
    return `Saved ${draft.id}. The next request can use it.`;
  });
}

export function deleteExample(collection, id) {
  setChildren(
    getElement("deletion-message"),
    createElement("span.id", id),
    ` will be deleted from ${collection}. Run treeshot kb restore to restore it.`,
  );
  openDialog(getElement("deletion"), async () => {
    await sendExampleRequest("DELETE", collection, id);
    savedDraftIds.delete(id);
    return `Deleted ${id}`;
  });
}

/** On submit, call `handleSubmit`, which returns a confirmation message. If it throws, `dialog` stays open. */
function openDialog(dialog, handleSubmit) {
  const errorContainer = setChildren(dialog.querySelector(".dialog-error"));
  const form = dialog.querySelector("form");
  dialog.querySelector(".dismiss").onclick = () => dialog.close();
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (form.ariaBusy) return;
    form.ariaBusy = "true";
    try {
      const confirmation = await handleSubmit();
      dialog.close();
      showToast(confirmation);
      exampleEvents.dispatchEvent(new Event("change"));
    } catch (error) {
      const message = `The operation failed: ${error.message}.`;
      if (dialog.open) setChildren(errorContainer, renderError(message));
      else showToast(message);
    } finally {
      form.ariaBusy = null;
    }
  };
  dialog.showModal();
}

function openEditor(title, subtitle, example, saveExample) {
  const [answer = "", ...otherAnswers] = example.answers;
  setChildren(getElement("editor-title"), title);
  setChildren(getElement("editor-subtitle"), subtitle);
  setChildren(
    getElement("editor-images"),
    example.images.map((url) => renderImage(url, "The example's image")),
  );
  setChildren(getElement("editor-notes"), renderNotes(example));
  editorForm.reset();
  for (const name of TEXT_FIELDS) fields[name].value = example[name];
  fields.choices.value = example.choices.join("\n");
  fields.otherAnswers.value = otherAnswers.join("\n");
  fields.answerText.value = answer;
  fields.answerText.rows = example.answer_object ? 4 : 1;
  updateAnswerField(example.choices, answer);
  originalExample = example;
  initialValues = readFormValues();
  updateStaleReasoningPrompt();
  openDialog(editor, saveExample);
  fields.answerText.select();
  getAnswerField().focus();
}

const renderNotes = ({ reasoning, reasoning_model, stale_reasoning, metadata = {} }) => [
  Boolean(stale_reasoning) &&
    createElement(
      "p.notice",
      `This reasoning was written for a different answer, and is omitted from shots until you replace it: ${stale_reasoning}`,
    ),
  Boolean(reasoning && reasoning_model) &&
    createElement(
      "p.muted",
      `${reasoning_model} generated this reasoning. Unless you edit it, it is deleted when the question or answer changes.`,
    ),
  Object.keys(metadata).length > 0 &&
    createElement(
      "details",
      createElement("summary", "Metadata (preserved)"),
      createElement("pre", JSON.stringify(metadata, null, 2)),
    ),
];

/** Throw if `answer` starts as a JSON object but is malformed, which would be stored as a plain-text answer. */
function validateJsonAnswer(answer) {
  if (!/^\s*\{\s*"/.test(answer)) return;
  try {
    JSON.parse(answer);
  } catch (error) {
    throw new Error(`the answer is not valid JSON (${error.message})`);
  }
}

const getAnswerField = () => (fields.answerChoice.disabled ? fields.answerText : fields.answerChoice);

/** Show a drop-down list of `choices` with `answer` selected, or the text field if `choices` is empty. */
function updateAnswerField(choices, answer) {
  const hasChoices = choices.length > 0;
  setChildren(
    fields.answerChoice,
    new Option("Select the correct answer", ""),
    choices.map((choice) => new Option(choice, choice)),
  );
  fields.answerChoice.value = choices.includes(answer) ? answer : "";
  setFieldActive(fields.answerChoice, hasChoices);
  setFieldActive(fields.answerText, !hasChoices);
}

/** An inactive field is disabled as well as hidden, which exempts it from form validation. */
function setFieldActive(field, isActive) {
  field.hidden = !isActive;
  field.disabled = !isActive;
}

function readFormValues() {
  const entries = [...TEXT_FIELDS, "choices", "otherAnswers"].map((name) => [name, fields[name].value]);
  return { ...Object.fromEntries(entries), answer: getAnswerField().value };
}

const splitLines = (text) =>
  text
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);

/** If the answer changed but its human-written reasoning did not, require a choice to keep or remove the reasoning. */
function updateStaleReasoningPrompt() {
  const values = readFormValues();
  const isHumanWritten = originalExample.reasoning && !originalExample.reasoning_model;
  const isStale =
    isHumanWritten && values.answer !== initialValues.answer && values.reasoning === initialValues.reasoning;
  setFieldActive(staleReasoningPrompt, isStale);
}

/** Return only the edited fields, so that the other fields keep their exact stored values. */
function buildPatch() {
  const values = readFormValues();
  const isEdited = (name) => values[name] !== initialValues[name];
  const patch = Object.fromEntries(TEXT_FIELDS.filter(isEdited).map((name) => [name, values[name]]));
  if (isEdited("choices")) patch.choices = splitLines(values.choices);
  if (isEdited("answer") || isEdited("otherAnswers")) {
    const otherAnswers = isEdited("otherAnswers") ? splitLines(values.otherAnswers) : originalExample.answers.slice(1);
    Object.assign(patch, { answer: values.answer, answers: [values.answer, ...otherAnswers], answer_form: "text" });
  }
  if (!staleReasoningPrompt.disabled) {
    patch.reasoning = fields.reasoningAction.value === "keep" ? originalExample.reasoning : "";
  }
  return patch;
}

fields.choices.addEventListener("input", () =>
  updateAnswerField(splitLines(fields.choices.value), getAnswerField().value || initialValues.answer),
);
editor.addEventListener("input", updateStaleReasoningPrompt);
editor.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) editorForm.requestSubmit();
});
