// File inputs and drop targets. Both pass an array of {path, file}, where `path` is relative and uses "/".

import { createHandler, trackActivity } from "./actions.js";

export const attachPaths = (files) => [...files].map((file) => ({ path: file.webkitRelativePath || file.name, file }));

/** Drop the files that operating systems add to directories, such as .DS_Store. */
export const omitSystemFiles = (items) =>
  items.filter(({ path }) => !/(^|\/)(\.|(__macosx|@eadir|thumbs\.db|desktop\.ini)(\/|$))/i.test(path));

export function onFilesChosen(input, callback) {
  input.onchange = createHandler(() => {
    const items = attachPaths(input.files);
    input.value = "";
    return items.length && callback(items);
  });
  return input;
}

export function onFilesDropped(target, callback) {
  target.ondragover = () => target.classList.add("drag-over");
  target.ondragleave = () => target.classList.remove("drag-over");
  target.ondrop = createHandler(async ({ dataTransfer }) => {
    target.classList.remove("drag-over");
    const entries = [...dataTransfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
    const items = entries.length
      ? (await trackActivity("Listing the files", Promise.all(entries.map(readEntry)))).flat()
      : attachPaths(dataTransfer.files);
    if (!items.length) throw new Error("The drop held no files. Drop image files, or a directory of them.");
    await callback(items);
  });
  return target;
}

async function readEntry(entry) {
  if (entry.isFile) {
    return [{ path: entry.fullPath.slice(1), file: await new Promise((...callbacks) => entry.file(...callbacks)) }];
  }
  const reader = entry.createReader(), items = [];
  // readEntries returns a part of the directory at each call, and then an empty array.
  for (let batch; (batch = await new Promise((...callbacks) => reader.readEntries(...callbacks))).length; ) {
    items.push(await Promise.all(batch.map(readEntry)));
  }
  return items.flat(2);
}

// By default, a file that is dropped outside a target replaces the page.
for (const type of ["dragover", "drop"]) addEventListener(type, (event) => event.preventDefault());
