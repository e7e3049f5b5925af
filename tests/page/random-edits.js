// Seeded random edits of a draft, for property tests.

import assert from "node:assert/strict";

import { areMasksEqual, hasOverlap, intersectMasks } from "../../service/page/imaging/mask.js";
import {
  LESION_KINDS,
  acceptFinding,
  createFinding,
  eraseStroke,
  getAcceptedFindings,
  joinFindings,
  paintStroke,
  rejectFinding,
  splitFinding,
  upsertFinding,
} from "../../service/page/review/draft.js";
import { generateMask } from "./generators.js";

function applyRandomEdit(random, grid, draft) {
  const pickRandom = (list) => list[Math.floor(random() * list.length)];
  const [finding, other, stroke] = [
    pickRandom(getAcceptedFindings(draft)),
    pickRandom(getAcceptedFindings(draft)),
    generateMask(random, grid, 0.1 * random() ** 3),
  ];
  const addFinding = () => paintStroke(draft, createFinding(new Map()), stroke);
  if (!finding) return addFinding();
  const part = intersectMasks(finding.mask, stroke);
  return pickRandom([
    addFinding,
    () => paintStroke(draft, finding, stroke),
    () => eraseStroke(draft, stroke),
    () => rejectFinding(draft, finding),
    () => upsertFinding(draft, { ...finding, kind: pickRandom(LESION_KINDS) }),
    () => upsertFinding(draft, { ...finding, petOffset: [0, 0, pickRandom([0, 8, 16])] }),
    () => acceptFinding(draft, pickRandom(draft.findings)),
    () => (finding === other ? draft : joinFindings(draft, finding, other)),
    () => (part.size && !areMasksEqual(part, finding.mask) ? splitFinding(draft, finding, createFinding(part)) : draft),
  ])();
}

export function applyRandomEdits(random, grid, draft, editCount) {
  return Array.from({ length: editCount }).reduce((next) => applyRandomEdit(random, grid, next), draft);
}

export function assertCanBeSaved(draft) {
  assert.ok(draft.findings.every(({ mask }) => mask.size));
  for (const finding of getAcceptedFindings(draft))
    assert.ok(getAcceptedFindings(draft).every((other) => finding === other || !hasOverlap(finding.mask, other.mask)));
}
