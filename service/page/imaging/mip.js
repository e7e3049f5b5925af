/** @import { Point } from "./vectors.js" */
/** @import { Volume } from "./volume.js" */
import { clamp, computeDotProduct, scaleVector, translatePoint } from "./vectors.js";

const MIN_SPACING_MM = 3;
const MAX_WIDTH_MM = 480;

/** Maximum-intensity projections of a PET, from any angle around the patient. Angles are degrees from the front. */
export class Mip {
  /** @type {Map<number, Float32Array>} */
  #projections = new Map();

  /** @type {Float32Array | undefined} */
  #resampledColumns;

  /**
   * @param {Volume} suv
   * @param {Volume | null} frontalMip The service's projection, which is shown until `suv` is complete.
   */
  constructor(suv, frontalMip = null) {
    this.suv = suv;
    this.frontalMip = frontalMip;
    const { axes, spacing } = suv.grid;
    const [[left, right], [front, back], [feet, head]] = axes.map((axis) => suv.grid.getExtent(axis));
    this.axes = axes;
    this.horizontalSpacing = Math.max(spacing[0], MIN_SPACING_MM);
    this.verticalSpacing = Math.max(spacing[2], MIN_SPACING_MM);
    this.width = Math.floor(Math.min(Math.max(right - left, back - front), MAX_WIDTH_MM) / this.horizontalSpacing) + 1;
    this.height = Math.round((head - feet) / this.verticalSpacing) + 1;
    /** The point on the axis of rotation at the level of the top row. */
    this.top = translatePoint(
      translatePoint(scaleVector(axes[0], (left + right) / 2), axes[1], (front + back) / 2),
      axes[2],
      head,
    );
  }

  /** Whether angles other than 0 and `findMaxPointOnRay` are available. */
  get isComplete() {
    return this.suv.isComplete;
  }

  get columns() {
    return (this.#resampledColumns ??= this.#resampleToColumns(this.suv));
  }

  /**
   * Return the maximum along each ray, in row-major order from superior to inferior. Results are cached by `angle`.
   * @param {number} angle
   */
  getProjection(angle) {
    if (this.frontalMip && !this.isComplete) return this.#sampleFrontalMip(this.frontalMip);
    const values = this.#projections.get(angle) ?? this.#computeProjection(angle);
    this.#projections.set(angle, values);
    return values;
  }

  /**
   * Return the [x, y] of `point` in projection pixels, relative to the centre of the first pixel.
   * @param {Point} point
   * @param {number} angle
   */
  projectPoint(point, angle) {
    const offset = translatePoint(point, this.top, -1);
    const x =
      computeDotProduct(offset, this.#getViewDirections(angle).right) / this.horizontalSpacing + (this.width - 1) / 2;
    return [x, -computeDotProduct(offset, this.axes[2]) / this.verticalSpacing];
  }

  /**
   * Return the point with the maximum value on the ray through `pixel`.
   * @param {number[]} pixel
   * @param {number} angle
   */
  findMaxPointOnRay([x, y], angle) {
    const [column, level] = [clamp(Math.round(x), 0, this.width - 1), clamp(Math.round(y), 0, this.height - 1)];
    const interpolateAtDepth = (/** @type {number} */ depth) => {
      const neighbours = this.#getBilinearNeighbours(column, depth, angle);
      return neighbours.reduce((sum, { start, weight }) => sum + weight * this.columns[start + level], 0);
    };
    const ray = Array.from({ length: this.width }, (_, depth) => interpolateAtDepth(depth));
    const { right, rayDirection } = this.#getViewDirections(angle);
    const centreIndex = (this.width - 1) / 2;
    const onRay = translatePoint(
      translatePoint(this.top, this.axes[2], -level * this.verticalSpacing),
      right,
      (column - centreIndex) * this.horizontalSpacing,
    );
    return translatePoint(onRay, rayDirection, (ray.indexOf(Math.max(...ray)) - centreIndex) * this.horizontalSpacing);
  }

  /** @param {Volume} frontalMip */
  #sampleFrontalMip(frontalMip) {
    const { width, height, axes } = this;
    const [right, down] = [scaleVector(axes[0], this.horizontalSpacing), scaleVector(axes[2], -this.verticalSpacing)];
    return frontalMip.sample({ origin: translatePoint(this.top, right, (1 - width) / 2), right, down, width, height });
  }

  /** @param {number} angle */
  #getViewDirections(angle) {
    const [cos, sin] = computeCosAndSin(angle);
    const [left, back] = this.axes;
    return {
      right: translatePoint(scaleVector(left, cos), back, sin),
      rayDirection: translatePoint(scaleVector(back, cos), left, -sin),
    };
  }

  /**
   * Resample `suv` to a regular grid in which each superior-to-inferior column is contiguous, for fast projection.
   * @param {Volume} suv
   */
  #resampleToColumns(suv) {
    const { width, height, axes } = this;
    const columns = new Float32Array(width * width * height);
    const [right, down] = [scaleVector(axes[0], this.horizontalSpacing), scaleVector(axes[1], this.horizontalSpacing)];
    const corner = translatePoint(translatePoint(this.top, right, (1 - width) / 2), down, (1 - width) / 2);
    for (let level = 0; level < height; level++) {
      const origin = translatePoint(corner, axes[2], -level * this.verticalSpacing);
      const values = suv.sample({ origin, right, down, width, height: width });
      for (let pixelIndex = 0; pixelIndex < values.length; pixelIndex++)
        columns[pixelIndex * height + level] = values[pixelIndex] || 0;
    }
    return columns;
  }

  /**
   * Return the four columns around a ray sample with their bilinear weights, or [] outside the grid.
   * @param {number} column
   * @param {number} depth
   * @param {number} angle
   */
  #getBilinearNeighbours(column, depth, angle) {
    const { width, height } = this;
    const [cos, sin] = computeCosAndSin(angle);
    const centreIndex = (width - 1) / 2;
    const x = centreIndex + (column - centreIndex) * cos - (depth - centreIndex) * sin;
    const y = centreIndex + (column - centreIndex) * sin + (depth - centreIndex) * cos;
    if (x < 0 || y < 0 || x >= width - 1 || y >= width - 1) return [];
    const [start, xFraction, yFraction] = [((y | 0) * width + (x | 0)) * height, x % 1, y % 1];
    return [
      { start, weight: (1 - xFraction) * (1 - yFraction) },
      { start: start + height, weight: xFraction * (1 - yFraction) },
      { start: start + width * height, weight: (1 - xFraction) * yFraction },
      { start: start + (width + 1) * height, weight: xFraction * yFraction },
    ];
  }

  /** @param {number} angle */
  #computeProjection(angle) {
    const { width, height, columns } = this;
    const values = new Float32Array(width * height);
    for (let column = 0; column < width; column++) {
      for (let depth = 0; depth < width; depth++) {
        const [a, b, c, d] = this.#getBilinearNeighbours(column, depth, angle);
        for (let level = 0, pixelIndex = column; a && level < height; level++, pixelIndex += width) {
          const partialSum = a.weight * columns[a.start + level] + b.weight * columns[b.start + level];
          const value = partialSum + c.weight * columns[c.start + level] + d.weight * columns[d.start + level];
          if (value > values[pixelIndex]) values[pixelIndex] = value;
        }
      }
    }
    return values;
  }
}

/** @type {(degrees: number) => number[]} */
const computeCosAndSin = (degrees) => [Math.cos((degrees * Math.PI) / 180), Math.sin((degrees * Math.PI) / 180)];
