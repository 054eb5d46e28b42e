// The validation results of a new task, and its effect on the stack's other tasks.

import { createElement, createImage, createList, createParagraph, createTable, formatCount, formatNames, formatPercent } from "./dom.js";

const MAX_LISTED_COLLISIONS = 3;
const MAX_LISTED_REASONS = 500;

const createHeading = (text) => createElement("h4", {}, text);

const formatCollisions = (collisions) => collisions.slice(0, MAX_LISTED_COLLISIONS)
  .map(({ share, label, taken_by }) => `${formatPercent(share)} of ${label} predicted as ${taken_by}`).join("; ");

/** `validation` is a job's `report` or a write's `cost.validation`. */
export function createAccuracySummary({ accuracy, accuracy_interval: interval, collisions, validation_images: imageCount }) {
  if (accuracy == null) return createParagraph("The accuracy is not measured. That needs 3 or more images for each label.");
  const sample = ` on ${formatCount(imageCount, "validation image")}`;
  // Only a job record of format 1 has an accuracy without an interval.
  if (!interval) return createParagraph(`${formatPercent(accuracy)} accuracy${sample}, among this task's labels only.`);
  return [
    createParagraph(`${formatPercent(accuracy)} accuracy${sample}, with all tasks competing ` +
      `(95% confidence interval: ${interval.map(formatPercent).join(" to ")}).`),
    collisions.length && createParagraph(`Old labels take images from the new ones: ${formatCollisions(collisions)}.`, "warning"),
  ];
}

/** `images` maps the paths in the job's report to the files that this browser has. */
export function createReport(job, images) {
  // `cost.validation` is for the latest checked version, but only the report's mistakes have file names.
  const latest = job.cost?.validation.accuracy == null ? {} : job.cost.validation;
  const report = { ...job.report, ...latest, mistakes: job.report.mistakes };
  const rows = report.labels.map((score) => [score.label, score.images, formatPercent(score.precision), formatPercent(score.recall)]);
  const createFigure = (path, caption) => createElement("figure", { title: path },
    images.has(path) ? createImage(images.get(path)) : path, createElement("figcaption", {}, caption));
  const mistakes = report.mistakes.map(({ image, label, predicted }) => createFigure(image, `${label}, predicted as ${predicted}`));
  const suspects = report.suspects.map(({ path, label, predicted }) =>
    createFigure(path, `${path}: labelled ${label}, but resembles ${predicted}`));
  return [
    createAccuracySummary(report),
    createParagraph(`The task has ${formatCount(report.images, "image")}. ${report.generator}`, "muted"),
    rows.length && [
      createTable(["Label", "Images", "Precision", "Recall"], rows),
      createParagraph("Precision: how often a prediction of the label was correct. Recall: how many of its images got it.", "muted"),
    ],
    suspects.length && [
      createHeading("Probably mislabelled"),
      createParagraph("The task was trained on these images too. If a label is wrong, correct it and train again.", "muted"),
      createElement("div", { className: "thumbnails" }, suspects),
    ],
    mistakes.length && [createHeading("Mistakes at the end of training"), createElement("div", { className: "thumbnails" }, mistakes)],
    report.skipped.length && createElement("details", {},
      createElement("summary", {}, `${report.skipped.length} skipped`), createList(report.skipped.slice(0, MAX_LISTED_REASONS))),
  ];
}

export function createCostSummary({ tasks, shared_labels, similar_labels }) {
  const { checked = [], unchecked = [] } = Object.groupBy(tasks, ({ share }) => (share == null ? "unchecked" : "checked"));
  const affected = checked.filter(({ share }) => share > 0);
  const sampleSize = checked.reduce((sum, { probes }) => sum + probes, 0);
  const lines = [
    !tasks.length && "None: there are no other tasks.",
    checked.length && `Checked on ${formatCount(sampleSize, "validation image")} of ${formatCount(checked.length, "other task")}` +
      (affected.length ? "." : ": the new task takes none of them."),
    ...affected.map(({ task, share, collisions }) =>
      `${task} loses about ${formatPercent(share)} of its images: ${formatCollisions(collisions)}.`),
    unchecked.length && `Not checked, for lack of validation images: ${formatNames(unchecked.map(({ task }) => task))}.`,
    ...shared_labels.map(({ label, tasks: taskNames }) => `${label} is also in ${formatNames(taskNames)}. They count as one label.`),
    ...Object.entries(similar_labels).map((pair) => `${pair.join(" and ")} differ in case, so they count as two labels.`),
  ];
  return [createHeading("Cost to other tasks"), lines.filter(Boolean).map((line) => createParagraph(line))];
}

/** `preview` is a job's estimated effect on the captured images. */
export function createPreview({ sample_images, changed_images, changes, labelled_images, conflicting_images, conflicts }) {
  const formatLabel = (label) => label ?? "(unknown)";
  return [
    createHeading("Effect on captured images"),
    sample_images && createParagraph(`It changes ${changed_images} of the ${formatCount(sample_images, "prediction")} in the random sample.`),
    changes.length && createTable(["Now", "With this task", "Images"],
      changes.map(({ before, after, images }) => [formatLabel(before), formatLabel(after), images])),
    labelled_images && createParagraph(
      `Of ${formatCount(labelled_images, "labelled image")}, ${conflicting_images} would be predicted as another label.`, conflicting_images ? "warning" : ""),
    conflicts.length && createTable(["Label", "Predicted", "By task", "Images"],
      conflicts.map(({ label, predicted, task, images }) => [label, predicted, task, images])),
  ];
}

/** Describe what replacing `oldTask` removes. `droppedLabels` are from the service's dry run. */
export const createReplacementWarning = (oldTask, droppedLabels) => [
  createParagraph(`This replaces the current ${oldTask.name}, which was trained on ${formatCount(oldTask.images, "image")}. ` +
    "A rollback in History restores it."),
  droppedLabels.length && createParagraph(`The task loses these labels: ${formatNames(droppedLabels)}.`, "warning"),
];
