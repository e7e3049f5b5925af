// Points and directions in DICOM patient coordinates (LPS, mm): x to the left, y posterior, z superior.

/** @typedef {readonly number[]} Point */

/** @type {(a: Point, b: Point) => number} */
export const computeDotProduct = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];

/** @type {(a: Point, b: Point) => Point} */
export const computeCrossProduct = (a, b) => [
  a[1] * b[2] - a[2] * b[1],
  a[2] * b[0] - a[0] * b[2],
  a[0] * b[1] - a[1] * b[0],
];

/** @type {(a: Point, factor: number) => Point} */
export const scaleVector = (a, factor) => a.map((value) => value * factor);

/** @type {(point: Point, direction: Point, factor: number) => Point} */
export const translatePoint = (point, direction, factor) =>
  point.map((value, axis) => value + direction[axis] * factor);

/** @type {(a: Point, b: Point) => Point} */
export const subtractVectors = (a, b) => translatePoint(a, b, -1);

/** @type {(a: Point) => number} */
export const computeNorm = (a) => Math.hypot(...a);

/** @type {(a: Point, b: Point) => number} */
export const computeDistance = (a, b) => computeNorm(subtractVectors(a, b));

/** @type {(points: Point[]) => Point} */
export const computeCentroid = (points) =>
  points.reduce((sum, point) => translatePoint(sum, point, 1 / points.length), [0, 0, 0]);

/** @type {(a: Point) => Point} */
export const normaliseVector = (a) => scaleVector(a, 1 / computeNorm(a));

/**
 * Return `point` translated along the unit vector `axis`, so that its coordinate on that axis equals `position`.
 * @type {(point: Point, axis: Point, position: number) => Point}
 */
export const setAxisPosition = (point, axis, position) =>
  translatePoint(point, axis, position - computeDotProduct(point, axis));

/**
 * Apply a row-major 4 × 4 affine `matrix` to `point`.
 * @type {(matrix: number[][], point: Point) => Point}
 */
export const transformPoint = (matrix, point) =>
  matrix.slice(0, 3).map((row) => computeDotProduct(row, point) + row[3]);

/** @type {(value: number, low: number, high: number) => number} */
export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** @type {(a: Point | null, b: Point | null) => boolean} */
export const arePointsEqual = (a, b) => String(a) === String(b);
