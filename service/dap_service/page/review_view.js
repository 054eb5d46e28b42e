// The Review view: groups of captured images to label or discard, and training on the labelled ones.
// The fragment is #review/SUBSET, or #review/SUBSET-OFFSET for a later page.

import { createButton, createHandler, showMessage, trackActivity } from "./actions.js";
import { fetchJson } from "./api.js";
import { showDialog } from "./dialog.js";
import { createElement, createParagraph, formatCount, formatPercent, getElement, setChildren } from "./dom.js";
import { createImageGrid } from "./image_grid.js";
import { refreshPage } from "./router.js";

const PAGE_SIZE = 20;
const SUBSET_TITLES = { unlabelled: "Unlabelled", sample: "Random sample", labelled: "Labelled" };
const DEFAULT_TASK_NAME = "reviewed";

const groupList = getElement("review-groups"), labelForm = getElement("review-label-form"), trainForm = getElement("review-train-form");

const listCheckboxes = () => [...groupList.querySelectorAll("input[type=checkbox]")];
const getSelectedIds = () => listCheckboxes().filter(({ checked }) => checked).map(({ value }) => value);

export async function render({ status, argument = "", signal, interactive }) {
  getElement("review-read-only").hidden = status.writable;
  if (!status.writable) return;
  const [, subset = "unlabelled", offsetText = 0] = argument.match(/^(unlabelled|sample|labelled)(?:-(\d+))?$/) ?? [];
  const offset = Number(offsetText);
  const page = await fetchJson("GET", "review", { query: { subset, offset, limit: PAGE_SIZE }, access: "write", interactive });
  if (signal.aborted) return;
  if (offset && !page.groups.length) return location.replace(`#review/${subset}`);
  const counts = page.image_counts, selectedIds = new Set(getSelectedIds());
  getElement("review-capture-off").hidden = page.capture.length > 0;
  getElement("review-content").hidden = !(page.capture.length || counts.unlabelled || counts.labelled);
  setChildren(getElement("review-subsets"), Object.entries(SUBSET_TITLES).map(([name, title]) => createElement("a",
    { href: `#review/${name}`, className: "button", ariaCurrent: name === subset ? "page" : null },
    `${title} (${counts[name].toLocaleString("en")})`)), createButton("Refresh", () => refreshPage()));
  getElement("review-accuracy").textContent = describeAccuracy(page.production);
  setChildren(groupList, page.groups.length
    ? page.groups.map((group, index) => createGroup(group, offset + index + 1, selectedIds))
    : createParagraph("No images here."));
  setChildren(getElement("review-pages"),
    offset > 0 && createElement("a", { href: `#review/${subset}-${Math.max(offset - PAGE_SIZE, 0)}` }, "Previous groups"),
    page.next_offset && createElement("a", { href: `#review/${subset}-${page.next_offset}` }, "Next groups"));
  labelForm.hidden = !page.groups.length;
  trainForm.hidden = !counts.labelled || !status.can_teach;
  trainForm.task.defaultValue = page.tasks[0] ?? DEFAULT_TASK_NAME;
  getElement("review-train").textContent = `Train on ${formatCount(counts.labelled, "labelled image")}`;
  renderSelection();
}

function describeAccuracy({ accuracy, accuracy_interval: interval, labelled, sampled }) {
  if (!interval) return sampled ? "Label the random sample to measure the production accuracy." : "";
  return `Production accuracy: ${formatPercent(accuracy)} (95% confidence interval: ${interval.map(formatPercent).join(" to ")}), ` +
    `from ${labelled} labelled of ${formatCount(sampled, "sampled image")}.`;
}

function createGroup({ items, sample, suggested_label: suggestion }, number, selectedIds) {
  const title = items[0].label ?? `Group ${number}`, grid = createImageGrid(title, items, selectedIds);
  function selectGroup() {
    grid.toggleAll();
    labelForm.label.focus({ preventScroll: true });
  }
  return createElement("article", { className: "card compact" },
    createElement("div", { className: "row" },
      createElement("h3", {}, title),
      createElement("span", { className: "muted" }, formatCount(items.length, "image"), sample && ", random sample"),
      createButton("Select all", selectGroup, { ariaLabel: `Select all of ${title}` }),
      suggestion && createButton(`Label all as ${suggestion}`, () => labelImages(items.map(({ id }) => id), suggestion))),
    grid.element);
}

function renderSelection() {
  getElement("review-selection").textContent = `${formatCount(getSelectedIds().length, "image")} selected`;
}

function requireSelection() {
  const ids = getSelectedIds();
  if (!ids.length) throw new Error("Select one or more images first.");
  return ids;
}

async function sendFeedback(activity, feedback) {
  const request = fetchJson("POST", "feedback", { body: JSON.stringify(feedback), access: "write" }).then((result) => {
    for (const checkbox of listCheckboxes()) checkbox.checked &&= !feedback.ids.includes(checkbox.value);
    return result;
  });
  return trackActivity(activity, request.finally(() => refreshPage()));
}

async function labelImages(ids, label) {
  const { images, previous_labels: previousLabels } = await sendFeedback("Labelling", { ids, label });
  const replacements = Object.entries(previousLabels).map(([name, count]) => ` This replaces ${name} on ${formatCount(count, "image")}.`);
  showMessage(`Labelled ${formatCount(images, "image")} as ${label}.${replacements.join("")}`);
}

const discardSelection = createHandler(async () => {
  const ids = requireSelection(), count = formatCount(ids.length, "image");
  if (!(await showDialog(`Discard ${count}?`, "Discard", createParagraph("This deletes the images and their labels permanently.")))) return;
  await sendFeedback("Discarding", { ids, discard: true });
  showMessage(`Discarded ${count}.`);
});

labelForm.onsubmit = createHandler(async () => {
  await labelImages(requireSelection(), labelForm.label.value.trim());
  labelForm.reset();
  listCheckboxes()[0]?.focus({ preventScroll: true });
});

trainForm.onsubmit = createHandler(async () => {
  const { version } = await fetchJson("GET", "tasks");
  const query = { name: trainForm.task.value.trim(), source: "review", review: true, expect: version };
  const { id } = await trackActivity("Starting the job", fetchJson("POST", "jobs", { query, access: "write" }));
  location.hash = `#jobs/${id}`;
});

getElement("review-discard").onclick = discardSelection;
groupList.addEventListener("change", renderSelection);
groupList.addEventListener("keydown", (event) => {
  if (event.target.type !== "checkbox") return;
  if (event.key === "Enter") {
    event.preventDefault();  // or the key would submit the form that receives the focus
    labelForm.label.focus({ preventScroll: true });
  } else if (event.key === "Delete") {
    discardSelection(event);
  } else if (event.key === "Escape") {
    for (const checkbox of listCheckboxes()) checkbox.checked = false;
    renderSelection();
  }
});
