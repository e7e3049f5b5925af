// Moves a reader's unsigned changes onto a newer revision, once the reader has decided each conflict.

/** @import { Draft } from "./draft.js" */
/** @import { History } from "./history.js" */
/** @import { Conflict, Merge, Side } from "./merge.js" */
/** @import { SavedRevision } from "./revisions.js" */
/** @import { Review } from "./session.js" */
import { retryTransientErrors } from "../api/retry.js";
import { areDraftsEquivalent } from "./draft.js";
import { createHistory, recordStep } from "./history.js";
import { mergeDrafts, resolveMerge } from "./merge.js";
import { fetchRevision } from "./revisions.js";
import { updateWork } from "./session.js";

/** @typedef {{ latest: SavedRevision, merge: Merge, localHistory: History<Draft> }} Rebase */

/**
 * Load the latest revision and merge the unsigned changes into it. With a conflict, this sets `review.rebase`.
 * @param {Review} review
 */
export async function rebaseOnLatestRevision(review) {
  const { job, firstResult, signal } = review;
  const number = job.revisions.length;
  const latest = await retryTransientErrors(() => fetchRevision(job, number, firstResult, signal), signal);
  if (review.rebase || number <= review.savedResult.revision || number < review.revision) return;
  const merge = mergeDrafts(review.baseDraft, review.history.present, latest.draft);
  const rebase = { latest, merge, localHistory: review.history };
  if (merge.conflicts.length) showRebase(review, rebase);
  else finishRebase(review, rebase);
}

/** @type {(review: Review, rebase: Rebase, conflict: Conflict, choice: Side) => void} */
export function decideConflict(review, rebase, conflict, choice) {
  const conflicts = rebase.merge.conflicts.map((other) => (other === conflict ? { ...other, choice } : other));
  showRebase(review, { ...rebase, merge: { ...rebase.merge, conflicts } });
}

/** @type {(review: Review, rebase: Rebase) => void} */
export function finishRebase(review, { latest: { result, draft: base }, merge }) {
  const draft = resolveMerge(merge);
  // One undo step restores the latest revision.
  const history = areDraftsEquivalent(draft, base) ? createHistory(draft) : recordStep(createHistory(base), draft);
  updateWork(review, { rebase: null, revision: result.revision, savedResult: result, baseDraft: base, history });
}

/** @type {(review: Review, rebase: Rebase) => void} */
export const cancelRebase = (review, { localHistory }) => updateWork(review, { rebase: null, history: localHistory });

/** @type {(review: Review, rebase: Rebase) => void} */
const showRebase = (review, rebase) =>
  updateWork(review, { rebase, history: createHistory(resolveMerge(rebase.merge)), tool: "navigate" });
