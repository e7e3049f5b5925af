// The review screen: toolbar and views on the left, findings panel and signing controls on the right.

/** @import { Review } from "./session.js" */
/** @import { ToolName } from "./tools.js" */
import { getJobRoute } from "../routes.js";
import { renderCheckbox, renderSlider, renderWarnings } from "../controls.js";
import { html, live } from "../html.js";
import { hasPermission, state, updateState } from "../state.js";
import { renderDisplayControls, renderViews } from "../viewer/viewer.js";
import { hasAllSlices } from "../viewer/viewer-state.js";
import {
  formatJobOptions,
  formatSignature,
  formatStudyDate,
  getLatestDeliveries,
  getStudyName,
  joinNonEmpty,
} from "../formatting.js";
import { redoEdit, undoEdit } from "./actions.js";
import { renderConflicts, renderNewerRevisionWarning } from "./conflict-panel.js";
import { formatHeadline, formatTotals, renderFindingsPanel } from "./findings-panel.js";
import { renderShortcutDialog, showShortcutDialog } from "./shortcuts.js";
import { loadReviewImages } from "./loader.js";
import { renderRevisionPanel } from "./revision-panel.js";
import { renderRuleButtons } from "./rule-controls.js";
import { buildScene } from "./scene.js";
import { canEdit, hasDraftChanges, updateWork } from "./session.js";
import {
  canOpenNextStudy,
  canSign,
  discardChanges,
  hasContentToSign,
  setDeliveryOnSigning,
  signAndOpenNextStudy,
  signReview,
} from "./signing.js";
import { BRUSH_DIAMETER_RANGE_MM, TOOLS, canUseTool, selectTool } from "./tools.js";

const MAX_COMMENT_LENGTH = 2000;

/** @param {Review} review */
export const renderReviewScreen = (review) => html`
  <div class="review">
    <section
      class="viewer"
      aria-label="Images"
      aria-busy=${review.pendingSegmentations.values().some(({ errorMessage }) => !errorMessage)}
    >
      ${renderToolbar(review)} ${renderToolOptions(review)}
      ${renderViews(buildScene(review), () => loadReviewImages(review))}
      ${renderDisplayControls(review.display, [review.viewer])}
    </section>
    <aside>
      <div class="panel">
        <h1>${getStudyName(review.job)}</h1>
        <p class="muted">
          ${joinNonEmpty([formatStudyDate(review.job), review.job.study?.description])}
          <span class="job-options">${formatJobOptions(review.job)}</span>
        </p>
        ${renderWarnings(review.savedResult.warnings)}
        <h2 class="headline">${formatHeadline(review)} <span class="muted">${formatTotals(review)}</span></h2>
        ${renderFindingsPanel(review)} ${renderRevisionPanel(review)}
      </div>
      <footer>${renderFooter(review)}</footer>
    </aside>
    ${renderShortcutDialog()}
  </div>
`;

/** @param {Review} review */
function renderToolbar(review) {
  const { past, future } = review.history;
  const tools = /** @type {ToolName[]} */ (Object.keys(TOOLS))
    .filter((tool) => !TOOLS[tool].needsPet || review.savedResult.study.pet_series_uid)
    .filter((tool) => !TOOLS[tool].modifiesDraft || hasPermission("sign"));
  return html`
    <div class="toolbar">
      <span class="button-group tools" role="group" aria-label="Tools">
        ${tools.map(
          (tool) => html`
            <button
              aria-pressed=${tool === review.tool}
              aria-keyshortcuts=${TOOLS[tool].key}
              ?disabled=${!canUseTool(review, tool)}
              @click=${() => selectTool(review, tool)}
            >
              ${TOOLS[tool].name} <kbd aria-hidden="true">${TOOLS[tool].key.toUpperCase()}</kbd>
            </button>
          `,
        )}
      </span>
      <span class="button-group" ?hidden=${!hasPermission("sign")}>
        <button title="Ctrl Z" ?disabled=${!past.length || !canEdit(review)} @click=${() => undoEdit(review)}>
          Undo
        </button>
        <button title="Ctrl Y" ?disabled=${!future.length || !canEdit(review)} @click=${() => redoEdit(review)}>
          Redo
        </button>
      </span>
      <button class="text-button shortcut-help" title="Key ?" @click=${showShortcutDialog}>Keys</button>
    </div>
  `;
}

/** @param {Review} review */
function renderToolOptions(review) {
  const { tool, brushMm, rulers, savedResult } = review;
  const brushSizeSlider = html`<label
    >${renderSlider("Brush size", BRUSH_DIAMETER_RANGE_MM, brushMm, (brushMm) => updateState(review, { brushMm }))}
    ${brushMm} mm</label
  >`;
  /** @type {Partial<Record<ToolName, unknown>>} */
  const options = {
    add: renderRuleButtons(Boolean(savedResult.study.pet_series_uid), review.rule, (rule) =>
      updateState(review, { rule }),
    ),
    paint: brushSizeSlider,
    erase: brushSizeSlider,
    ruler: html`<button ?disabled=${!rulers.length} @click=${() => updateState(review, { rulers: [] })}>
        Clear rulers
      </button>
      <span role="status">${rulers.at(-1)?.label}</span>`,
  };
  return html`<div class="tool-options">${options[tool]} <span class="muted hint">${TOOLS[tool].hint}</span></div>`;
}

/** @param {Review} review */
function renderFooter(review) {
  if (review.isPinned) return renderPinnedRevisionNote(review);
  if (hasPermission("sign")) return renderSigningControls(review);
  return html`<p role="status">${renderReviewStatus(review)}</p>
    <p class="muted">Your role is ${state.caller?.role}. Correcting and signing need the role reader.</p>`;
}

/** @param {Review} review */
const renderPinnedRevisionNote = ({ job, revision }) => html`
  <p class="warning">
    This is revision ${revision} of ${job.revisions.length}, as it was saved.
    ${formatSignature(job.revisions[revision - 1])}.
  </p>
  <a class="button primary" href=${getJobRoute(job.id)}>Open the latest</a>
`;

/** @param {Review} review */
function renderSigningControls(review) {
  if (review.rebase) return renderConflicts(review, review.rebase);
  const { comment, destinations, selectedDestinations, isSaving } = review;
  const handleCommentInput = (/** @type {{ target: HTMLTextAreaElement }} */ { target }) =>
    updateWork(review, { comment: target.value });
  const signLabel = joinNonEmpty(["Sign", selectedDestinations.size && "send"], " and ");
  return html`
    ${renderNewerRevisionWarning(review)}
    <p class="actions space-between">
      <span role="status">${renderReviewStatus(review)}</span>
      ${hasDraftChanges(review) && canEdit(review) ? html`<button class="text-button" @click=${() => discardChanges(review)}>Discard changes</button>` : ""}
    </p>
    <textarea
      rows="1"
      aria-label="Comment"
      placeholder="Comment"
      maxlength=${MAX_COMMENT_LENGTH}
      ?readonly=${isSaving}
      .value=${live(comment)}
      @input=${handleCommentInput}
    ></textarea>
    <p class="actions" ?hidden=${!destinations.length}>
      <span class="muted">On signing, send to</span>
      ${destinations.map((name) => renderCheckbox(name, selectedDestinations.has(name), (isSelected) => setDeliveryOnSigning(review, name, isSelected)))}
    </p>
    <p class="actions">
      <button class="primary" title="Ctrl S" ?disabled=${!canSign(review)} @click=${() => signReview(review)}>
        ${signLabel}
      </button>
      <button title="Ctrl Enter" ?disabled=${!canOpenNextStudy(review)} @click=${() => signAndOpenNextStudy(review)}>
        ${hasContentToSign(review) ? "Sign and next" : "Next study"}
      </button>
      <span class="muted">${hasAllSlices(review.viewer) ? `as ${state.caller?.display_name}` : "once loaded"}</span>
    </p>
  `;
}

/** @param {Review} review */
function renderReviewStatus(review) {
  const { revision } = review;
  if (review.isSaving) return html`<span class="muted">Signing…</span>`;
  if (hasDraftChanges(review)) return html`<span class="pending">Changes not signed yet</span>`;
  const text = formatSignature(review.job.revisions[revision - 1]);
  const isSigned = revision > 1 && !review.job.revisions[revision - 1].device;
  const deliveries = getLatestDeliveries(review.job).filter((delivery) => delivery.revision === revision);
  return html`
    <span class=${isSigned ? "success" : "muted"}>${revision > 1 ? `Revision ${revision}. ${text}` : text}</span>
    ${deliveries.map(({ destination, state }) => html`<span class="badge ${state}">${destination}: ${state}</span> `)}
  `;
}
