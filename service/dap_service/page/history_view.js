// The History view: the stack's versions, and rollback.

import { createButton, createHandler, trackActivity } from "./actions.js";
import { fetchJson, getLabels } from "./api.js";
import { showDialog } from "./dialog.js";
import { createElement, createParagraph, formatCount, formatNames, formatTime, getElement, setChildren } from "./dom.js";
import { showWriteResult, writeStack } from "./stack.js";

export const allowsUnreadableStack = true;  // a rollback repairs a damaged version

const list = getElement("versions"), olderButton = getElement("older-versions");

export async function render({ status, signal }) {
  const { version: currentVersion, versions } = await fetchJson("GET", "versions");
  function renderRows(rows) {
    if (signal.aborted) return;
    setChildren(list, currentVersion
      ? rows.map((row) => createVersionRow(row, currentVersion, status.writable))
      : createElement("li", {}, "No versions yet. Each change to the stack's tasks creates one."));
    const before = rows.at(-1)?.version ?? 1;
    olderButton.hidden = before === 1;
    olderButton.onclick = createHandler(async () => {
      const { versions: olderRows } = await fetchJson("GET", "versions", { query: { before } });
      renderRows([...rows, ...olderRows]);
      olderButton.hidden ||= olderRows.length === 0;  // the remaining manifests are unreadable
    });
  }
  renderRows(versions);
}

function createVersionRow({ version, created, change, tasks }, currentVersion, isWritable) {
  return createElement("li", { className: "card" },
    createElement("div", {},
      createElement("h3", {}, `Version ${version}: ${change}`),
      createElement("span", { className: "muted" }, `${formatTime(created)} · ${formatCount(tasks.length, "task")}`)),
    version === currentVersion
      ? createElement("strong", {}, "Current")
      : isWritable && createButton("Roll back", () => rollBack(version, currentVersion), { ariaLabel: `Roll back to version ${version}` }));
}

async function rollBack(version, currentVersion) {
  const fetchStack = (stackVersion) => fetchJson("GET", "tasks", { query: { version: stackVersion } });
  const requests = [fetchStack(version), fetchStack(currentVersion).catch(() => null)];
  const [target, current] = await trackActivity("Comparing the versions", Promise.all(requests));
  const effects = current
    ? describeDifferences(current, target)
    : createParagraph(`The current version is unreadable. Version ${version} has: ${formatNames(target.tasks.map(({ name }) => name))}.`);
  const hint = createParagraph("This creates a new version, so it can be undone.");
  if (!(await showDialog(`Roll back to version ${version}?`, "Roll back", effects, hint))) return;
  showWriteResult(await writeStack("Rolling back", currentVersion, "POST", "rollback", { query: { version } }));
}

function describeDifferences(current, target) {
  const [currentTasks, targetTasks] = [current, target].map(({ tasks }) => new Map(tasks.map((task) => [task.name, task.checkpoint])));
  const subtract = (left, right) => [...left.keys()].filter((key) => !right.has(key));
  const differences = [
    ["Tasks that go away", subtract(currentTasks, targetTasks), "warning"],
    ["Labels that go away", subtract(getLabels(current), getLabels(target)), "warning"],
    ["Tasks that get another checkpoint",
      [...targetTasks.keys()].filter((name) => currentTasks.has(name) && currentTasks.get(name) !== targetTasks.get(name)), "warning"],
    ["Tasks that come back", subtract(targetTasks, currentTasks)],
    ["Labels that come back", subtract(getLabels(target), getLabels(current))],
    ["The unknown rate becomes", target.unknown_rate === current.unknown_rate ? [] : [target.unknown_rate]],
  ].filter(([, names]) => names.length);
  if (!differences.length) return createParagraph("Both versions have the same tasks and labels.");
  return differences.map(([title, names, className]) => createParagraph(`${title}: ${formatNames(names)}.`, className));
}
