// The Tasks view: list, upload, download and remove tasks, and rename or retire their labels.

import { createButton, showMessage, trackActivity } from "./actions.js";
import { fetchJson, getLabels, requireWriteAccess, sendRequest } from "./api.js";
import { promptText, showDialog } from "./dialog.js";
import { createElement, createList, createParagraph, formatCount, formatNames, formatPercent, getElement, setChildren } from "./dom.js";
import { onFilesChosen } from "./files.js";
import { createAccuracySummary, createCostSummary, createReplacementWarning } from "./report.js";
import { showWriteResult, writeStack } from "./stack.js";

const MAX_LISTED_LABELS = 12;
const DOWNLOAD_URL_LIFETIME_MS = 60_000;
const ROLLBACK_HINT = "A rollback in History undoes this.";

const expandedTaskNames = new Set();  // kept across renders

export function render({ stack, status }) {
  getElement("checkpoint-upload").hidden = !(status.writable && stack.base);
  getElement("no-base").hidden = Boolean(stack.base);
  getElement("no-tasks").hidden = stack.tasks.length > 0;
  setChildren(getElement("task-cards"), stack.tasks.map((task) => createTaskCard(task, stack, status.writable)));
}

function createTaskCard(task, stack, isWritable) {
  const { name, labels, images, bytes, accuracy } = task;
  const createLabelRow = (label) => [
    createElement("bdi", {}, label),
    isWritable && createButton("Rename", () => renameLabel(label, stack), { ariaLabel: `Rename ${label} in ${name}` }),
    isWritable && createButton("Retire", () => retireLabel(label, stack), { ariaLabel: `Retire ${label} in ${name}` }),
  ];
  const details = createElement("details", { open: expandedTaskNames.has(name) },
    createElement("summary", { ariaLabel: `Labels of ${name}` }, isWritable ? "Rename or retire labels" : "All labels"),
    createList(labels.map(createLabelRow), "labels compact"));
  details.ontoggle = () => (details.open ? expandedTaskNames.add(name) : expandedTaskNames.delete(name));
  return createElement("article", { className: "card" },
    createElement("h3", {}, name),
    createParagraph(`${formatCount(labels.length, "label")} · ${formatCount(images, "image")} · ${(bytes / 1e6).toFixed(1)} MB`, "muted"),
    createParagraph(accuracy == null ? "Too few images for validation" : `${formatPercent(accuracy)} validation accuracy, with all tasks competing`),
    createParagraph(formatNames(labels, MAX_LISTED_LABELS)),
    details,
    isWritable && createElement("div", { className: "row" },
      createButton("Download", () => downloadCheckpoint(task), { ariaLabel: `Download ${name}` }),
      createButton("Remove", () => removeTask(task, stack), { ariaLabel: `Remove ${name}` })));
}

async function downloadCheckpoint({ name, relabelled }) {
  const request = sendRequest("GET", "checkpoint", { query: { task: name }, access: "write" });
  const href = URL.createObjectURL(await trackActivity(`Downloading ${name}`, request.then((response) => response.blob())));
  createElement("a", { href, download: `${name}.pt` }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_URL_LIFETIME_MS);
  const changes = Object.entries(relabelled).map(([label, to]) => (to === null ? `${label} retired` : `${label} renamed to ${to}`));
  if (changes.length) showMessage(`${name}.pt has the labels as trained. It does not carry these changes: ${formatNames(changes)}.`);
}

async function removeTask(task, stack) {
  const otherLabels = getLabels({ tasks: stack.tasks.filter((other) => other !== task) });
  const lostLabels = task.labels.filter((label) => !otherLabels.has(label));
  const effect = lostLabels.length
    ? `These labels are no longer predicted: ${formatNames(lostLabels)}.`
    : "Other tasks have all of its labels too.";
  if (!(await showDialog(`Remove ${task.name}?`, "Remove", createParagraph(`${effect} ${ROLLBACK_HINT}`)))) return;
  showWriteResult(await writeStack(`Removing ${task.name}`, stack.version, "DELETE", `tasks/${encodeURIComponent(task.name)}`));
}

const formatTasksWithLabel = (label, stack) => formatNames(stack.tasks.filter(({ labels }) => labels.includes(label)).map(({ name }) => name));

async function renameLabel(label, stack) {
  const to = await promptText(`Rename ${label}`, "Rename", "New name", { value: label, maxLength: 255 },
    createParagraph(`This applies to every task that has the label: ${formatTasksWithLabel(label, stack)}.`));
  if (to === null || to === label) return;
  const mergeEffect = createParagraph(`The label ${to} exists, so the two become one label. ${ROLLBACK_HINT}`);
  if (getLabels(stack).has(to.normalize()) && !(await showDialog(`Merge ${label} into ${to}?`, "Merge", mergeEffect))) return;
  showWriteResult(await writeStack(`Renaming ${label}`, stack.version, "POST", "labels/rename", { query: { label, to } }));
}

async function retireLabel(label, stack) {
  const effect = `It is no longer predicted by ${formatTasksWithLabel(label, stack)}. ${ROLLBACK_HINT}`;
  if (!(await showDialog(`Retire ${label}?`, "Retire", createParagraph(effect)))) return;
  showWriteResult(await writeStack(`Retiring ${label}`, stack.version, "POST", "labels/retire", { query: { label } }));
}

async function uploadCheckpoint([{ file }]) {
  await requireWriteAccess();
  const dryRun = fetchJson("POST", "tasks", { query: { dry_run: true, replace: true, drop_labels: true }, body: file, access: "write" });
  const { version, change, cost, dropped_labels } = await trackActivity(`Checking ${file.name}`, dryRun);
  const [, verb, name] = change.match(/^(\w+) (.*)$/s);
  const { tasks } = verb === "replace" ? await fetchJson("GET", "tasks", { query: { version } }) : { tasks: [] };
  const oldTask = tasks.find((task) => task.name === name), action = oldTask ? "Replace" : "Add";
  const content = [
    oldTask && createReplacementWarning(oldTask, dropped_labels),
    createAccuracySummary(cost.validation),
    createCostSummary(cost),
  ];
  if (!(await showDialog(`${action} ${name}?`, action, content))) return;
  const query = { replace: Boolean(oldTask), drop_labels: dropped_labels.length > 0 };
  showWriteResult(await writeStack(`Adding ${name}`, version, "POST", "tasks", { query, body: file }));
}

onFilesChosen(getElement("checkpoint-file"), uploadCheckpoint);
