// The selected jobs of the worklist. They are application state, so that they persist across searches and screens.

/** @import { Query } from "../api/http.js" */
/** @import { Job, JobPage } from "../api/schemas.js" */
import { ApiError, downloadFile, fetchJson } from "../api/http.js";
import { state, updateState } from "../state.js";

/** The API's limit on both the page size and the job IDs of a table. */
export const MAX_SELECTED_JOBS = 1000;

/** @type {(jobs: Job[], isSelected: boolean) => void} */
export function setJobsSelected(jobs, isSelected) {
  const selectedJobs = new Map(state.selectedJobs);
  for (const job of jobs) isSelected ? selectedJobs.set(job.id, job) : selectedJobs.delete(job.id);
  if (selectedJobs.size > MAX_SELECTED_JOBS) throw createSelectionLimitError();
  updateState(state, { selectedJobs });
}

/**
 * Select or deselect every job that matches `query`, including those that are not listed yet.
 * @type {(query: Query, isSelected: boolean) => Promise<void>}
 */
export async function setMatchingJobsSelected(query, isSelected) {
  /** @type {JobPage} */
  const { jobs, next } = await fetchJson("/v1/jobs", { query: { ...query, limit: MAX_SELECTED_JOBS } });
  if (next && isSelected) throw createSelectionLimitError();
  setJobsSelected(jobs, isSelected);
}

export const clearSelection = () => updateState(state, { selectedJobs: new Map() });

/** @param {string} name */
export async function downloadSelectionTable(name) {
  const jobs = [...state.selectedJobs.values()];
  try {
    await downloadFile(`/v1/tables/${name}`, { job: jobs.map(({ id }) => id).join() });
  } catch (error) {
    if (!isJobNotFound(error)) throw error;
    for (const job of jobs)
      await fetchJson(job.links.self).catch((error) => isJobNotFound(error) && setJobsSelected([job], false));
    throw new Error("Some ticked jobs have been erased, and are no longer ticked. Download the table again.");
  }
}

/** @param {unknown} error */
const isJobNotFound = (error) => error instanceof ApiError && error.code === "job_not_found";

const createSelectionLimitError = () =>
  new Error(`At most ${MAX_SELECTED_JOBS} jobs can be ticked at once. Narrow the search, and download in parts.`);
