// Mask geometry for the cut tool. Lengths are in millimetres.

/** @import { Grid } from "./grid.js" */
/** @import { Mask } from "./mask.js" */
/** @import { Point } from "./vectors.js" */
import { createStrokeMask, splitMaskByPlane } from "./brush-masks.js";
import { findConnectedComponents } from "./components.js";
import { EMPTY_MASK, countVoxels, hasOverlap, iterateVoxels, mergeMasks } from "./mask.js";
import { computeCrossProduct, computeDotProduct, computeNorm, normaliseVector, subtractVectors } from "./vectors.js";

// A lesion may be wider in other slices than in the displayed one, so the line need not span its whole cross-section.
const MIN_SPANNED_FRACTION = 0.75;

/**
 * Return the smaller piece that the line from `from` to `to`, extruded along `viewNormal`, cuts off `mask`. It is
 * empty if the line misses `mask`, or spans too little of the cross-section to separate a piece.
 * @type {(mask: Mask, grid: Grid, from: Point, to: Point, viewNormal: Point) => Mask}
 */
export function cutMask(mask, grid, from, to, viewNormal) {
  const segment = subtractVectors(to, from);
  const cutNormal = normaliseVector(computeCrossProduct(segment, viewNormal));
  const voxelDiagonal = computeNorm(grid.spacing);
  const lineMask = createStrokeMask(grid, from, to, voxelDiagonal);
  const [piece] = splitMaskByPlane(mask, grid, from, cutNormal)
    .map((side) =>
      findConnectedComponents(side, grid)
        .filter((component) => hasOverlap(component, lineMask))
        .reduce(mergeMasks, EMPTY_MASK),
    )
    .sort((a, b) => countVoxels(a) - countVoxels(b));
  const facePositions = iterateVoxels(piece, grid)
    .map((voxel) => subtractVectors(grid.getVoxelCentre(voxel), from))
    .filter((offset) => Math.abs(computeDotProduct(offset, cutNormal)) <= voxelDiagonal)
    .map((offset) => computeDotProduct(offset, segment) / computeDotProduct(segment, segment))
    .toArray();
  const spannedCount = facePositions.filter((position) => position >= 0 && position <= 1).length;
  return spannedCount >= MIN_SPANNED_FRACTION * facePositions.length ? piece : EMPTY_MASK;
}
