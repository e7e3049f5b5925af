// Actions that buttons, shortcuts and tools perform on a review.

/** @import { Kind } from "../api/schemas.js" */
/** @import { Images } from "../api/images.js" */
/** @import { Point } from "../imaging/vectors.js" */
/** @import { Line } from "../viewer/viewer-state.js" */
/** @import { Finding } from "./draft.js" */
/** @import { Review } from "./session.js" */
import { containsVoxel, hasOverlap } from "../imaging/mask.js";
import { getViewDirections } from "../imaging/planes.js";
import { createStrokeMask, findInteriorPoint } from "../imaging/brush-masks.js";
import { cutMask } from "../imaging/cutting.js";
import { showErrorToast, showInfoToast, updateState } from "../state.js";
import { centreViewsOn } from "../viewer/viewer-state.js";
import { selectWindowForLesion } from "../viewer/windowing.js";
import {
  acceptFinding,
  createFinding,
  generateUid,
  getAcceptedFindings,
  getFinding,
  joinFindings,
  rejectFinding,
  splitFinding,
  upsertFinding,
} from "./draft.js";
import { getMeasurementError, getMeasurements, measureLiver } from "./measurements.js";
import { redoStep, undoStep } from "./history.js";
import { requestSegmentation } from "./segmentation.js";
import { canEdit, editDraft, updateWork } from "./session.js";

/** @param {Review} review */
export const getCtGrid = (review) => /** @type {Images} */ (review.viewer.images).ct.grid;

/** Return the subthreshold candidates that are not in the draft. */
export const getRemainingCandidates = (/** @type {Review} */ { candidates, history }) =>
  candidates.filter(({ uid }) => !getFinding(history.present, uid));

/** Return the findings that the panel lists, in display order. */
export const getListedFindings = (/** @type {Review} */ review) => [
  ...review.history.present.findings,
  ...(review.showsCandidates ? getRemainingCandidates(review) : []),
];

export const getSelectedFinding = (/** @type {Review} */ review) =>
  getListedFindings(review).find(({ uid }) => uid === review.selectedUid);

/** @type {(review: Review, point: Point, findings?: readonly Finding[]) => Finding | undefined} */
export function findFindingAtPoint(review, point, findings = getAcceptedFindings(review.history.present)) {
  const grid = getCtGrid(review);
  const voxel = grid.findVoxel(point);
  return findings.find(({ mask }) => containsVoxel(mask, grid, voxel));
}

/**
 * Select `finding` and centre the views on it.
 * @type {(review: Review, finding: Finding) => void}
 */
export function goToFinding(review, finding) {
  updateState(review, { selectedUid: finding.uid });
  if (!review.viewer.images) return;
  centreViewsOn(review.viewer, findPointInFinding(review, finding));
  selectWindowForLesion(review.display, review.viewer, getMeasurements(finding.mask));
}

/** @type {(review: Review, steps: number) => void} */
export function goToAdjacentFinding(review, steps) {
  const findings = getListedFindings(review);
  const next = findings.at((findings.findIndex(({ uid }) => uid === review.selectedUid) + steps) % findings.length);
  if (next) goToFinding(review, next);
}

/** @type {(review: Review, finding: Finding) => void} */
export function toggleAccepted(review, finding) {
  const draft = review.history.present;
  const next = finding.isAccepted ? rejectFinding(draft, finding) : acceptFinding(draft, finding);
  if (next === draft) showInfoToast("All of this finding lies within other lesions now. Undo, or cut it out of them.");
  else editDraft(review, next);
}

/** @type {(review: Review, finding: Finding, kind: Kind | null) => void} */
export const setFindingKind = (review, finding, kind) =>
  editDraft(review, upsertFinding(review.history.present, { ...finding, kind }));

/**
 * Segment a new lesion from the seed `point`, or select the lesion that already contains it.
 * @type {(review: Review, point: Point) => Promise<void>}
 */
export async function addLesionAtPoint(review, point) {
  const existingFinding = findFindingAtPoint(review, point);
  if (existingFinding) return updateState(review, { selectedUid: existingFinding.uid });
  const isSameSeed = (/** @type {Point | null} */ other) => String(other) === String(point);
  const [uid] = [...review.pendingSegmentations].find(([, request]) => isSameSeed(request.point)) ?? [generateUid()];
  await requestSegmentation(review, uid, { rule: review.rule, point });
}

/** @type {(review: Review, finding: Finding, rule: string) => Promise<void>} */
export const resegmentFinding = (review, { uid }, rule) => requestSegmentation(review, uid, { rule, point: null });

/** @type {(review: Review, other: Finding) => void} */
export function joinSelectedWith(review, other) {
  const selectedFinding = getSelectedFinding(review);
  if (!selectedFinding?.isAccepted || !other.isAccepted || selectedFinding === other)
    return updateState(review, { selectedUid: other.uid });
  editDraft(review, joinFindings(review.history.present, selectedFinding, other));
  updateState(review, { tool: "navigate" });
}

/**
 * Split the lesion that `line` intersects, through all its slices. The smaller part becomes a new lesion.
 * @type {(review: Review, line: Line) => void}
 */
export function cutLesionAlongLine(review, { from, to, plane }) {
  const [draft, grid] = [review.history.present, getCtGrid(review)];
  const lineMask = createStrokeMask(
    grid,
    from,
    to,
    Math.hypot(grid.spacing[plane.horizontalAxis], grid.spacing[plane.verticalAxis]) / 2,
  );
  const intersectedFindings = getAcceptedFindings(draft).filter(({ mask }) => hasOverlap(mask, lineMask));
  const finding = intersectedFindings.find(({ uid }) => uid === review.selectedUid) ?? intersectedFindings[0];
  if (!finding) return showInfoToast("That line crosses no lesion. Draw it across an outline.");
  const piece = cutMask(finding.mask, grid, from, to, getViewDirections(plane, grid).normal);
  if (!piece.size)
    return showInfoToast(
      "That line does not reach across the lesion, which may be wider in other slices. Draw a longer line, or use Erase.",
    );
  const newLesion = { ...createFinding(piece), kind: finding.kind, petOffset: finding.petOffset };
  editDraft(review, splitFinding(draft, finding, newLesion));
  updateState(review, { selectedUid: newLesion.uid, tool: "navigate" });
}

/** @type {(review: Review, centre: Point) => Promise<void>} */
export async function setLiverReference(review, centre) {
  await measureLiver(review.job, centre, review.signal);
  const errorMessage = getMeasurementError(centre);
  if (review.signal.aborted) return;
  if (errorMessage) return showErrorToast(errorMessage);
  editDraft(review, { ...review.history.present, liver: centre });
  updateState(review, { tool: "navigate" });
}

/** @param {Review} review */
export const resetLiverReference = (review) => editDraft(review, { ...review.history.present, liver: null });

/** @param {Review} review */
export const undoEdit = (review) => applyHistoryStep(review, undoStep);

/** @param {Review} review */
export const redoEdit = (review) => applyHistoryStep(review, redoStep);

/** @type {(review: Review, step: typeof undoStep) => void} */
function applyHistoryStep(review, step) {
  // Discard pending segmentations, because their responses would overwrite the restored draft.
  if (canEdit(review))
    updateWork(review, { history: step(review.history), pendingSegmentations: new Map(), stroke: null });
}

/**
 * Return a point inside `finding`: its SUVmax position, else its centroid, else the voxel nearest to the centroid.
 * @type {(review: Review, finding: Finding) => Point}
 */
function findPointInFinding(review, finding) {
  const { suv_max_mm: suvMaxPoint, centroid_mm: centroid } = getMeasurements(finding.mask) ?? {};
  return (
    [suvMaxPoint, centroid].find((point) => point && findFindingAtPoint(review, point, [finding])) ??
    findInteriorPoint(finding.mask, getCtGrid(review))
  );
}
