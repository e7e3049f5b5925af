// URL hash routes. A route holds all parameters of its screen, so that Back, reload and shared links work.

import { state } from "./state.js";

export const getWorklistRoute = () => (state.worklistQuery ? `#?${state.worklistQuery}` : "#");

/**
 * Return the route of a job. If `revision` is omitted, the screen tracks the latest revision.
 * @type {(id: string, revision?: number) => string}
 */
export const getJobRoute = (id, revision) => (revision ? `#${id}/${revision}` : `#${id}`);

/**
 * Return the route that compares the jobs `ids`, starting with the baseline.
 * @type {(...ids: string[]) => string}
 */
export const getComparisonRoute = (...ids) => `#${ids.join("/")}`;

/** @param {string} hash */
export function parseRoute(hash) {
  const [, id, followUps, revision] = hash.match(/^#([0-9a-f]{32})(?:((?:\/[0-9a-f]{32})+)|\/([1-9]\d*))?$/) ?? [];
  return {
    id,
    followUpIds: followUps?.split("/").slice(1) ?? [],
    revision: Number(revision) || null,
    query: new URLSearchParams(hash.replace(/^#\??/, "")),
  };
}
