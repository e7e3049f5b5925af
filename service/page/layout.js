// The layout around every screen, and the loading, error and API key screens.

/** @import { Screen, State } from "./state.js" */
import { getWorklistRoute } from "./routes.js";
import { apiKeyStore, isValidApiKey, sendRequest } from "./api/http.js";
import { renderComparisonScreen } from "./comparison/screen.js";
import { html } from "./html.js";
import { renderJobScreen } from "./job/screen.js";
import { renderReviewScreen } from "./review/screen.js";
import { listJobIdsWithUnsavedWork } from "./review/unsaved-work.js";
import { openCurrentRoute, promptForApiKey } from "./router.js";
import { storeRouteForSignIn } from "./single-sign-on.js";
import { state, updateState } from "./state.js";
import { formatCount, formatStudyTitle, joinNonEmpty } from "./formatting.js";
import { clearUserData } from "./user-data.js";
import { renderWorklistScreen } from "./worklist/screen.js";
import { renderUploadList } from "./worklist/upload-box.js";

/** @param {State} state */
export const renderLayout = ({ screen, caller, isOffline, toast, uploads }) => html`
  <header class="masthead">
    <a class="brand" href=${getWorklistRoute()}>MCIF</a>
    <span class="muted tagline">For research use only</span>
    <nav>
      <a href=${getWorklistRoute()}>Worklist</a>
      <a href="/docs">API</a>
      ${caller && (caller.login || apiKeyStore.get()) ? html`<button class="text-button" @click=${logOut}>Log out ${caller.display_name}</button>` : ""}
    </nav>
  </header>
  ${renderUploadList(uploads)}
  <main>${renderScreen(screen)}</main>
  <div class="toasts" role="alert">
    ${isOffline ? html`<p class="toast error">The service does not answer. Trying again…</p>` : ""}
    ${
      toast
        ? html`<p class="toast ${toast.isError ? "error" : ""}">
            <span>${toast.text}</span>
            <button class="text-button" @click=${() => updateState(state, { toast: null })}>Dismiss</button>
          </p>`
        : ""
    }
  </div>
`;

/** @param {Screen} screen */
export function getDocumentTitle(screen) {
  const subject = "job" in screen ? formatStudyTitle(screen.job) : screen.kind === "worklist" && "Worklist";
  return joinNonEmpty([
    screen.kind === "comparison" ? `${formatStudyTitle(screen.studies[1].job)} compared` : subject,
    "MCIF",
  ]);
}

/** @param {Screen} screen */
function renderScreen(screen) {
  switch (screen.kind) {
    case "loading":
      return html`<p class="muted centred">Loading…</p>`;
    case "key":
      return renderApiKeyForm(screen.errorMessage);
    case "error":
      return renderErrorScreen(screen);
    case "worklist":
      return renderWorklistScreen(screen);
    case "job":
      return renderJobScreen(screen);
    case "review":
      return renderReviewScreen(screen);
    case "comparison":
      return renderComparisonScreen(screen);
  }
}

/** @param {{ title: string, detail: string }} screen */
const renderErrorScreen = ({ title, detail }) => html`
  <section class="card narrow">
    <h1>${title}</h1>
    <p>${detail}</p>
    <p class="actions">
      <a class="button primary" href=${getWorklistRoute()}>Back to the worklist</a>
      <button @click=${openCurrentRoute}>Try again</button>
    </p>
  </section>
`;

const API_KEY_INTRODUCTION = html`
  <h1>This service needs a key</h1>
  <p class="muted">Its operator can make you one. Your reviews are signed with the key's name.</p>
`;

const SINGLE_SIGN_ON_INTRODUCTION = html`
  <h1>Use your organisation's account</h1>
  <p><a class="button primary sign-in-link" href="/auth/login" @click=${storeRouteForSignIn}>Sign in</a></p>
  <p class="muted">Or enter a key from this service's operator.</p>
`;

/** @param {string} errorMessage */
const renderApiKeyForm = (errorMessage) => html`
  <form class="card narrow" @submit=${submitApiKey}>
    ${state.hasSingleSignOn ? SINGLE_SIGN_ON_INTRODUCTION : API_KEY_INTRODUCTION}
    <p class="actions">
      <label>API key <input name="key" type="password" required autocomplete="off" /></label>
      <button class="primary">Continue</button>
    </p>
    <p class="danger" role="alert">${errorMessage}</p>
    <p class="muted">The key is kept until you close this tab.</p>
  </form>
`;

/** @param {SubmitEvent & { currentTarget: HTMLFormElement }} event */
function submitApiKey(event) {
  event.preventDefault();
  const enteredKey = String(new FormData(event.currentTarget).get("key")).trim();
  if (!isValidApiKey(enteredKey))
    return promptForApiKey("That is no key: it has a space, a curly quote or a letter outside A to Z.");
  apiKeyStore.set(enteredKey);
  openCurrentRoute();
}

/** End the session or clear the API key, and clear the user's data, so that the next user cannot see or sign it. */
async function logOut() {
  const unsavedJobIds = listJobIdsWithUnsavedWork();
  const pendingUploads = state.uploads.filter(({ jobId }) => !jobId);
  const discardedWork = joinNonEmpty(
    [
      unsavedJobIds.length && `your unsigned changes to ${formatCount(unsavedJobIds.length, "job")}`,
      pendingUploads.length && formatCount(pendingUploads.length, "unfinished upload"),
    ],
    " and ",
  );
  if (discardedWork && !confirm(`Discard ${discardedWork}?`)) return;
  if (state.caller?.login) await sendRequest("/auth/logout", { method: "POST" });
  clearUserData();
  promptForApiKey("");
}
