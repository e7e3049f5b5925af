// The panel sections for the signed revision: comparisons, downloads, deliveries, revision history and analysis
// details.

/** @import { PetAlignment, RevisionFacts } from "../api/schemas.js" */
/** @import { Review } from "./session.js" */
import { getComparisonRoute, getJobRoute } from "../routes.js";
import { downloadFile } from "../api/http.js";
import { renderDefinitionList } from "../controls.js";
import { renderCopyButton } from "../clipboard.js";
import { html } from "../html.js";
import { selectTimelineJobs, sortByStudyDate } from "../job/related-jobs.js";
import { eraseJob, renderRerunForms } from "../job/rerun.js";
import {
  formatApiMessage,
  formatCount,
  formatDateTime,
  formatJobOptions,
  formatNumber,
  formatSignature,
  formatStudyDate,
  joinNonEmpty,
} from "../formatting.js";
import { renderPriorSearch } from "./priors.js";
import { hasPermission } from "../state.js";
import { hasDraftChanges, hasNewerRevision } from "./session.js";
import { deliverRevision } from "./signing.js";

const CHANGE_TYPES = /** @type {const} */ (["added", "restored", "edited", "relabelled", "rejected"]);
/** The downloadable artifacts, with their tooltips. */
const FILE_DESCRIPTIONS = {
  "report.pdf": "The report, to print",
  "report.dcm": "The report, for a PACS",
  "report.txt": "The findings as text, to paste into a RIS",
  "summary.png": "The summary image, with the measurements",
  "summary.dcm": "The summary image, for a PACS",
  "slices.zip": "Fused slices with the outlines, as a DICOM series",
  "seg.dcm": "The masks, as a DICOM Segmentation",
  "sr.dcm": "The measurements, as a DICOM Structured Report",
  "rtstruct.dcm": "The outlines, as an RT Structure Set",
  "labels.nii.gz": "The masks, as NIfTI",
  "pet_labels.nii.gz": "The metabolic masks, as NIfTI on the PET's grid",
  "result.json": "All the measurements and masks, for programs",
};

/** @param {Review} review */
export const renderRevisionPanel = (review) => html`
  ${renderComparisonLinks(review)} ${renderPriorSearch(review)} ${renderFiles(review)} ${renderRevisionList(review)}
  <details>
    <summary>Analysis</summary>
    ${renderAnalysisDetails(review)}
  </details>
  <details ?hidden=${!hasPermission("submit")}>
    <summary>${hasPermission("erase") ? "Run again, or erase" : "Run again"}</summary>
    ${renderRerunForms(review.job)}
    ${hasPermission("erase") ? html`<p><button @click=${() => eraseJob(review.job)}>Erase this job</button></p>` : ""}
  </details>
`;

/** @param {Review} review */
function renderComparisonLinks({ job, otherStudies }) {
  const links = sortByStudyDate(otherStudies).map((other) => {
    const [baseline, followUp] = sortByStudyDate([job, other]);
    const hint = joinNonEmpty([other.study?.description, `Received ${formatDateTime(other.created_at)}`]);
    return html`<a class="button" title=${hint} href=${getComparisonRoute(baseline.id, followUp.id)}
      >${joinNonEmpty([formatStudyDate(other) || "No date", formatJobOptions(other)], ", ")}</a
    >`;
  });
  const timelineIds = selectTimelineJobs(job, otherStudies).map(({ id }) => id);
  return links.length
    ? html`<h2>Compare with</h2>
        <p class="actions">
          ${links}
          ${timelineIds.length > 2 ? html`<a class="button" href=${getComparisonRoute(...timelineIds)}>Timeline of ${timelineIds.length} studies</a>` : ""}
        </p>`
    : "";
}

/** @param {Review} review */
function renderFiles(review) {
  const { job, revision, destinations } = review;
  const renderDownloadButton = (/** @type {[string, string]} */ [name, description]) => {
    const handleClick = (/** @type {Event} */ event) =>
      markBusyUntilSettled(event, downloadFile(job.links[name], { revision }));
    return html`<button title=${description} @click=${handleClick}>${name}</button>`;
  };
  const files = Object.entries(FILE_DESCRIPTIONS).filter(([name]) => name in job.links);
  // With unsigned changes, the files would differ from the displayed lesions.
  const isLocked = hasDraftChanges(review) || review.isSaving;
  return html`
    <h2>
      Files of revision ${revision} ${isLocked ? html`<span class="muted">lack your changes: sign first</span>` : ""}
    </h2>
    <fieldset ?disabled=${isLocked}>
      <p class="actions downloads">
        ${"report.txt" in job.links ? renderCopyButton(job.links["report.txt"], { revision }) : ""}
        ${files.map(renderDownloadButton)}
      </p>
      <p class="actions" ?hidden=${hasNewerRevision(review) || !destinations.length || !hasPermission("deliver")}>
        ${destinations.map((name) => html`<button @click=${() => deliverRevision(review, name)}>Send to ${name}</button>`)}
      </p>
    </fieldset>
    ${job.deliveries.map(
      ({ destination, revision, state, detail }) =>
        html`<p class=${state}>${destination}, revision ${revision}: ${state}. ${formatApiMessage(detail ?? "")}</p>`,
    )}
  `;
}

/**
 * Set aria-busy on the clicked button until `promise` settles. Some artifacts are generated on demand, which takes
 * time.
 * @type {(event: Event, promise: Promise<void>) => Promise<void>}
 */
function markBusyUntilSettled({ currentTarget }, promise) {
  const button = /** @type {HTMLElement} */ (currentTarget);
  button.ariaBusy = "true";
  return promise.finally(() => (button.ariaBusy = null));
}

/**
 * Describe what `revision` changed in its predecessor. Releases before 0.3.0 recorded only the changes to revision 1.
 * @param {RevisionFacts} revision
 */
function formatChanges({ changes, number, added, edited, rejected }) {
  const lists = changes ?? { added, edited, rejected, restored: [], relabelled: [] };
  const counts = CHANGE_TYPES.map((type) => lists[type].length && `${lists[type].length} ${type}`);
  const focusCount = changes?.relabelled_focus_count;
  const focusText = focusCount && `${focusCount} ${focusCount === 1 ? "focus" : "foci"} relabelled`;
  const text = joinNonEmpty([...counts, focusText, changes?.liver_moved && "liver moved"], ", ");
  return text && !changes && number > 2 ? `${text} since revision 1` : text;
}

/** @param {Review} review */
function renderRevisionList({ job, revision: displayedRevision, isPinned }) {
  const rows = job.revisions.toReversed().map((revision) => {
    const { number, lesion_count, comment } = revision;
    const route = getJobRoute(job.id, isPinned && number === job.revisions.length ? undefined : number);
    return html`
      <li>
        ${number === displayedRevision ? html`<strong>Revision ${number}</strong>` : html`<a href=${route}>Revision ${number}</a>`}
        · ${joinNonEmpty([formatCount(lesion_count, "lesion"), formatChanges(revision)], ": ")}
        <div class="muted">${formatSignature(revision)}</div>
        ${comment ? html`<q>${comment}</q>` : ""}
      </li>
    `;
  });
  return rows.length > 1
    ? html`<h2>Revisions</h2>
        <ul class="revisions">
          ${rows}
        </ul>`
    : "";
}

/** @param {PetAlignment} alignment */
const formatAlignment = ({ source, offset_mm }) =>
  joinNonEmpty(
    [
      source === "images" ? "Matched from the images" : "Same frame of reference",
      offset_mm && `${formatNumber(Math.hypot(...offset_mm), 0)} mm apart`,
    ],
    ", ",
  );

/** @param {Review} review */
function renderAnalysisDetails({ job, savedResult: { model, study } }) {
  /** @type {(uid: string | null, reconstruction: string | null) => string} */
  const formatSeries = (uid, reconstruction) =>
    joinNonEmpty([job.series.find((series) => series.series_instance_uid === uid)?.description, reconstruction], ", ");
  const { method, patient_weight_kg: weight, lean_mass_kg: leanMass, uptake_minutes: uptakeMinutes } = study.suv ?? {};
  return renderDefinitionList([
    ["Model", model && `${model.name} ${model.version}`],
    [study.anatomy, formatSeries(study.ct_series_uid ?? study.mr_series_uid, study.ct_reconstruction)],
    ["PET", study.pet_series_uid ? formatSeries(study.pet_series_uid, study.pet_reconstruction) : "None"],
    ["Alignment", study.pet_alignment && formatAlignment(study.pet_alignment)],
    [
      "SUV",
      joinNonEmpty(
        [
          method,
          weight && `${weight} kg`,
          leanMass && `${formatNumber(leanMass)} kg lean`,
          uptakeMinutes && `${formatNumber(uptakeMinutes, 0)} min after injection`,
        ],
        ", ",
      ),
    ],
    ...study.skipped_series.map(({ description, modality, reason }) => [
      "Not used",
      `${description || modality}. ${formatApiMessage(reason)}`,
    ]),
    ["Accession number", job.study?.accession_number],
    ["Origin", job.restored_from && `Restored from the signed report ${job.restored_from}`],
    ["Kept until", job.expires_at && formatDateTime(job.expires_at)],
  ]);
}
