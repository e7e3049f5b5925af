// The lists in the review panel: lesions, pending segmentations and subthreshold candidates.

/** @import { Lesion } from "../api/schemas.js" */
/** @import { Finding } from "./draft.js" */
/** @import { SegmentationRequest } from "./segmentation.js" */
/** @import { Review } from "./session.js" */
import { renderButtonGroup, renderCheckbox, renderDefinitionList, renderRetry, renderWarnings } from "../controls.js";
import { html, repeat } from "../html.js";
import { areMasksEqual } from "../imaging/mask.js";
import { updateState } from "../state.js";
import { capitalise, formatCount, formatNumber, formatQuantity, joinNonEmpty } from "../formatting.js";
import {
  getRemainingCandidates,
  goToFinding,
  joinSelectedWith,
  resegmentFinding,
  setFindingKind,
  toggleAccepted,
} from "./actions.js";
import { LESION_KINDS, getAcceptedFindings } from "./draft.js";
import { getMeasurementError, getMeasurements, getSegmentation } from "./measurements.js";
import { renderOffsetControls } from "./offset-controls.js";
import { renderRuleButtons, renderThresholdSlider } from "./rule-controls.js";
import { getFindingColour, isCoveredByOtherLesions } from "./scene.js";
import { requestSegmentation, setPendingSegmentation } from "./segmentation.js";
import { canEdit, getLesionNumber, isReadOnly, measureDraft } from "./session.js";
import { renderReferenceRegions } from "./reference-panel.js";
import { renderOtherUptake } from "./uptake-panel.js";

/** @param {Review} review */
export function formatHeadline({ history, firstResult }) {
  const count = getAcceptedFindings(history.present).length;
  if (count) return formatCount(count, "lesion");
  return firstResult.lesions.length
    ? `No lesion: ${formatCount(firstResult.lesions.length, "finding")} rejected`
    : "No lesion found";
}

/** @param {Review} review */
export function formatTotals({ history }) {
  const lesions = getAcceptedFindings(history.present).map(({ mask }) => getMeasurements(mask));
  const formatTotal = (/** @type {"volume_ml" | "mtv_ml" | "tlg"} */ name) => {
    if (lesions.includes(undefined)) return "…";
    const total = lesions.reduce((sum, lesion) => sum + (lesion?.[name] ?? NaN), 0);
    return formatNumber(Number.isNaN(total) ? null : total);
  };
  const hasUptake = lesions.some((lesion) => lesion?.suv_max);
  return lesions.length
    ? joinNonEmpty([
        `${formatTotal("volume_ml")} mL`,
        hasUptake && `MTV ${formatTotal("mtv_ml")} mL · TLG ${formatTotal("tlg")} g`,
      ])
    : "";
}

/** @param {Review} review */
export function renderFindingsPanel(review) {
  const candidates = getRemainingCandidates(review);
  const visibleRequests = [...review.pendingSegmentations].filter(
    ([, { point, errorMessage }]) => point || errorMessage,
  );
  scrollToSelection(review);
  const showCandidates = (/** @type {boolean} */ showsCandidates) => updateState(review, { showsCandidates });
  return html`
    <ul class="findings segmentations" aria-label="Segmentations" aria-live="polite">
      ${visibleRequests.map(([uid, request]) => renderPendingSegmentation(review, uid, request))}
    </ul>
    ${renderFindingList(review, "Lesions", review.history.present.findings)}
    ${
      candidates.length
        ? html`<p>
            ${renderCheckbox(`Show ${formatCount(candidates.length, "finding")} under the model's threshold`, review.showsCandidates, showCandidates)}
          </p>`
        : ""
    }
    ${review.showsCandidates ? renderFindingList(review, "Under the threshold", candidates) : ""}
    ${renderOtherUptake(review)} ${review.savedResult.study.pet_series_uid ? renderReferenceRegions(review) : ""}
  `;
}

/** @type {(review: Review, label: string, findings: readonly Finding[]) => unknown} */
const renderFindingList = (review, label, findings) => html`
  <ul class="findings" aria-label=${label}>
    ${repeat(
      findings,
      ({ uid }) => uid,
      (finding) => renderFindingRow(review, finding),
    )}
  </ul>
`;

/** @type {(review: Review, finding: Finding) => unknown} */
function renderFindingRow(review, finding) {
  const [number, lesion] = [getLesionNumber(review, finding), getMeasurements(finding.mask)];
  const errorMessage = getMeasurementError(finding.mask);
  const isSelected = finding.uid === review.selectedUid;
  const handleClick = () => (review.tool === "join" ? joinSelectedWith(review, finding) : goToFinding(review, finding));
  const site = lesion?.site === "other" && finding.kind !== "node" && "not lung";
  const isAvid = lesion?.is_avid ?? null;
  const sizes = lesion && [`${formatNumber(lesion.volume_ml)} mL`, `${formatNumber(lesion.longest_diameter_mm, 0)} mm`];
  return html`
    <li aria-current=${isSelected} class=${finding.isAccepted ? "" : "excluded"}>
      <button class="finding" @click=${handleClick}>
        <span class="number ${isAvid === false ? "cold" : ""}" .style=${`--colour: ${getFindingColour(number)}`}
          >${number || "–"}</span
        >
        <span class="description">
          <strong>${joinNonEmpty([capitalise(finding.kind ?? "lesion"), lesion?.side, site], ", ")}</strong>
          <span class="muted">${formatProvenance(review, finding)}</span>
          ${isAvid === null ? "" : html`<span class="avidity ${isAvid ? "avid" : ""}">${isAvid ? "avid" : "not avid"}</span>`}
        </span>
        <span class="sizes"
          >${sizes ? joinNonEmpty([lesion.suv_max !== null && `SUVmax ${formatNumber(lesion.suv_max)}`, ...sizes]) : errorMessage ? "Not measured" : "Measuring…"}</span
        >
      </button>
      <button
        ?disabled=${!canEdit(review)}
        ?hidden=${isReadOnly(review)}
        title="Key X"
        @click=${() => toggleAccepted(review, finding)}
      >
        ${finding.isAccepted ? "Reject" : "Accept"}
      </button>
      ${errorMessage ? renderRetry(errorMessage, () => measureDraft(review)) : ""}
      ${isSelected && finding.isAccepted ? renderFindingDetails(review, finding, lesion) : ""}
    </li>
  `;
}

/** @type {(review: Review, finding: Finding) => string} */
function formatProvenance(review, finding) {
  const original = review.originalFindings.get(finding.uid);
  const isExcluded = !finding.isAccepted && !review.candidates.includes(finding);
  const exclusionReason = isExcluded && (isCoveredByOtherLesions(review, finding) ? "joined to another" : "rejected");
  if (!original) return joinNonEmpty(["added", exclusionReason], ", ");
  const { score, mask } = original;
  return joinNonEmpty(
    [
      score !== null && `model ${formatNumber(score, 2)}`,
      (finding.petOffset || !areMasksEqual(mask, finding.mask)) && "edited",
      exclusionReason,
    ],
    ", ",
  );
}

/** @type {(review: Review, finding: Finding, lesion: Lesion | undefined) => unknown} */
function renderFindingDetails(review, finding, lesion) {
  const hasPet = Boolean(review.savedResult.study.pet_series_uid);
  const rule = review.pendingSegmentations.get(finding.uid)?.rule ?? finding.rule;
  const applyRule = (/** @type {string} */ selectedRule) => resegmentFinding(review, finding, selectedRule);
  const petMeasurements = [
    ["SUVpeak", formatNumber(lesion?.suv_peak)],
    ["SULpeak", formatNumber(lesion?.sul_peak)],
    ["SUVmean", formatNumber(lesion?.suv_mean)],
    ["MTV 41%", formatQuantity(lesion?.mtv_ml, "mL")],
    ["TLG 41%", formatQuantity(lesion?.tlg, "g")],
    [
      "PET offset",
      lesion?.pet_offset_mm?.some(Boolean) && formatQuantity(Math.hypot(...lesion.pet_offset_mm), "mm", 0),
    ],
  ];
  return html`
    <div class="details">
      ${renderDefinitionList([
        ...(hasPet ? petMeasurements : []),
        ["Axes", `${formatNumber(lesion?.longest_diameter_mm, 0)} × ${formatNumber(lesion?.short_axis_mm, 0)} mm`],
        ["Density", review.viewer.isCt && formatQuantity(lesion?.mean_hu, "HU", 0)],
      ])}
      <fieldset ?disabled=${!canEdit(review)} ?hidden=${isReadOnly(review)}>
        <p class="actions">
          <span class="muted">Kind</span>
          ${renderButtonGroup(
            "Kind",
            LESION_KINDS.map((kind) => [kind, capitalise(kind), "Key T"]),
            finding.kind,
            (kind) => setFindingKind(review, finding, kind === finding.kind ? null : kind),
          )}
        </p>
        <p class="actions"><span class="muted">Redraw</span> ${renderRuleButtons(hasPet, rule, applyRule)}</p>
        ${renderThresholdSlider(rule, applyRule)} ${hasPet ? renderOffsetControls(review, finding) : ""}
      </fieldset>
      ${renderWarnings(getSegmentation(finding.mask)?.warnings ?? [])}
    </div>
  `;
}

/** @type {(review: Review, uid: string, request: SegmentationRequest) => unknown} */
const renderPendingSegmentation = (review, uid, request) => html`
  <li>
    ${
      request.errorMessage
        ? renderRetry(
            `${request.point ? "A new lesion" : "The redrawn lesion"} could not be segmented. ${request.errorMessage}`,
            () => requestSegmentation(review, uid, request),
          )
        : html`<p class="actions muted">Segmenting a new lesion… <progress aria-label="Segmentation"></progress></p>`
    }
    <button @click=${() => setPendingSegmentation(review, uid, null)}>Cancel</button>
  </li>
`;

/** @type {WeakMap<Review, string | null>} The selection at the previous render. */
const renderedSelections = new WeakMap();

/**
 * If the selection has changed, scroll the panel to its row after this render.
 * @param {Review} review
 */
function scrollToSelection(review) {
  const hasChanged = renderedSelections.has(review) && renderedSelections.get(review) !== review.selectedUid;
  renderedSelections.set(review, review.selectedUid);
  if (!hasChanged) return;
  queueMicrotask(() => {
    const panel = document.querySelector(".panel");
    // On a narrow screen the whole page scrolls, and the images must stay in view.
    if (panel && panel.scrollHeight > panel.clientHeight)
      panel.querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest" });
  });
}
