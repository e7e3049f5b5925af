import assert from "node:assert/strict";
import { test } from "node:test";

import { decodeMask, encodeMask } from "../../service/page/imaging/rle.js";
import { createFinding } from "../../service/page/review/draft.js";
import { createHistory, recordStep } from "../../service/page/review/history.js";
import { getMeasurements } from "../../service/page/review/measurements.js";
import { convertLesionToFinding } from "../../service/page/review/revisions.js";
import { measureDraft, updateWork } from "../../service/page/review/session.js";

const GRID = { rows: 8, columns: 8, firstSlice: 0 };
const createDraft = (...findings) => ({ findings, liver: null, focusLabels: {} });

test("a stroke continues through its own steps, and ends when another source replaces the draft", () => {
  const stroke = {};
  const review = { stroke, history: createHistory(createDraft()), isPinned: true };
  updateWork(review, { history: review.history });
  updateWork(review, { history: recordStep(review.history, createDraft(), stroke) });
  assert.equal(review.stroke, stroke);
  updateWork(review, { history: createHistory(createDraft()) });
  assert.equal(review.stroke, null);
});

test("a restored mask that equals the saved one has the saved measurements, and an edited one does not", () => {
  const slices = encodeMask(new Map([[0, [0, 10]]]), GRID);
  const lesion = { tracking_uid: "1.1", slices, pet_offset_mm: [0, 0, 12] };
  const baseDraft = createDraft(convertLesionToFinding(lesion, true));
  for (const [mask, expected] of [
    [decodeMask(slices), lesion],
    [new Map([[0, [0, 9]]]), undefined],
  ]) {
    measureDraft({ baseDraft, history: createHistory(createDraft(createFinding(mask, "1.1"))), viewer: {} });
    assert.equal(getMeasurements(mask), expected);
  }
});
