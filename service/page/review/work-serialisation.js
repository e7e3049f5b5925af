// Serialises unsaved work. The steps of an undo history share most masks and slices, so each is written once.

/** @import { Mask, Runs } from "../imaging/mask.js" */
import { createHistory } from "./history.js";
import { getSegmentation, setSegmentation } from "./measurements.js";

/** @type {WeakMap<Runs, string>} */
const textByRuns = new WeakMap();

/**
 * Serialise `work`, in which every Map is a mask, together with the masks' segmentation records.
 * @type {(work: unknown) => string}
 */
export function serialiseWork(work) {
  /** @type {Map<Mask, number>} */
  const maskIndices = new Map();
  /** @type {Map<string, number>} */
  const sliceIndices = new Map();
  /** @type {(value: unknown) => string} */
  const stringify = (value) =>
    JSON.stringify(value, (_, item) => (item instanceof Map ? { maskIndex: intern(maskIndices, item) } : item));
  const workJson = stringify(work);
  // The iterator also visits the base masks that `stringify` appends.
  const masks = Array.from(maskIndices.keys(), (mask) => ({
    slices: [...mask].map(([slice, runs]) => [slice, intern(sliceIndices, formatRuns(runs))]),
    segmentation: stringify(getSegmentation(mask) ?? null),
  }));
  return JSON.stringify({ workJson, masks, slices: [...sliceIndices.keys()] });
}

/** @type {(json: string) => any} */
export function deserialiseWork(json) {
  /** @type {{ workJson: string, masks: { slices: number[][], segmentation: string }[], slices: string[] }} */
  const { workJson, masks: records, slices } = JSON.parse(json);
  if (!workJson) return migrateDraftOnlyWork(json);
  const runs = slices.map((text) => text.split(",").map(Number));
  const masks = records.map((record) => new Map(record.slices.map(([slice, index]) => [slice, runs[index]])));
  /** @type {(text: string) => any} */
  const parse = (text) => JSON.parse(text, (_, item) => masks[item?.maskIndex] ?? item);
  for (const [index, record] of records.entries()) setSegmentation(masks[index], parse(record.segmentation));
  return parse(workJson);
}

/**
 * Convert the work that a tab stored before the service was upgraded from release 0.2. It has no undo history.
 * @param {string} json
 */
function migrateDraftOnlyWork(json) {
  const { draft, ...work } = JSON.parse(json, (name, value) => (name === "mask" ? new Map(value) : value));
  const findings = draft.findings.map((/** @type {object} */ finding) => ({ ...finding, petOffset: null }));
  return { ...work, history: createHistory({ ...draft, findings, focusLabels: {} }), pendingSegmentations: [] };
}

/** @type {<T>(indices: Map<T, number>, item: T) => number} */
function intern(indices, item) {
  const index = indices.get(item) ?? indices.size;
  indices.set(item, index);
  return index;
}

/** @param {Runs} runs */
function formatRuns(runs) {
  const text = textByRuns.get(runs) ?? runs.join();
  textByRuns.set(runs, text);
  return text;
}
