// Application state. It is modified only through updateState(), which schedules a render.

/** @import { Caller, Job } from "./api/schemas.js" */
/** @import { ComparisonSession } from "./comparison/session.js" */
/** @import { JobScreen } from "./job/polling.js" */
/** @import { Review } from "./review/session.js" */
/** @import { Worklist } from "./worklist/session.js" */
/** @import { Upload } from "./worklist/uploads.js" */

/**
 * Actions receive their own screen object, so a response that arrives after navigation cannot modify the new screen.
 * @typedef {Worklist | JobScreen | Review | ComparisonSession
 *   | { kind: "loading" }
 *   | { kind: "key", errorMessage: string }
 *   | { kind: "error", title: string, detail: string }} Screen
 *
 * @typedef {object} State
 * @property {Screen} screen
 * @property {Caller | null} caller
 * @property {boolean} hasSingleSignOn
 * @property {boolean} isOffline
 * @property {{ text: string, isError: boolean } | null} toast Shown until it is dismissed or the screen changes.
 * @property {readonly Upload[]} uploads
 * @property {ReadonlyMap<string, Job>} selectedJobs The jobs selected in the worklist, by ID.
 * @property {string} worklistQuery The query string of the most recently shown worklist.
 */

/** @type {Readonly<State>} */
export const state = {
  screen: { kind: "loading" },
  caller: null,
  hasSingleSignOn: false,
  isOffline: false,
  toast: null,
  uploads: [],
  selectedJobs: new Map(),
  worklistQuery: "",
};

/** @type {(permission: Caller["permissions"][number]) => boolean} */
export const hasPermission = (permission) => state.caller?.permissions.includes(permission) ?? false;

let renderPage = () => {};
let isRenderScheduled = false;

/** @param {() => void} renderer */
export function setRenderer(renderer) {
  renderPage = renderer;
  renderPage();
}

/**
 * Assign `changes` to `target`, which is the state or an object in it. Renders are batched in one microtask.
 * @template {object} Target
 * @param {Target} target
 * @param {Partial<Target>} changes
 */
export function updateState(target, changes = {}) {
  Object.assign(target, changes);
  if (isRenderScheduled) return;
  isRenderScheduled = true;
  queueMicrotask(() => {
    isRenderScheduled = false;
    renderPage();
  });
}

/**
 * Focus the first element that matches `selector`, after the scheduled render.
 * @param {string} selector
 */
export function focusAfterRender(selector) {
  queueMicrotask(() => /** @type {HTMLElement | null} */ (document.querySelector(selector))?.focus());
}

/** @type {(text: string) => void} */
export const showInfoToast = (text) => updateState(state, { toast: { text, isError: false } });

/** @type {(text: string) => void} */
export const showErrorToast = (text) => updateState(state, { toast: { text, isError: true } });
