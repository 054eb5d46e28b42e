// The data set that is being prepared. The service derives labels from paths and label files; the page does not.

import { isJobActive } from "./api.js";
import { PersistentMap } from "./persistent_map.js";

const MAX_SUBMISSIONS = 20;

/**
 * key → {key, revision, path, file, label}. An entry is one of three kinds:
 * a file with a relative path and no `label`, an image with a `label`, or a `label` with no file yet.
 */
export const entries = await PersistentMap.open("dataset");

/** job id → {revisions, images}: the entries that were sent, and then the images that its report names. */
const submissions = await PersistentMap.open("submissions");

const hashes = new WeakMap();

/** Return a 64-bit content hash. `crypto.subtle` is unavailable over plain HTTP. */
async function hashFile(file) {
  if (!hashes.has(file)) {
    let low = 0x811c9dc5, high = file.size;
    for (const byte of new Uint8Array(await file.arrayBuffer())) {
      low = Math.imul(low ^ byte, 0x01000193);
      high = Math.imul((high << 5 | high >>> 27) ^ byte, 0x9e3779b1);
    }
    hashes.set(file, [low, high].map((word) => (word >>> 0).toString(16).padStart(8, "0")).join(""));
  }
  return hashes.get(file);
}

/** Store `newEntries`, and return the number that replaced an entry of the same key. */
function putEntries(newEntries) {
  const expectedSize = entries.size + newEntries.length;
  const revision = crypto.getRandomValues(new Uint32Array(2)).join("-");
  entries.update(newEntries.map((entry) => [entry.key, { ...entry, revision: `${revision} ${entry.key}` }]));
  return expectedSize - entries.size;
}

export const addFiles = (items) => putEntries(items.map(({ path, file }) => ({ key: `path ${path}`, path, file })));

export function addLabel(label) {
  putEntries([{ key: `label ${label}`, label }]);
}

/** Add `files` under `label`. An image is keyed by its content, so its latest label replaces earlier ones. */
export async function addLabelledImages(label, files) {
  const newEntries = [];
  for (const file of files) {
    const hash = await hashFile(file);
    const path = `${hash}/${file.name.replace(/["\\]|^\./g, "_")}`;  // a form would escape these characters
    newEntries.push({ key: `image ${hash}`, path, file, label });
  }
  return putEntries(newEntries);
}

export function removeEntries(predicate) {
  entries.update([...entries.values()].filter(predicate).map(({ key }) => [key, null]));
  if (!entries.size) dispatchEvent(new Event("datasetreset"));
}

/** Remove the entries with `keys`, and the identical files that a removed labelled image overrode. */
export async function removeKeys(keys) {
  const visibleKeys = new Set((await listFiles()).map(({ key }) => key)), removedKeys = new Set(keys);
  for (const { key, file } of entries.values()) {
    if (file && !visibleKeys.has(key) && removedKeys.has(`image ${await hashFile(file)}`)) removedKeys.add(key);
  }
  removeEntries(({ key }) => removedKeys.has(key));
}

/** Return the entries to upload. A labelled image overrides an identical file that has only a path. */
export async function listFiles() {
  const { labelled = [], unlabelled = [] } = Object.groupBy(
    [...entries.values()].filter(({ file }) => file), ({ label }) => (label ? "labelled" : "unlabelled"));
  if (!labelled.length) return unlabelled;  // reading `size` costs a system call for each file
  const labelledSizes = new Set(labelled.map(({ file }) => file.size)), remaining = [];
  for (const entry of unlabelled) {
    if (!(labelledSizes.has(entry.file.size) && entries.has(`image ${await hashFile(entry.file)}`))) remaining.push(entry);
  }
  return [...remaining, ...labelled];
}

/** Build the body of POST /v1/jobs. Inspection reads no image, so `omitImageContent` sends empty ones. */
export function buildForm(fileEntries, { omitImageContent = false } = {}) {
  const form = new FormData();
  const emptyContent = new Blob();
  let currentLabel;
  for (const { path, file, label } of fileEntries) {
    if (label && label !== currentLabel) form.append("label", (currentLabel = label));
    form.append(label ? "image" : "dataset", omitImageContent && file.type.startsWith("image/") ? emptyContent : file, path);
  }
  return form;
}

export function recordSubmission(jobId, sentEntries) {
  const expiredIds = [...submissions.keys()].sort().slice(0, 1 - MAX_SUBMISSIONS);
  const revisions = new Set(sentEntries.map(({ revision }) => revision));
  submissions.update([...expiredIds.map((id) => [id, null]), [jobId, { revisions, images: null }]]);
}

/** Return the ids of the jobs that were submitted from this browser, and have not been seen to end. */
export const listOpenJobIds = () => [...submissions].filter(([, { revisions }]) => revisions).map(([id]) => id);

/**
 * Update the stored submission for `job`, and return a Map from the paths in its report to their files.
 * A published job's entries leave the data set; entries that were added after its submission stay.
 */
export function syncSubmission(job) {
  let { revisions, images } = submissions.get(job.id) ?? {};
  if (revisions && !isJobActive(job)) {
    const isSent = ({ revision }) => revisions.has(revision);
    const paths = new Set(job.report && [...job.report.mistakes.map(({ image }) => image), ...job.report.suspects.map(({ path }) => path)]);
    images ??= new Map([...entries.values()].filter((entry) => isSent(entry) && paths.has(entry.path))
      .map(({ path, file }) => [path, file]));
    if (job.status === "done" && entries.values().some(isSent)) {
      removeEntries(isSent);
      dispatchEvent(new Event("datasetreset"));
    }
    submissions.update([[job.id, { revisions: job.status === "review" ? revisions : null, images }]]);
  }
  return images ?? new Map();
}
