// Caches the service's measurements. The key is the immutable mask object, so measurements cannot become stale, and
// undo restores them with the mask.

/** @import { AnalysisWarning, Job, Lesion, OutlineView, ReferenceRegion } from "../api/schemas.js" */
/** @import { Grid } from "../imaging/grid.js" */
/** @import { Mask } from "../imaging/mask.js" */
/** @import { Point } from "../imaging/vectors.js" */
/** @import { Draft, Finding } from "./draft.js" */
import { postJson } from "../api/http.js";
import { retryTransientErrors } from "../api/retry.js";
import { formatError } from "../formatting.js";
import { createMaskFromVoxels } from "../imaging/mask.js";
import { decodeMask, encodeMask } from "../imaging/rle.js";
import { state, updateState } from "../state.js";
import { getFinding, haveSameGeometry } from "./draft.js";

/**
 * @typedef {object} Segmentation
 * @property {AnalysisWarning[]} warnings Such as leakage into adjacent tissue.
 * @property {Mask} [baseMask] The lesion's mask before this redraw and the consecutive ones that preceded it.
 */

/** @type {WeakMap<Mask, Lesion>} */
const measurementsByMask = new WeakMap();
/** @type {WeakMap<Lesion, Mask>} */
const petMasksByLesion = new WeakMap();
/** @type {WeakMap<Mask, Segmentation | null>} */
const segmentationsByMask = new WeakMap();
/** @type {WeakMap<Point, ReferenceRegion>} */
const liverRegionsByCentre = new WeakMap();
/** @type {WeakSet<Mask | Point>} */
const pendingKeys = new WeakSet();
/** @type {WeakMap<Mask | Point, string>} */
const errorMessagesByKey = new WeakMap();

export const getMeasurements = (/** @type {Mask} */ mask) => measurementsByMask.get(mask);

/** @param {Lesion} lesion */
export function getMetabolicMask(lesion) {
  if (!petMasksByLesion.has(lesion)) petMasksByLesion.set(lesion, decodeMask(lesion.pet_slices));
  return petMasksByLesion.get(lesion);
}

export const getLiverMeasurements = (/** @type {Point} */ centre) => liverRegionsByCentre.get(centre);

/** Return the error message of the last failed measurement of a mask or a liver position. */
export const getMeasurementError = (/** @type {Mask | Point} */ key) => errorMessagesByKey.get(key);

/** Return how `mask` was segmented, or nothing if the model or a manual edit produced it. */
export const getSegmentation = (/** @type {Mask} */ mask) => segmentationsByMask.get(mask);

/** @type {(mask: Mask, segmentation: Segmentation | null) => void} */
export const setSegmentation = (mask, segmentation) => void segmentationsByMask.set(mask, segmentation);

/**
 * Return a copy of `mask` that has its segmentation record, but no cached measurements.
 * @param {Mask} mask
 */
export function copyUnmeasuredMask(mask) {
  const copy = new Map(mask);
  setSegmentation(copy, getSegmentation(mask) ?? null);
  return copy;
}

/** @param {Lesion} lesion */
export function decodeAndCacheLesion(lesion) {
  const mask = decodeMask(lesion.slices);
  measurementsByMask.set(mask, lesion);
  return mask;
}

/**
 * Cache the measurements of `savedDraft` for the unchanged findings of `draft`. Signing keeps the PET offset of an unchanged
 * mask, whereas a preview derives a new one.
 * @type {(draft: Draft, savedDraft: Draft) => void}
 */
export function reuseSavedMeasurements(draft, savedDraft) {
  for (const finding of draft.findings) {
    const savedFinding = getFinding(savedDraft, finding.uid);
    const lesion = savedFinding && getMeasurements(savedFinding.mask);
    if (lesion && lesion !== getMeasurements(finding.mask) && haveSameGeometry(savedFinding, finding))
      measurementsByMask.set(finding.mask, lesion);
  }
}

/** @type {(job: Job, json: object, signal: AbortSignal) => Promise<OutlineView>} */
export const fetchSegmentation = (job, json, signal) => postJson(`${job.links.self}/outlines`, { json, signal });

/** @type {(job: Job, finding: Finding, grid: Grid, signal: AbortSignal) => Promise<void>} */
export const measureMask = (job, { mask, rule, petOffset }, grid, signal) =>
  measureOnce(measurementsByMask, mask, signal, async () => {
    const json = { slices: encodeMask(mask, grid), slices_rule: rule, pet_offset_mm: petOffset };
    return (await fetchSegmentation(job, json, signal)).lesion;
  });

/**
 * Measure a one-voxel mask. This makes the service load the scan, which reduces the latency of the first segmentation.
 * @type {(job: Job, grid: Grid, signal: AbortSignal) => Promise<unknown>}
 */
export const warmUpScanCache = (job, grid, signal) =>
  fetchSegmentation(
    job,
    { slices: encodeMask(createMaskFromVoxels([grid.findVoxel(grid.centre)], grid), grid) },
    signal,
  );

/** @type {(job: Job, centre: Point, signal: AbortSignal) => Promise<void>} */
export const measureLiver = (job, centre, signal) =>
  measureOnce(liverRegionsByCentre, centre, signal, () =>
    postJson(`${job.links.self}/references`, { json: { liver_mm: centre }, signal }),
  );

/** @type {<K extends Mask | Point, V>(cache: WeakMap<K, V>, key: K, signal: AbortSignal, fetchValue: () => Promise<V>) => Promise<void>} */
async function measureOnce(cache, key, signal, fetchValue) {
  if (cache.has(key) || pendingKeys.has(key)) return;
  pendingKeys.add(key);
  errorMessagesByKey.delete(key);
  updateState(state);
  try {
    cache.set(key, await retryTransientErrors(fetchValue, signal));
  } catch (error) {
    errorMessagesByKey.set(key, formatError(error));
  }
  pendingKeys.delete(key);
  updateState(state);
}
