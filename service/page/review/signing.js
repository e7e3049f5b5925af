// Signs a draft as a new revision, and delivers revisions to destinations.

/** @import { Job } from "../api/schemas.js" */
/** @import { Review } from "./session.js" */
import { getJobRoute, getWorklistRoute } from "../routes.js";
import { ApiError, fetchJson, postJson } from "../api/http.js";
import { state, updateState } from "../state.js";
import { hasAllSlices } from "../viewer/viewer-state.js";
import { fetchNextUnreviewedJob } from "../worklist/session.js";
import { getCtGrid } from "./actions.js";
import { createHistory } from "./history.js";
import { rebaseOnLatestRevision } from "./rebasing.js";
import { serialiseDraft } from "./revisions.js";
import { canEdit, editDraft, hasNewerRevision, hasUnsavedWork, setJob, updateWork } from "./session.js";

/** @param {Review} review */
const isIdleAndCurrent = (review) =>
  canEdit(review) &&
  hasAllSlices(review.viewer) &&
  !hasNewerRevision(review) &&
  !review.pendingSegmentations.size &&
  !review.stroke;

/** Return whether there is anything to sign: a first review, a correction or a comment. */
export const hasContentToSign = (/** @type {Review} */ review) => !review.job.reviewed || hasUnsavedWork(review);

/** @param {Review} review */
export const canSign = (review) => isIdleAndCurrent(review) && hasContentToSign(review);

/** @param {Review} review */
export const canOpenNextStudy = isIdleAndCurrent;

/**
 * Save the draft as a new revision, and return whether it was saved. On failure the draft is unchanged.
 * @param {Review} review
 */
export async function signReview(review) {
  if (!canSign(review)) return false;
  const { job, baseDraft, history } = review;
  const json = {
    based_on: review.revision,
    ...serialiseDraft(history.present, baseDraft, getCtGrid(review)),
    comment: review.comment.trim() || undefined,
    deliver_to: [...review.selectedDestinations],
  };
  updateState(review, { isSaving: true, wasSigningRefused: false, line: null });
  updateState(state, { toast: null });
  try {
    // No abort signal: the save must complete even if the reader navigates away.
    const signedJob = await awaitJobUpdate(review, postJson(`${job.links.self}/revisions`, { json })).catch((error) => {
      throw new Error(`The signing was not confirmed, and your changes are still here. ${error.message}`);
    });
    updateState(review, { wasSigningRefused: !signedJob });
    if (!signedJob) return false;
    const [revision, draft] = [signedJob.revisions.length, history.present];
    updateWork(review, { revision, baseDraft: draft, history: createHistory(draft), comment: "", tool: "navigate" });
    // The revision is stored. A worker writes its result asynchronously, so this call is not awaited.
    rebaseOnLatestRevision(review);
    return true;
  } finally {
    updateState(review, { isSaving: false });
  }
}

/** @param {Review} review */
export async function signAndOpenNextStudy(review) {
  if (!canOpenNextStudy(review) || (hasContentToSign(review) && !(await signReview(review)))) return;
  const nextJob = await fetchNextUnreviewedJob(review.job);
  if (!review.signal.aborted) location.hash = nextJob ? getJobRoute(nextJob.id) : getWorklistRoute();
}

/** @type {(review: Review, destination: string) => Promise<unknown>} */
export function deliverRevision(review, destination) {
  const query = { deliver_to: destination, based_on: review.revision };
  return awaitJobUpdate(review, postJson(`${review.job.links.self}/deliveries`, { query }));
}

/**
 * Select or deselect `destination` for delivery on signing. The selection persists in session storage.
 * @type {(review: Review, destination: string, isSelected: boolean) => void}
 */
export function setDeliveryOnSigning(review, destination, isSelected) {
  sessionStorage.setItem(`send to ${destination}`, isSelected ? "yes" : "");
  const destinationSet = new Set([destination]);
  updateState(review, {
    selectedDestinations: isSelected
      ? review.selectedDestinations.union(destinationSet)
      : review.selectedDestinations.difference(destinationSet),
  });
}

/**
 * Restore the signed revision, as an edit that can be undone.
 * @param {Review} review
 */
export function discardChanges(review) {
  editDraft(review, review.baseDraft);
}

/** @param {Review} review */
export async function discardChangesAndLoadLatest(review) {
  if (!confirm("Discard your changes to the lesions?")) return;
  discardChanges(review);
  await rebaseOnLatestRevision(review);
}

/**
 * Await `request`, then store and return its job. On `stale_revision`, refetch the job so that the screen shows the
 * conflict, and return null.
 * @type {(review: Review, request: Promise<Job>) => Promise<Job | null>}
 */
async function awaitJobUpdate(review, request) {
  try {
    const job = await request;
    setJob(review, job);
    return job;
  } catch (error) {
    if (!(error instanceof ApiError && error.code === "stale_revision")) throw error;
    setJob(review, await fetchJson(review.job.links.self));
    return null;
  }
}
