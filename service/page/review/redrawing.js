// The masks that the service needs to segment a lesion again.

/** @import { Grid } from "../imaging/grid.js" */
/** @import { Mask } from "../imaging/mask.js" */
/** @import { Draft, Finding } from "./draft.js" */
import { containsVoxel, countVoxels, intersectMasks, subtractMasks } from "../imaging/mask.js";
import { getMeasurements, getSegmentation } from "./measurements.js";

/**
 * Return whether `mask` contains the SUVmax (without a PET, the centroid) or most of `finding`, as after a join.
 * @type {(finding: Finding, mask: Mask, grid: Grid | undefined) => boolean}
 */
export function isWithinMask(finding, mask, grid) {
  const lesion = getMeasurements(finding.mask);
  const point = lesion?.suv_max_mm ?? lesion?.centroid_mm;
  return (
    Boolean(point && grid && containsVoxel(mask, grid, grid.findVoxel(point))) ||
    countVoxels(intersectMasks(finding.mask, mask)) > countVoxels(finding.mask) / 2
  );
}

/**
 * Return the masks for redrawing `finding`. Consecutive redraws start from the same `baseMask`, so that each depends
 * only on its rule. Each of `parts`, one for each joined lesion, is segmented separately outside `excluded`.
 * @type {(draft: Draft, finding: Finding, grid: Grid) => { baseMask: Mask, parts: Mask[], excluded: Mask[] }}
 */
export function planRedraw(draft, finding, grid) {
  const baseMask = getSegmentation(finding.mask)?.baseMask ?? finding.mask;
  const others = draft.findings.filter(({ uid }) => uid !== finding.uid);
  const joined = others.filter((other) => !other.isAccepted && isWithinMask(other, baseMask, grid));
  const joinedParts = joined.map(({ mask }) => intersectMasks(mask, baseMask));
  const excluded = others
    .filter((other) => !joined.includes(other))
    .map(({ mask, isAccepted }) => (isAccepted ? mask : subtractMasks(mask, baseMask)));
  return {
    baseMask,
    parts: [joinedParts.reduce(subtractMasks, baseMask), ...joinedParts].filter(({ size }) => size),
    excluded: excluded.filter(({ size }) => size),
  };
}
