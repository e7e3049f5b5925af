// State of the worklist screen: its filter, its selected jobs, and the next job to review.

/** @import { Query } from "../api/http.js" */
/** @import { Job, JobPage } from "../api/schemas.js" */
import { getWorklistRoute } from "../routes.js";
import { buildQueryString, fetchJson } from "../api/http.js";
import { poll } from "../api/retry.js";
import { state, updateState } from "../state.js";
import { setJobsSelected } from "./selection.js";

/**
 * @typedef {object} Worklist
 * @property {"worklist"} kind
 * @property {AbortSignal} signal
 * @property {string} search
 * @property {string} filterName A key of FILTERS.
 * @property {number} limit
 * @property {JobPage | null} page
 */

/** @type {Map<string, { name: string, query: Query }>} */
export const FILTERS = new Map([
  ["", { name: "All", query: {} }],
  ["unreviewed", { name: "To review", query: { reviewed: false } }],
  ["reviewed", { name: "Reviewed", query: { reviewed: true } }],
  ["working", { name: "In progress", query: { status: ["queued", "running"] } }],
  ["failed", { name: "Failed", query: { status: "failed" } }],
]);
export const PAGE_SIZE = 50;
export const MAX_LISTED_JOBS = 1000;
export const MAX_SEARCH_LENGTH = 100;
const REFRESH_INTERVAL_MS = 2000;

/** @type {(query: URLSearchParams, signal: AbortSignal) => Promise<void>} */
export async function openWorklist(query, signal) {
  const [search, filterName] = [query.get("search")?.slice(0, MAX_SEARCH_LENGTH) ?? "", query.get("show") ?? ""];
  /** @type {Worklist} */
  const worklist = {
    kind: "worklist",
    signal,
    search,
    filterName,
    limit: PAGE_SIZE,
    page: null,
  };
  updateState(state, { screen: worklist, worklistQuery: buildQueryString({ search, show: filterName }) });
  await poll(() => refreshWorklist(worklist), REFRESH_INTERVAL_MS, signal);
}

/** @type {(worklist: Worklist, changes: Partial<Worklist>) => Promise<void>} */
export function updateFilter(worklist, changes) {
  updateState(worklist, changes);
  updateState(state, { worklistQuery: buildQueryString({ search: worklist.search, show: worklist.filterName }) });
  history.replaceState(history.state, "", getWorklistRoute());
  return refreshWorklist(worklist);
}

/**
 * Fetch the unreviewed job after `job` that matches the last worklist search, wrapping around to the first one.
 * @type {(job: Job) => Promise<Job | undefined>}
 */
export async function fetchNextUnreviewedJob(job) {
  const query = { reviewed: false, limit: 1, search: new URLSearchParams(state.worklistQuery).get("search")?.trim() };
  /** @type {(cursor?: string) => Promise<JobPage>} */
  const fetchPage = (cursor) => fetchJson("/v1/jobs", { query: { ...query, cursor } });
  return (await fetchPage(job.id)).jobs[0] ?? (await fetchPage()).jobs.find(({ id }) => id !== job.id);
}

/** @type {(worklist: Worklist) => Query} */
export const buildJobQuery = ({ search, filterName, limit }) => ({
  search: search.trim(),
  limit,
  ...FILTERS.get(filterName)?.query,
});

/** @param {Worklist} worklist */
async function refreshWorklist(worklist) {
  const query = buildJobQuery(worklist);
  /** @type {JobPage} */
  const page = await fetchJson("/v1/jobs", { query, signal: worklist.signal });
  setJobsSelected(
    page.jobs.filter(({ id }) => state.selectedJobs.has(id)),
    true,
  ); // updates their records
  if (buildQueryString(query) === buildQueryString(buildJobQuery(worklist))) updateState(worklist, { page });
}
