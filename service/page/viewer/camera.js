// The pan and zoom of a plane view, and conversion between view pixels and patient coordinates.

/** @import { Grid } from "../imaging/grid.js" */
/** @import { Plane } from "../imaging/planes.js" */
/** @import { Point } from "../imaging/vectors.js" */
/** @import { Raster } from "../imaging/volume.js" */
import { getViewDirections } from "../imaging/planes.js";
import { clamp, computeDotProduct, scaleVector, setAxisPosition, translatePoint } from "../imaging/vectors.js";

// The maximum field of view at zoom 1: left-right, anterior-posterior and superior-inferior.
const CHEST_SIZE_MM = [400, 320, 300];
// The cursor is kept within this central fraction of the view.
const CURSOR_AREA_FRACTION = 0.9;

export class Camera {
  /** The centre of the view, in mm along the right and down axes. */
  centre = [0, 0];
  size = [1, 1];
  zoom = 1;

  /**
   * @param {Plane} plane
   * @param {Grid} grid
   * @param {Point} bodyCentre
   */
  constructor(plane, grid, bodyCentre) {
    const { right, down, normal } = getViewDirections(plane, grid);
    this.axes = [right, down];
    this.normal = normal;
    this.bodyCentre = bodyCentre;
    this.extents = this.axes.map((axis) => grid.getExtent(axis));
    this.gridAxes = [plane.horizontalAxis, plane.verticalAxis];
  }

  /** Millimetres per pixel. */
  get scale() {
    const fieldOfViewMm = this.extents.map(([low, high], dimension) =>
      clamp(high - low, 1, CHEST_SIZE_MM[this.gridAxes[dimension]]),
    );
    return Math.max(fieldOfViewMm[0] / this.size[0], fieldOfViewMm[1] / this.size[1]) / this.zoom;
  }

  /** @param {Point} point */
  projectPoint(point) {
    return this.axes.map(
      (axis, dimension) =>
        (computeDotProduct(point, axis) - this.centre[dimension]) / this.scale + this.size[dimension] / 2,
    );
  }

  /**
   * @param {number[]} pixel
   * @param {Point} planePoint
   */
  unprojectPixel(pixel, planePoint) {
    const getPosition = (/** @type {number} */ dimension) =>
      this.centre[dimension] + (pixel[dimension] - this.size[dimension] / 2) * this.scale;
    return setAxisPosition(setAxisPosition(planePoint, this.axes[0], getPosition(0)), this.axes[1], getPosition(1));
  }

  /**
   * Centre the view on the body at zoom 1, and increasingly on `point` at higher zoom.
   * @param {Point} point
   */
  centreOn(point) {
    this.centre = this.extents.map(([low, high], dimension) => {
      const [targetPosition, bodyPosition] = [point, this.bodyCentre].map((vector) =>
        computeDotProduct(vector, this.axes[dimension]),
      );
      if (this.gridAxes[dimension] !== 2) return targetPosition + (bodyPosition - targetPosition) / this.zoom ** 2;
      // On the superior-inferior axis, clamp the view to the extent of the scan.
      const maxOffset = Math.max(high - low - this.size[dimension] * this.scale, 0) / 2;
      return clamp(targetPosition, (low + high) / 2 - maxOffset, (low + high) / 2 + maxOffset);
    });
    this.keepInView(point);
  }

  /** @param {Point} point */
  keepInView(point) {
    this.centre = this.axes.map((axis, dimension) => {
      const maxOffset = (CURSOR_AREA_FRACTION * this.size[dimension] * this.scale) / 2;
      return clamp(
        this.centre[dimension],
        computeDotProduct(point, axis) - maxOffset,
        computeDotProduct(point, axis) + maxOffset,
      );
    });
  }

  /**
   * Pan so that `point` is displayed at `pixel`.
   * @param {Point} point
   * @param {number[]} pixel
   */
  panPointToPixel(point, pixel) {
    this.centre = this.projectPoint(point).map(
      (coordinate, dimension) => this.centre[dimension] + (coordinate - pixel[dimension]) * this.scale,
    );
  }

  /**
   * Return the cell centres of a sampling grid that covers the view.
   * @param {Point} planePoint
   * @param {number} cellPixels The approximate width of a cell, in view pixels.
   * @returns {Raster}
   */
  createRaster(planePoint, cellPixels) {
    const [width, height] = this.size.map((pixels) => Math.ceil(pixels / cellPixels));
    const [right, down] = [width, height].map((cells, dimension) =>
      scaleVector(this.axes[dimension], (this.scale * this.size[dimension]) / cells),
    );
    return {
      origin: translatePoint(translatePoint(this.unprojectPixel([0, 0], planePoint), right, 0.5), down, 0.5),
      right,
      down,
      width,
      height,
    };
  }
}
