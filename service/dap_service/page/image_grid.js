// A grid of captured images, each a checkbox, with range selection and arrow keys. It is one tab stop.

import { sendRequest } from "./api.js";
import { createElement, formatPercent } from "./dom.js";

// An <img src> cannot send the token, so each image is fetched when it nears the viewport.
const imageLoader = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) if (isIntersecting) loadImage(target);
}, { rootMargin: "400px" });

async function loadImage(image) {
  imageLoader.unobserve(image);
  try {
    const response = await sendRequest("GET", `review/images/${image.dataset.id}`, { access: "write", interactive: false });
    image.src = URL.createObjectURL(await response.blob());
    image.onload = () => URL.revokeObjectURL(image.src);
  } catch {
    image.alt = "Unavailable";
  }
}

function createCell({ id, prediction, reasons }, checked) {
  const caption = prediction.unknown ? "unknown" : `${prediction.label} ${formatPercent(prediction.confidence)}`;
  const image = createElement("img", { alt: "" });
  image.dataset.id = id;
  imageLoader.observe(image);
  return createElement("label", { title: `${caption}; captured as ${reasons.join(", ")}` },
    createElement("input", { type: "checkbox", value: id, checked, tabIndex: -1 }), image, createElement("span", {}, caption));
}

/** Return `{element, toggleAll}` for the `items` of GET /v1/review. `element` emits `change` for each selection. */
export function createImageGrid(name, items, selectedIds) {
  const cells = items.map((item) => createCell(item, selectedIds.has(item.id)));
  const element = createElement("div", { className: "image-grid", role: "group", ariaLabel: name }, cells);
  const checkboxes = cells.map((cell) => cell.firstChild);
  let anchorIndex = 0;
  checkboxes[0].tabIndex = 0;

  function setRange(from, to, checked) {
    for (const checkbox of checkboxes.slice(Math.min(from, to), Math.max(from, to) + 1)) checkbox.checked = checked;
    element.dispatchEvent(new Event("change", { bubbles: true }));
  }
  const toggleAll = () => setRange(0, items.length - 1, !checkboxes.every(({ checked }) => checked));

  element.addEventListener("focusin", ({ target }) => {
    for (const checkbox of checkboxes) checkbox.tabIndex = checkbox === target ? 0 : -1;
  });
  element.onclick = ({ target, shiftKey }) => {
    const index = checkboxes.indexOf(target);
    if (index < 0) return;
    if (shiftKey) setRange(anchorIndex, index, target.checked);
    anchorIndex = index;
  };
  element.onkeydown = (event) => {
    const index = checkboxes.indexOf(event.target);
    const columnCount = getComputedStyle(element).gridTemplateColumns.split(" ").length;
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount }[event.key];
    if (step) {
      const nextIndex = Math.min(Math.max(index + step, 0), items.length - 1);
      if (event.shiftKey) setRange(index, nextIndex, true);
      checkboxes[nextIndex].focus();
    } else if (event.key === "a" && (event.ctrlKey || event.metaKey)) {
      toggleAll();
    } else {
      return;
    }
    event.preventDefault();
  };
  return { element, toggleAll };
}
