// Opens the screen for the current route, and aborts the previous screen's requests and listeners.

/** @import { Caller } from "./api/schemas.js" */
import { parseRoute } from "./routes.js";
import { ApiError, apiKeyStore, fetchJson } from "./api/http.js";
import { retryTransientErrors } from "./api/retry.js";
import { openComparison } from "./comparison/session.js";
import { pollJob } from "./job/polling.js";
import { deleteUnsavedWork, listJobIdsWithUnsavedWork } from "./review/unsaved-work.js";
import { focusAfterRender, state, updateState } from "./state.js";
import { formatError, joinNonEmpty } from "./formatting.js";
import { claimUserData } from "./user-data.js";
import { openWorklist } from "./worklist/session.js";

let screenController = new AbortController();

export async function openCurrentRoute() {
  screenController.abort();
  const { signal } = (screenController = new AbortController());
  updateState(state, { screen: { kind: "loading" }, toast: null });
  try {
    if (!state.caller) await retryTransientErrors(() => fetchCaller(signal), signal);
    if (state.caller) claimUserData(state.caller.name);
    const { id, followUpIds, revision, query } = parseRoute(location.hash);
    if (!state.caller) promptForApiKey("");
    else if (followUpIds.length) await openComparison([id, ...followUpIds], signal);
    else if (id) await pollJob(id, revision, signal);
    else await openWorklist(query, signal);
  } catch (error) {
    if (!signal.aborted) showErrorScreen(error);
  }
}

/** @param {string} errorMessage */
export function promptForApiKey(errorMessage) {
  screenController.abort();
  apiKeyStore.set("");
  updateState(state, { screen: { kind: "key", errorMessage }, caller: null });
  focusAfterRender(".sign-in-link, input[name=key]");
}

/** @param {AbortSignal} signal */
async function fetchCaller(signal) {
  /** @type {{ key_required: boolean, has_single_sign_on: boolean }} */
  const health = await fetchJson("/healthz", { signal });
  updateState(state, { hasSingleSignOn: health.has_single_sign_on });
  if (apiKeyStore.get() || !health.key_required || health.has_single_sign_on)
    updateState(state, { caller: /** @type {Caller} */ (await fetchJson("/v1/caller", { signal })) });
}

/** @param {unknown} error */
function showErrorScreen(error) {
  screenController.abort();
  const { id, followUpIds } = parseRoute(location.hash);
  const isNotFound = error instanceof ApiError && error.code === "job_not_found";
  const discardsUnsavedWork = isNotFound && !followUpIds.length && listJobIdsWithUnsavedWork().includes(id);
  if (discardsUnsavedWork) deleteUnsavedWork(id);
  const detail = joinNonEmpty(
    [formatError(error), discardsUnsavedWork && "Your unsigned changes to it are gone with it."],
    " ",
  );
  updateState(state, {
    screen: { kind: "error", title: isNotFound ? "This job is not here" : "This cannot be shown", detail },
  });
}
