// The question's images, attached by file picker, drag and drop, or paste.

import { announceStatus, createElement, getElement, renderButton, renderError, setChildren } from "./dom.js";
import { readDataUrl, renderImage } from "./images.js";
import { session } from "./session.js";

const attachments = [];
const dropZone = getElement("drop-zone");

export const getAttachmentUrls = () => attachments.map(({ url }) => url);

async function attachFiles(files) {
  const errors = [];
  for (const file of files) {
    const validationError = getValidationError(file);
    const url = validationError ? null : await readDataUrl(file).catch(() => null);
    if (url) attachments.push({ name: file.name, url });
    else errors.push(renderError(`${file.name} ${validationError ?? "cannot be read"}.`));
  }
  setChildren(getElement("attachment-error"), errors);
  showAttachments();
}

/** Return the reason that `file` cannot be attached, as text to follow its name, or null if it is valid. */
function getValidationError(file) {
  const base64Bytes = getAttachmentUrls().reduce((sum, url) => sum + url.length, (file.size * 4) / 3);
  if (!file.type.startsWith("image/") || !file.size) return "is not an image";
  if (attachments.length >= session.max_images) return `exceeds the limit of ${session.max_images} images`;
  if (base64Bytes > session.max_body_mb * 2 ** 20) return `exceeds the request size limit of ${session.max_body_mb} MB`;
  return null;
}

function showAttachments() {
  const renderAttachment = ({ name, url }, index) =>
    createElement(
      "li",
      renderImage(url, name),
      renderButton("×", () => removeAttachment(index), `Remove ${name}`),
    );
  setChildren(getElement("attachments"), attachments.map(renderAttachment));
  announceStatus(`Images attached: ${attachments.length}`);
}

function removeAttachment(index) {
  attachments.splice(index, 1);
  showAttachments();
  getElement("choose-image").focus();
}

function handleTransfer(event, dataTransfer) {
  if (!dataTransfer.files.length) return;
  event.preventDefault();
  if (!getElement("ask").hidden && !document.querySelector("dialog[open]")) attachFiles([...dataTransfer.files]);
}

getElement("choose-image").addEventListener("click", () => getElement("file-input").click());
getElement("file-input").addEventListener("change", ({ target }) => {
  attachFiles([...target.files]);
  target.value = "";
});
addEventListener("paste", (event) => handleTransfer(event, event.clipboardData));
addEventListener("drop", (event) => handleTransfer(event, event.dataTransfer));
addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  dropZone.classList.add("drag-over");
});
for (const type of ["drop", "dragleave"]) addEventListener(type, () => dropZone.classList.remove("drag-over"));
