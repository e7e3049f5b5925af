/** @import { Grid } from "./grid.js" */
import { scaleVector } from "./vectors.js";

/**
 * @typedef {object} Plane
 * @property {string} name
 * @property {number} horizontalAxis The index of the grid axis that points right on the screen.
 * @property {number} verticalAxis The index of the grid axis that is vertical on the screen.
 * @property {number} verticalSign 1 if the vertical axis points down, and -1 if it points up.
 * @property {number} normalAxis
 * @property {string} orientationLabels The orientation labels at the left and right edges.
 */

/** @type {Plane[]} */
export const PLANES = [
  { name: "Axial", horizontalAxis: 0, verticalAxis: 1, verticalSign: 1, normalAxis: 2, orientationLabels: "RL" },
  { name: "Coronal", horizontalAxis: 0, verticalAxis: 2, verticalSign: -1, normalAxis: 1, orientationLabels: "RL" },
  { name: "Sagittal", horizontalAxis: 1, verticalAxis: 2, verticalSign: -1, normalAxis: 0, orientationLabels: "AP" },
];

/**
 * Return the right, down and normal unit vectors of `plane` in patient coordinates.
 * @param {Plane} plane
 * @param {Grid} grid
 */
export function getViewDirections({ horizontalAxis, verticalAxis, verticalSign, normalAxis }, { axes }) {
  return { right: axes[horizontalAxis], down: scaleVector(axes[verticalAxis], verticalSign), normal: axes[normalAxis] };
}
