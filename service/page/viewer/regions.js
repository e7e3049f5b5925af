/** @import { Point } from "../imaging/vectors.js" */
/** @import { Region } from "./viewer-state.js" */

/**
 * Create the PERCIST liver and blood pool regions, with the sizes in mm that the service measures.
 * @type {(liver: Point | undefined, bloodPool: Point | undefined) => Region[]}
 */
export const createReferenceRegions = (liver, bloodPool) => [
  ...(liver ? [{ centre: liver, radius: 15, label: "Liver" }] : []),
  ...(bloodPool ? [{ centre: bloodPool, radius: 5, halfHeight: 10, label: "Blood pool" }] : []),
];
