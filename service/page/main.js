// Entry point: starts rendering and routing, and registers the global event listeners.

import { apiKeyStore, fetchJson } from "./api/http.js";
import { poll } from "./api/retry.js";
import { getDocumentTitle, renderLayout } from "./layout.js";
import { render } from "./html.js";
import { listJobIdsWithUnsavedWork } from "./review/unsaved-work.js";
import { openCurrentRoute, promptForApiKey } from "./router.js";
import { resumeAfterSignIn } from "./single-sign-on.js";
import { hasPermission, setRenderer, showErrorToast, state } from "./state.js";
import { formatError } from "./formatting.js";
import { uploadDroppedItems } from "./worklist/uploads.js";

const HEALTH_CHECK_INTERVAL_MS = 2000;

setRenderer(() => {
  render(renderLayout(state), document.body);
  document.title = getDocumentTitle(state.screen);
});

addEventListener("hashchange", openCurrentRoute);
addEventListener("unauthorized", () => {
  const sessionMessage = state.caller?.login ? "Your session has ended. Any unsigned changes are kept for you." : "";
  if (state.screen.kind !== "key")
    promptForApiKey(apiKeyStore.get() ? "The service did not accept that key." : sessionMessage);
});
addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  if (event.reason?.name !== "AbortError") showErrorToast(formatError(event.reason));
});
addEventListener("beforeunload", (event) => {
  if (listJobIdsWithUnsavedWork().length || state.uploads.some(({ jobId }) => !jobId)) event.preventDefault();
});
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault();
  if (event.dataTransfer && hasPermission("submit")) uploadDroppedItems(event.dataTransfer);
});

// Any successful response clears `isOffline`, but some screens send no requests, so poll /healthz while offline.
poll(
  async () => void (state.isOffline && (await fetchJson("/healthz"))),
  HEALTH_CHECK_INTERVAL_MS,
  new AbortController().signal,
);

const signInErrorMessage = resumeAfterSignIn();
openCurrentRoute().then(() => signInErrorMessage && showErrorToast(signInErrorMessage));
