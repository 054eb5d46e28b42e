// Writes to the stack. Each names the version that the user saw, so a stale tab cannot undo another's change.

import { showMessage, trackActivity } from "./actions.js";
import { fetchJson } from "./api.js";
import { refreshPage } from "./router.js";

/** Send a write that requires `expectedVersion`, then refresh the page. `activity` is shown meanwhile. */
export async function writeStack(activity, expectedVersion, method, route, { query, body } = {}) {
  const parameters = new URLSearchParams(query);
  parameters.set("expect", expectedVersion);
  const response = fetchJson(method, route, { query: parameters, body, access: "write" });
  const stack = await trackActivity(activity, Promise.allSettled([response]).then(() => refreshPage()));
  return response.catch((error) => {
    if (error.status !== 409 || !stack || stack.version === expectedVersion) throw error;
    throw new Error(`Nothing was changed, because the stack went from version ${expectedVersion} to ${stack.version} ` +
      "in the meantime. The page now shows that version: check it, then try again.");
  });
}

export function showWriteResult({ changed, version, change }) {
  showMessage(changed ? `Version ${version}: ${change}.` : `Nothing to change: the stack stays at version ${version}.`);
}
