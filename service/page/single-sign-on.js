// Leaves the page for the OpenID Connect provider, and resumes at the same route on return.

const ROUTE_STORAGE_KEY = "route before sign-in";

/** @type {Record<string, string>} */
const LOGIN_ERROR_MESSAGES = {
  forbidden_role: "Your account has no role in MCIF. Ask its operator to add you to one of its groups.",
  provider_unavailable: "The sign-in service does not answer. Try again shortly.",
};

export function storeRouteForSignIn() {
  sessionStorage.setItem(ROUTE_STORAGE_KEY, location.hash);
}

/** Restore the route from before the sign-in. Return the message for a failed sign-in, or an empty string. */
export function resumeAfterSignIn() {
  const errorCode = new URLSearchParams(location.search).get("login_error");
  const route = location.hash || sessionStorage.getItem(ROUTE_STORAGE_KEY) || "";
  sessionStorage.removeItem(ROUTE_STORAGE_KEY);
  history.replaceState(history.state, "", location.pathname + route);
  if (errorCode === null) return "";
  return Object.hasOwn(LOGIN_ERROR_MESSAGES, errorCode) ? LOGIN_ERROR_MESSAGES[errorCode] : "The sign-in failed.";
}
