// The Jobs view. #jobs lists the latest jobs; #jobs/ID shows one job's progress and report, and publishes it.

import { createButton, showMessage, trackActivity } from "./actions.js";
import { fetchJson, isJobActive, requireWriteAccess } from "./api.js";
import { syncSubmission } from "./dataset.js";
import { showDialog } from "./dialog.js";
import { createElement, createParagraph, formatNames, formatTime, getElement, setChildren } from "./dom.js";
import { createCostSummary, createPreview, createReplacementWarning, createReport } from "./report.js";
import { refreshPage } from "./router.js";
import { writeStack } from "./stack.js";

const ACTIVE_POLL_INTERVAL_MS = 500;
const IDLE_POLL_INTERVAL_MS = 3000;
const STATUS_TEXTS = {
  queued: "Queued", running: "Training", review: "Ready for review", done: "Published", failed: "Failed", cancelled: "Discarded",
};

const container = getElement("jobs");

export async function render({ stack, status, argument: jobId = "", signal, interactive }) {
  if (container.dataset.jobId !== jobId) setChildren(container);
  container.dataset.jobId = jobId;
  if (jobId) await renderJob(encodeURIComponent(jobId), stack, signal);
  else if (status.writable) await renderJobList(signal, interactive);
  else setChildren(container, createParagraph("Jobs are off, because the service has no token. Start it with DAP_TOKEN set."));
}

/** Pass each result of `fetchValue` to `callback`, and the errors to `onError`, until `signal` is aborted. */
async function pollUntilAborted(signal, intervalMs, fetchValue, callback, onError = () => {}) {
  while (!signal.aborted) {
    await new Promise((resolve) => setTimeout(resolve, intervalMs));
    if (!signal.aborted && !document.hidden) await fetchValue().then((value) => signal.aborted || callback(value), onError);
  }
}

async function renderJobList(signal, interactive) {
  const fetchJobs = (options) => fetchJson("GET", "jobs", { access: "write", ...options });
  let renderedKey;
  function renderRows({ jobs }) {
    const key = jobs.map(({ id, status }) => id + status).join();
    if (key === renderedKey || signal.aborted) return;
    renderedKey = key;
    setChildren(container, jobs.length
      ? createElement("ol", { className: "rows" }, jobs.map(createJobRow))
      : createElement("p", {}, "No jobs yet. ", createElement("a", { href: "#train" }, "Train a task"), " to start one."));
  }
  renderRows(await fetchJobs({ interactive }));
  pollUntilAborted(signal, IDLE_POLL_INTERVAL_MS, () => fetchJobs({ interactive: false }), renderRows);
}

function createJobRow({ id, name, status, updated, error }) {
  return createElement("li", { className: "card" },
    createElement("div", {},
      createElement("h3", {}, name ? createElement("a", { href: `#jobs/${id}` }, name) : "Unreadable job"),
      createElement("span", { className: "muted" }, name ? formatTime(updated) : error)),
    !name && status === "failed"
      ? createButton("Discard", () => discardJob({ id, name: id }))
      : createElement(status === "review" ? "strong" : "span", {}, STATUS_TEXTS[status]));
}

async function renderJob(jobId, stack, signal) {
  const fetchJob = () => fetchJson("GET", `jobs/${jobId}`, { interactive: false });
  const job = await fetchJob();
  const checkedJob = job.status === "review" ? await recheckJob(job, stack) : job;
  if (signal.aborted) return;
  const stage = createElement("p", { role: "status" }), progress = createElement("progress", { ariaLabel: "Progress" });
  setChildren(container, createElement("article", { className: "card" },
    createElement("h3", {}, `${job.name}: ${STATUS_TEXTS[job.status]}`),
    isJobActive(job)
      ? [stage, progress, createElement("p", {}, createButton("Cancel the job", () => discardJob(job)))]
      : createJobResult(checkedJob, stack)));
  function updateJob({ status, stage: stageName, done, total }) {
    if (status !== job.status) return refreshPage();
    stage.textContent = total ? `${stageName}: ${done} of ${total}` : `${stageName}…`;
    if (total) Object.assign(progress, { max: total, value: done });
    else progress.removeAttribute("value");
  }
  updateJob(job);
  pollUntilAborted(signal, isJobActive(job) ? ACTIVE_POLL_INTERVAL_MS : IDLE_POLL_INTERVAL_MS,
    fetchJob, updateJob, (error) => (stage.textContent = error.message));
}

/** Return `job` with its cost for the stack's version. If the check fails, `error` has the cause and `cost` is null. */
async function recheckJob(job, stack) {
  if (job.checked_version === stack.version) return job;
  const query = { dry_run: true, replace: true, expect: stack.version };
  const request = fetchJson("POST", `jobs/${job.id}/publish`, { query, access: "write", interactive: false });
  return trackActivity("Checking the task", request).catch((error) => ({ ...job, cost: null, error: error.message }));
}

function createJobResult(job, stack) {
  const images = syncSubmission(job), isInReview = job.status === "review";
  const oldTask = isInReview && job.cost && stack.tasks.find(({ name }) => name === job.name);
  return [
    job.status === "done" && createParagraph(`${job.name} went live in version ${job.version}.`),
    job.status === "cancelled" && createParagraph("The job did not change the stack's tasks."),
    job.unusable_labels.length &&
      createParagraph(`These labels have no usable training image and are left out: ${formatNames(job.unusable_labels)}.`, "warning"),
    job.report && createReport(job, images),
    job.cost && createCostSummary(job.cost),
    job.cost && job.preview && createPreview(job.preview),
    oldTask && [createElement("h4", {}, "Replacement"), createReplacementWarning(oldTask, job.dropped_labels)],
    job.error && job.status !== "cancelled" && createParagraph(job.error, "warning"),
    isInReview && createElement("div", { className: "row" },
      job.cost
        ? createButton("Publish", () => publishJob(job, oldTask), { className: "primary" })
        : createButton("Check it again", () => requireWriteAccess().then(() => refreshPage()), { className: "primary" }),
      createButton("Discard", () => discardJob(job))),
  ];
}

async function publishJob({ id, name, dropped_labels, checked_version }, oldTask) {
  if (oldTask && !(await showDialog(`Replace ${name}?`, "Replace", createReplacementWarning(oldTask, dropped_labels)))) return;
  const query = { replace: Boolean(oldTask), drop_labels: dropped_labels.length > 0 };
  const { version } = await writeStack(`Publishing ${name}`, checked_version, "POST", `jobs/${id}/publish`, { query });
  showMessage(`${name} is live in version ${version}.`);
}

async function discardJob({ id, name }) {
  const request = fetchJson("DELETE", `jobs/${id}`, { access: "write" });
  await trackActivity(`Discarding ${name}`, request.finally(() => refreshPage()));
  showMessage(`Discarded the job ${name}.`);
}
