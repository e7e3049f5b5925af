// The draft is the unsigned state of a review. Drafts are immutable: each edit returns a new one. They are serialised
// to session storage, so the property names of Draft and Finding must not change.

/** @import { Kind, Physiological } from "../api/schemas.js" */
/** @import { Mask } from "../imaging/mask.js" */
/** @import { Point } from "../imaging/vectors.js" */
import { areMasksEqual, hasOverlap, mergeMasks, subtractMasks } from "../imaging/mask.js";
import { arePointsEqual } from "../imaging/vectors.js";

/**
 * @typedef {object} Finding An accepted lesion, or a rejected one that can be accepted again.
 * @property {string} uid Its tracking UID.
 * @property {Mask} mask Never empty. The masks of accepted findings are disjoint.
 * @property {boolean} isAccepted
 * @property {Kind | null} kind
 * @property {string | null} rule The segmentation rule that produced `mask`, or null after a manual edit.
 * @property {Point | null} petOffset The PET offset that a reader set, or null for the automatic one. Measurements are
 *   cached by mask object, so a new offset needs a copy of `mask`.
 *
 * @typedef {Physiological | "not_physiological"} ReaderLabel
 *
 * @typedef {object} Draft
 * @property {readonly Finding[]} findings
 * @property {Point | null} liver The centre of the liver reference region, if a reader set it.
 * @property {Readonly<Record<string, ReaderLabel>>} focusLabels The labels that readers gave to foci, by `getFocusKey`.
 */

/** @type {Kind[]} */
export const LESION_KINDS = ["tumour", "node", "metastasis"];

/**
 * Return the findings that signing saves. Their 1-based indices are the lesion numbers in all output files.
 * @param {Draft} draft
 */
export const getAcceptedFindings = (draft) => draft.findings.filter((finding) => finding.isAccepted);

/** @type {(draft: Draft, uid: string | null) => Finding | undefined} */
export const getFinding = (draft, uid) => draft.findings.find((finding) => finding.uid === uid);

/** @type {(mask: Mask, uid?: string) => Finding} */
export const createFinding = (mask, uid = generateUid()) => ({
  uid,
  mask,
  isAccepted: true,
  kind: null,
  rule: null,
  petOffset: null,
});

/**
 * Replace the finding that has the UID of `finding`, or append `finding`.
 * @type {(draft: Draft, finding: Finding) => Draft}
 */
export function upsertFinding(draft, finding) {
  const index = draft.findings.findIndex(({ uid }) => uid === finding.uid);
  return { ...draft, findings: index < 0 ? [...draft.findings, finding] : draft.findings.with(index, finding) };
}

/**
 * Return the mask of `finding` minus the masks of all other accepted findings.
 * @type {(draft: Draft, finding: Finding) => Mask}
 */
export const subtractOtherLesions = (draft, { uid, mask }) =>
  getAcceptedFindings(draft).reduce(
    (remainder, other) => (other.uid === uid ? remainder : subtractMasks(remainder, other.mask)),
    mask,
  );

/**
 * Accept `finding` without the voxels of other lesions. Returns `draft` itself if no voxel remains.
 * @type {(draft: Draft, finding: Finding) => Draft}
 */
export function acceptFinding(draft, finding) {
  const mask = subtractOtherLesions(draft, finding);
  return mask.size ? upsertFinding(draft, { ...finding, mask, isAccepted: true }) : draft;
}

/** @type {(draft: Draft, finding: Finding) => Draft} */
export const rejectFinding = (draft, finding) => upsertFinding(draft, { ...finding, isAccepted: false });

/** @type {(draft: Draft, finding: Finding, stroke: Mask) => Draft} */
export function paintStroke(draft, finding, stroke) {
  const added = subtractMasks(subtractOtherLesions(draft, { ...finding, mask: stroke }), finding.mask);
  return added.size ? upsertFinding(draft, replaceMaskManually(finding, mergeMasks(finding.mask, added))) : draft;
}

/**
 * Subtract `stroke` from every lesion. A fully erased lesion is rejected and keeps its mask, so that it can be
 * restored.
 * @type {(draft: Draft, stroke: Mask) => Draft}
 */
export const eraseStroke = (draft, stroke) =>
  getAcceptedFindings(draft)
    .filter(({ mask }) => hasOverlap(mask, stroke))
    .reduce((next, finding) => {
      const remainder = subtractMasks(finding.mask, stroke);
      return remainder.size
        ? upsertFinding(next, replaceMaskManually(finding, remainder))
        : rejectFinding(next, finding);
    }, draft);

/** @type {(draft: Draft, target: Finding, source: Finding) => Draft} */
export const joinFindings = (draft, target, source) =>
  acceptFinding(rejectFinding(draft, source), replaceMaskManually(target, mergeMasks(target.mask, source.mask)));

/**
 * Subtract the mask of `part` from `finding`, and add `part` as a new lesion.
 * @type {(draft: Draft, finding: Finding, part: Finding) => Draft}
 */
export const splitFinding = (draft, finding, part) =>
  upsertFinding(upsertFinding(draft, replaceMaskManually(finding, subtractMasks(finding.mask, part.mask))), part);

/** @type {(focus: { suv_max_mm: Point }) => string} */
export const getFocusKey = ({ suv_max_mm }) => JSON.stringify(suv_max_mm);

/**
 * Set the reader's label of a focus. Null restores the automatic one.
 * @type {(draft: Draft, focusKey: string, label: ReaderLabel | null) => Draft}
 */
export function setFocusLabel(draft, focusKey, label) {
  const { [focusKey]: _, ...otherLabels } = draft.focusLabels;
  return { ...draft, focusLabels: label ? { ...otherLabels, [focusKey]: label } : otherLabels };
}

/** @type {(a: Draft, b: Draft) => string[]} */
export const listDifferingFocusKeys = (a, b) =>
  Object.keys({ ...a.focusLabels, ...b.focusLabels }).filter((key) => a.focusLabels[key] !== b.focusLabels[key]);

/**
 * Return whether `a` and `b` have the same accepted lesions, liver reference and focus labels.
 * @type {(a: Draft, b: Draft) => boolean}
 */
export function areDraftsEquivalent(a, b) {
  const [findingsA, findingsB] = [getAcceptedFindings(a), getAcceptedFindings(b)];
  return (
    arePointsEqual(a.liver, b.liver) &&
    areFindingListsEqual(findingsA, findingsB) &&
    !listDifferingFocusKeys(a, b).length
  );
}

/** @type {(a: Finding, b: Finding) => boolean} */
export const haveSameGeometry = (a, b) => arePointsEqual(a.petOffset, b.petOffset) && areMasksEqual(a.mask, b.mask);

/** @type {(a?: Finding, b?: Finding) => boolean} */
export const areFindingsEqual = (a, b) =>
  a && b ? a.uid === b.uid && a.isAccepted === b.isAccepted && a.kind === b.kind && haveSameGeometry(a, b) : a === b;

/** @type {(a: (Finding | undefined)[], b: (Finding | undefined)[]) => boolean} */
export const areFindingListsEqual = (a, b) =>
  a.length === b.length && a.every((finding, index) => areFindingsEqual(finding, b[index]));

/** @type {(finding: Finding, mask: Mask) => Finding} */
const replaceMaskManually = (finding, mask) => ({ ...finding, mask, rule: null });

/** Generate a random DICOM UID under the 2.25 root. */
export function generateUid() {
  const [high, low] = crypto.getRandomValues(new BigUint64Array(2));
  return `2.25.${(high << 64n) | low}`;
}
