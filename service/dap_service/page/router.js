// Renders the view that the URL fragment names (#NAME or #NAME/ARGUMENT), and again when the stack changes.

import { clearError, createHandler, showMessage } from "./actions.js";
import { fetchJson, getLabels } from "./api.js";
import { createElement, getElement, setChildren, setOptionalText } from "./dom.js";

const POLL_INTERVAL_MS = 2000;

let views, renderController, renderedStatus;

const serializeStatus = ({ version, fault }) => JSON.stringify([version, fault]);

/**
 * `viewModules` maps each name to a module. Its view is the element `#NAME-view`, and it exports
 * `render({stack, status, argument, signal, interactive})`. `signal` is aborted when a later render supersedes
 * this one. `interactive` is false for a render that the user did not cause, which must open no token prompt.
 * A module that exports `allowsUnreadableStack` is rendered with `stack` null if the tasks cannot be listed.
 */
export function startRouter(viewModules) {
  views = viewModules;
  getElement("retry").onclick = createHandler(() => refreshPage());
  addEventListener("hashchange", () => {
    showMessage("");
    refreshPage();
  });
  refreshPage().then(pollStatus);
}

/** Fetch the stack and render the current view. Resolves to the stack, or to null if that failed. */
export async function refreshPage({ interactive = true } = {}) {
  renderController?.abort();
  const { signal } = (renderController = new AbortController());
  const [requestedName, argument] = location.hash.slice(1).split("/");
  const name = Object.hasOwn(views, requestedName) ? requestedName : Object.keys(views)[0];
  for (const viewName of Object.keys(views)) getElement(`${viewName}-view`).hidden = viewName !== name;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  let stack = null;
  try {
    const status = await fetchJson("GET", "status", { interactive });
    renderedStatus = serializeStatus(status);
    setOptionalText(getElement("stack-error"), status.fault);
    stack = await fetchJson("GET", "tasks", { interactive }).catch((error) => {
      if (views[name].allowsUnreadableStack) return null;
      throw error;
    });
    if (signal.aborted) return stack;
    showLoadError(null);
    renderHeader(stack);
    await views[name].render({ stack, status, argument, signal, interactive });
  } catch (error) {
    if (!signal.aborted) showLoadError(error);
    if (error.status !== 401 && error.status !== 404) renderedStatus = null;  // the next poll retries
  }
  return stack;
}

function renderHeader(stack) {
  getElement("version").textContent = stack ? `Version ${stack.version}` : "";
  const labels = stack ? getLabels(stack) : [];
  setChildren(getElement("known-labels"), [...labels].map((value) => createElement("option", { value })));
}

function showLoadError(error) {
  getElement("load-error").hidden = !error;
  getElement("load-error-text").textContent = error?.message ?? "";
  getElement("retry").textContent = error?.status === 401 ? "Enter the token" : "Try again";
}

async function pollStatus() {
  try {
    if (!document.hidden && serializeStatus(await fetchJson("GET", "status", { interactive: false })) !== renderedStatus) {
      clearError();
      await refreshPage({ interactive: false });
    }
  } catch (error) {
    renderedStatus = null;
    showLoadError(error);
  }
  setTimeout(pollStatus, POLL_INTERVAL_MS);
}
