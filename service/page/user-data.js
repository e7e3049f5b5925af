// Keeps one user's drafts, uploads, search, selection and browser history from the next user of the same tab.

import { deleteUnsavedWork, listJobIdsWithUnsavedWork } from "./review/unsaved-work.js";
import { state, updateState } from "./state.js";
import { dismissUpload } from "./worklist/uploads.js";

const OWNER_STORAGE_KEY = "owner";

/** Delete the current user's data, and reset the route to the unfiltered worklist. */
export function clearUserData() {
  listJobIdsWithUnsavedWork().forEach(deleteUnsavedWork);
  state.uploads.forEach(dismissUpload);
  for (const name of Object.keys(sessionStorage).filter((name) => name.startsWith("send to ")))
    sessionStorage.removeItem(name);
  updateState(state, { worklistQuery: "", selectedJobs: new Map(), toast: null });
  history.replaceState(null, "", "#");
}

/**
 * Make `callerName` the owner of this tab's data and of the current history entry. Discard those of another owner.
 * @param {string} callerName
 */
export function claimUserData(callerName) {
  const previousOwner = sessionStorage.getItem(OWNER_STORAGE_KEY) ?? callerName;
  if (previousOwner !== callerName) clearUserData();
  try {
    sessionStorage.setItem(OWNER_STORAGE_KEY, callerName);
  } catch {
    // The storage is full, so it cannot receive a draft either.
  }
  const isOwnEntry = (history.state?.owner ?? callerName) === callerName;
  history.replaceState({ owner: callerName }, "", isOwnEntry ? location.href : "#");
}
