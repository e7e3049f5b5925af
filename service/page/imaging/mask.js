// Run-length encoded sets of CT voxels. Masks are immutable, so undo only keeps a reference to the previous mask.

/** @import { Grid, Voxel } from "./grid.js" */
import { findUpperBound } from "./binary-search.js";

/**
 * Pixels are indexed in column-major order, as in COCO. Runs are ascending [start, end) index pairs: [3, 5, 9, 10]
 * contains pixels 3, 4 and 9.
 * @typedef {readonly number[]} Runs
 * @typedef {ReadonlyMap<number, Runs>} Mask The runs of each non-empty slice, by slice index.
 */

/** @type {Mask} */
export const EMPTY_MASK = new Map();

/** @type {(a: Mask, b: Mask) => Mask} */
export const mergeMasks = (a, b) => combineMasks(a, b, (inA, inB) => inA || inB);

/** @type {(a: Mask, b: Mask) => boolean} */
export const hasOverlap = (a, b) => intersectMasks(a, b).size > 0;

/**
 * Return `a` minus `b`. Returns `a` itself if the masks do not overlap.
 * @type {(a: Mask, b: Mask) => Mask}
 */
export const subtractMasks = (a, b) => (hasOverlap(a, b) ? combineMasks(a, b, (inA, inB) => inA && !inB) : a);

/** @type {(a: Mask, b: Mask) => boolean} */
export const areMasksEqual = (a, b) => a === b || combineMasks(a, b, (inA, inB) => inA !== inB).size === 0;

/** @type {(a: Mask, b: Mask) => Mask} */
export const intersectMasks = (a, b) =>
  createMask(
    a.entries().map(([slice, runs]) => [slice, b.has(slice) ? combineRuns(runs, b.get(slice), (x, y) => x && y) : []]),
  );

/** @type {(mask: Mask, grid: Grid, voxel: Voxel) => boolean} */
export function containsVoxel(mask, grid, voxel) {
  const [slice, row, column] = voxel;
  return grid.containsVoxel(voxel) && findUpperBound(mask.get(slice) ?? [], column * grid.rows + row) % 2 === 1;
}

/** @type {(mask: Mask) => number} */
export const countVoxels = (mask) =>
  mask
    .values()
    .flatMap((runs) => runs.map((pixelIndex, index) => (index % 2 ? pixelIndex : -pixelIndex)))
    .reduce((sum, term) => sum + term, 0);

/**
 * @param {Mask} mask
 * @param {Grid} grid
 * @returns {Generator<Voxel>}
 */
export function* iterateVoxels(mask, { rows }) {
  for (const [slice, runs] of mask) {
    for (let index = 0; index < runs.length; index += 2) {
      for (let pixelIndex = runs[index]; pixelIndex < runs[index + 1]; pixelIndex++)
        yield [slice, pixelIndex % rows, Math.floor(pixelIndex / rows)];
    }
  }
}

/**
 * @param {Iterable<Voxel>} voxels In column-major order within each slice.
 * @param {Grid} grid
 * @returns {Mask}
 */
export function createMaskFromVoxels(voxels, { rows }) {
  /** @type {Map<number, number[]>} */
  const mask = new Map();
  for (const [slice, row, column] of voxels) {
    const runs = mask.get(slice) ?? [];
    const pixelIndex = column * rows + row;
    if (runs.at(-1) === pixelIndex) runs[runs.length - 1]++;
    else runs.push(pixelIndex, pixelIndex + 1);
    mask.set(slice, runs);
  }
  return mask;
}

/** @type {(slices: Iterable<readonly [number, Runs]>) => Mask} */
export const createMask = (slices) => new Map([...slices].filter(([, runs]) => runs.length).sort(([a], [b]) => a - b));

/** @typedef {(inA: boolean, inB: boolean) => boolean} BooleanOperator */

/** @type {(a: Mask, b: Mask, operator: BooleanOperator) => Mask} */
function combineMasks(a, b, operator) {
  const slices = new Set([...a.keys(), ...b.keys()]).values();
  return createMask(slices.map((slice) => [slice, combineRuns(a.get(slice), b.get(slice), operator)]));
}

/** @type {(a: Runs | undefined, b: Runs | undefined, operator: BooleanOperator) => Runs} */
function combineRuns(a = [], b = [], operator) {
  const runs = [];
  for (let i = 0, j = 0; i < a.length || j < b.length;) {
    const pixelIndex = Math.min(a[i] ?? Infinity, b[j] ?? Infinity);
    while (a[i] === pixelIndex) i++;
    while (b[j] === pixelIndex) j++;
    if (operator(i % 2 === 1, j % 2 === 1) !== (runs.length % 2 === 1)) runs.push(pixelIndex);
  }
  return runs;
}
