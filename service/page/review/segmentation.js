// Requests segmentations from the service, and applies them to the draft.

/** @import { Mask } from "../imaging/mask.js" */
/** @import { Point } from "../imaging/vectors.js" */
/** @import { Images } from "../api/images.js" */
/** @import { Segmentation } from "./measurements.js" */
/** @import { Review } from "./session.js" */
import { ApiError } from "../api/http.js";
import { formatError } from "../formatting.js";
import { EMPTY_MASK, containsVoxel, mergeMasks } from "../imaging/mask.js";
import { encodeMask } from "../imaging/rle.js";
import { showErrorToast, updateState } from "../state.js";
import { createFinding, getAcceptedFindings, getFinding, subtractOtherLesions, upsertFinding } from "./draft.js";
import {
  copyUnmeasuredMask,
  decodeAndCacheLesion,
  fetchSegmentation,
  getMeasurements,
  setSegmentation,
} from "./measurements.js";
import { getOffsetAfterRedraw } from "./pet-offset.js";
import { planRedraw } from "./redrawing.js";
import { canEdit, editDraft, updateWork } from "./session.js";

/**
 * @typedef {object} SegmentationRequest It is stored with the unsaved work until it completes.
 * @property {string} rule
 * @property {Point | null} point The seed of a new lesion, or null to redraw an existing one.
 * @property {string} [errorMessage] Set if the request failed and can be retried.
 */

/**
 * Segment the finding `uid`. At most one request per finding is in flight: if the rule changes during it, as when a
 * threshold slider is dragged, the next request uses the latest rule.
 * @type {(review: Review, uid: string, request: SegmentationRequest) => Promise<void>}
 */
export async function requestSegmentation(review, uid, { rule, point }) {
  if (!canEdit(review)) return;
  const previous = review.pendingSegmentations.get(uid);
  setPendingSegmentation(review, uid, { rule, point });
  if (previous && !previous.errorMessage) return;
  for (let request; (request = review.pendingSegmentations.get(uid)) && !request.errorMessage;) {
    /** @type {SegmentationRequest | null} */
    let failedRequest = null;
    try {
      await segmentFinding(review, uid, request);
    } catch (error) {
      if (review.signal.aborted) return;
      if (error instanceof ApiError && error.status === 422) showErrorToast(formatError(error));
      else failedRequest = { ...request, errorMessage: formatError(error) };
    }
    if (review.pendingSegmentations.get(uid) === request) setPendingSegmentation(review, uid, failedRequest);
  }
}

/**
 * Send the requests that were pending when the reader left the review.
 * @param {Review} review
 */
export function resumeSegmentations(review) {
  const requests = review.pendingSegmentations;
  if (!canEdit(review)) return;
  updateState(review, { pendingSegmentations: new Map() });
  for (const [uid, request] of requests) requestSegmentation(review, uid, request);
}

/** @type {(review: Review, uid: string, request: SegmentationRequest | null) => void} */
export function setPendingSegmentation(review, uid, request) {
  const pendingSegmentations = new Map(review.pendingSegmentations);
  if (request) pendingSegmentations.set(uid, request);
  else pendingSegmentations.delete(uid);
  updateWork(review, { pendingSegmentations });
}

/** @type {(review: Review, uid: string, request: SegmentationRequest) => Promise<void>} */
async function segmentFinding(review, uid, request) {
  const { mask: segmentedMask, ...segmentation } = await fetchMask(review, uid, request);
  const draft = review.history.present;
  const finding = getFinding(draft, uid) ?? createFinding(EMPTY_MASK, uid);
  // Other lesions may have changed while the request was in flight.
  const mask = subtractOtherLesions(draft, { ...finding, mask: segmentedMask });
  if (!mask.size || !finding.isAccepted || !review.pendingSegmentations.has(uid)) return;
  const duplicateNumber = request.point ? findLesionWithMaximumIn(review, mask) : 0;
  if (duplicateNumber)
    return showErrorToast(`That focus is part of lesion ${duplicateNumber} already. To enlarge the lesion, redraw it.`);
  setSegmentation(mask, segmentation);
  const petOffset = getOffsetAfterRedraw(finding, request.rule);
  editDraft(
    review,
    upsertFinding(draft, {
      ...finding,
      mask: petOffset ? copyUnmeasuredMask(mask) : mask,
      rule: request.rule,
      petOffset,
    }),
    request.point ? null : `redraw ${uid}`,
  );
  updateState(review, { selectedUid: uid });
}

/**
 * Return the number of the lesion whose SUVmax is in `mask`, or 0. Breathing can put a lesion's uptake beside its mask.
 * @type {(review: Review, mask: Mask) => number}
 */
function findLesionWithMaximumIn({ history, viewer }, mask) {
  const { grid } = /** @type {Images} */ (viewer.images).ct;
  const points = getAcceptedFindings(history.present).map((other) => getMeasurements(other.mask)?.suv_max_mm);
  return points.findIndex((point) => point && containsVoxel(mask, grid, grid.findVoxel(point))) + 1;
}

/** @type {(review: Review, uid: string, request: SegmentationRequest) => Promise<Segmentation & { mask: Mask }>} */
async function fetchMask({ job, viewer, history: { present: draft }, signal }, uid, { rule, point }) {
  const { grid } = /** @type {Images} */ (viewer.images).ct;
  const finding = getFinding(draft, uid);
  const plan = finding && planRedraw(draft, finding, grid);
  // For a new lesion, `excluded` is in lesion order, so that the service's messages have the right lesion number.
  const excluded = (plan?.excluded ?? getAcceptedFindings(draft).map(({ mask }) => mask)).map((mask) =>
    encodeMask(mask, grid),
  );
  const targets = plan?.parts.map((part) => ({ slices: encodeMask(part, grid) })) ?? [{ at_mm: point }];
  const previews = await Promise.all(
    targets.map((target) => fetchSegmentation(job, { ...target, rule, excluded }, signal)),
  );
  return {
    mask: previews.map(({ lesion }) => decodeAndCacheLesion(lesion)).reduce(mergeMasks),
    warnings: previews.flatMap(({ warnings }) => warnings),
    baseMask: plan?.baseMask,
  };
}
