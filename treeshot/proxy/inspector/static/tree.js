// Render any search tree whose nodes have `children`, `visits`, `value` and arbitrary other fields.

import {
  createElement,
  formatDecimal,
  formatPlural,
  isPlainObject,
  renderButton,
  renderMeter,
  renderScrollContainer,
} from "./dom.js";

const STRUCTURAL_FIELDS = ["children", "visits", "value", "chosen", "example"];
const MAX_EXPANDED_NODES = 16;

export const isTree = (data) =>
  Array.isArray(data?.children) && Number.isFinite(data.visits) && data.children.every(isTree);

/**
 * `renderFields` renders a node's non-structural fields. For a tree of shots, also pass `renderExample`, which takes an
 * example id, and `shotIds`, the ids that were sent. Such a tree is shallow, so its layout is horizontal.
 */
export function renderTree(root, renderFields, { renderExample, shotIds } = {}) {
  const selectedNodes = new Set(
    findPath(root, (node) => node.chosen) ?? (shotIds && findPath(root, (_, path) => matchesShots(path, shotIds))),
  );
  const allNodes = flattenTree(root);
  const maxValue = allNodes.reduce((maximum, { value }) => (value > maximum ? value : maximum), 1);
  // An object-valued field that only the root has describes the whole search.
  const isSummaryField = ([name, value]) =>
    isPlainObject(value) && allNodes.every((node) => node === root || !(name in node));
  const summary = Object.fromEntries(getDisplayFields(root).filter(isSummaryField));

  function renderBranch(node) {
    const fields = getDisplayFields(node).filter((field) => node !== root || !isSummaryField(field));
    const isSelected = selectedNodes.has(node);
    const card = createElement(
      "div.node",
      isSelected && createElement("span.visually-hidden", "On the selected branch: "),
      renderExample && (node.example == null ? createElement("strong", "No shots") : renderExample(node.example)),
      fields.length > 0
        ? renderFields(Object.fromEntries(fields))
        : node === root && !renderExample && createElement("strong", "Root"),
      root.visits > 0 && createElement("div.reward", node.visits ? renderReward(node, maxValue) : "not scored"),
    );
    const item = createElement(isSelected ? "li.selected" : "li", card);
    if (!node.children.length) return item;
    const expandNode = () => item.append(createElement("ul", node.children.map(renderBranch)));
    if (renderExample || allNodes.length <= MAX_EXPANDED_NODES || node === root || isSelected) expandNode();
    else card.append(renderExpandButton(flattenTree(node).length - 1, expandNode));
    return item;
  }

  const tree = createElement(renderExample ? "ul.tree.horizontal" : "ul.tree", renderBranch(root));
  return createElement(
    "div.search",
    renderScrollContainer("Branches", tree),
    Object.keys(summary).length > 0 && createElement("div.search-summary", renderFields(summary)),
  );
}

const flattenTree = (node) => [node, ...node.children.flatMap(flattenTree)];

/** After expansion the node's card receives focus, so that Tab continues into its descendants. */
const renderExpandButton = (descendantCount, expandNode) =>
  renderButton(`Expand ${formatPlural(descendantCount, "node")}`, ({ target }) => {
    expandNode();
    target.parentElement.tabIndex = -1;
    target.parentElement.focus();
    target.remove();
  });

const getDisplayFields = (node) =>
  Object.entries(node).filter(([name, value]) => !STRUCTURAL_FIELDS.includes(name) && !isEmpty(value));

const isEmpty = (value) => value === null || value === "" || (typeof value === "object" && !Object.keys(value).length);

const renderReward = ({ value, visits }, maxValue) => [
  createElement("span", "reward ", createElement("strong", formatDecimal(value))),
  renderMeter(value / maxValue),
  createElement("span", formatPlural(visits, "visit")),
];

const matchesShots = (path, shotIds) =>
  path.length === shotIds.length + 1 && shotIds.every((id, index) => id === path[index + 1].example);

/** Return the path to the first node, in depth-first order, that satisfies `predicate(node, path)`, or null. */
function findPath(node, predicate, ancestors = []) {
  const path = [...ancestors, node];
  if (predicate(node, path)) return path;
  return node.children.reduce((match, child) => match ?? findPath(child, predicate, path), null);
}
