// Stores unsigned work in session storage, so that it persists across reloads and navigation.

/** @import { Draft } from "./draft.js" */
/** @import { History } from "./history.js" */
/** @import { SegmentationRequest } from "./segmentation.js" */
import { showErrorToast } from "../state.js";
import { deserialiseWork, serialiseWork } from "./work-serialisation.js";

/**
 * @typedef {object} UnsavedWork
 * @property {number} basedOn
 * @property {History<Draft>} history
 * @property {string} comment
 * @property {[uid: string, request: SegmentationRequest][]} pendingSegmentations
 */

const STORAGE_KEY_PREFIX = "unsaved ";

/** @type {Map<string, UnsavedWork>} Work that exceeded the storage quota, by job ID. It is lost on reload. */
const memoryFallback = new Map();

export const listJobIdsWithUnsavedWork = () => [
  ...memoryFallback.keys(),
  ...Object.keys(sessionStorage).flatMap((name) =>
    name.startsWith(STORAGE_KEY_PREFIX) ? name.slice(STORAGE_KEY_PREFIX.length) : [],
  ),
];

/**
 * Store `work`. If it exceeds the storage quota, omit the undo and redo steps that are furthest from the present.
 * @type {(jobId: string, work: UnsavedWork) => void}
 */
export function storeUnsavedWork(jobId, work) {
  const { past, present, future } = work.history;
  deleteUnsavedWork(jobId);
  for (let stepCount = Math.max(past.length, future.length, 1); stepCount; stepCount >>= 1) {
    const history = { past: past.slice(-stepCount), present, future: future.slice(0, stepCount), gestureId: null };
    try {
      return sessionStorage.setItem(STORAGE_KEY_PREFIX + jobId, serialiseWork({ ...work, history }));
    } catch (error) {
      if (!(error instanceof DOMException)) throw error;
    }
  }
  memoryFallback.set(jobId, work);
  showErrorToast("The browser's storage is full, so it cannot keep these changes. Sign before you reload.");
}

/** @type {(jobId: string) => UnsavedWork | null} */
export function loadUnsavedWork(jobId) {
  const json = sessionStorage.getItem(STORAGE_KEY_PREFIX + jobId);
  return memoryFallback.get(jobId) ?? (json ? deserialiseWork(json) : null);
}

/** @param {string} jobId */
export function deleteUnsavedWork(jobId) {
  memoryFallback.delete(jobId);
  sessionStorage.removeItem(STORAGE_KEY_PREFIX + jobId);
}
