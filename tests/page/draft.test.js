import assert from "node:assert/strict";
import { test } from "node:test";

import {
  acceptFinding,
  createFinding,
  eraseStroke,
  getAcceptedFindings,
  getFinding,
  joinFindings,
  paintStroke,
} from "../../service/page/review/draft.js";
import { createHistory, recordStep, redoStep, undoStep } from "../../service/page/review/history.js";
import { generateGrid, runWithRandomSeeds } from "./generators.js";
import { applyRandomEdits, assertCanBeSaved } from "./random-edits.js";

const createRunMask = (...runs) => new Map([[0, runs]]);
const [FINDING_A, FINDING_B] = [
  createFinding(createRunMask(0, 10), "1.1"),
  createFinding(createRunMask(20, 30), "1.2"),
];
const BASE = { findings: [FINDING_A, FINDING_B], liver: null, focusLabels: {} };
const summariseDraft = (draft) => getAcceptedFindings(draft).map(({ uid, mask }) => [uid, ...mask.get(0)]);

test("lesion masks are disjoint and non-empty after random edits", () => {
  runWithRandomSeeds((random) =>
    assertCanBeSaved(
      applyRandomEdits(random, generateGrid(random), { findings: [], liver: null, focusLabels: {} }, 13),
    ),
  );
});

test("painting skips voxels of other lesions, and a fully erased lesion can be accepted again", () => {
  assert.deepEqual(summariseDraft(paintStroke(BASE, FINDING_A, createRunMask(5, 25))), [
    ["1.1", 0, 20],
    ["1.2", 20, 30],
  ]);
  const erased = eraseStroke(BASE, createRunMask(0, 22));
  assert.deepEqual(summariseDraft(erased), [["1.2", 22, 30]]);
  assert.deepEqual(summariseDraft(acceptFinding(erased, getFinding(erased, "1.1")))[0], ["1.1", 0, 10]);
});

test("joinFindings keeps all voxels, and the source finding cannot be accepted again", () => {
  const joined = joinFindings(BASE, FINDING_A, FINDING_B);
  assert.deepEqual(summariseDraft(joined), [["1.1", 0, 10, 20, 30]]);
  assert.equal(acceptFinding(joined, getFinding(joined, "1.2")), joined);
});

test("changes with one gesture ID are one undo step, and a new step clears the redo stack", () => {
  const stroke = {};
  const history = recordStep(recordStep(recordStep(createHistory("a"), "b"), "c", stroke), "d", stroke);
  assert.deepEqual([undoStep(history).present, undoStep(undoStep(undoStep(history))).present], ["b", "a"]);
  assert.equal(redoStep(undoStep(history)).present, "d");
  assert.equal(redoStep(recordStep(undoStep(history), "e")).present, "e");
});
