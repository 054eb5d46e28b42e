// One card for each label of the data set, with its images.

import { createButton } from "./actions.js";
import { createElement, createImage, createParagraph, formatCount } from "./dom.js";
import { onFilesChosen, onFilesDropped } from "./files.js";

const INITIAL_IMAGE_COUNT = 8;
const IMAGE_PAGE_SIZE = 100;

const visibleImageCounts = new Map();  // label → count, kept across renders

/**
 * `examples` are {name, split, file}; a member of an archive has no `file`.
 * `callbacks` has addImages(items), removeExamples(examples) and, if the label can be removed, removeLabel().
 */
export function createLabelCard(label, examples, callbacks) {
  const { addImages, removeExamples, removeLabel } = callbacks;
  const visibleCount = visibleImageCounts.get(label) ?? INITIAL_IMAGE_COUNT;
  const thumbnails = examples.slice(0, visibleCount).map((example) => {
    const fileName = example.name.split("/").at(-1);
    return createElement("div", { className: "thumbnail", title: example.name },
      createElement("span", {}, fileName), example.file && createImage(example.file),
      createButton("×", () => removeExamples([example]), { ariaLabel: `Remove ${fileName} from ${label}` }));
  });
  function showMore() {
    visibleImageCounts.set(label, visibleCount + IMAGE_PAGE_SIZE);
    card.replaceWith(createLabelCard(label, examples, callbacks));
  }
  const input = createElement("input", { type: "file", multiple: true, ariaLabel: `Add images to ${label}` });
  const card = createElement("article", { className: "card" },
    createElement("h3", {}, label),
    createParagraph(formatSplitCounts(examples), "muted"),
    createElement("div", { className: "thumbnails" }, thumbnails),
    createElement("div", { className: "row compact" },
      examples.length > visibleCount && createButton("More", showMore, { ariaLabel: `Show more images of ${label}` }),
      createElement("label", { className: "button" }, "Add", onFilesChosen(input, addImages)),
      removeLabel && createButton("Remove", removeLabel, { ariaLabel: `Remove ${label}` })));
  return onFilesDropped(card, addImages);
}

function formatSplitCounts(examples) {
  if (!examples.length) return "Drop its images here.";
  const splits = Object.groupBy(examples, ({ split }) => split);
  const total = formatCount(examples.length, "image");
  if (!splits.validation && !splits.test) return total;
  const counts = ["train", "validation", "test"].map((split) => `${splits[split]?.length ?? 0} ${split}`);
  return `${total}: ${counts.join(", ")}`;
}
