// Undo and redo history for immutable values.

/**
 * @template T
 * @typedef {object} History
 * @property {readonly T[]} past
 * @property {T} present
 * @property {readonly T[]} future
 * @property {unknown} gestureId Identifies the gesture that produced `present`. Consecutive changes with the same ID are
 *   one undo step.
 */

/** @type {<T>(present: T) => History<T>} */
export const createHistory = (present) => ({ past: [], present, future: [], gestureId: null });

/** @type {<T>(history: History<T>, next: T, gestureId?: unknown) => History<T>} */
export function recordStep(history, next, gestureId = null) {
  if (next === history.present) return history;
  const isSameGesture = gestureId !== null && gestureId === history.gestureId;
  return {
    past: isSameGesture ? history.past : [...history.past, history.present],
    present: next,
    future: [],
    gestureId,
  };
}

/** @type {<T>(history: History<T>) => History<T>} */
export function undoStep(history) {
  const { past, present, future } = history;
  if (!past.length) return history;
  return { past: past.slice(0, -1), present: past[past.length - 1], future: [present, ...future], gestureId: null };
}

/** @type {<T>(history: History<T>) => History<T>} */
export function redoStep(history) {
  const { past, present, future } = history;
  if (!future.length) return history;
  return { past: [...past, present], present: future[0], future: future.slice(1), gestureId: null };
}
