import assert from "node:assert/strict";
import { test } from "node:test";

import { createStrokeMask } from "../../service/page/imaging/brush-masks.js";
import { findConnectedComponents } from "../../service/page/imaging/components.js";
import { cutMask } from "../../service/page/imaging/cutting.js";
import { Grid } from "../../service/page/imaging/grid.js";
import { areMasksEqual, countVoxels, iterateVoxels, mergeMasks } from "../../service/page/imaging/mask.js";
import { createFinding, getAcceptedFindings, joinFindings, rejectFinding } from "../../service/page/review/draft.js";
import { eraseStrokeAndFragments } from "../../service/page/review/erasing.js";
import { createHistory, recordStep } from "../../service/page/review/history.js";
import { getSegmentation, setSegmentation } from "../../service/page/review/measurements.js";
import { planRedraw } from "../../service/page/review/redrawing.js";
import { deserialiseWork, serialiseWork } from "../../service/page/review/work-serialisation.js";
import { generateGrid, generateMask, runWithRandomSeeds } from "./generators.js";

const GRID = new Grid({
  origins: Array.from({ length: 41 }, (_, index) => [-50, -50, index - 20]),
  row_step: [0, 1, 0],
  column_step: [1, 0, 0],
  rows: 101,
  columns: 101,
  thickness: 1,
  first_slice: 0,
  instance_numbers: [],
});
const AXIAL_NORMAL = [0, 0, 1];
const createSphere = (centre, radius) => createStrokeMask(GRID, centre, centre, radius);
const createDraft = (...masks) => ({
  findings: masks.map((mask) => createFinding(mask)),
  liver: null,
  focusLabels: {},
});
const MASS = createSphere([0, 0, 0], 15);

test("findConnectedComponents agrees with a flood fill", () => {
  runWithRandomSeeds((random) => {
    const grid = generateGrid(random);
    const mask = generateMask(random, grid, random() < 0.2 ? 0.9 : 0.08);
    const remaining = new Set(iterateVoxels(mask, grid));
    const expectedSizes = [];
    for (const start of remaining) {
      const component = [start];
      remaining.delete(start);
      for (const voxel of component)
        for (const other of remaining)
          if (other.every((index, axis) => Math.abs(index - voxel[axis]) <= 1) && remaining.delete(other))
            component.push(other);
      expectedSizes.push(component.length);
    }
    const components = findConnectedComponents(mask, grid);
    assert.deepEqual(components.map(countVoxels).sort(), expectedSizes.sort());
    assert.deepEqual(components.reduce(mergeMasks), mask);
  });
});

test("a line across a lesion cuts all its slices, even from a narrower slice", () => {
  const piece = cutMask(MASS, GRID, [0.5, -13, 9], [0.5, 13, 9], AXIAL_NORMAL);
  assert.equal(countVoxels(piece), [...iterateVoxels(MASS, GRID)].filter(([, , column]) => column > 50).length);
});

test("a line that only nicks the edge cuts nothing", () => {
  assert.equal(cutMask(MASS, GRID, [0.5, -20, 0], [0.5, -12, 0], AXIAL_NORMAL).size, 0);
  assert.equal(cutMask(MASS, GRID, [0.5, -6, 14], [0.5, 6, 14], AXIAL_NORMAL).size, 0);
});

test("a line across one lobe leaves another lobe on the same side of its plane", () => {
  const lobes = [-10, 10].map((y) => createStrokeMask(GRID, [0, y, 0], [30, y, 0], 4));
  const piece = cutMask(lobes.reduce(mergeMasks, MASS), GRID, [20.5, 3, 0], [20.5, 17, 0], AXIAL_NORMAL);
  assert.ok(piece.size);
  assert.ok(iterateVoxels(piece, GRID).every(([, row, column]) => row > 50 && column > 70));
});

test("erasing all but a fragment of a lesion rejects it with its previous mask", () => {
  const draft = createDraft(createSphere([0, 0, 0], 5));
  const [finding] = eraseStrokeAndFragments(draft, createSphere([-2, 0, 0], 6.5), GRID).findings;
  assert.deepEqual([finding.isAccepted, finding.mask], [false, draft.findings[0].mask]);
});

test("erasing part of a very small lesion keeps the remainder", () => {
  const draft = eraseStrokeAndFragments(createDraft(createSphere([0, 0, 0], 2)), createSphere([2, 0, 0], 1), GRID);
  assert.deepEqual(
    getAcceptedFindings(draft).map(({ mask }) => countVoxels(mask)),
    [31],
  );
});

test("a redraw segments each joined lesion, and excludes other lesions and rejected pieces", () => {
  const masks = [-30, -10, 10, 30].map((x) => createSphere([x, 0, 0], 4));
  const initial = createDraft(...masks);
  const [target, source, piece] = initial.findings;
  const draft = rejectFinding(joinFindings(initial, target, source), piece);
  const plan = planRedraw(draft, draft.findings[0], GRID);
  assert.deepEqual([plan.parts, plan.excluded], [masks.slice(0, 2), masks.slice(2)]);

  const redrawn = { ...draft.findings[0], mask: createSphere([-30, 0, 0], 1) };
  setSegmentation(redrawn.mask, { warnings: [], baseMask: plan.baseMask });
  assert.deepEqual(planRedraw(draft, redrawn, GRID), plan);
});

test("serialised work keeps every undo step and the warnings, and stores an unchanged slice once", () => {
  const warnings = [{ code: "outline_leaked", detail: "It leaks." }];
  const edited = [1, 2, 3, 4, 5].map((index) => mergeMasks(MASS, createSphere([15, index, 0], 1)));
  setSegmentation(edited[2], { warnings, baseMask: createSphere([0, 0, 0], 3) });
  const history = edited.reduce((next, mask) => recordStep(next, createDraft(mask)), createHistory(createDraft(MASS)));
  const json = serialiseWork({ history });
  const restored = deserialiseWork(json).history;
  assert.deepEqual(restored, history);
  assert.deepEqual(getSegmentation(restored.past[3].findings[0].mask), getSegmentation(edited[2]));
  assert.ok(json.length < 2.5 * serialiseWork(createDraft(MASS)).length);
});

test("work that release 0.2 stored is restored", () => {
  const json = '{"basedOn":2,"draft":{"findings":[{"uid":"1.1","mask":[[3,[4,9]]]}],"liver":null},"comment":"x"}';
  const { basedOn, history, comment } = deserialiseWork(json);
  assert.deepEqual([basedOn, comment], [2, "x"]);
  assert.ok(areMasksEqual(history.present.findings[0].mask, new Map([[3, [4, 9]]])));
});
