// The footer's controls for a revision that someone else saved during this review, and for the merge's conflicts.

/** @import { Draft, Finding } from "./draft.js" */
/** @import { Conflict, Side } from "./merge.js" */
/** @import { Rebase } from "./rebasing.js" */
/** @import { Review } from "./session.js" */
import { formatQuantity, formatSignature, joinNonEmpty } from "../formatting.js";
import { html, live } from "../html.js";
import { areMasksEqual } from "../imaging/mask.js";
import { arePointsEqual } from "../imaging/vectors.js";
import { getJobRoute } from "../routes.js";
import { goToFinding } from "./actions.js";
import { areFindingsEqual, getAcceptedFindings, getFinding, getFocusKey } from "./draft.js";
import { FOCUS_LABEL_NAMES, goToFocus, listFoci } from "./foci.js";
import { getMeasurements } from "./measurements.js";
import { cancelRebase, decideConflict, finishRebase, rebaseOnLatestRevision } from "./rebasing.js";
import { hasDraftChanges, hasNewerRevision } from "./session.js";
import { discardChangesAndLoadLatest } from "./signing.js";

/** @param {Review} review */
export function renderNewerRevisionWarning(review) {
  const latest = review.job.revisions[review.job.revisions.length - 1];
  const needsMerge = hasNewerRevision(review) && hasDraftChanges(review);
  if (review.isSaving || !(needsMerge || review.wasSigningRefused)) return "";
  return html`
    <div class="warning" role="alert">
      <p>
        ${review.wasSigningRefused ? html`<strong>Nothing was saved.</strong>` : ""} Revision ${latest.number} was made
        while you worked. ${formatSignature(latest)}. ${needsMerge ? "" : "Check it before you sign again."}
      </p>
      <p class="actions" ?hidden=${!needsMerge}>
        <button class="primary" @click=${() => rebaseOnLatestRevision(review)}>Add my changes to it</button>
        <a href=${getJobRoute(review.job.id, latest.number)}>See it</a>
        <button class="text-button" @click=${() => discardChangesAndLoadLatest(review)}>Discard mine</button>
      </p>
    </div>
  `;
}

/** @type {(review: Review, rebase: Rebase) => unknown} */
export function renderConflicts(review, rebase) {
  const { conflicts } = rebase.merge;
  return html`
    <div class="warning" role="alert">
      <p>Your changes conflict with revision ${rebase.latest.result.revision}. Select a version to see and keep it.</p>
      <div class="conflicts">
        ${conflicts.map((conflict, index) => renderConflict(review, rebase, conflict, index))}
      </div>
      <p class="actions">
        <button
          class="primary"
          ?disabled=${conflicts.some(({ choice }) => !choice)}
          @click=${() => finishRebase(review, rebase)}
        >
          Keep the selected versions
        </button>
        <button class="text-button" @click=${() => cancelRebase(review, rebase)}>Cancel</button>
      </p>
    </div>
  `;
}

/** @type {(review: Review, rebase: Rebase, conflict: Conflict, index: number) => unknown} */
function renderConflict(review, rebase, conflict, index) {
  const focus = listFoci(review).find((listed) => getFocusKey(listed) === conflict.focusKey);
  const selectSide = (/** @type {Side} */ side) => {
    decideConflict(review, rebase, conflict, side);
    const findings = conflict.uids.flatMap((uid) => getFinding(review.history.present, uid) ?? []);
    const finding = findings.find(({ isAccepted }) => isAccepted) ?? findings[0];
    if (finding) goToFinding(review, finding);
    if (focus) goToFocus(review, focus);
  };
  const renderOption = (/** @type {Side} */ side, /** @type {string} */ author) => html`
    <label>
      <input
        type="radio"
        name="conflict-${index}"
        .checked=${live(conflict.choice === side)}
        @change=${() => selectSide(side)}
      />
      <span><strong>${author}:</strong> ${describeSide(review.baseDraft, rebase.merge[side], conflict)}</span>
    </label>
  `;
  return html`
    <fieldset>
      <legend>
        ${conflict.focusKey ? `Focus ${focus?.name ?? ""}` : formatConflictTitle(review.baseDraft, conflict)}
      </legend>
      ${renderOption("remote", `Revision ${rebase.latest.result.revision}`)} ${renderOption("local", "Mine")}
    </fieldset>
  `;
}

/** @type {(base: Draft, conflict: Conflict) => string} */
function formatConflictTitle(base, { uids }) {
  if (!uids.length) return "Liver reference";
  const numbers = getAcceptedFindings(base).flatMap(({ uid }, index) => (uids.includes(uid) ? index + 1 : []));
  if (!numbers.length) return "Added by both";
  return `${numbers.length > 1 ? "Lesions" : "Lesion"} ${numbers.join(", ")} of the revision that you opened`;
}

/** @type {(base: Draft, draft: Draft, conflict: Conflict) => string} */
function describeSide(base, draft, { uids, focusKey }) {
  if (focusKey) return FOCUS_LABEL_NAMES[draft.focusLabels[focusKey]] ?? "Automatic label";
  if (!uids.length) return draft.liver ? `at ${draft.liver.map(Math.round).join(", ")} mm` : "automatic position";
  const findings = uids.flatMap((uid) => getFinding(draft, uid) ?? []);
  return findings.map((finding) => describeChange(getFinding(base, finding.uid), finding)).join("; ");
}

/** @type {(base: Finding | undefined, finding: Finding) => string} */
function describeChange(base, finding) {
  const { isAccepted, kind, mask, petOffset } = finding;
  const volume = getMeasurements(mask)?.volume_ml;
  return joinNonEmpty(
    [
      areFindingsEqual(base, finding) && "unchanged",
      isAccepted ? (base ? !base.isAccepted && "accepted again" : "added") : "rejected",
      base && !areMasksEqual(base.mask, mask) && "redrawn",
      !arePointsEqual(petOffset, base?.petOffset ?? null) &&
        `PET offset ${petOffset ? `${petOffset.join(", ")} mm` : "automatic"}`,
      kind !== (base?.kind ?? null) && `labelled ${kind ?? "with no kind"}`,
      isAccepted && volume && formatQuantity(volume, "mL"),
    ],
    ", ",
  );
}
