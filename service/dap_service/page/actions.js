// User actions: their event handlers, their progress indicator and their result messages.

import { createElement, getElement, setOptionalText } from "./dom.js";

const message = getElement("message");
const activities = new Set();

export function showMessage(text, isError = false) {
  setOptionalText(message, text).classList.toggle("error", isError);
}

export function clearError() {
  if (message.classList.contains("error")) showMessage("");
}

/** Show `text` beside a progress bar until `promise` settles, and return its result. */
export async function trackActivity(text, promise) {
  const activity = { text };
  activities.add(activity);
  renderActivities();
  try {
    return await promise;
  } finally {
    activities.delete(activity);
    renderActivities();
  }
}

function renderActivities() {
  getElement("activity-text").textContent = [...activities].map(({ text }) => `${text}…`).join(" ");
  getElement("activity").hidden = activities.size === 0;
}

/** Wrap `action` as an event handler that clears the previous message and shows the action's error. */
export const createHandler = (action) => async (event) => {
  if (event.type === "submit") event.preventDefault();
  // Unlike `disabled`, `aria-disabled` lets the button keep the focus.
  const button = event.submitter ?? (event.type === "click" ? event.currentTarget : null);
  if (button?.ariaDisabled) return;
  if (button) button.ariaDisabled = "true";
  showMessage("");
  try {
    await action(event);
  } catch (error) {
    showMessage(error.message, true);
  } finally {
    if (button) button.ariaDisabled = null;
  }
};

export const createButton = (text, action, properties = {}) =>
  createElement("button", { type: "button", onclick: createHandler(action), ...properties }, text);

// The second click of a double click would reach whichever button the first click put under the pointer.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button")) {
    event.preventDefault();
    event.stopPropagation();
  }
}, { capture: true });
