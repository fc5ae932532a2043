// Render a /treeshot/explain response: the search, the candidates, the evidence, each source's trace and the prompt.

import {
  createElement,
  formatDecimal,
  formatPlural,
  renderButton,
  renderMeter,
  renderScrollContainer,
  renderSection,
  renderTable,
  showToast,
} from "./dom.js";
import { correctExample } from "./editor.js";
import { renderImage, renderThumbnail } from "./images.js";
import { getPermissionError } from "./session.js";
import { renderTrace } from "./trace.js";
import { isTree, renderTree } from "./tree.js";

const INITIAL_CANDIDATE_COUNT = 6;
const MAX_LISTED_ANSWERS = 5;

export function renderExplanation(explanation, collection) {
  const { search, candidates, evidence, workings: traces } = explanation;
  const scores = getCandidateScores(explanation);
  return [
    search && !scores && renderSearch(explanation, collection),
    candidates.length > 0 && renderCandidates(explanation, collection, scores),
    evidence.length > 0 &&
      renderSection(
        "Evidence",
        "numbered as in the prompt",
        createElement("ol.evidence", evidence.map(renderEvidenceItem)),
      ),
    Object.entries(traces).map(([source, trace]) => renderSection(`Trace of ${source}`, "", renderTrace(trace))),
    renderPrompt(explanation.request),
  ];
}

/** Return the reranker's trace as a Map if it maps candidate ids to numbers (a table column), and null otherwise. */
function getCandidateScores({ search, candidates }) {
  const scores = new Map(Object.entries(search ?? {}));
  const ids = new Set(candidates.map(({ id }) => id));
  return scores.size && [...scores].every(([id, score]) => ids.has(id) && typeof score === "number") ? scores : null;
}

function renderSearch({ search, rerank, examples, candidates }, collection) {
  if (!isTree(search)) return renderSection("Search", rerank, renderTrace(search));
  const renderExample = (id) => {
    const { images, answer } = candidates.find((candidate) => candidate.id === id) ?? {};
    const caption = createElement(
      "div",
      createElement("div.id", { title: id }, id),
      createElement("strong.clamp", answer),
    );
    return createElement("div.shot", renderThumbnail(collection, images), caption);
  };
  const subtitle = search.visits
    ? `${rerank}; the selected branch is highlighted`
    : `${rerank} ended before it scored a branch`;
  return renderSection("Search tree", subtitle, renderTree(search, renderTrace, { renderExample, shotIds: examples }));
}

function renderCandidates({ candidates, examples, rerank }, collection, scores) {
  const renderRow = ({ id, images, question, answer, similarity }, index) => {
    const shotNumber = examples.indexOf(id) + 1;
    const badge = shotNumber > 0 && createElement("span.badge", `shot ${shotNumber}`);
    return createElement(
      shotNumber ? "tr.sent" : "tr",
      { hidden: !shotNumber && index >= INITIAL_CANDIDATE_COUNT && "" },
      createElement("td.number.muted", index + 1),
      createElement("td", renderThumbnail(collection, images)),
      createElement(
        "td.example",
        createElement("div", createElement("span.id", id), badge),
        createElement("div.clamp.muted", question),
      ),
      createElement("td.prose", createElement("strong.clamp", answer)),
      scores && createElement("td.number", formatDecimal(scores.get(id))),
      createElement("td.number", renderMeter(similarity.score), formatDecimal(similarity.score)),
      [similarity.image, similarity.text, similarity.support].map((value) =>
        createElement("td.number", formatDecimal(value)),
      ),
      createElement(
        "td.buttons",
        !getPermissionError(collection) &&
          renderButton("Correct", () => correctExample(collection, id), `Correct ${id}`),
      ),
    );
  };
  const rows = candidates.map(renderRow);
  const showAllRows = ({ target }) => {
    for (const row of rows) row.hidden = false;
    target.previousSibling.focus();
    target.remove();
  };
  const scoreHeadings = [...(scores ? [`#${rerank}`] : []), "#Similarity", "#Image score", "#Text score", "#Vote"];
  const headings = ["#Rank", "Image", "Example", "Answer", ...scoreHeadings, ""];
  return renderSection(
    "Candidates",
    `${candidates.length} retrieved, ${examples.length} sent`,
    renderScrollContainer("Table of candidates", renderTable(headings, rows)),
    rows.some((row) => row.hidden) && renderButton(`Show all ${candidates.length}`, showAllRows),
  );
}

function renderEvidenceItem({ number, source, text, answers, score, images, citations }) {
  const suffix = answers.length > MAX_LISTED_ANSWERS ? ` and ${answers.length - MAX_LISTED_ANSWERS} more` : "";
  const summary = answers.length
    ? `concludes ${answers.slice(0, MAX_LISTED_ANSWERS).join(", ")}${suffix}`
    : `score ${formatDecimal(score)}`;
  return createElement(
    "li",
    createElement("span.badge", number),
    createElement(
      "div",
      createElement(
        "div.evidence-header",
        createElement("strong", source),
        createElement("span.muted", summary),
        citations.map(renderCitation),
      ),
      createElement("p.text", text),
      images.length > 0 &&
        createElement(
          "div.images",
          images.map((url) => renderImage(url, `Image of evidence ${number}`)),
        ),
    ),
  );
}

function renderCitation({ document: title, page, url }) {
  const label = [title || url, page != null && `page ${page}`].filter(Boolean).join(", ");
  const parsedUrl = URL.canParse(url) && new URL(url);
  if (!parsedUrl || !["http:", "https:"].includes(parsedUrl.protocol)) return createElement("cite", label);
  const link = createElement("a", { href: parsedUrl.href, target: "_blank", rel: "noopener noreferrer" }, label);
  // The host is displayed because a web page's title is untrusted.
  return createElement("cite", link, Boolean(title) && createElement("span.muted", ` ${parsedUrl.host}`));
}

function renderPrompt(request) {
  const renderPart = ({ type, text, image_url }) =>
    type === "image_url" ? renderImage(image_url.url, "An image in the prompt") : createElement("p.text", text);
  const renderMessage = ({ role, content }) =>
    createElement(
      "li",
      createElement("span.role", role),
      createElement("div", typeof content === "string" ? createElement("p.text", content) : content.map(renderPart)),
    );
  const copyRequest = async () => {
    await navigator.clipboard.writeText(JSON.stringify(request, null, 2));
    showToast("Copied the request");
  };
  const subtitle = [request.model && `${request.model} · `, formatPlural(request.messages.length, "message")];
  // The Clipboard API is available only over HTTPS and on localhost.
  const copyButton = isSecureContext && renderButton("Copy as JSON", copyRequest);
  return renderSection(
    "Final prompt",
    subtitle,
    createElement("ol.prompt", request.messages.map(renderMessage)),
    copyButton,
  );
}
