// The Classify view: predictions for chosen, dropped or pasted images, and corrections of them.

import { createHandler, showMessage } from "./actions.js";
import { fetchJson } from "./api.js";
import { addLabelledImages } from "./dataset.js";
import { createElement, createImage, createParagraph, formatPercent, getElement, setChildren } from "./dom.js";
import { attachPaths, omitSystemFiles, onFilesChosen, onFilesDropped } from "./files.js";

const MAX_CARDS = 60;
const UNKNOWN_EXPLANATION = "It is unlike the training images of every label. The percentages only rank the known " +
  "labels against each other, so even a high one is not a match.";

const view = getElement("classify-view");

export function render({ stack }) {
  getElement("classify-empty").hidden = stack.tasks.length > 0;
}

async function classifyFiles(items) {
  const files = omitSystemFiles(items).map(({ file }) => file);
  if (files.length > MAX_CARDS) showMessage(`These are the first ${MAX_CARDS} images. For more, use dap predict.`);
  const cards = files.slice(0, MAX_CARDS).map((file) =>
    createElement("article", { className: "card" }, createImage(file, "photo"), createParagraph(file.name, "muted")));
  const container = getElement("predictions");
  setChildren(container, [...cards, ...container.children].slice(0, MAX_CARDS));
  for (const [index, card] of cards.entries()) {
    try {
      const { version, predictions } = await fetchJson("POST", "classify", { query: { top: 3 }, body: files[index] });
      card.append(createPrediction(predictions[0], version), createCorrectionForm(files[index]));
    } catch (error) {
      if (error.status === 401) {  // the user cancelled the prompt, which the next image would open again
        for (const pendingCard of cards.slice(index)) pendingCard.remove();
        throw error;
      }
      card.append(createParagraph(error.message, "warning"));
    }
  }
}

function createPrediction({ label, task, unknown, top }, version) {
  const scores = top.map((score) => createElement("div", { className: "score" },
    createElement("bdi", {}, score.label), createElement("span", {}, formatPercent(score.confidence)),
    createElement("div", { className: "bar" }, createElement("div", { style: `width: ${100 * score.confidence}%` }))));
  return createElement("div", { className: unknown ? "unknown" : "" },
    createElement("h3", {}, unknown ? "Unknown image" : label),
    unknown && createParagraph(UNKNOWN_EXPLANATION),
    createParagraph(`${unknown ? "Closest task" : "Task"}: ${task} · version ${version}`, "muted"),
    scores);
}

function createCorrectionForm(file) {
  const input = createElement("input", { required: true, maxLength: 255, pattern: ".*\\S.*" });
  input.setAttribute("list", "known-labels");
  const form = createElement("form", { className: "row" },
    createElement("label", { className: "field" }, "Correct label", input), createElement("button", {}, "Add to the data set"));
  const details = createElement("details", {}, createElement("summary", {}, "Wrong? Correct it"), form);
  form.onsubmit = createHandler(async () => {
    const label = input.value.trim().normalize();
    await addLabelledImages(label, [file]);
    const link = createElement("a", { href: "#train" }, "the data set");
    details.replaceWith(createElement("p", {}, "Added to ", link, ` as ${label}.`));
    link.focus();
  });
  return details;
}

onFilesChosen(getElement("classify-files"), classifyFiles);
onFilesChosen(getElement("classify-camera"), classifyFiles);
onFilesDropped(view, classifyFiles);
addEventListener("paste", createHandler(({ clipboardData }) => !view.hidden && classifyFiles(attachPaths(clipboardData.files))));
