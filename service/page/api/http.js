// HTTP client for the public API. Requests carry the API key from session storage, or the session cookie.

import { state, updateState } from "../state.js";

/**
 * @typedef {Record<string, string | number | boolean | null | undefined | string[]>} Query Empty values are omitted.
 * @typedef {{ method?: string, query?: Query, json?: unknown, headers?: Record<string, string>, signal?: AbortSignal }} RequestOptions
 */

// Longer than the 60 s for which the service holds a request while it generates an artifact.
const REQUEST_TIMEOUT_MS = 75_000;
const NO_RESPONSE_MESSAGE = "The service does not answer.";

export class ApiError extends Error {
  /**
   * @param {number} status The HTTP status, or 0 if there was no response.
   * @param {{ code?: string, detail?: string } | null} problem
   */
  constructor(status, problem = null) {
    super(problem?.detail ?? (status ? `The service answered ${status}.` : NO_RESPONSE_MESSAGE));
    this.status = status;
    this.code = problem?.code;
  }

  /** Whether a retry of the same request may succeed. */
  get isTransient() {
    return [0, 429, 502, 503, 504].includes(this.status);
  }
}

/** Return whether `text` has only visible ASCII characters, and so is valid in an HTTP header. */
export const isValidApiKey = (/** @type {string} */ text) => /^[!-~]+$/.test(text);

export const apiKeyStore = {
  get: () => [sessionStorage.getItem("key") ?? ""].find(isValidApiKey),
  set: (/** @type {string} */ value) => sessionStorage.setItem("key", value),
};

/** @returns {Record<string, string>} */
function getAuthorizationHeader() {
  if (apiKeyStore.get()) return { Authorization: `Bearer ${apiKeyStore.get()}` };
  // All tabs share the session cookie. If another user has signed in since, this tab must not act in their name.
  return state.caller ? { "MCIF-Expected-User": encodeURIComponent(state.caller.name) } : {};
}

/** @type {(query: Query) => string} */
export function buildQueryString(query) {
  const pairs = Object.entries(query).flatMap(([name, value]) => [value ?? ""].flat().map((item) => [name, `${item}`]));
  return `${new URLSearchParams(pairs.filter(([, value]) => value))}`;
}

/** @type {(status: number, problem?: { code?: string } | null) => ApiError} */
function handleRequestFailure(status, problem) {
  const error = new ApiError(status, problem);
  if (status === 401) dispatchEvent(new Event("unauthorized"));
  // A response without a problem document comes from a proxy, so the service itself is unreachable.
  updateState(state, { isOffline: error.isTransient && !error.code });
  return error;
}

/** @type {(path: string, options?: RequestOptions) => Promise<Response>} */
export async function sendRequest(path, { method, query = {}, json, headers, signal } = {}) {
  const timeoutController = new AbortController();
  const timer = setTimeout(() => timeoutController.abort(), REQUEST_TIMEOUT_MS);
  const response = await fetch([path, buildQueryString(query)].filter(Boolean).join("?"), {
    method,
    headers: { ...getAuthorizationHeader(), ...(json ? { "Content-Type": "application/json" } : {}), ...headers },
    body: JSON.stringify(json),
    signal: AbortSignal.any([timeoutController.signal, ...(signal ? [signal] : [])]),
  }).catch(() => null);
  clearTimeout(timer);
  signal?.throwIfAborted();
  if (!response?.ok) throw handleRequestFailure(response?.status ?? 0, await response?.json().catch(() => null));
  if (state.isOffline) updateState(state, { isOffline: false });
  return response;
}

/**
 * Await `bodyPromise`, and convert a failure to read the body into an ApiError with status 0.
 * @type {<T>(bodyPromise: Promise<T>, signal?: AbortSignal) => Promise<T>}
 */
export const awaitBody = (bodyPromise, signal) =>
  bodyPromise.catch(() => {
    signal?.throwIfAborted();
    throw handleRequestFailure(0);
  });

/** @type {<T>(path: string, options?: RequestOptions) => Promise<T>} */
export const fetchJson = async (path, options) => awaitBody((await sendRequest(path, options)).json(), options?.signal);

/** @type {<T>(path: string, options?: RequestOptions) => Promise<T>} */
export const postJson = (path, options) => fetchJson(path, { method: "POST", ...options });

/**
 * POST `files` with XMLHttpRequest, because fetch does not report upload progress.
 * @type {<T>(path: string, files: Blob[], options: RequestOptions, onProgress: (fraction: number) => void) => Promise<T>}
 */
export function uploadFiles(path, files, { query = {}, headers, signal }, onProgress) {
  const form = new FormData();
  for (const file of files) form.append("files", file);
  const xhr = new XMLHttpRequest();
  xhr.responseType = "json";
  xhr.open("POST", `${path}?${buildQueryString(query)}`);
  for (const [name, value] of Object.entries({ ...getAuthorizationHeader(), ...headers }))
    xhr.setRequestHeader(name, value);
  xhr.upload.onprogress = ({ loaded, total }) => onProgress(loaded / total);
  signal?.addEventListener("abort", () => xhr.abort());
  return new Promise((resolve, reject) => {
    xhr.onload = () =>
      xhr.status === 202 ? resolve(xhr.response) : reject(handleRequestFailure(xhr.status, xhr.response));
    xhr.onerror = xhr.onabort = () => reject(new Error("The upload was interrupted."));
    xhr.send(form);
  });
}

/**
 * Download `path` under its Content-Disposition filename. A plain link cannot send the Authorization header.
 * @type {(path: string, query?: Query) => Promise<void>}
 */
export async function downloadFile(path, query) {
  const response = await sendRequest(path, { query });
  const disposition = response.headers.get("Content-Disposition") ?? "";
  const [, encodedName] =
    disposition.match(/filename\*=UTF-8''([^;]*)/) ?? disposition.match(/filename="([^"]*)"/) ?? [];
  const name = decodeURIComponent(encodedName ?? "");
  const href = URL.createObjectURL(await awaitBody(response.blob()));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
