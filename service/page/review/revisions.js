// Converts between drafts and the API's revisions.

/** @import { FocusLabel, Job, Lesion, RejectedLesions, Result, ReviewedLesion } from "../api/schemas.js" */
/** @import { Grid } from "../imaging/grid.js" */
/** @import { Draft, Finding } from "./draft.js" */
import { fetchJson } from "../api/http.js";
import { areMasksEqual } from "../imaging/mask.js";
import { decodeMask, encodeMask } from "../imaging/rle.js";
import { arePointsEqual } from "../imaging/vectors.js";
import {
  areFindingsEqual,
  createFinding,
  getAcceptedFindings,
  getFinding,
  getFocusKey,
  listDifferingFocusKeys,
} from "./draft.js";
import { copyUnmeasuredMask, decodeAndCacheLesion } from "./measurements.js";
import { getAppliedOffset, getProposedOffset } from "./pet-offset.js";

/** @typedef {{ result: Result, draft: Draft }} SavedRevision */

/** @type {(job: Job, revision: number, signal: AbortSignal) => Promise<Result>} */
export const fetchResult = (job, revision, signal) => fetchJson(job.links.result, { query: { revision }, signal });

/** @type {(lesion: Lesion, isAccepted: boolean) => Finding} */
export const convertLesionToFinding = (lesion, isAccepted) => ({
  ...createFinding(decodeAndCacheLesion(lesion), lesion.tracking_uid),
  isAccepted,
  kind: lesion.kind ?? null,
  rule: lesion.rule ?? null,
});

/**
 * Fetch a revision's result, and convert it to a draft: its lesions, followed by those that readers have rejected.
 * @type {(job: Job, revision: number, firstResult: Result, signal: AbortSignal) => Promise<SavedRevision>}
 */
export async function fetchRevision(job, revision, firstResult, signal) {
  /** @type {[Result, RejectedLesions]} */
  const [result, rejected] =
    revision === 1
      ? [firstResult, { lesions: [] }]
      : await Promise.all([
          fetchResult(job, revision, signal),
          fetchJson(`${job.links.self}/rejected`, { query: { revision }, signal }),
        ]);
  const { liver } = result.reference;
  const findings = [
    ...result.lesions.map((lesion) => ({
      ...convertLesionToFinding(lesion, true),
      petOffset: getOverruledOffset(lesion, firstResult),
    })),
    ...rejected.lesions.map((lesion) => convertRejectedLesion(lesion, firstResult)),
  ];
  const focusLabels = Object.fromEntries(
    result.other_uptake
      .filter(({ labelled_by }) => labelled_by === "reader")
      .map((focus) => [getFocusKey(focus), focus.physiological ?? /** @type {const} */ ("not_physiological")]),
  );
  return { result, draft: { findings, liver: liver?.placed_by === "reader" ? liver.centre_mm : null, focusLabels } };
}

/**
 * Return the saved offset of `lesion` if it is not the proposed one, so that it is kept when the mask is edited.
 * @type {(lesion: Lesion, firstResult: Result) => Finding["petOffset"]}
 */
const getOverruledOffset = ({ tracking_uid, pet_offset_mm }, firstResult) =>
  arePointsEqual(pet_offset_mm, getProposedOffset(firstResult, tracking_uid)) ? null : pet_offset_mm;

/** @type {(lesion: ReviewedLesion, firstResult: Result) => Finding} */
function convertRejectedLesion(
  { tracking_uid, kind, rule, slices, pet_offset_mm: petOffset },
  { lesions, candidates },
) {
  if (slices) return { ...createFinding(decodeMask(slices), tracking_uid), isAccepted: false, kind, rule, petOffset };
  const original = [...lesions, ...candidates].find((lesion) => lesion.tracking_uid === tracking_uid);
  const finding = convertLesionToFinding(/** @type {Lesion} */ (original), false);
  return { ...finding, mask: petOffset ? copyUnmeasuredMask(finding.mask) : finding.mask, kind, petOffset };
}

/**
 * Return the fields of a new revision that describe `draft`. What is unchanged from `base` is omitted.
 * @type {(draft: Draft, base: Draft, grid: Grid) => object}
 */
export function serialiseDraft(draft, base, grid) {
  const serialiseFinding = (/** @type {Finding} */ finding) => {
    const { uid, kind, rule, mask, petOffset } = finding;
    const baseFinding = getFinding(base, uid);
    const fields = { tracking_uid: uid, kind, rule };
    if (!baseFinding || !areMasksEqual(baseFinding.mask, mask))
      return { ...fields, slices: encodeMask(mask, grid), pet_offset_mm: petOffset };
    // The service keeps the saved offset of an unchanged mask, so the automatic one must be sent to replace it.
    return arePointsEqual(baseFinding.petOffset, petOffset)
      ? fields
      : { ...fields, pet_offset_mm: getAppliedOffset(finding) };
  };
  return {
    lesions: getAcceptedFindings(draft).map(serialiseFinding),
    rejected_lesions: draft.findings
      .filter((finding) => !finding.isAccepted && !areFindingsEqual(finding, getFinding(base, finding.uid)))
      .map(serialiseFinding),
    liver_mm: arePointsEqual(draft.liver, base.liver) ? undefined : draft.liver,
    focus_labels: listDifferingFocusKeys(draft, base).length ? serialiseFocusLabels(draft) : undefined,
  };
}

/** @type {(draft: Draft) => FocusLabel[]} */
const serialiseFocusLabels = ({ focusLabels }) =>
  Object.entries(focusLabels).map(([key, label]) => ({
    suv_max_mm: JSON.parse(key),
    physiological: label === "not_physiological" ? null : label,
  }));
