// Fetches the patient's earlier studies from a source, so that they can be compared with the reviewed one.

/** @import { Job } from "../api/schemas.js" */
/** @import { Review } from "./session.js" */
import { fetchJson } from "../api/http.js";
import { poll } from "../api/retry.js";
import { formatApiMessage, formatCount, formatStudyDate } from "../formatting.js";
import { html } from "../html.js";
import { fetchOtherStudies } from "../job/related-jobs.js";
import { updateState } from "../state.js";

/** @typedef {{ sources: string[], isRunning: boolean, message: string }} PriorSearch */

const LONG_POLL_SECONDS = 30;

/** @type {(signal: AbortSignal) => Promise<PriorSearch>} */
export async function createPriorSearch(signal) {
  const { sources } = await fetchJson("/v1/sources", { signal });
  return { sources, isRunning: false, message: "" };
}

/** @param {Review} review */
export function renderPriorSearch(review) {
  const { sources, isRunning, message } = review.priorSearch;
  const renderButton = (/** @type {string} */ source) =>
    html`<button ?disabled=${isRunning} @click=${() => fetchPriors(review, source)}>
      Find earlier studies in ${source}
    </button>`;
  return sources.length && review.job.study?.patient_id
    ? html`<p class="actions">${sources.map(renderButton)}</p>
        <p class="muted" aria-live="polite">${message}</p>`
    : "";
}

/** @type {(review: Review, source: string) => Promise<void>} */
async function fetchPriors(review, source) {
  const { job, priorSearch, signal } = review;
  updateState(priorSearch, { isRunning: true, message: "Searching…" });
  try {
    /** @type {{ jobs: Job[] }} */
    const { jobs } = await fetchJson(`${job.links.self}/priors`, { method: "POST", query: { source }, signal });
    const outcomes = [];
    for (const [index, prior] of jobs.entries()) {
      updateState(priorSearch, { message: `Fetching study ${index + 1} of ${jobs.length}…` });
      outcomes.push(describePrior(await waitForJob(prior, signal)));
      updateState(review, { otherStudies: await fetchOtherStudies(job, signal) });
    }
    updateState(priorSearch, { message: outcomes.join(" ") || `${source} has no earlier PET/CT of this patient.` });
  } catch (error) {
    updateState(priorSearch, { message: formatApiMessage(/** @type {Error} */ (error).message) });
  } finally {
    updateState(priorSearch, { isRunning: false });
  }
}

/** @type {(job: Job, signal: AbortSignal) => Promise<Job>} */
async function waitForJob(job, signal) {
  const refreshJob = async () => {
    job = await fetchJson(job.links.self, { query: { wait: LONG_POLL_SECONDS }, signal });
    return job.finished_at !== null;
  };
  await poll(refreshJob, 0, signal);
  return job;
}

/** @param {Job} job */
function describePrior(job) {
  const date = formatStudyDate(job);
  if (job.status !== "succeeded") return `${date}: ${job.status}. ${formatApiMessage(job.error?.detail ?? "")}`;
  const signature = job.reviewed ? `signed by ${job.revisions.at(-1)?.reviewer}` : "not reviewed";
  return `${date}: ${formatCount(job.lesion_count ?? 0, "lesion")}, ${signature}.`;
}
