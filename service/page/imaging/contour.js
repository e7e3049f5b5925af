// Traces the intersection of a mask with a plane along voxel edges, so that the contour matches the saved mask exactly.

/** @import { Grid } from "./grid.js" */
/** @import { Mask } from "./mask.js" */
/** @import { Plane } from "./planes.js" */
/** @import { Point } from "./vectors.js" */
import { containsVoxel } from "./mask.js";
import { getViewDirections } from "./planes.js";
import { computeDotProduct, setAxisPosition } from "./vectors.js";

/**
 * One horizontal line of voxels, in view coordinates (mm, x right, y down). `crossings` are the x at which it enters
 * and leaves the mask.
 * @typedef {{ top: number, bottom: number, crossings: number[] }} Strip
 */

/**
 * Return the contour as SVG path data in view coordinates, or "" if the plane does not intersect `mask`.
 * @type {(mask: Mask, grid: Grid, plane: Plane, planePoint: Point) => string}
 */
export function traceContour(mask, grid, plane, planePoint) {
  const strips = (plane.normalAxis === 2 ? findStripsInSlice : findStripsAcrossSlices)(mask, grid, plane, planePoint);
  const verticalEdges = strips.flatMap(({ top, bottom, crossings }) => crossings.map((x) => `M${x} ${top}V${bottom}`));
  const cornersByY = Map.groupBy(
    strips.flatMap(({ top, bottom, crossings }) => crossings.flatMap((x) => [top, bottom].map((y) => ({ x, y })))),
    ({ y }) => y,
  );
  // A horizontal edge lies where exactly one of two adjacent strips is filled: between consecutive pairs of their
  // sorted crossings.
  const horizontalEdges = cornersByY.entries().flatMap(([y, corners]) => {
    const sortedX = corners.map(({ x }) => x).sort((a, b) => a - b);
    return sortedX.flatMap((x, index) =>
      index % 2 === 0 && x < sortedX[index + 1] ? `M${x} ${y}H${sortedX[index + 1]}` : [],
    );
  });
  return [...verticalEdges, ...horizontalEdges].join("");
}

/** @type {(mask: Mask, grid: Grid, plane: Plane, planePoint: Point) => Strip[]} */
function findStripsInSlice(mask, grid, plane, planePoint) {
  const [slice] = grid.findVoxel(planePoint);
  const boundingBox = getSliceBoundingBox(mask, grid, slice);
  if (!boundingBox) return [];
  const { right, down } = getViewDirections(plane, grid);
  const [minPosition, maxPosition] = boundingBox.map((corner) => computeDotProduct(corner, down)).sort((a, b) => a - b);
  const step = grid.spacing[plane.verticalAxis];
  const getEdgePosition = (/** @type {number} */ index) => roundToMicrometres(minPosition + (index - 0.5) * step);
  return Array.from({ length: Math.round((maxPosition - minPosition) / step) + 1 }, (_, index) => {
    const crossings = findMaskCrossings(
      mask,
      grid,
      setAxisPosition(boundingBox[0], down, minPosition + index * step),
      boundingBox,
      right,
      grid.spacing[0],
    );
    return { top: getEdgePosition(index), bottom: getEdgePosition(index + 1), crossings };
  });
}

/** @type {(mask: Mask, grid: Grid, plane: Plane, planePoint: Point) => Strip[]} */
function findStripsAcrossSlices(mask, grid, plane, planePoint) {
  const { right, down, normal } = getViewDirections(plane, grid);
  const sign = Math.round(computeDotProduct(down, grid.normal));
  return [...mask.keys()].flatMap((slice) => {
    const boundingBox = getSliceBoundingBox(mask, grid, slice);
    if (!boundingBox) return [];
    const linePoint = setAxisPosition(boundingBox[0], normal, computeDotProduct(planePoint, normal));
    const crossings = findMaskCrossings(mask, grid, linePoint, boundingBox, right, grid.spacing[plane.horizontalAxis]);
    const [top, bottom] = [0, 1].map((side) =>
      roundToMicrometres(sign * grid.slabBoundaries[grid.getSliceOffset(slice) + side]),
    );
    return { top, bottom, crossings };
  });
}

/**
 * Return the positions along `right` at which the line of voxels through `linePoint` enters and leaves `mask`.
 * @type {(mask: Mask, grid: Grid, linePoint: Point, boundingBox: Point[], right: Point, step: number) => number[]}
 */
function findMaskCrossings(mask, grid, linePoint, boundingBox, right, step) {
  const [minPosition, maxPosition] = boundingBox
    .map((corner) => computeDotProduct(corner, right))
    .sort((a, b) => a - b);
  const [slice, row, column] = grid.findVoxel(setAxisPosition(linePoint, right, minPosition));
  const [rowStep, columnStep] = [grid.toRow, grid.toColumn].map((axis) =>
    Math.round(computeDotProduct(right, axis) * step),
  );
  const crossings = [];
  for (let index = 0; index <= Math.round((maxPosition - minPosition) / step) + 1; index++) {
    const isInside = containsVoxel(mask, grid, [slice, row + index * rowStep, column + index * columnStep]);
    if (isInside !== (crossings.length % 2 === 1))
      crossings.push(roundToMicrometres(minPosition + (index - 0.5) * step));
  }
  return crossings;
}

/**
 * Return the centres of two opposite corner voxels of the bounding box of `mask` in `slice`, or null if it has no voxel
 * there.
 * @type {(mask: Mask, grid: Grid, slice: number) => Point[] | null}
 */
function getSliceBoundingBox(mask, grid, slice) {
  const runs = mask.get(slice);
  if (!runs || !grid.containsVoxel([slice, 0, 0])) return null;
  const { rows } = grid;
  let [top, bottom] = [rows, 0];
  for (let index = 0; index < runs.length; index += 2) {
    const start = runs[index] % rows;
    const end = start + runs[index + 1] - 1 - runs[index];
    top = Math.min(top, end < rows ? start : 0);
    bottom = Math.max(bottom, Math.min(end, rows - 1));
  }
  const [left, right] = [runs[0], runs[runs.length - 1] - 1].map((pixelIndex) => Math.floor(pixelIndex / rows));
  return [grid.getVoxelCentre([slice, top, left]), grid.getVoxelCentre([slice, bottom, right])];
}

/** @type {(millimetres: number) => number} */
const roundToMicrometres = (millimetres) => Math.round(millimetres * 1000) / 1000;
