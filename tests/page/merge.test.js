import assert from "node:assert/strict";
import { test } from "node:test";

import { areMasksEqual } from "../../service/page/imaging/mask.js";
import {
  areDraftsEquivalent,
  createFinding,
  getAcceptedFindings,
  getFinding,
  joinFindings,
  paintStroke,
  rejectFinding,
  setFocusLabel,
  splitFinding,
  upsertFinding,
} from "../../service/page/review/draft.js";
import { mergeDrafts, resolveMerge } from "../../service/page/review/merge.js";
import { generateGrid, runWithRandomSeeds } from "./generators.js";
import { applyRandomEdits, assertCanBeSaved } from "./random-edits.js";

const createRunMask = (...runs) => new Map([[0, runs]]);
const [FINDING_A, FINDING_B] = [
  createFinding(createRunMask(0, 10), "1.1"),
  createFinding(createRunMask(20, 30), "1.2"),
];
const BASE = { findings: [FINDING_A, FINDING_B], liver: null, focusLabels: {} };
const LABELLED = upsertFinding(BASE, { ...FINDING_A, kind: "node" });
const REDRAWN = paintStroke(BASE, FINDING_A, createRunMask(10, 12));
const OFFSET = upsertFinding(BASE, { ...FINDING_A, petOffset: [0, 0, 12] });
const REJECTED = rejectFinding(BASE, FINDING_A);

const decideConflicts = (merge, choose) =>
  resolveMerge({ ...merge, conflicts: merge.conflicts.map((conflict) => ({ ...conflict, choice: choose() })) });

/** Assert that `merged` has each change from `base` to `side`, except in findings that the reader was shown. */
function assertKeepsChanges(base, side, merged, shownUids) {
  for (const finding of side.findings.filter(({ uid }) => !shownUids.includes(uid))) {
    const [before, after] = [getFinding(base, finding.uid), getFinding(merged, finding.uid)];
    for (const name of ["isAccepted", "kind", "petOffset"])
      if (String(before?.[name]) !== String(finding[name])) assert.deepEqual(after[name], finding[name]);
    if (!before || !areMasksEqual(before.mask, finding.mask)) assert.ok(areMasksEqual(after.mask, finding.mask));
  }
}

test("two readers edit, merge and sign in any order without losing a change unseen or sharing a voxel", () => {
  const counts = { clean: 0, conflicting: 0 };
  runWithRandomSeeds((random) => {
    const grid = generateGrid(random);
    let signed = applyRandomEdits(random, grid, { findings: [], liver: null, focusLabels: {} }, 8);
    const readers = [0, 1].map(() => ({ base: signed, draft: signed }));
    for (let step = 0; step < 30; step++) {
      const reader = readers[Math.floor(2 * random())];
      if (random() < 0.5) reader.draft = applyRandomEdits(random, grid, reader.draft, 1);
      else if (reader.base === signed) signed = reader.base = reader.draft;
      else {
        const merge = mergeDrafts(reader.base, reader.draft, signed);
        const merged = decideConflicts(merge, () => (random() < 0.5 ? "local" : "remote"));
        const shownUids = merge.conflicts.flatMap(({ uids }) => uids);
        assertCanBeSaved(merged);
        for (const side of [signed, reader.draft]) {
          assertKeepsChanges(reader.base, side, merged, shownUids);
          assert.ok(side.findings.every(({ uid }) => getFinding(merged, uid)));
        }
        counts[merge.conflicts.length ? "conflicting" : "clean"]++;
        Object.assign(reader, { base: signed, draft: merged });
      }
    }
  });
  assert.ok(counts.clean > 10 && counts.conflicting > 10, JSON.stringify(counts));
});

test("one reader's mask is combined with the other's kind, rejection and liver reference", () => {
  const merge = mergeDrafts(BASE, REDRAWN, { ...rejectFinding(LABELLED, FINDING_B), liver: [1, 2, 3] });
  assert.deepEqual(merge.conflicts, []);
  assert.deepEqual(resolveMerge(merge), {
    findings: [
      { ...REDRAWN.findings[0], kind: "node" },
      { ...FINDING_B, isAccepted: false },
    ],
    liver: [1, 2, 3],
    focusLabels: {},
  });
});

test("an offset is combined with the other side's kind, and labels of different foci are combined", () => {
  const base = setFocusLabel(BASE, "[0,0,0]", "muscle");
  const sides = [
    setFocusLabel(OFFSET, "[1,2,3]", "bowel"),
    { ...LABELLED, focusLabels: { ...base.focusLabels, "[4,5,6]": "brain" } },
  ];
  for (const [local, remote] of [sides, sides.toReversed()]) {
    const merge = mergeDrafts(base, local, remote);
    assert.deepEqual(merge.conflicts, []);
    assert.deepEqual(resolveMerge(merge), {
      findings: [{ ...FINDING_A, kind: "node", petOffset: [0, 0, 12] }, FINDING_B],
      liver: null,
      focusLabels: { "[1,2,3]": "bowel", "[4,5,6]": "brain" },
    });
  }
});

test("incompatible changes are one conflict, and either side can be chosen", () => {
  for (const sides of [
    [LABELLED, REJECTED],
    [REDRAWN, REJECTED],
    [OFFSET, REJECTED],
    [OFFSET, REDRAWN],
    [OFFSET, upsertFinding(BASE, { ...FINDING_A, petOffset: [0, 0, 0] })],
    [setFocusLabel(BASE, "[1,2,3]", "bowel"), setFocusLabel(BASE, "[1,2,3]", "not_physiological")],
    [splitFinding(BASE, FINDING_A, createFinding(createRunMask(6, 10))), REJECTED],
    [joinFindings(BASE, FINDING_B, FINDING_A), REJECTED],
    [REDRAWN, paintStroke(BASE, FINDING_A, createRunMask(15, 16))],
    [REDRAWN, paintStroke(BASE, FINDING_B, createRunMask(11, 20))],
    [
      { ...BASE, liver: [1, 2, 3] },
      { ...BASE, liver: [4, 5, 6] },
    ],
  ]) {
    for (const [local, remote] of [sides, sides.toReversed()]) {
      const merge = mergeDrafts(BASE, local, remote);
      assert.equal(merge.conflicts.length, 1);
      assert.ok(
        areDraftsEquivalent(
          decideConflicts(merge, () => "local"),
          local,
        ),
      );
      assert.ok(
        areDraftsEquivalent(
          decideConflicts(merge, () => "remote"),
          remote,
        ),
      );
    }
  }
});

test("a focus that both readers add is a conflict, and the version that is not chosen stays as a rejected finding", () => {
  const [local, remote] = [createRunMask(40, 50), createRunMask(42, 48)].map((mask) =>
    upsertFinding(BASE, createFinding(mask)),
  );
  const merge = mergeDrafts(BASE, local, remote);
  assert.equal(merge.conflicts.length, 1);
  const merged = decideConflicts(merge, () => "local");
  assert.deepEqual(getAcceptedFindings(merged), local.findings);
  assert.deepEqual(getFinding(merged, remote.findings[2].uid), { ...remote.findings[2], isAccepted: false });
});
