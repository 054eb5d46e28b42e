// The Train view: prepare a data set, show the service's summary of it, and submit it as a job.

import { createButton, createHandler, showMessage, trackActivity } from "./actions.js";
import { fetchJson, isJobActive, requireWriteAccess } from "./api.js";
import * as dataset from "./dataset.js";
import { showDialog } from "./dialog.js";
import { createElement, createList, createParagraph, formatCount, formatNames, getElement, setChildren, setOptionalText } from "./dom.js";
import { omitSystemFiles, onFilesChosen, onFilesDropped } from "./files.js";
import { createLabelCard } from "./label_cards.js";
import { writeStack } from "./stack.js";

const MAX_LISTED_REASONS = 100;
const BASE_WARNING = "The first job creates the base that all later tasks use, and the base stays even if you " +
  "discard the job. It is best made from 100 or more varied images, without Quick.";

const trainForm = getElement("train-form"), optionsForm = getElement("dataset-options");
const savedInputs = [...trainForm.querySelectorAll("input"), ...optionsForm.elements];

let currentStack, inspectionCache = {}, renderCount = 0;

export async function render({ stack, status }) {
  currentStack = stack;
  const unavailableReason =
    (!status.writable && "Training is off, because the service has no token. Start it with DAP_TOKEN set.") ||
    (!status.can_teach && "This service cannot train. Install dap-serve[train] on its machine, then restart it.");
  setOptionalText(getElement("train-unavailable"), unavailableReason);
  getElement("train-editor").hidden = Boolean(unavailableReason);
  if (unavailableReason) return;
  await renderOpenJobs();
  renderDataset({ interactive: false });  // not awaited, since inspecting an archive uploads it
}

async function renderOpenJobs() {
  const results = await Promise.allSettled(dataset.listOpenJobIds().map((id) => fetchJson("GET", `jobs/${id}`)));
  const jobs = results.map(({ value }) => value).filter(Boolean);
  for (const job of jobs) dataset.syncSubmission(job);
  const openJobs = jobs.filter((job) => isJobActive(job) || job.status === "review");
  setChildren(getElement("open-jobs"), openJobs.map(({ id, name }) => createElement("p", { className: "message" },
    "The job ", createElement("a", { href: `#jobs/${id}` }, name), " is not published yet. Its images stay here until it is.")));
}

/** Return the options form as query parameters. A textarea gives one value for each line, and "" is the empty value. */
const getOptionParameters = () => [...new FormData(optionsForm)].flatMap(([name, text]) =>
  text.split(/\r?\n/).filter((line) => line.trim()).map((line) => [name, line === '""' ? "" : line]));

/** Return the service's summary of `fileEntries`, from the cache if they and the options are unchanged. */
function inspectFiles(fileEntries, interactive) {
  const query = getOptionParameters();
  const key = JSON.stringify([query, fileEntries.map(({ revision }) => revision)]);
  if (inspectionCache.key !== key) {
    const body = dataset.buildForm(fileEntries, { omitImageContent: true });
    const request = requireWriteAccess(interactive)
      .then(() => fetchJson("POST", "datasets/inspect", { query, body, access: "write" }));
    const summary = trackActivity("Reading the data set", request);
    summary.catch(() => (inspectionCache = {}));
    inspectionCache = { key, summary };
  }
  return inspectionCache.summary;
}

/** Return the files to upload, the service's summary or its error, and a Map from each label to its examples. */
async function describeDataset(interactive) {
  const files = await dataset.listFiles(), unlabelled = files.filter(({ label }) => !label);
  const [{ value: summary, reason: error }] = await Promise.allSettled([unlabelled.length ? inspectFiles(unlabelled, interactive) : null]);
  const examples = [
    ...files.filter(({ label }) => label).map((entry) => ({ ...entry, name: entry.path, split: "train" })),
    ...(summary?.examples ?? []).map((example) => ({ ...dataset.entries.get(`path ${example.name}`), ...example })),
  ];
  const examplesByLabel = Map.groupBy(examples, ({ label }) => label);
  for (const { label, file } of dataset.entries.values()) {
    if (!file && !examplesByLabel.has(label)) examplesByLabel.set(label, []);
  }
  return { files, summary, error, examplesByLabel };
}

async function renderDataset({ interactive = true } = {}) {
  const renderIndex = ++renderCount;
  const { summary, error, examplesByLabel } = await describeDataset(interactive);
  if (renderIndex !== renderCount) return;
  const imageCount = [...examplesByLabel.values()].flat().length;
  const totals = `${formatCount(examplesByLabel.size, "label")}, ${formatCount(imageCount, "image")}`;
  const sources = new Set([...dataset.entries.values()].filter(({ label }) => !label).map(({ path }) => path.split("/")[0]));
  getElement("dataset-summary").hidden = dataset.entries.size === 0;
  setChildren(getElement("dataset-summary"),
    createElement("h3", {}, error ? "The data set was not read" : `Data set: ${totals}`),
    sources.size && createParagraph(`From ${formatNames([...sources], 5)}${summary ? `. Format: ${summary.format}` : ""}.`, "muted"),
    error && createParagraph(error.message, "warning"),
    summary && createList(summary.skipped.slice(0, MAX_LISTED_REASONS), "warning"),
    createElement("div", { className: "row compact" },
      error && createButton("Read it again", () => renderDataset()),
      createButton("Clear the data set", clearDataset)));
  getElement("options-panel").hidden = sources.size === 0;
  if (error?.status === 400) getElement("options-panel").open = true;
  const labels = [...examplesByLabel.keys()].sort(new Intl.Collator(undefined, { numeric: true }).compare);
  setChildren(getElement("label-cards"), labels.map((label) => {
    const examples = examplesByLabel.get(label);
    return createLabelCard(label, examples, {
      addImages: (items) => addImages(label, items),
      removeExamples,
      removeLabel: examples.every(({ file }) => file) && (() => removeExamples(examples, label)),
    });
  }));
}

function addFiles(items) {
  const [firstName, ...rest] = items[0].path.split("/"), { task } = trainForm.elements;
  if (items.every(({ path }) => path.split("/")[0] === firstName)) {
    task.value ||= rest.length ? firstName : firstName.replace(/(\.tar)?\.\w+$/, "");
    saveInputs();
  }
  reportDuplicates(dataset.addFiles(items));
  return renderDataset();
}

async function addImages(label, items) {
  reportDuplicates(await dataset.addLabelledImages(label, omitSystemFiles(items).map(({ file }) => file)));
  await renderDataset();
}

function reportDuplicates(count) {
  if (count) showMessage(`Replaced ${formatCount(count, "file")} that the data set already had.`);
}

/** Remove `examples`, and with `label` also its placeholder. A member of an archive is excluded by a glob. */
async function removeExamples(examples, label) {
  const { exclude } = optionsForm.elements;
  const globs = examples.filter(({ file }) => !file).map(({ name }) => name.replace(/[*?[]/g, "[$&]"));
  exclude.value = [exclude.value, ...globs].filter(Boolean).join("\n");
  saveInputs();
  await dataset.removeKeys([...examples.map(({ key }) => key), label && `label ${label}`].filter(Boolean));
  await renderDataset();
}

async function clearDataset() {
  if (!(await showDialog("Clear the data set?", "Clear", createParagraph("Its corrections are lost. Your files stay on disk.")))) return;
  dataset.removeEntries(() => true);
  await renderDataset();
}

async function submitJob() {
  const stack = currentStack, name = trainForm.elements.task.value.trim().normalize();
  const { files, error, examplesByLabel } = await describeDataset(true);
  if (error) throw error;
  const emptyLabels = [...examplesByLabel.keys()].filter((label) => !examplesByLabel.get(label).length);
  if (emptyLabels.length) throw new Error(`Add images to these labels, or remove them: ${formatNames(emptyLabels)}.`);
  if (!files.length) throw new Error("The data set is empty. Drop a directory, or add a label and its images.");
  const oldTask = stack.tasks.find((task) => task.name === name);
  if (oldTask && !(await confirmReplacement(oldTask, [...examplesByLabel.keys()]))) return;
  if (!stack.base && !(await showDialog("Start the stack with these images?", "Train", createParagraph(BASE_WARNING)))) return;
  const sentEntries = [...dataset.entries.values()];
  const query = [
    ...Object.entries({ name, quick: trainForm.elements.quick.checked, review: true, replace: Boolean(oldTask) }),
    ...(files.some(({ label }) => !label) ? getOptionParameters() : []),
  ];
  await requireWriteAccess();
  const job = await writeStack("Uploading the data set", stack.version, "POST", "jobs", { query, body: dataset.buildForm(files) });
  dataset.recordSubmission(job.id, sentEntries);
  location.hash = `#jobs/${job.id}`;
}

function confirmReplacement({ name, labels, images, relabelled }, newLabels) {
  const keptLabels = new Set(newLabels.map((label) => (Object.hasOwn(relabelled, label) ? relabelled[label] : label)));
  const lostLabels = labels.filter((label) => !keptLabels.has(label));
  return showDialog(`Replace the task ${name}?`, "Train a replacement",
    lostLabels.length && createParagraph(`The task loses these labels: ${formatNames(lostLabels)}.`, "warning"),
    createParagraph(`What it learned from its ${formatCount(images, "image")} is replaced by this data set when you ` +
      "publish the job. To keep both, cancel and choose another task name."));
}

const getValueProperty = (input) => (input.type === "checkbox" ? "checked" : "value");

function saveInputs() {
  localStorage.trainInputs = JSON.stringify(Object.fromEntries(savedInputs.map((input) => [input.name, input[getValueProperty(input)]])));
}

function restoreInputs() {
  for (const form of [trainForm, optionsForm]) form.reset();
  const values = JSON.parse(localStorage.trainInputs ?? "{}");
  for (const input of savedInputs.filter(({ name }) => name in values)) input[getValueProperty(input)] = values[input.name];
}

getElement("add-label-form").onsubmit = createHandler(({ target }) => {
  dataset.addLabel(target.elements.label.value.trim().normalize());
  target.reset();
  return renderDataset();
});
trainForm.onsubmit = createHandler(submitJob);
trainForm.oninput = optionsForm.oninput = saveInputs;
optionsForm.onchange = createHandler(() => renderDataset());
onFilesChosen(getElement("dataset-directory"), addFiles);
onFilesChosen(getElement("dataset-files"), addFiles);
onFilesDropped(getElement("dataset-drop"), addFiles);
dataset.entries.onRemoteChange = () => renderDataset({ interactive: false });
addEventListener("storage", restoreInputs);
addEventListener("datasetreset", () => {  // the name and the options described the previous data set
  localStorage.removeItem("trainInputs");
  restoreInputs();
});
restoreInputs();
