// Retry and polling loops, so that a transient request failure does not block a screen.

import { state, updateState } from "../state.js";
import { formatApiMessage } from "../formatting.js";
import { ApiError } from "./http.js";

const RETRY_DELAY_MS = 1500;

/** @type {(milliseconds: number) => Promise<void>} */
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/**
 * Retry `operation` until it succeeds, throws a non-transient error, or `signal` aborts. While retrying, show the
 * service's error message in a toast.
 * @type {<T>(operation: () => Promise<T>, signal: AbortSignal) => Promise<T>}
 */
export async function retryTransientErrors(operation, signal) {
  let toast = null;
  try {
    for (; ; await sleep(RETRY_DELAY_MS)) {
      signal.throwIfAborted();
      try {
        return await operation();
      } catch (error) {
        if (!(error instanceof ApiError && error.isTransient)) throw error;
        if (error.code)
          updateState(state, { toast: (toast = { text: formatApiMessage(error.message), isError: true }) });
      }
    }
  } finally {
    if (toast && state.toast === toast) updateState(state, { toast: null });
  }
}

/**
 * Run `operation` immediately and then after each `intervalMs`, until it returns true or `signal` aborts.
 * @type {(operation: () => Promise<boolean | void>, intervalMs: number, signal: AbortSignal) => Promise<void>}
 */
export async function poll(operation, intervalMs, signal) {
  while (!(await retryTransientErrors(operation, signal))) await sleep(intervalMs);
}
