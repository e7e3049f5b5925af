// Seeded random grids and masks, for property tests.

import { Grid } from "../../service/page/imaging/grid.js";
import { createMaskFromVoxels, iterateVoxels } from "../../service/page/imaging/mask.js";
import { scaleVector, translatePoint } from "../../service/page/imaging/vectors.js";

/** Call `check` with each of 40 seeded generators of random numbers in [0, 1). */
export function runWithRandomSeeds(check) {
  for (let seed = 1; seed <= 40; seed++) {
    let state = seed * 7919;
    check(() => (state = (state * 48271) % 2147483647) / 2147483647);
  }
}

/** Generate a grid with random tilt, rotation, flips, transposition, slice order and uneven slice spacing. */
export function generateGrid(random) {
  const generateSign = () => (random() < 0.5 ? -1 : 1);
  const [tilt, rotation] = [0.4 * (random() - 0.5), 0.2 * (random() - 0.5)];
  const [left, back] = [
    [1, 0, 0],
    [0, Math.cos(tilt), Math.sin(tilt)],
  ];
  const steps = [
    translatePoint(scaleVector(left, Math.cos(rotation)), back, Math.sin(rotation)),
    translatePoint(scaleVector(back, Math.cos(rotation)), left, -Math.sin(rotation)),
  ];
  const [column_step, row_step] = (generateSign() > 0 ? steps : steps.reverse()).map((step) =>
    scaleVector(step, generateSign() * (0.6 + random())),
  );
  let z = -100 * random();
  const direction = generateSign();
  const origins = Array.from({ length: 7 }, () => [-12, 30, (z += direction * (1.5 + 2 * random()))]);
  const first_slice = Math.floor(3 * random());
  return new Grid({
    origins,
    row_step,
    column_step,
    rows: 9,
    columns: 12,
    thickness: 2,
    first_slice,
    instance_numbers: [],
  });
}

export function* iterateGridVoxels({ firstSlice, slices, rows, columns }) {
  for (let slice = firstSlice; slice < firstSlice + slices; slice++) {
    for (let column = 0; column < columns; column++) for (let row = 0; row < rows; row++) yield [slice, row, column];
  }
}

export const generateMask = (random, grid, fraction = random()) =>
  createMaskFromVoxels(
    iterateGridVoxels(grid).filter(() => random() < fraction),
    grid,
  );

export const convertToVoxelSet = (mask, grid) => new Set(iterateVoxels(mask, grid).map(String));
