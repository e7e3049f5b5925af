// A lesion's PET offset: the vector in mm from its mask on the CT to its uptake.

/** @import { Result } from "../api/schemas.js" */
/** @import { Point } from "../imaging/vectors.js" */
/** @import { Finding } from "./draft.js" */
/** @import { Review } from "./session.js" */
import { arePointsEqual, computeNorm, subtractVectors } from "../imaging/vectors.js";
import { showErrorToast, showInfoToast, updateState } from "../state.js";
import { getFinding, haveSameGeometry, upsertFinding } from "./draft.js";
import { copyUnmeasuredMask, getMeasurements } from "./measurements.js";
import { editDraft } from "./session.js";

/** @type {Point} */
export const NO_OFFSET = [0, 0, 0];
export const MAX_OFFSET_MM = 50;

/** @type {(firstResult: Result, uid: string) => Point} */
export const getProposedOffset = ({ lesions, candidates }, uid) =>
  [...lesions, ...candidates].find(({ tracking_uid }) => tracking_uid === uid)?.pet_offset_mm ?? NO_OFFSET;

/**
 * Return the offset at which `finding` is measured, or null while an automatic one is unknown.
 * @type {(finding: Finding) => Point | null}
 */
export function getAppliedOffset({ petOffset, mask }) {
  const lesion = getMeasurements(mask);
  return petOffset ?? (lesion ? (lesion.pet_offset_mm ?? NO_OFFSET) : null);
}

/**
 * A mask that is thresholded on the PET lies on its uptake, so a reader's offset must not move it again.
 * @type {(finding: Finding, rule: string) => Point | null}
 */
export const getOffsetAfterRedraw = ({ petOffset }, rule) =>
  petOffset && !rule.startsWith("ct") ? NO_OFFSET : petOffset;

/** @type {(review: Review, finding: Finding, offset: Point) => void} */
export function setPetOffset(review, finding, offset) {
  if (computeNorm(offset) > MAX_OFFSET_MM)
    return showErrorToast(`A PET offset can be at most ${MAX_OFFSET_MM} mm. Uptake further away is another lesion.`);
  if (arePointsEqual(offset, getAppliedOffset(finding))) return;
  // Returning to the saved offset of an unchanged mask leaves nothing to sign.
  const saved = getFinding(review.baseDraft, finding.uid);
  const isSaved =
    saved && haveSameGeometry({ ...saved, petOffset: getAppliedOffset(saved) }, { ...finding, petOffset: offset });
  const { mask, petOffset } = isSaved ? saved : { mask: copyUnmeasuredMask(finding.mask), petOffset: offset };
  editDraft(review, upsertFinding(review.history.present, { ...finding, mask, petOffset }));
}

/**
 * Set the offset that moves the centroid of `finding` to `point`.
 * @type {(review: Review, finding: Finding | undefined, point: Point) => void}
 */
export function setPetOffsetToPoint(review, finding, point) {
  const lesion = finding?.isAccepted && getMeasurements(finding.mask);
  if (!lesion) return showInfoToast("Select a measured lesion first, then click its uptake.");
  setPetOffset(review, finding, subtractVectors(point, lesion.centroid_mm).map(Math.round));
  updateState(review, { tool: "navigate" });
}
