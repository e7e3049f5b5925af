/** @import { Delivery, Job } from "../api/schemas.js" */
/** @import { Worklist } from "./session.js" */
import { getComparisonRoute, getJobRoute } from "../routes.js";
import { renderButtonGroup } from "../controls.js";
import { html, live, repeat } from "../html.js";
import { sortByStudyDate } from "../job/related-jobs.js";
import { listJobIdsWithUnsavedWork } from "../review/unsaved-work.js";
import { hasPermission, state } from "../state.js";
import {
  capitalise,
  formatDateTime,
  formatJobOptions,
  formatStudyDate,
  formatStudyTitle,
  formatWarningCode,
  getLatestDeliveries,
  getStudyName,
  joinNonEmpty,
} from "../formatting.js";
import { formatFailureCause } from "../messages.js";
import { clearSelection, downloadSelectionTable, setJobsSelected, setMatchingJobsSelected } from "./selection.js";
import { FILTERS, MAX_LISTED_JOBS, MAX_SEARCH_LENGTH, PAGE_SIZE, buildJobQuery, updateFilter } from "./session.js";
import { renderUploadBox } from "./upload-box.js";

const TABLE_FILENAMES = ["studies.csv", "lesions.csv", "tables.xlsx"];

/** @param {Worklist} worklist */
export const renderWorklistScreen = (worklist) => html`
  <div class="worklist">
    ${hasPermission("submit") ? renderUploadBox() : ""}
    <section class="card">
      <div class="actions">
        <h1>Worklist</h1>
        ${renderButtonGroup(
          "Show",
          [...FILTERS].map(([filterName, { name }]) => [filterName, name]),
          worklist.filterName,
          (filterName) => updateFilter(worklist, { filterName }),
        )}
        <input
          type="search"
          maxlength=${MAX_SEARCH_LENGTH}
          aria-label="Search jobs"
          placeholder="Patient ID, date, status or other text"
          .value=${live(worklist.search)}
          @input=${(/** @type {{ target: HTMLInputElement }} */ { target }) => updateFilter(worklist, { search: target.value })}
        />
      </div>
      ${renderBatchActions(worklist.page?.jobs ?? [])}
      ${worklist.page?.jobs.length ? renderJobTable(worklist, worklist.page.jobs) : html`<p class="muted centred">${getEmptyMessage(worklist)}</p>`}
      ${
        worklist.page?.next && worklist.limit < MAX_LISTED_JOBS
          ? html`<p>
              <button @click=${() => updateFilter(worklist, { limit: worklist.limit + PAGE_SIZE })}>Show more</button>
            </p>`
          : ""
      }
      ${
        hasPermission("read_all")
          ? ""
          : html`<p class="muted">
              This list has only the jobs of the sender “${state.caller?.display_name}”. To see those from a PACS, ask
              the operator for the role reader or viewer.
            </p>`
      }
    </section>
  </div>
`;

/** @param {Worklist} list */
function getEmptyMessage({ page, search, filterName }) {
  if (!page) return "Loading…";
  if (search || filterName) return "No job matches.";
  if (!hasPermission("read_all")) return "This key has no jobs yet.";
  return hasPermission("submit") ? "No jobs yet. Upload a study, or send one from your PACS." : "No jobs yet.";
}

/** @type {(worklist: Worklist, jobs: Job[]) => unknown} */
function renderJobTable(worklist, jobs) {
  const unsavedJobIds = listJobIdsWithUnsavedWork();
  const setAllSelected = (/** @type {boolean} */ isSelected) => {
    setJobsSelected(jobs, isSelected);
    if (worklist.page?.next) setMatchingJobsSelected(buildJobQuery(worklist), isSelected);
  };
  return html`
    <table class="jobs">
      <thead>
        <tr>
          <th>${renderSelectionCheckbox(jobs, "Tick every job", setAllSelected)}</th>
          <th>Study</th>
          <th>Study date</th>
          <th>Status</th>
          <th>Lesions</th>
          <th>Delivery</th>
          <th>Received</th>
        </tr>
      </thead>
      <tbody>
        ${repeat(
          jobs,
          ({ id }) => id,
          (job) => renderJobRow(job, unsavedJobIds.includes(job.id)),
        )}
      </tbody>
    </table>
  `;
}

/** @param {Job[]} listedJobs */
function renderBatchActions(listedJobs) {
  const selectedJobs = [...state.selectedJobs.values()];
  const unlistedCount = selectedJobs.length - listedJobs.filter(({ id }) => state.selectedJobs.has(id)).length;
  const sortedIds = sortByStudyDate(selectedJobs).map(({ id }) => id);
  const canCompare = selectedJobs.length >= 2 && selectedJobs.every(({ status }) => status === "succeeded");
  const summary = joinNonEmpty([`${selectedJobs.length} ticked`, unlistedCount && `${unlistedCount} not shown`], ", ");
  return html`
    <p class="actions batch" ?hidden=${!selectedJobs.length && !listedJobs.length}>
      <span class="muted">
        ${
          selectedJobs.length
            ? html`${summary} <button class="text-button" @click=${clearSelection}>Clear</button>`
            : "Tick jobs for their tables, or two or more to compare."
        }
      </span>
      ${TABLE_FILENAMES.map((name) => html`<button ?disabled=${!selectedJobs.length} @click=${() => downloadSelectionTable(name)}>${name}</button>`)}
      <button ?disabled=${!canCompare} @click=${() => (location.hash = getComparisonRoute(...sortedIds))}>
        Compare
      </button>
    </p>
  `;
}

/** @type {(jobs: Job[], label: string, onChange: (isSelected: boolean) => unknown) => unknown} */
const renderSelectionCheckbox = (jobs, label, onChange) => html`
  <input
    type="checkbox"
    aria-label=${label}
    .checked=${live(jobs.every(({ id }) => state.selectedJobs.has(id)))}
    @change=${(/** @type {{ target: HTMLInputElement }} */ { target }) => onChange(target.checked)}
  />
`;

/** @type {(job: Job, hasUnsavedWork: boolean) => unknown} */
function renderJobRow(job, hasUnsavedWork) {
  return html`
    <tr>
      <td>
        ${renderSelectionCheckbox([job], `Tick ${formatStudyTitle(job)}`, (isSelected) => setJobsSelected([job], isSelected))}
      </td>
      <td>
        <a href=${getJobRoute(job.id)}>${getStudyName(job)}</a>
        <div class="muted">
          ${joinNonEmpty([job.study?.accession_number, job.study?.description, job.name !== getStudyName(job) && job.name])}
        </div>
        <div class="job-options">${formatJobOptions(job)}</div>
      </td>
      <td>${formatStudyDate(job)}</td>
      <td>
        ${renderStatusBadge(job)} ${hasUnsavedWork ? html`<span class="badge warn">Unsigned changes</span>` : ""}
        ${job.warnings.map((code) => html`<span class="badge warn">${formatWarningCode(code)}</span> `)}
        ${job.error ? html`<div class="muted failure-cause">${formatFailureCause(job.error)}</div>` : ""}
      </td>
      <td>${job.lesion_count === null ? "" : html`<span class="lesion-count">${job.lesion_count}</span>`}</td>
      <td>${getLatestDeliveries(job).map((delivery) => renderDelivery(job, delivery))}</td>
      <td class="muted">${formatDateTime(job.created_at)}</td>
    </tr>
  `;
}

/** @type {(job: Job, delivery: Delivery) => unknown} */
const renderDelivery = (job, { destination, state, revision }) =>
  state === "delivered" && revision < job.revisions.length
    ? html`<div class="warn">${destination}: out of date, has revision ${revision} of ${job.revisions.length}</div>`
    : html`<div class=${state}>${destination}: ${state}, revision ${revision}</div>`;

/** @param {Job} job */
function renderStatusBadge(job) {
  if (job.reviewed)
    return html`<span class="badge success">${joinNonEmpty(["Signed", job.revisions.at(-1)?.reviewer], " by ")}</span>`;
  if (job.status === "succeeded") return html`<span class="badge unreviewed">To review</span>`;
  if (job.status === "running") return html`<span class="badge">Running, ${Math.round(job.progress * 100)}%</span>`;
  return html`<span class="badge ${job.error ? "danger" : ""}"
    >${capitalise(job.stage === "receiving" ? job.stage : job.status)}</span
  >`;
}
