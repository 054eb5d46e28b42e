// Requests to the service. A token is requested when it is first needed, and is stored for this tab only.

import { promptText } from "./dialog.js";
import { createParagraph } from "./dom.js";

const TOKEN_VARIABLES = { read: "DAP_READ_TOKEN", write: "DAP_TOKEN" };
const tokenPrompts = new Map();  // access → the open prompt, which concurrent requests share

// Either token may be the only one that the user has entered, and the write token allows reads too.
const getToken = (access) => sessionStorage[`${access}Token`] ?? sessionStorage.writeToken ?? sessionStorage.readToken;

/**
 * Send a request to /v1/`route`, and return the response. A failure throws an Error with the HTTP `status`.
 * `access` is the token that the route needs, "read" or "write". Unless `interactive`, a 401 opens no prompt.
 */
export async function sendRequest(method, route, { query = {}, body, access = "read", interactive = true } = {}) {
  const url = `v1/${route}?${new URLSearchParams(query)}`;
  for (let isRetry = false; ; isRetry = true) {
    const token = getToken(access);
    const headers = token ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` } : {};
    const response = await fetch(url, { method, headers, body }).catch(() => {
      // fetch fails in the same way if a file in `body` was changed or deleted after it was chosen.
      const fileHint = body ? ", and that the files have not changed since you chose them" : "";
      throw new Error(`The service does not respond. Check that it is running${fileHint}, then try again.`);
    });
    if (response.ok) return response;
    const { status } = response;
    if (status !== 401) {
      const { error = `The service returned HTTP ${status}. Try again.` } = await response.json().catch(() => ({}));
      throw Object.assign(new Error(error), { status });
    }
    if (token !== getToken(access)) continue;  // the user entered another token while this request ran
    sessionStorage.removeItem(`${access}Token`);
    if (!(interactive && (await promptForToken(access, isRetry)))) {
      throw Object.assign(new Error(`This needs the service's ${access} token.`), { status });
    }
  }
}

export const fetchJson = async (...request) => (await sendRequest(...request)).json();

/** Return the set of all labels in a GET /v1/tasks response. */
export const getLabels = (stack) => new Set(stack.tasks.flatMap((task) => task.labels));

export const isJobActive = ({ status }) => status === "queued" || status === "running";

/** Obtain the write token before an upload, which would otherwise be sent twice. */
export const requireWriteAccess = (interactive = true) => sendRequest("GET", "jobs", { access: "write", interactive });

/** Resolve to whether the user entered a token. */
function promptForToken(access, isRetry) {
  async function storeToken() {
    const token = await promptText(`Enter the ${access} token`, "Continue", "Token", { type: "password" },
      isRetry && createParagraph("The service refused that token.", "warning"),
      createParagraph(`It is the value of ${TOKEN_VARIABLES[access]} where the service runs.`));
    if (token) sessionStorage.setItem(`${access}Token`, token);
    tokenPrompts.delete(access);
    return Boolean(token);
  }
  if (!tokenPrompts.has(access)) tokenPrompts.set(access, storeToken());
  return tokenPrompts.get(access);
}
