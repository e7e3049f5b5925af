/** @import { Grid } from "../imaging/grid.js" */
/** @import { Mask } from "../imaging/mask.js" */
/** @import { Draft } from "./draft.js" */
import { findConnectedComponents } from "../imaging/components.js";
import { countVoxels, hasOverlap, mergeMasks, subtractMasks } from "../imaging/mask.js";
import { eraseStroke, getAcceptedFindings } from "./draft.js";

const MIN_FRAGMENT_ML = 0.05; // a smaller volume is displayed as 0.0 mL

/**
 * Erase a complete stroke from `draft`, with the fragments that it would leave: connected components of less than
 * MIN_FRAGMENT_ML and less than half of their lesion.
 * @type {(draft: Draft, stroke: Mask, grid: Grid) => Draft}
 */
export function eraseStrokeAndFragments(draft, stroke, grid) {
  const minVoxelCount = (1000 * MIN_FRAGMENT_ML) / grid.spacing.reduce((product, mm) => product * mm);
  const fragments = getAcceptedFindings(draft)
    .filter(({ mask }) => hasOverlap(mask, stroke))
    .flatMap(({ mask }) => {
      const maxFragmentCount = Math.min(minVoxelCount, countVoxels(mask) / 2);
      const components = findConnectedComponents(subtractMasks(mask, stroke), grid);
      return components.filter((component) => countVoxels(component) < maxFragmentCount);
    });
  return eraseStroke(draft, fragments.reduce(mergeMasks, stroke));
}
