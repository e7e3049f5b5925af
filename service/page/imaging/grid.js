/** @import { Point } from "./vectors.js" */
import { findUpperBound } from "./binary-search.js";
import {
  clamp,
  computeCrossProduct,
  computeDotProduct,
  computeNorm,
  normaliseVector,
  scaleVector,
  setAxisPosition,
  subtractVectors,
  translatePoint,
} from "./vectors.js";

/**
 * @typedef {readonly [slice: number, row: number, column: number]} Voxel
 * @typedef {object} GridFile One entry of grid.json.
 * @property {Point[]} origins The centre of each slice's first pixel.
 * @property {Point} row_step
 * @property {Point} column_step
 * @property {number} rows
 * @property {number} columns
 * @property {number} thickness
 * @property {number} first_slice Greater than 0 if the service cropped a very long scan.
 * @property {(number | null)[]} instance_numbers
 */

/**
 * Maps voxel indices to patient coordinates. Each slice has its own origin, so gantry tilt and uneven spacing are
 * exact.
 */
export class Grid {
  /** @param {GridFile} file */
  constructor({ origins, row_step, column_step, rows, columns, thickness, first_slice, instance_numbers }) {
    this.origins = origins;
    this.rowStep = row_step;
    this.columnStep = column_step;
    this.slices = origins.length;
    this.rows = rows;
    this.columns = columns;
    this.firstSlice = first_slice;
    this.instanceNumbers = instance_numbers;

    const perpendicular = normaliseVector(computeCrossProduct(column_step, row_step));
    /** The unit slice normal, oriented from the first slice to the last. */
    this.normal = orientTowards(perpendicular, subtractVectors(origins[this.slices - 1], origins[0]));
    this.toRow = computeDualVector(row_step, column_step, this.normal);
    this.toColumn = computeDualVector(column_step, row_step, this.normal);
    this.slicePositions = origins.map((origin) => computeDotProduct(origin, this.normal));
    /** The positions along `normal` of the boundaries between slices, including the two outer ones. */
    this.slabBoundaries = computeSlabBoundaries(this.slicePositions, thickness);

    const [xStep, yStep] = [row_step, column_step].toSorted(
      (a, b) => Math.abs(normaliseVector(b)[0]) - Math.abs(normaliseVector(a)[0]),
    );
    /** The grid directions closest to left, posterior and superior. The view planes are aligned with them. */
    this.axes = [
      orientTowards(normaliseVector(xStep), [1, 0, 0]),
      orientTowards(normaliseVector(yStep), [0, 1, 0]),
      orientTowards(this.normal, [0, 0, 1]),
    ];
    /** The voxel spacing in mm along each of `axes`. The slice spacing is the mean. */
    this.spacing = [
      computeNorm(xStep),
      computeNorm(yStep),
      (this.slabBoundaries[this.slices] - this.slabBoundaries[0]) / this.slices,
    ];
  }

  /**
   * Return the voxel that contains `point`. Its indices are out of bounds if `point` is outside the grid.
   * @param {Point} point
   * @returns {Voxel}
   */
  findVoxel(point) {
    const slice = this.firstSlice + findUpperBound(this.slabBoundaries, computeDotProduct(point, this.normal)) - 1;
    const offset = subtractVectors(point, this.origins[this.getSliceOffset(slice)]);
    return [
      slice,
      Math.round(computeDotProduct(offset, this.toRow)),
      Math.round(computeDotProduct(offset, this.toColumn)),
    ];
  }

  /** @param {Voxel} voxel */
  getVoxelCentre([slice, row, column]) {
    return translatePoint(
      translatePoint(this.origins[this.getSliceOffset(slice)], this.rowStep, row),
      this.columnStep,
      column,
    );
  }

  /**
   * Return the index of `slice` in `origins` and `slicePositions`, clamped to the grid.
   * @param {number} slice The slice index in the uncropped series, as in masks.
   */
  getSliceOffset(slice) {
    return clamp(slice - this.firstSlice, 0, this.slices - 1);
  }

  /** @param {Voxel} voxel */
  containsVoxel([slice, row, column]) {
    const hasSlice = slice >= this.firstSlice && slice < this.firstSlice + this.slices;
    return hasSlice && row >= 0 && row < this.rows && column >= 0 && column < this.columns;
  }

  /**
   * Return the centre of the in-bounds voxel nearest to `point`.
   * @param {Point} point
   */
  snapToVoxel(point) {
    const [slice, row, column] = this.findVoxel(point);
    return this.getVoxelCentre([slice, clamp(row, 0, this.rows - 1), clamp(column, 0, this.columns - 1)]);
  }

  /**
   * Move `point` by `steps` voxels along `axes[axis]`, clamped to the grid.
   * @param {Point} point
   * @param {number} axis
   * @param {number} steps
   */
  stepAlongAxis(point, axis, steps) {
    if (axis < 2) return this.snapToVoxel(translatePoint(point, this.axes[axis], steps * this.spacing[axis]));
    const slice = this.findVoxel(point)[0] + steps * Math.round(computeDotProduct(this.axes[2], this.normal));
    return setAxisPosition(point, this.normal, this.slicePositions[this.getSliceOffset(slice)]);
  }

  /**
   * Return the minimum and maximum position of the voxel centres along `direction`.
   * @param {Point} direction
   */
  getExtent(direction) {
    const corners = [-Infinity, Infinity].flatMap((slice) =>
      [0, this.rows - 1].flatMap((row) =>
        [0, this.columns - 1].map((column) => this.getVoxelCentre([slice, row, column])),
      ),
    );
    const positions = corners.map((corner) => computeDotProduct(corner, direction));
    return [Math.min(...positions), Math.max(...positions)];
  }

  get centre() {
    return this.getVoxelCentre([this.firstSlice + (this.slices >> 1), this.rows >> 1, this.columns >> 1]);
  }
}

/** @type {(direction: Point, reference: Point) => Point} */
const orientTowards = (direction, reference) =>
  computeDotProduct(direction, reference) < 0 ? scaleVector(direction, -1) : direction;

/**
 * Return the dual basis vector of `step`: its dot product with an offset is that offset's coordinate in units of
 * `step`.
 * @type {(step: Point, otherStep: Point, normal: Point) => Point}
 */
function computeDualVector(step, otherStep, normal) {
  const direction = computeCrossProduct(otherStep, normal);
  return scaleVector(direction, 1 / computeDotProduct(direction, step));
}

/** @type {(slicePositions: number[], thickness: number) => number[]} */
function computeSlabBoundaries(slicePositions, thickness) {
  const lastIndex = slicePositions.length - 1;
  const [firstGap, lastGap] = lastIndex
    ? [slicePositions[1] - slicePositions[0], slicePositions[lastIndex] - slicePositions[lastIndex - 1]]
    : [thickness, thickness];
  const paddedPositions = [slicePositions[0] - firstGap, ...slicePositions, slicePositions[lastIndex] + lastGap];
  return paddedPositions.slice(1).map((position, index) => (paddedPositions[index] + position) / 2);
}
