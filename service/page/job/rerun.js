// Reruns a job with different options on its stored images, or erases it.

/** @import { Query } from "../api/http.js" */
/** @import { Job } from "../api/schemas.js" */
import { getJobRoute, getWorklistRoute } from "../routes.js";
import { postJson, sendRequest } from "../api/http.js";
import { html } from "../html.js";
import { deleteUnsavedWork } from "../review/unsaved-work.js";
import { formatCount, formatJobOptions, formatStudyTitle, joinNonEmpty } from "../formatting.js";
import { isRetryable } from "../messages.js";
import { setJobsSelected } from "../worklist/selection.js";
import { fetchJobsOfSameStudy } from "./related-jobs.js";

/** @param {Job} job */
export async function eraseJob(job) {
  const otherJobCount = (await fetchJobsOfSameStudy(job)).length;
  const retentionNote = otherJobCount
    ? `\n\nThe study's images stay on the service, in ${formatCount(otherJobCount, "other job")}.`
    : "";
  const subject = joinNonEmpty([formatStudyTitle(job), job.study?.description, formatJobOptions(job)]);
  if (!confirm(`Erase the job of ${subject}, with its images and all its revisions?${retentionNote}`)) return;
  await sendRequest(job.links.self, { method: "DELETE" });
  deleteUnsavedWork(job.id);
  setJobsSelected([job], false);
  location.hash = getWorklistRoute();
}

/**
 * Render the rerun forms. A failed job gets those for the options that `error.detail` names. Other jobs get all that
 * apply.
 * @param {Job} job
 */
export function renderRerunForms(job) {
  const isRelevantOption = (/** @type {string} */ option) => !job.error || job.error.detail.includes(option);
  const hasPet = job.options.use_pet && job.series.some(({ modality }) => modality === "PT");
  return [
    hasPet && isRelevantOption("patient_weight_kg") && renderRerunForm(job, "Run with this weight", {}, WEIGHT_FIELD),
    hasPet && isRelevantOption("patient_height_m") && renderRerunForm(job, "Run with SUL", {}, HEIGHT_AND_SEX_FIELDS),
    hasPet && isRelevantOption("use_pet") && renderRerunForm(job, "Run on the CT alone", { use_pet: false }),
    job.options.region !== "all" &&
      isRelevantOption("region") &&
      renderRerunForm(job, "Search beyond the lungs", { region: "all" }),
    renderSeriesForm(job, "CT", "ct_series_uid"),
    hasPet && renderSeriesForm(job, "PT", "pet_series_uid"),
    job.error && isRetryable(job.error) && renderRerunForm(job, "Try again", {}),
  ].filter(Boolean);
}

const WEIGHT_FIELD = html`
  <label>Weight in kg <input type="number" name="patient_weight_kg" min="2" max="400" step="any" required /></label>
`;

const HEIGHT_AND_SEX_FIELDS = html`
  <label>Height in m <input type="number" name="patient_height_m" min="0.5" max="2.5" step="any" required /></label>
  <select name="patient_sex" aria-label="Sex" required>
    <option value="">Sex</option>
    <option value="F">Female</option>
    <option value="M">Male</option>
  </select>
`;

/** @type {(job: Job, modality: string, name: "ct_series_uid" | "pet_series_uid") => unknown} */
function renderSeriesForm(job, modality, name) {
  const usableSeries = job.series.filter((series) => series.modality === modality && series.is_usable);
  const options = usableSeries.map(
    ({ series_instance_uid: uid, description, images }) =>
      html`<option value=${uid}>${description || "No description"} (${images} images)</option>`,
  );
  const field = html`<label
    >${modality === "CT" ? "CT" : "PET"}
    <select name=${name}>
      ${options}
    </select></label
  >`;
  return usableSeries.length > (job.options[name] ? 0 : 1) && renderRerunForm(job, "Run on this series", {}, field);
}

/** @type {(job: Job, buttonLabel: string, fixedOptions: Query, fields?: unknown) => unknown} */
function renderRerunForm(job, buttonLabel, fixedOptions, fields = "") {
  const submitRerun = async (/** @type {SubmitEvent & { currentTarget: HTMLFormElement }} */ event) => {
    event.preventDefault();
    const form = event.currentTarget;
    const query = { ...fixedOptions, .../** @type {Query} */ (Object.fromEntries(new FormData(form))) };
    form.inert = true; // prevents a duplicate job on a double click
    try {
      location.hash = getJobRoute(/** @type {Job} */ (await postJson(`${job.links.self}/rerun`, { query })).id);
    } catch (error) {
      form.inert = false;
      throw error;
    }
  };
  return html`<form class="actions rerun-form" @submit=${submitRerun}>${fields} <button>${buttonLabel}</button></form>`;
}
