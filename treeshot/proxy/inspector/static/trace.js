// Render a plugin's trace. A trace is arbitrary JSON, so its structure determines the layout.

import { createElement, formatDecimal, isPlainObject, renderMeter, renderScrollContainer, renderTable } from "./dom.js";
import { isTree, renderTree } from "./tree.js";

const isScalar = (data) => data === null || typeof data !== "object";
const isFlat = (data) => isScalar(data) || (Array.isArray(data) && data.every(isScalar));
const hasOnlyFractions = (data) =>
  Object.values(data).every((value) => typeof value === "number" && value >= 0 && value <= 1);
/** Exactly one non-zero value is treated as a one-hot distribution, not as counts. */
const hasOnlyCounts = (data) =>
  Object.values(data).every(Number.isInteger) && Object.values(data).filter(Boolean).length !== 1;
const isTableRow = (data) =>
  isPlainObject(data) && !isTree(data) && !hasOnlyFractions(data) && Object.values(data).some(isScalar);
const formatFieldName = (name) => name.replaceAll("_", " ");

export function renderTrace(data) {
  if (isScalar(data)) return renderScalar(data);
  if (isTree(data)) return renderTree(data, renderTrace);
  if (!Object.keys(data).length) return renderScalar(null);
  if (Array.isArray(data)) return renderList(data);
  if (hasOnlyFractions(data) && !hasOnlyCounts(data)) return renderDistribution(data);
  if (Object.values(data).every(isTableRow)) return renderRecords(Object.values(data), Object.keys(data));
  const renderField = ([name, value]) =>
    createElement(
      isFlat(value) ? "div" : "div.nested",
      createElement("dt", formatFieldName(name)),
      createElement("dd", renderTrace(value)),
    );
  return createElement("dl.fields", Object.entries(data).map(renderField));
}

function renderScalar(value) {
  if (value === null || value === "") return createElement("span.muted", "none");
  if (typeof value === "boolean") return value ? "yes" : "no";
  return createElement(
    "span.text",
    typeof value === "number" && !Number.isInteger(value) ? formatDecimal(value) : value,
  );
}

function renderList(items) {
  if (items.every(isScalar))
    return createElement(
      "ul.values",
      items.map((item) => createElement("li", renderScalar(item))),
    );
  if (items.every((item) => isPlainObject(item) && Object.values(item).every(isFlat))) return renderRecords(items);
  return createElement(
    "ol.steps",
    items.map((item) => createElement("li", renderTrace(item))),
  );
}

/** Render `records` as a table, with optional `rowNames`. Each nested value is a collapsed row spanning all columns. */
function renderRecords(records, rowNames) {
  const columns = [...new Set(records.flatMap(Object.keys))].filter((name) =>
    records.some((record) => record[name] != null && isFlat(record[name])),
  );
  const renderCell = (record, name) =>
    createElement("td", Object.hasOwn(record, name) && isFlat(record[name]) && renderTrace(record[name]));
  const renderCollapsibleRow = ([name, value]) => {
    const details = createElement("details", createElement("summary", formatFieldName(name)), renderTrace(value));
    return createElement(
      "tr.collapsible",
      rowNames && createElement("td"),
      createElement("td", { colspan: columns.length }, details),
    );
  };
  const renderRecord = (record, index) => [
    createElement(
      "tr",
      rowNames && createElement("th", { scope: "row" }, rowNames[index]),
      columns.map((name) => renderCell(record, name)),
    ),
    Object.entries(record)
      .filter(([, value]) => !isFlat(value))
      .map(renderCollapsibleRow),
  ];
  const headings = [...(rowNames ? [""] : []), ...columns.map(formatFieldName)];
  return renderScrollContainer("Table", createElement("div.records", renderTable(headings, records.map(renderRecord))));
}

function renderDistribution(distribution) {
  const renderEntry = ([name, fraction]) => [
    createElement("span.text", name),
    renderMeter(fraction),
    createElement("span.number", formatDecimal(fraction)),
  ];
  return createElement("div.distribution", Object.entries(distribution).map(renderEntry));
}
