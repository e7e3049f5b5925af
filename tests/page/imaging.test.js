import assert from "node:assert/strict";
import { test } from "node:test";

import { traceContour } from "../../service/page/imaging/contour.js";
import { Grid } from "../../service/page/imaging/grid.js";
import {
  areMasksEqual,
  containsVoxel,
  countVoxels,
  intersectMasks,
  mergeMasks,
  subtractMasks,
} from "../../service/page/imaging/mask.js";
import { Mip } from "../../service/page/imaging/mip.js";
import { PLANES, getViewDirections } from "../../service/page/imaging/planes.js";
import { decodeMask, encodeMask } from "../../service/page/imaging/rle.js";
import { createStrokeMask, findInteriorPoint, splitMaskByPlane } from "../../service/page/imaging/brush-masks.js";
import {
  computeDistance,
  computeDotProduct,
  scaleVector,
  subtractVectors,
  translatePoint,
} from "../../service/page/imaging/vectors.js";
import { Volume } from "../../service/page/imaging/volume.js";
import { Camera } from "../../service/page/viewer/camera.js";
import { WheelAccumulator } from "../../service/page/viewer/wheel.js";
import { convertToVoxelSet, generateGrid, generateMask, iterateGridVoxels, runWithRandomSeeds } from "./generators.js";

const assertClose = (actual, expected, tolerance = 1e-3) =>
  assert.ok(Math.abs(actual - expected) <= tolerance, `Expected ${expected} ± ${tolerance}, got ${actual}`);

test("findVoxel inverts getVoxelCentre, and the grid axes point left, posterior and superior", () => {
  runWithRandomSeeds((random) => {
    const grid = generateGrid(random);
    for (const voxel of iterateGridVoxels(grid))
      assert.equal(`${grid.findVoxel(grid.getVoxelCentre(voxel))}`, `${voxel}`);
    grid.axes.forEach((axis, index) => assert.ok(axis[index] > 0.9));
    assert.equal(
      Math.abs(grid.findVoxel(grid.stepAlongAxis(grid.centre, 2, 2))[0] - grid.findVoxel(grid.centre)[0]),
      2,
    );
    assert.ok(grid.stepAlongAxis(grid.centre, 2, 1)[2] > grid.centre[2]);
  });
});

test("mask union, difference and intersection match the Set operations", () => {
  runWithRandomSeeds((random) => {
    const grid = generateGrid(random);
    const [a, b] = [generateMask(random, grid), generateMask(random, grid)];
    for (const [setMethod, operation] of Object.entries({
      union: mergeMasks,
      difference: subtractMasks,
      intersection: intersectMasks,
    })) {
      assert.deepEqual(
        convertToVoxelSet(operation(a, b), grid),
        convertToVoxelSet(a, grid)[setMethod](convertToVoxelSet(b, grid)),
      );
    }
    assert.equal(countVoxels(a), convertToVoxelSet(a, grid).size);
    assert.ok(areMasksEqual(mergeMasks(subtractMasks(a, b), intersectMasks(a, b)), a));
  });
});

test("the run-length encoding matches pycocotools and round-trips", () => {
  const code = "02[1]d0fNc[OV?8";
  const mask = new Map([[3, [0, 2, 45, 700, 701, 703, 1190, 1200]]]);
  const slices = [{ slice_index: 3, mask: { size: [40, 30], counts: code } }];
  assert.deepEqual(encodeMask(mask, { rows: 40, columns: 30 }), slices);
  assert.deepEqual(decodeMask(slices), mask);
  runWithRandomSeeds((random) => {
    const grid = generateGrid(random);
    const mask = generateMask(random, grid);
    assert.deepEqual(decodeMask(encodeMask(mask, grid)), mask);
  });
});

test("in every plane, a voxel is inside the contour if and only if it is in the mask", () => {
  runWithRandomSeeds((random) => {
    const grid = generateGrid(random);
    const mask = generateMask(random, grid, 0.02 + random() ** 2);
    for (const plane of PLANES) {
      const { right, down } = getViewDirections(plane, grid);
      for (const voxel of iterateGridVoxels(grid).filter(() => random() < 0.03)) {
        const centre = grid.getVoxelCentre(voxel);
        const path = traceContour(mask, grid, plane, centre);
        const [x, y] = [computeDotProduct(centre, right), computeDotProduct(centre, down)];
        const parseEdges = (command) =>
          [...path.matchAll(new RegExp(`M([-\\d.]+) ([-\\d.]+)${command}([-\\d.]+)`, "g"))].map((match) =>
            match.slice(1).map(Number),
          );
        const leftEdges = parseEdges("V").filter(([position, from, to]) => position < x && from < y !== to < y);
        const upperEdges = parseEdges("H").filter(([from, position, to]) => position < y && from < x !== to < x);
        assert.equal(leftEdges.length % 2 === 1, containsVoxel(mask, grid, voxel));
        assert.equal(upperEdges.length % 2 === 1, containsVoxel(mask, grid, voxel));
      }
    }
  });
});

test("a stroke mask contains exactly the voxels within the radius of its path", () => {
  runWithRandomSeeds((random) => {
    const grid = generateGrid(random);
    const [from, to] = [0, 1].map(() => grid.centre.map((position) => position + 14 * (random() - 0.5)));
    const radius = 1 + 4 * random();
    const mask = createStrokeMask(grid, from, to, radius);
    const path = Array.from({ length: 101 }, (_, step) => translatePoint(from, subtractVectors(to, from), step / 100));
    for (const voxel of iterateGridVoxels(grid).filter(() => random() < 0.2)) {
      const distanceToPath = Math.min(...path.map((point) => computeDistance(point, grid.getVoxelCentre(voxel))));
      if (Math.abs(distanceToPath - radius) > 0.02)
        assert.equal(containsVoxel(mask, grid, voxel), distanceToPath < radius);
    }
  });
});

test("splitMaskByPlane keeps all voxels, and each part is on one side of the plane", () => {
  runWithRandomSeeds((random) => {
    const grid = generateGrid(random);
    const [mask, normal] = [generateMask(random, grid, 0.5), [random(), random() - 0.5, random() - 0.5]];
    const [larger, smaller] = splitMaskByPlane(mask, grid, grid.centre, normal);
    assert.ok(areMasksEqual(mergeMasks(larger, smaller), mask) && countVoxels(larger) >= countVoxels(smaller));
    for (const part of [larger, smaller]) {
      const voxels = iterateGridVoxels(grid).filter((voxel) => containsVoxel(part, grid, voxel));
      assert.equal(
        new Set(
          voxels.map(
            (voxel) => computeDotProduct(grid.getVoxelCentre(voxel), normal) > computeDotProduct(grid.centre, normal),
          ),
        ).size,
        1,
      );
      assert.ok(containsVoxel(part, grid, grid.findVoxel(findInteriorPoint(part, grid))));
    }
  });
});

test("an axial image at a snapped cursor samples only one slice", () => {
  runWithRandomSeeds((random) => {
    const grid = generateGrid(random);
    const volume = new Volume(
      Int16Array.from({ length: 7 * 9 * 12 }, (_, index) => 100 * Math.floor(index / (9 * 12))),
      grid,
    );
    const cursor = grid.snapToVoxel(translatePoint(grid.centre, grid.normal, 9 * (random() - 0.5)));
    const camera = Object.assign(new Camera(PLANES[0], grid, grid.centre), { size: [40, 30] });
    camera.centreOn(cursor);
    const sampledValues = new Set(
      volume.sample(camera.createRaster(cursor, 1)).filter((value) => !Number.isNaN(value)),
    );
    assert.deepEqual(sampledValues, new Set([volume.getValue(cursor)]));
  });
});

test("oblique sampling reproduces a linear field", () => {
  runWithRandomSeeds((random) => {
    const grid = generateGrid(random);
    const evaluateField = (point) => computeDotProduct(point, [1, -2, 3]);
    const volume = new Volume(new Float32Array(7 * 9 * 12), grid);
    for (const voxel of iterateGridVoxels(grid))
      volume.voxels[(grid.getSliceOffset(voxel[0]) * 9 + voxel[1]) * 12 + voxel[2]] = evaluateField(
        grid.getVoxelCentre(voxel),
      );
    const [right, down] = [0, 1].map(() => [0, 1, 2].map(() => 0.3 * (random() - 0.5)));
    volume.sample({ origin: grid.centre, right, down, width: 3, height: 2 }).forEach((value, index) => {
      assertClose(
        value,
        evaluateField(translatePoint(translatePoint(grid.centre, right, index % 3), down, Math.floor(index / 3))),
        0.01,
      );
    });
  });
});

test("the MIP shows the patient's right on the left, and a click finds the hot spot from any angle", () => {
  const origins = Array.from({ length: 20 }, (_, slice) => [-80, -80, 4 * slice]);
  const grid = new Grid({
    origins,
    row_step: [0, 4, 0],
    column_step: [4, 0, 0],
    rows: 41,
    columns: 41,
    first_slice: 0,
  });
  const hotSpot = [-40, 20, 60];
  const suv = new Volume(new Float32Array(20 * 41 * 41), grid);
  for (const [slice, row, column] of iterateGridVoxels(grid)) {
    suv.voxels[(slice * 41 + row) * 41 + column] = Math.exp(
      -((computeDistance(grid.getVoxelCentre([slice, row, column]), hotSpot) / 8) ** 2),
    );
  }
  const mip = new Mip(suv);
  const findMaxPixel = (angle) => {
    const index = mip.getProjection(angle).indexOf(Math.max(...mip.getProjection(angle)));
    return [index % mip.width, Math.floor(index / mip.width)];
  };
  assert.deepEqual(findMaxPixel(0), [10, 4]);
  assert.deepEqual(findMaxPixel(90), [25, 4]); // anterior is on the left, as in the sagittal view
  for (let angle = 0; angle < 360; angle += 30) {
    assertClose(computeDistance(mip.findMaxPointOnRay(findMaxPixel(angle), angle), hotSpot), 0, 3);
    assertClose(mip.projectPoint(hotSpot, angle)[0], findMaxPixel(angle)[0], 0.6);
  }
});

test("keepInView keeps a point visible, and panPointToPixel displays it at the given pixel", () => {
  runWithRandomSeeds((random) => {
    const grid = generateGrid(random);
    const camera = Object.assign(new Camera(PLANES[Math.floor(3 * random())], grid, grid.centre), {
      size: [300, 200],
      zoom: 6,
    });
    camera.centreOn(grid.centre);
    const distantPoint = translatePoint(grid.centre, scaleVector([random(), random(), random()], 10), 1);
    camera.keepInView(distantPoint);
    camera
      .projectPoint(distantPoint)
      .forEach((position, dimension) => assert.ok(position > 0 && position < camera.size[dimension]));
    camera.panPointToPixel(distantPoint, [20, 30]);
    assertClose(computeDistance(camera.unprojectPixel([20, 30], distantPoint), distantPoint), 0);
  });
});

test("a mouse wheel notch is one step, and small trackpad deltas accumulate into steps", () => {
  const countSteps = (count, deltaY, deltaMode = 0) => {
    const accumulator = new WheelAccumulator();
    return Array.from({ length: count }, () => accumulator.consumeEvent({ deltaY, deltaMode })).reduce((a, b) => a + b);
  };
  assert.deepEqual([countSteps(20, 2), countSteps(3, -120), countSteps(2, 3, 1)], [1, -3, 2]);
});

test("estimateBodyCentre ignores the scanner table", () => {
  const steps = { row_step: [0, 4, 0], column_step: [4, 0, 0], thickness: 5, first_slice: 0, instance_numbers: [] };
  const grid = new Grid({ origins: [[0, 0, 0]], rows: 120, columns: 120, ...steps });
  const isDense = (y) => (y >= 40 && y <= 320) || (y >= 400 && y <= 408);
  const voxels = Int16Array.from({ length: 120 * 120 }, (_, index) =>
    isDense(4 * Math.floor(index / 120)) ? 40 : -1000,
  );
  assertClose(new Volume(voxels, grid).estimateBodyCentre(-200)[1], 180, 8);
});
