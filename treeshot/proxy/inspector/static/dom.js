// Element builders and formatters. A string child always becomes a text node, so stored data cannot inject markup.

export const getElement = (id) => document.getElementById(id);

export const isPlainObject = (value) => value != null && Object.getPrototypeOf(value) === Object.prototype;

/**
 * Usage: `createElement("td.number", {title: "..."}, ...children)`. The attributes object is optional. A function value
 * is added as an event listener; false, null and undefined values are omitted.
 */
export function createElement(selector, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = document.createElement(tagName);
  element.classList.add(...classNames.filter(Boolean));
  const attributes = isPlainObject(children[0]) ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  return setChildren(element, children);
}

/** Replace the children of `element` and return it. Arrays are flattened; false, null and undefined are omitted. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return element;
}

export const renderButton = (label, handleClick, ariaLabel) =>
  createElement("button", { type: "button", click: handleClick, "aria-label": ariaLabel }, label);

export const renderNotice = (...content) => createElement("div.notice", content);

export const renderError = (...content) => createElement("div.notice.error", { role: "alert" }, content);

export const renderLoading = (...content) => createElement("p.loading", createElement("span.spinner"), content);

export const renderEmptyState = (title, ...content) =>
  createElement("div.empty", createElement("h2", title), createElement("p", content));

export const renderSection = (title, subtitle, ...content) =>
  createElement(
    "section.panel",
    { "aria-label": title },
    createElement("header", createElement("h2", title), createElement("span.muted", subtitle)),
    content,
  );

/** The container is focusable, so that it can be scrolled with the keyboard. */
export const renderScrollContainer = (label, ...content) =>
  createElement("div.scroll-container", { tabindex: 0, role: "group", "aria-label": label }, content);

/** A "#" prefix in `headings` marks a numeric column. */
export function renderTable(headings, rows) {
  const headerCells = headings.map((heading) =>
    heading.startsWith("#") ? createElement("th.number", heading.slice(1)) : createElement("th", heading),
  );
  return createElement("table", createElement("thead", createElement("tr", headerCells)), createElement("tbody", rows));
}

/** Render a horizontal bar. `fraction` is clamped to [0, 1]. */
export function renderMeter(fraction) {
  const bar = createElement("span");
  bar.style.width = `${Math.max(0, Math.min(1, fraction || 0)) * 100}%`;
  return createElement("span.meter", bar);
}

export const formatCount = (count) => count.toLocaleString("en");

export const formatPlural = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

export const formatDecimal = (number) => (Number.isFinite(number) ? number.toFixed(2) : "");

export const formatDuration = (seconds) =>
  seconds < 1 ? `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms` : `${seconds.toFixed(1)} s`;

/** Announce `message` to screen readers only. */
export const announceStatus = (message) =>
  setChildren(getElement("announcement"), createElement("span.visually-hidden", message));

/** Display `message` until it fades out, and announce it to screen readers. */
export const showToast = (message) => setChildren(getElement("announcement"), createElement("span.toast", message));
