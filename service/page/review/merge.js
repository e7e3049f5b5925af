// Three-way merge of a reader's draft (local) with another reader's revision (remote), from their common ancestor.

/** @import { Draft, Finding } from "./draft.js" */
import { areMasksEqual, hasOverlap } from "../imaging/mask.js";
import { arePointsEqual } from "../imaging/vectors.js";
import { areFindingListsEqual, getFinding, haveSameGeometry, listDifferingFocusKeys, setFocusLabel } from "./draft.js";

/**
 * @typedef {"local" | "remote"} Side
 *
 * @typedef {object} Conflict Changes of both sides that cannot be combined.
 * @property {string[]} uids The findings that are decided together. Empty for the liver reference or a focus.
 * @property {string} [focusKey] The focus that the sides labelled differently.
 * @property {Side | null} choice The side that the reader chose.
 *
 * @typedef {object} Merge
 * @property {Draft} local
 * @property {Draft} remote
 * @property {Draft} combined `remote`, with each local change that has no conflict.
 * @property {readonly Conflict[]} conflicts
 */

/** @type {(base: Draft, local: Draft, remote: Draft) => Merge} */
export function mergeDrafts(base, local, remote) {
  let combined = remote;
  /** @type {Conflict[]} */
  const conflicts = [];
  for (const uids of groupDependentUids(base, local, remote)) {
    const [baseFindings, localFindings, remoteFindings] = [base, local, remote].map((draft) =>
      uids.map((uid) => getFinding(draft, uid)),
    );
    const merged =
      mergeValues(baseFindings, localFindings, remoteFindings, areFindingListsEqual) ??
      (uids.length === 1 ? mergeProperties(baseFindings[0], localFindings[0], remoteFindings[0]) : undefined);
    if (merged) combined = replaceFindings(combined, uids, merged);
    else conflicts.push({ uids, choice: null });
  }
  const liver = mergeValues(base.liver, local.liver, remote.liver, arePointsEqual);
  if (liver === undefined) conflicts.push({ uids: [], choice: null });
  else combined = { ...combined, liver };
  for (const focusKey of listDifferingFocusKeys(local, remote)) {
    const [baseLabel, localLabel, remoteLabel] = [base, local, remote].map(
      (draft) => draft.focusLabels[focusKey] ?? null,
    );
    const label = mergeValues(baseLabel, localLabel, remoteLabel);
    if (label === undefined) conflicts.push({ uids: [], focusKey, choice: null });
    else combined = setFocusLabel(combined, focusKey, label);
  }
  return { local, remote, combined, conflicts };
}

/**
 * Return the merged draft. An undecided conflict has the remote side, which is signed.
 * @type {(merge: Merge) => Draft}
 */
export const resolveMerge = ({ local, remote, combined, conflicts }) =>
  conflicts.reduce((draft, { uids, focusKey, choice }) => {
    const chosen = choice === "local" ? local : remote;
    if (focusKey) return setFocusLabel(draft, focusKey, chosen.focusLabels[focusKey]);
    if (!uids.length) return { ...draft, liver: chosen.liver };
    // A finding that only the other side has stays as a rejected one, so that its mask is not lost.
    const findings = uids.map((uid) => {
      const other = /** @type {Finding} */ (getFinding(local, uid) ?? getFinding(remote, uid));
      return getFinding(chosen, uid) ?? { ...other, isAccepted: false };
    });
    return replaceFindings(draft, uids, findings);
  }, combined);

/**
 * Partition the UIDs so that accepted findings that overlap across the two sides are in one group. Taking each group
 * from either side then keeps the accepted masks disjoint. A newly rejected finding is also grouped with the other
 * side's accepted findings that overlap it, because after a cut or a join they contain its voxels under another UID.
 * @type {(base: Draft, local: Draft, remote: Draft) => string[][]}
 */
function groupDependentUids(base, local, remote) {
  const groupsByUid = new Map([...remote.findings, ...local.findings].map(({ uid }) => [uid, [uid]]));
  /** @type {(draft: Draft, other: Draft) => Finding[]} */
  const getDifferingFindings = (draft, other) =>
    draft.findings.filter((finding) => {
      if (!finding.isAccepted) return getFinding(base, finding.uid)?.isAccepted;
      const counterpart = getFinding(other, finding.uid);
      return !(counterpart?.isAccepted && areMasksEqual(counterpart.mask, finding.mask));
    });
  const remoteFindings = getDifferingFindings(remote, local);
  for (const finding of getDifferingFindings(local, remote)) {
    for (const other of remoteFindings) {
      if (!(finding.isAccepted || other.isAccepted) || !hasOverlap(other.mask, finding.mask)) continue;
      const group = [...new Set([other, finding].flatMap(({ uid }) => groupsByUid.get(uid) ?? []))];
      for (const uid of group) groupsByUid.set(uid, group);
    }
  }
  return [...new Set(groupsByUid.values())];
}

/**
 * Return the value of the side that changed it, or undefined if both changed it differently.
 * @template T
 * @param {T} base
 * @param {T} local
 * @param {T} remote
 * @param {(a: T, b: T) => boolean} [areEqual]
 */
function mergeValues(base, local, remote, areEqual = Object.is) {
  if (areEqual(local, base) || areEqual(local, remote)) return remote;
  return areEqual(remote, base) ? local : undefined;
}

/**
 * Combine one side's mask and PET offset with the other's kind. An offset is relative to its mask, so it conflicts with
 * the other side's new mask. A rejection conflicts with every other change.
 * @type {(base?: Finding, local?: Finding, remote?: Finding) => Finding[] | undefined}
 */
function mergeProperties(base, local, remote) {
  if (!base || !local || !remote || local.isAccepted !== remote.isAccepted) return undefined;
  const maskSource = mergeValues(base, local, remote, haveSameGeometry);
  const kind = mergeValues(base.kind, local.kind, remote.kind);
  return maskSource && kind !== undefined ? [{ ...maskSource, kind }] : undefined;
}

/** @type {(draft: Draft, uids: string[], findings: (Finding | undefined)[]) => Draft} */
function replaceFindings(draft, uids, findings) {
  const findingsByUid = new Map(draft.findings.map((finding) => [finding.uid, finding]));
  for (const [index, uid] of uids.entries()) {
    const finding = findings[index];
    if (finding) findingsByUid.set(uid, finding);
    else findingsByUid.delete(uid);
  }
  return { ...draft, findings: [...findingsByUid.values()] };
}
