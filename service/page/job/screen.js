/** @import { Job } from "../api/schemas.js" */
/** @import { JobScreen } from "./polling.js" */
import { getWorklistRoute } from "../routes.js";
import { renderWarnings } from "../controls.js";
import { html } from "../html.js";
import { hasPermission } from "../state.js";
import { formatJobOptions, formatStudyTitle, joinNonEmpty } from "../formatting.js";
import { formatFailureCause, formatNextStep } from "../messages.js";
import { renderFilePickers } from "../worklist/upload-box.js";
import { eraseJob, renderRerunForms } from "./rerun.js";

/** @type {Record<string, string>} */
const STAGE_LABELS = {
  receiving: "Waiting for the rest of the study",
  queued: "Waiting for a worker",
  fetch: "Fetching the study",
  read: "Reading the images",
  detect: "Looking for lesions",
  measure: "Measuring",
  write: "Writing the result",
};

/** @param {JobScreen} screen */
export const renderJobScreen = ({ job }) => html`
  <section class="card narrow">
    <p class="muted">${joinNonEmpty([formatStudyTitle(job), job.study?.description, formatJobOptions(job)])}</p>
    ${job.finished_at ? renderFailure(job) : renderProgress(job)}
    <p class="actions space-between">
      <a href=${getWorklistRoute()}>Back to the worklist</a>
      <button ?hidden=${!hasPermission("erase")} @click=${() => eraseJob(job)}>
        ${job.finished_at ? "Erase" : "Cancel and erase"}
      </button>
    </p>
  </section>
`;

/** @param {Job} job */
const renderProgress = (job) => html`
  <h1 aria-live="polite">${STAGE_LABELS[job.stage] ?? "Working"}</h1>
  <progress aria-label="Analysis" value=${job.progress}></progress>
  ${renderWarnings(job.waiting_for ? [job.waiting_for] : [])}
`;

/** @param {Job} job */
const renderFailure = (job) =>
  job.error
    ? html`<h1>This study could not be analysed</h1>
        <p>${formatFailureCause(job.error)}</p>
        <p>${formatNextStep(job.error)}</p>
        ${hasPermission("submit") ? [renderRerunForms(job), renderFilePickers()] : ""}`
    : html`<h1>This job was cancelled</h1>
        <p>Its images have been erased.</p>`;
