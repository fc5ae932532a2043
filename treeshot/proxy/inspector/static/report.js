// The result of a comparison, updated as each of its three requests completes.

import {
  createElement,
  formatCount,
  formatDuration,
  formatPlural,
  renderButton,
  renderError,
  renderLoading,
  renderMeter,
  renderNotice,
  renderScrollContainer,
  renderSection,
  renderTable,
  setChildren,
} from "./dom.js";
import { addExample } from "./editor.js";
import { renderExplanation } from "./explanation.js";
import { getPermissionError } from "./session.js";

// The proxy retries the original request after any other error status.
const RELAYED_STATUSES = [401, 429];

export class Report {
  #comparison;
  #answers = createElement("div.answers");
  #fallbacks = createElement("div.stack");
  #explanation = createElement("div.stack");
  #usage = createElement("div");
  #draftId = generateDraftId();
  element = createElement("div.stack", this.#answers, this.#fallbacks, this.#explanation, this.#usage);

  constructor(comparison) {
    this.#comparison = comparison;
    this.updatePanels();
  }

  updatePanels() {
    const { search, question } = this.#comparison;
    const showStatus = (content) => setChildren(this.#answers, createElement("div.panel.full-width", content));
    if (!search) return showStatus(renderLoading("Retrieving and searching", renderElapsedTime()));
    if (search.error) return showStatus(renderFailure("The search failed", search));
    if (!this.#explanation.hasChildNodes()) {
      setChildren(this.#fallbacks, search.value.fallbacks.map(renderFallback));
      setChildren(this.#explanation, renderExplanation(search.value, question.collection));
    }
    setChildren(this.#answers, this.#renderBaselinePanel(), this.#renderAugmentedPanel());
    setChildren(this.#usage, renderUsage(this.#comparison));
  }

  #renderBaselinePanel() {
    const { baseline, augmented } = this.#comparison;
    const loadingText = augmented ? "Waiting for the target" : "Queued";
    return renderSection("Without treeshot", formatCost(baseline), renderAnswer(baseline, loadingText));
  }

  #renderAugmentedPanel() {
    const { augmented, baseline, search, isUnmodified, question } = this.#comparison;
    const errorStatus = augmented?.error?.status;
    const isRejected = !isUnmodified && errorStatus && !RELAYED_STATUSES.includes(errorStatus) && baseline?.value;
    const permissionError = getPermissionError(question.collection);
    const saveButton = renderButton("Save a corrected answer", () =>
      addExample(question.collection, this.#buildDraft()),
    );
    saveButton.disabled = Boolean(permissionError);
    const summary = isUnmodified
      ? "Nothing was added, so both answers come from one request."
      : formatAdditions(search.value);
    const panel = renderSection(
      "With treeshot",
      formatCost(augmented, isUnmodified ? 0 : search.seconds),
      renderAnswer(augmented, "Waiting for the target"),
      isRejected &&
        createElement(
          "p.muted",
          "The target rejected the augmented prompt, so a client would receive the answer without treeshot.",
        ),
      createElement(
        "footer",
        createElement("span.muted", summary),
        baseline && createElement("span", { title: permissionError }, saveButton),
      ),
    );
    panel.classList.add("augmented");
    return panel;
  }

  #buildDraft() {
    const { question, search, augmented } = this.#comparison;
    const problem = search.value.problem ?? { question: question.text, choices: [] };
    return { id: this.#draftId, ...problem, images: question.images, answers: [augmented.value?.text ?? ""] };
  }
}

function generateDraftId() {
  const date = new Date().toISOString().slice(0, 10);
  const suffix = crypto.getRandomValues(new Uint32Array(1))[0].toString(36);
  return `corrected-${date}-${suffix}`;
}

/** Render a counter of elapsed seconds, as a progress indicator for a search that can take minutes. */
function renderElapsedTime() {
  const element = createElement("span.number");
  const startTime = performance.now();
  const timer = setInterval(() => {
    if (element.isConnected) setChildren(element, `${Math.round((performance.now() - startTime) / 1000)} s`);
    else clearInterval(timer);
  }, 1000);
  return element;
}

function formatAdditions({ examples, evidence, rerank }) {
  const shotSummary =
    examples.length > 0 && `${formatPlural(examples.length, "shot")} by ${rerank === "off" ? "similarity" : rerank}`;
  const evidenceSummary = evidence.length > 0 && formatPlural(evidence.length, "evidence item");
  return [shotSummary, evidenceSummary].filter(Boolean).join(", ");
}

const renderFallback = (cause) => renderNotice(createElement("strong", "Skipped"), createElement("span", cause));

const renderFailure = (prefix, { error, isCancelled }) =>
  isCancelled ? createElement("p.muted", "Cancelled.") : renderError(`${prefix}: ${error.message}`);

function renderAnswer(result, loadingText) {
  if (!result) return renderLoading(loadingText);
  if (result.error) return renderFailure("The request to the target failed", result);
  const { text, isTruncated } = result.value;
  return [
    text ? createElement("p.answer", text) : createElement("p.muted", "The response is empty."),
    isTruncated && createElement("p.muted", "Truncated at the token limit."),
  ];
}

/** Format the latency that a client would see, including `searchSeconds`, and the target's token count. */
function formatCost(result, searchSeconds = 0) {
  const tokenCount = result?.value?.usage?.total_tokens;
  return (
    result?.value && [
      formatDuration(searchSeconds + result.seconds),
      tokenCount > 0 && ` · ${formatPlural(tokenCount, "token")}`,
    ]
  );
}

function renderUsage({ search, augmented, baseline, isUnmodified }) {
  const { seconds, tokens } = search.value;
  const stageNames = Object.keys(seconds);
  const isSubstage = (name) => stageNames.some((parent) => name.startsWith(`${parent}.`));
  const expandStage = (parent) => stageNames.filter((name) => `${name}.`.startsWith(`${parent}.`)).sort();
  const orderedNames = stageNames.filter((name) => !isSubstage(name)).flatMap(expandStage);
  const stages = orderedNames.map((name) => ({ name, duration: seconds[name], ...tokens[name] }));
  const targetResults = { "target, with treeshot": augmented, "target, without": !isUnmodified && baseline };
  for (const [name, result] of Object.entries(targetResults)) {
    if (!result?.value) continue;
    const { prompt_tokens, completion_tokens, prompt_tokens_details } = result.value.usage ?? {};
    stages.push({
      name,
      duration: result.seconds,
      requests: 1,
      prompt_tokens,
      generated_tokens: completion_tokens,
      cached_tokens: prompt_tokens_details?.cached_tokens,
    });
  }
  const maxDuration = Math.max(...stages.map(({ duration }) => duration));
  const renderRow = ({ name, duration, requests, prompt_tokens, cached_tokens, generated_tokens }) =>
    createElement(
      "tr",
      createElement(isSubstage(name) ? "th.substage" : "th", { scope: "row" }, name),
      createElement("td.wide", renderMeter(duration / maxDuration)),
      createElement("td.number", formatDuration(duration)),
      [requests, prompt_tokens, cached_tokens, generated_tokens].map((count) =>
        createElement("td.number", requests && count != null ? formatCount(count) : "–"),
      ),
    );
  const headings = ["Stage", "", "#Time", "#Model calls", "#Prompt", "#Cached", "#Generated"];
  const subtitle = `${formatDuration(search.seconds)} before the target; stages can overlap`;
  return renderSection(
    "Time and tokens",
    subtitle,
    renderScrollContainer("Stages", renderTable(headings, stages.map(renderRow))),
  );
}
