// State of the review screen, and the only functions that modify its draft and revision.

/** @import { PriorSearch } from "./priors.js" */
/** @import { Job, Result } from "../api/schemas.js" */
/** @import { Mask } from "../imaging/mask.js" */
/** @import { Point } from "../imaging/vectors.js" */
/** @import { Display, Line, Viewer } from "../viewer/viewer-state.js" */
/** @import { Draft, Finding } from "./draft.js" */
/** @import { History } from "./history.js" */
/** @import { Rebase } from "./rebasing.js" */
/** @import { SegmentationRequest } from "./segmentation.js" */
/** @import { ToolName } from "./tools.js" */
import { hasPermission, state, updateState } from "../state.js";
import { areDraftsEquivalent, getAcceptedFindings } from "./draft.js";
import { measureLiver, measureMask, reuseSavedMeasurements } from "./measurements.js";
import { recordStep } from "./history.js";
import { deleteUnsavedWork, storeUnsavedWork } from "./unsaved-work.js";

/**
 * @typedef {object} Review
 * @property {"review"} kind
 * @property {AbortSignal} signal
 * @property {Job} job The most recently fetched job record.
 * @property {boolean} isPinned Whether the route specifies the revision. A pinned revision is read-only and is not
 *   refreshed.
 * @property {Result} firstResult
 * @property {ReadonlyMap<string, { score: number | null, mask: Mask }>} originalFindings The first revision's
 *   findings, by UID.
 * @property {number} revision The revision that is displayed and downloaded, and on which the draft is based.
 * @property {Result} savedResult The result of `revision`. After signing, it is the previous result until a worker has
 *   written the new one.
 * @property {Draft} baseDraft The displayed revision, converted to a draft.
 * @property {History<Draft>} history
 * @property {Finding[]} candidates The model's subthreshold findings.
 * @property {boolean} showsCandidates
 * @property {boolean} showsPhysiologicalFoci
 * @property {string | null} selectedUid A finding's UID.
 * @property {ToolName} tool
 * @property {string} rule The segmentation rule for the next added lesion.
 * @property {number} brushMm The brush's diameter.
 * @property {{ uid: string, lastPoint: Point, mask: Mask, initialDraft: Draft } | null} stroke The brush stroke in
 *   progress.
 * @property {Line | null} line The ruler or cut line in progress.
 * @property {readonly Line[]} rulers
 * @property {ReadonlyMap<string, SegmentationRequest>} pendingSegmentations The latest incomplete request, by the UID of
 *   its finding.
 * @property {string} comment
 * @property {string[]} destinations
 * @property {ReadonlySet<string>} selectedDestinations
 * @property {boolean} isSaving
 * @property {boolean} wasSigningRefused Whether the last signing failed because of a newer revision.
 * @property {Rebase | null} rebase The merge whose conflicts the reader is deciding. `history` then shows its outcome.
 * @property {Job[]} otherStudies
 * @property {PriorSearch} priorSearch
 * @property {Viewer} viewer
 * @property {Display} display
 */

/** Return whether the draft differs from the saved revision. */
export const hasDraftChanges = (/** @type {Review} */ review) =>
  !areDraftsEquivalent(review.history.present, review.baseDraft);

/** Return whether a later revision than the displayed one exists. */
export const hasNewerRevision = (/** @type {Review} */ review) => review.revision < review.job.revisions.length;

/** Return whether the editing controls are hidden. Every edit on the page ends in a signature. */
export const isReadOnly = (/** @type {Review} */ review) => review.isPinned || !hasPermission("sign");

/** @param {Review} review */
export const canEdit = (review) =>
  review.viewer.images !== null && !review.rebase && !isReadOnly(review) && !review.isSaving;

/** @param {Review} review */
export const hasUnsavedWork = (review) => hasDraftChanges(review) || review.comment.trim() !== "";

/**
 * Record `draft` in the history. Consecutive edits with the same `gestureId` are one undo step.
 * @type {(review: Review, draft: Draft, gestureId?: unknown) => void}
 */
export function editDraft(review, draft, gestureId) {
  if (!canEdit(review)) return;
  updateState(state, { toast: null }); // the toast refers to the previous edit
  updateWork(review, { history: recordStep(review.history, draft, gestureId) });
}

/**
 * Apply `changes` to `review`, measure new masks and store the unsaved work. All draft and comment changes use this
 * function.
 * @type {(review: Review, changes: Partial<Review>) => void}
 */
export function updateWork(review, changes) {
  // A stroke is applied to its initial draft, so it would revert a draft from another source, such as a merge.
  const { history: nextHistory = review.history } = changes;
  if (nextHistory !== review.history && nextHistory.gestureId !== review.stroke) updateState(review, { stroke: null });
  updateState(review, changes);
  if (review.stroke || review.isPinned) return;
  measureDraft(review);
  if (review.rebase) return; // the stored work stays as it was until every conflict is decided
  const { job, revision, history, comment, pendingSegmentations } = review;
  const work = { basedOn: revision, history, comment, pendingSegmentations: [...pendingSegmentations] };
  if (hasUnsavedWork(review) || pendingSegmentations.size) storeUnsavedWork(job.id, work);
  else deleteUnsavedWork(job.id);
}

/**
 * Set `review.job`, unless `job` is a stale response with fewer revisions.
 * @type {(review: Review, job: Job) => void}
 */
export function setJob(review, job) {
  if (job.revisions.length >= review.job.revisions.length) updateState(review, { job });
}

/**
 * Request measurements for the masks and the liver reference that have none cached.
 * @param {Review} review
 */
export function measureDraft({ job, viewer, history: { present }, baseDraft, rebase, signal }) {
  reuseSavedMeasurements(present, rebase?.latest.draft ?? baseDraft);
  if (!viewer.images) return;
  for (const finding of present.findings) measureMask(job, finding, viewer.images.ct.grid, signal);
  if (present.liver) measureLiver(job, present.liver, signal);
}

/**
 * Return the 1-based lesion number of `finding` in the output files, or 0 if it is not accepted.
 * @type {(review: Review, finding: Finding) => number}
 */
export const getLesionNumber = (review, finding) => getAcceptedFindings(review.history.present).indexOf(finding) + 1;
