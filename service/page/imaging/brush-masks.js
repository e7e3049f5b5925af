// Mask geometry for the brush and cut tools. Lengths are in millimetres.

/** @import { Grid, Voxel } from "./grid.js" */
/** @import { Mask } from "./mask.js" */
/** @import { Point } from "./vectors.js" */
import { countVoxels, createMaskFromVoxels, iterateVoxels, subtractMasks } from "./mask.js";
import {
  clamp,
  computeCentroid,
  computeDistance,
  computeDotProduct,
  computeNorm,
  setAxisPosition,
  subtractVectors,
} from "./vectors.js";

/**
 * Return the mask of voxels whose centres are within `radius` of the line segment between `from` and `to`.
 * @type {(grid: Grid, from: Point, to: Point, radius: number) => Mask}
 */
export const createStrokeMask = (grid, from, to, radius) =>
  createMaskFromVoxels(iterateVoxelsNearSegment(grid, from, to, radius), grid);

/**
 * Split `mask` by a plane and return both parts, the larger first. The second is empty if the plane does not intersect
 * `mask`.
 * @type {(mask: Mask, grid: Grid, planePoint: Point, normal: Point) => Mask[]}
 */
export function splitMaskByPlane(mask, grid, planePoint, normal) {
  const planePosition = computeDotProduct(planePoint, normal);
  const positiveSideVoxels = iterateVoxels(mask, grid).filter(
    (voxel) => computeDotProduct(grid.getVoxelCentre(voxel), normal) > planePosition,
  );
  const positiveSide = createMaskFromVoxels(positiveSideVoxels, grid);
  return [positiveSide, subtractMasks(mask, positiveSide)].sort((a, b) => countVoxels(b) - countVoxels(a));
}

/**
 * Return the voxel centre of `mask` nearest to its centroid. Unlike the centroid, it is inside a hollow or disconnected
 * mask.
 * @type {(mask: Mask, grid: Grid) => Point}
 */
export function findInteriorPoint(mask, grid) {
  const points = [...iterateVoxels(mask, grid).map((voxel) => grid.getVoxelCentre(voxel))];
  const centroid = computeCentroid(points);
  const distances = points.map((point) => computeDistance(point, centroid));
  return points[distances.indexOf(distances.reduce((a, b) => Math.min(a, b)))];
}

/**
 * @param {Grid} grid
 * @param {Point} from
 * @param {Point} to
 * @param {number} radius
 * @returns {Generator<Voxel>}
 */
function* iterateVoxelsNearSegment(grid, from, to, radius) {
  const segment = subtractVectors(to, from);
  const lengthSquared = computeDotProduct(segment, segment) || 1;
  const endPositions = [from, to].map((end) => computeDotProduct(end, grid.normal));
  for (const [sliceOffset, slicePosition] of grid.slicePositions.entries()) {
    if (slicePosition < Math.min(...endPositions) - radius || slicePosition > Math.max(...endPositions) + radius)
      continue;
    const slice = grid.firstSlice + sliceOffset;
    const endVoxels = [from, to].map((end) => grid.findVoxel(setAxisPosition(end, grid.normal, slicePosition)));
    /** @type {(index: 1 | 2, step: Point, size: number) => number[]} */
    const getIndexRange = (index, step, size) => [
      Math.max(Math.min(endVoxels[0][index], endVoxels[1][index]) - Math.ceil(radius / computeNorm(step)), 0),
      Math.min(Math.max(endVoxels[0][index], endVoxels[1][index]) + Math.ceil(radius / computeNorm(step)), size - 1),
    ];
    const [[top, bottom], [left, right]] = [
      getIndexRange(1, grid.rowStep, grid.rows),
      getIndexRange(2, grid.columnStep, grid.columns),
    ];
    for (let column = left; column <= right; column++) {
      const [x, y, z] = subtractVectors(grid.getVoxelCentre([slice, 0, column]), from);
      for (let row = top; row <= bottom; row++) {
        const offset = [x + row * grid.rowStep[0], y + row * grid.rowStep[1], z + row * grid.rowStep[2]];
        const projection = computeDotProduct(offset, segment);
        const fraction = clamp(projection / lengthSquared, 0, 1);
        const distanceSquared =
          computeDotProduct(offset, offset) -
          2 * fraction * projection +
          fraction * fraction * computeDotProduct(segment, segment);
        if (distanceSquared <= radius * radius) yield [slice, row, column];
      }
    }
  }
}
