// Element construction and formatting. Strings become text nodes only, so no label or file name becomes markup.

export const getElement = (id) => document.getElementById(id);

/** Flatten nested arrays of children, and drop the falsy ones so that a child can be conditional. */
const flattenChildren = (children) => children.flat(Infinity).filter(Boolean);

export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...flattenChildren(children));
  return element;
}

export const setChildren = (element, ...children) => element.replaceChildren(...flattenChildren(children));

/** Show `text` in `element`, or hide the element if `text` is falsy. */
export const setOptionalText = (element, text) => Object.assign(element, { textContent: text || "", hidden: !text });

export const createParagraph = (text, className = "") => createElement("p", { className }, text);

export const createList = (items, className = "") =>
  createElement("ul", { className }, items.map((item) => createElement("li", {}, item)));

export function createTable(headers, rows) {
  const createRow = (tag, cells) => createElement("tr", {}, cells.map((cell) => createElement(tag, {}, String(cell))));
  return createElement("table", {}, createRow("th", headers), rows.map((cells) => createRow("td", cells)));
}

/** Create a preview of `file`. It hides itself for a format that the service reads but the browser does not. */
export function createImage(file, className = "") {
  const image = createElement("img", { src: URL.createObjectURL(file), className, alt: file.name });
  image.onload = image.onerror = ({ type }) => {
    URL.revokeObjectURL(image.src);
    image.hidden = type === "error";
  };
  return image;
}

export const formatPercent = (share) => (share == null ? "–" : `${(100 * share).toFixed(share % 1 ? 1 : 0)}%`);

export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export const formatTime = (timestamp) => new Date(timestamp).toLocaleString();

/** Join `names`, and give only the number of those past `maxCount`. */
export function formatNames(names, maxCount = 30) {
  const remainder = names.length > maxCount ? ` and ${names.length - maxCount} more` : "";
  return names.slice(0, maxCount).join(", ") + remainder;
}
