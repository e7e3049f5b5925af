/** @import { Grid } from "./grid.js" */
/** @import { Point } from "./vectors.js" */
import { findUpperBound } from "./binary-search.js";
import { clamp, computeDotProduct, translatePoint } from "./vectors.js";

/**
 * @typedef {object} Raster A regular 2D grid of sample points in patient coordinates.
 * @property {Point} origin The first point.
 * @property {Point} right The step to the next point in a row.
 * @property {Point} down The step to the next row.
 * @property {number} width
 * @property {number} height
 */

const EPSILON = 1e-4;
const SAMPLES_PER_AXIS = 30;
// A body exceeds this thickness along both in-plane axes. The shell of the scanner table does not.
const MIN_BODY_THICKNESS_MM = 20;
// The fraction of samples dropped at each end of the bounding box, to exclude the table's rails.
const OUTLIER_FRACTION = 0.01;

/** A voxel array in (slice, row, column) order, with its geometry. */
export class Volume {
  /**
   * @param {Int16Array | Float32Array} voxels
   * @param {Grid} grid
   * @param {boolean} isLoaded False if the slices are still to be written to `voxels`.
   */
  constructor(voxels, grid, isLoaded = true) {
    this.voxels = voxels;
    this.grid = grid;
    /** 1 for each slice that has been loaded. The others have no values, like points outside the grid. */
    this.loadedSlices = new Uint8Array(grid.slices).fill(Number(isLoaded));
    this.originRows = Float64Array.from(grid.origins, (origin) => computeDotProduct(origin, grid.toRow));
    this.originColumns = Float64Array.from(grid.origins, (origin) => computeDotProduct(origin, grid.toColumn));
  }

  get isComplete() {
    return !this.loadedSlices.includes(0);
  }

  /**
   * Return the value of the voxel that contains `point`, or null outside the loaded slices of the grid.
   * @param {Point} point
   */
  getValue(point) {
    const { grid } = this;
    const voxel = grid.findVoxel(point);
    const [slice, row, column] = voxel;
    return grid.containsVoxel(voxel) && this.loadedSlices[grid.getSliceOffset(slice)]
      ? this.voxels[(grid.getSliceOffset(slice) * grid.rows + row) * grid.columns + column]
      : null;
  }

  /**
   * Estimate the centre of the body's bounding box from a coarse sample of the loaded voxels above `threshold`.
   * @param {number} threshold
   * @returns {Point}
   */
  estimateBodyCentre(threshold) {
    const { grid } = this;
    /** @type {(size: number) => number[]} */
    const getSampleIndices = (size) =>
      Array.from({ length: SAMPLES_PER_AXIS }, (_, step) => Math.floor((size * step) / SAMPLES_PER_AXIS));
    /** @type {(point: Point) => Point[]} */
    const getNeighbours = (point) =>
      [-0.5, 0, 0.5].flatMap((fraction) =>
        [0, 1].map((axis) => translatePoint(point, grid.axes[axis], fraction * MIN_BODY_THICKNESS_MM)),
      );
    const loadedIndices = [...this.loadedSlices.keys()].filter((slice) => this.loadedSlices[slice]);
    const points = [...new Set(getSampleIndices(loadedIndices.length).map((index) => loadedIndices[index]))]
      .flatMap((slice) =>
        getSampleIndices(grid.rows).flatMap((row) =>
          getSampleIndices(grid.columns).map((column) => grid.getVoxelCentre([grid.firstSlice + slice, row, column])),
        ),
      )
      .filter((point) =>
        getNeighbours(point).every((neighbour) => (this.getValue(neighbour) ?? threshold) > threshold),
      );
    if (!points.length) return grid.centre;
    const outlierCount = Math.floor(OUTLIER_FRACTION * points.length);
    return [0, 1, 2].map((axis) => {
      const sorted = Float64Array.from(points, (point) => point[axis]).sort();
      return (sorted[outlierCount] + sorted[sorted.length - 1 - outlierCount]) / 2;
    });
  }

  /**
   * Interpolate the volume at the points of `raster`, in row-major order. Points outside the loaded slices are NaN.
   * @param {Raster} raster
   */
  sample({ origin, right, down, width, height }) {
    const { normal, toRow, toColumn } = this.grid;
    const values = new Float32Array(width * height);
    const [positionStep, rowStep, columnStep] = [normal, toRow, toColumn].map((axis) => computeDotProduct(right, axis));
    // A row that is parallel to the slices has constant slice weights, and is sampled in one run.
    const runLength = Math.abs(positionStep) * width < EPSILON ? width : 1;
    for (let y = 0; y < height; y++) {
      const start = translatePoint(origin, down, y);
      const [slicePosition, row, column] = [
        computeDotProduct(start, normal),
        computeDotProduct(start, toRow),
        computeDotProduct(start, toColumn),
      ];
      for (let x = 0; x < width; x += runLength) {
        const startIndex = y * width + x;
        const slices = this.#getSliceWeights(slicePosition + x * positionStep);
        if (!slices.length || slices.some(({ slice }) => !this.loadedSlices[slice])) {
          values.fill(NaN, startIndex, startIndex + runLength);
          continue;
        }
        for (const { slice, weight } of slices) {
          const [startRow, startColumn] = [row + x * rowStep, column + x * columnStep];
          this.#accumulateLine(
            values,
            startIndex,
            startIndex + runLength,
            slice,
            weight,
            startRow,
            startColumn,
            rowStep,
            columnStep,
          );
        }
      }
    }
    return values;
  }

  /**
   * Return the one or two slices adjacent to `slicePosition` with their interpolation weights, or [] outside the grid.
   * @param {number} slicePosition
   */
  #getSliceWeights(slicePosition) {
    const { slicePositions, slabBoundaries, slices } = this.grid;
    if (slicePosition < slabBoundaries[0] || slicePosition >= slabBoundaries[slices]) return [];
    const count = findUpperBound(slicePositions, slicePosition + EPSILON);
    const [below, above] = [count - 1, count].map((slice) => clamp(slice, 0, slices - 1));
    const fraction =
      below === above ? 0 : (slicePosition - slicePositions[below]) / (slicePositions[above] - slicePositions[below]);
    if (fraction < EPSILON) return [{ slice: below, weight: 1 }];
    return [
      { slice: below, weight: 1 - fraction },
      { slice: above, weight: fraction },
    ];
  }

  /**
   * Add the weighted bilinear samples of `slice` along a line to `values`. This is the per-pixel hot loop, so it does
   * not allocate.
   * @param {Float32Array} values
   * @param {number} startIndex
   * @param {number} endIndex
   * @param {number} slice
   * @param {number} weight
   * @param {number} row
   * @param {number} column
   * @param {number} rowStep
   * @param {number} columnStep
   */
  #accumulateLine(values, startIndex, endIndex, slice, weight, row, column, rowStep, columnStep) {
    const { voxels } = this;
    const { rows, columns } = this.grid;
    const sliceStart = slice * rows * columns;
    row -= this.originRows[slice];
    column -= this.originColumns[slice];
    for (let index = startIndex; index < endIndex; index++, row += rowStep, column += columnStep) {
      if (row < -0.5 || column < -0.5 || row >= rows - 0.5 || column >= columns - 0.5) {
        values[index] = NaN;
        continue;
      }
      const top = row | 0;
      const left = column | 0;
      const voxelIndex = sliceStart + top * columns + left;
      const toRight = column > 0 && left < columns - 1 ? 1 : 0;
      const toBelow = row > 0 && top < rows - 1 ? columns : 0;
      const upper = voxels[voxelIndex] + (voxels[voxelIndex + toRight] - voxels[voxelIndex]) * (column - left);
      const lower =
        voxels[voxelIndex + toBelow] +
        (voxels[voxelIndex + toBelow + toRight] - voxels[voxelIndex + toBelow]) * (column - left);
      values[index] += weight * (upper + (lower - upper) * (row - top));
    }
  }
}
