// Modal dialogs. Each has its own element and waits for the previous one to close, so its text never changes.

import { createElement } from "./dom.js";

let previousDialog = Promise.resolve();

/** Resolve to whether the user accepted the dialog. `content` may hold inputs, which are validated. */
export function showDialog(title, acceptText, ...content) {
  const form = createElement("form", { method: "dialog" }, createElement("h2", {}, title), content);
  const dialog = createElement("dialog", { ariaLabel: title }, form);
  const autofocus = !form.querySelector("input");
  form.append(createElement("p", { className: "row" },
    createElement("button", { type: "button", autofocus, onclick: () => dialog.close() }, "Cancel"),
    createElement("button", { className: "primary", value: "accept" }, acceptText)));
  previousDialog = previousDialog.then(() => new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "accept");
    };
    document.body.append(dialog);
    dialog.showModal();
  }));
  return previousDialog;
}

/** Resolve to the trimmed text of an input with `inputProperties`, or to null if the user cancels. */
export async function promptText(title, acceptText, labelText, inputProperties, ...content) {
  const input = createElement("input", { required: true, pattern: ".*\\S.*", autocomplete: "off", ...inputProperties });
  const field = createElement("label", { className: "field" }, labelText, input);
  return (await showDialog(title, acceptText, content, field)) ? input.value.trim() : null;
}
