/** @import { Job } from "../api/schemas.js" */
import { fetchJson } from "../api/http.js";
import { poll } from "../api/retry.js";
import { openReview } from "../review/loader.js";
import { state, updateState } from "../state.js";

/** @typedef {{ kind: "job", job: Job }} JobScreen Shows a job that is pending, failed or cancelled. */

const LONG_POLL_SECONDS = 0.3;

/**
 * Poll job `id` and show its progress, then its error or its review.
 * @type {(id: string, revision: number | null, signal: AbortSignal) => Promise<void>}
 */
export async function pollJob(id, revision, signal) {
  const refreshJob = async () => {
    /** @type {Job} */
    const job = await fetchJson(`/v1/jobs/${id}`, { query: { wait: LONG_POLL_SECONDS }, signal });
    if (job.status === "succeeded") await openReview(job, revision, signal);
    else updateState(state, { screen: { kind: "job", job } });
    return job.finished_at !== null;
  };
  await poll(refreshJob, 0, signal);
}
