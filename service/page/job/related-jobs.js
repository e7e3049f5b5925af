// Queries for related jobs: other jobs on the same study, and jobs on the patient's other studies.

/** @import { Query } from "../api/http.js" */
/** @import { Job, JobPage } from "../api/schemas.js" */
import { fetchJson } from "../api/http.js";

/** @type {(job: Job) => Promise<Job[]>} */
export async function fetchJobsOfSameStudy(job) {
  const jobs = job.study_instance_uid ? await fetchJobs({ study_instance_uid: job.study_instance_uid }) : [];
  return jobs.filter(({ id, status }) => id !== job.id && status !== "cancelled");
}

/** @type {(job: Job, signal: AbortSignal) => Promise<Job[]>} */
export async function fetchOtherStudies({ study, study_instance_uid: uid }, signal) {
  const jobs = study?.patient_id ? await fetchJobs({ patient_id: study.patient_id, status: "succeeded" }, signal) : [];
  return jobs.filter((other) => other.study_instance_uid !== uid);
}

/**
 * Return `jobs` in ascending order of study date, then of creation.
 * @type {(jobs: Job[]) => Job[]}
 */
export const sortByStudyDate = (jobs) =>
  jobs.toSorted((a, b) => (a.study?.date ?? "").localeCompare(b.study?.date ?? "") || a.id.localeCompare(b.id));

/**
 * Return `job` and one job for each other study, in date order. A signed job is preferred, and then the newest.
 * @type {(job: Job, otherJobs: Job[]) => Job[]}
 */
export function selectTimelineJobs(job, otherJobs) {
  const ranked = otherJobs.toSorted((a, b) => Number(a.reviewed) - Number(b.reviewed) || a.id.localeCompare(b.id));
  return sortByStudyDate([job, ...new Map(ranked.map((other) => [other.study_instance_uid, other])).values()]);
}

/** @type {(query: Query, signal?: AbortSignal) => Promise<Job[]>} */
const fetchJobs = async (query, signal) => /** @type {JobPage} */ (await fetchJson("/v1/jobs", { query, signal })).jobs;
