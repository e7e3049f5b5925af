// State of the comparison screen: two or more studies of one patient, of which two are shown with linked cursors.

/** @import { Query } from "../api/http.js" */
/** @import { Alignment, Comparison, Job, Result, Timeline } from "../api/schemas.js" */
/** @import { Mask } from "../imaging/mask.js" */
/** @import { Point } from "../imaging/vectors.js" */
/** @import { Display, Viewer } from "../viewer/viewer-state.js" */
import { ApiError, fetchJson } from "../api/http.js";
import { retryTransientErrors } from "../api/retry.js";
import { getLesionColour } from "../imaging/palettes.js";
import { decodeMask } from "../imaging/rle.js";
import { transformPoint } from "../imaging/vectors.js";
import { fetchResult } from "../review/revisions.js";
import { registerShortcuts } from "../shortcuts.js";
import { state, updateState } from "../state.js";
import { createDisplayShortcuts } from "../viewer/viewer.js";
import { centreViewsOn, createDisplay, createViewer, loadImages, moveCursor } from "../viewer/viewer-state.js";
import { formatError } from "../formatting.js";

/**
 * @typedef {object} ComparedStudy
 * @property {Job} job
 * @property {Result} result
 * @property {Mask[]} masks
 * @property {Alignment | null} alignment From the baseline to this study. Null for the baseline, and until it is known.
 * @property {Viewer} viewer Only the viewer of a displayed study has images.
 * @property {AbortController} imageController Aborted when the study is no longer displayed.
 *
 * @typedef {object} ComparisonSession
 * @property {"comparison"} kind
 * @property {AbortSignal} signal
 * @property {ComparedStudy[]} allStudies In the order of the route, and then in that of `timeline`.
 * @property {ComparedStudy[]} studies The two displayed ones: the baseline or the nadir, then a follow-up.
 * @property {Display} display
 * @property {Comparison | null} comparison Set for two studies.
 * @property {Timeline | null} timeline Set for more than two.
 * @property {{ detail: string, code?: string } | null} error
 * @property {boolean} allowsDifferentPatients
 * @property {boolean} isLinked
 */

/** @type {(ids: string[], signal: AbortSignal) => Promise<void>} */
export async function openComparison(ids, signal) {
  const allStudies = await Promise.all(
    ids.map((id) => retryTransientErrors(() => fetchComparedStudy(id, signal), signal)),
  );
  const display = createDisplay(allStudies.some(({ result }) => result.study.pet_series_uid));
  /** @type {ComparisonSession} */
  const session = {
    kind: "comparison",
    signal,
    allStudies,
    studies: [],
    display,
    comparison: null,
    timeline: null,
    error: null,
    allowsDifferentPatients: false,
    isLinked: true,
  };
  showStudies(session, 0, allStudies.length - 1);
  updateState(state, { screen: session });
  registerShortcuts(createDisplayShortcuts(display), signal);
  await loadComparison(session);
}

/**
 * Display two of `allStudies`, and release the images of the others.
 * @type {(session: ComparisonSession, referenceIndex: number, followUpIndex: number) => void}
 */
export function showStudies(session, referenceIndex, followUpIndex) {
  const [previous, studies] = [
    session.studies,
    [referenceIndex, followUpIndex].map((index) => session.allStudies[index]),
  ];
  for (const study of previous.filter((other) => !studies.includes(other))) {
    study.imageController.abort();
    updateState(study, { viewer: createViewer(study.viewer.isCt), imageController: new AbortController() });
  }
  updateState(session, { studies });
  for (const study of studies.filter((other) => !previous.includes(other))) loadStudyImages(session, study);
}

/** @type {(session: ComparisonSession, study: ComparedStudy) => Promise<void>} */
export function loadStudyImages(session, study) {
  const { viewer, job, result, imageController } = study;
  const signal = AbortSignal.any([session.signal, imageController.signal]);
  return loadImages(viewer, job, result.lesions[0]?.centroid_mm, () => linkCursors(session), signal);
}

/**
 * Link the cursors, once the alignment and both studies' key slices have loaded.
 * @param {ComparisonSession} session
 */
function linkCursors(session) {
  const { studies } = session;
  const study = studies.find(({ result }) => result.lesions.length) ?? studies[0];
  if (isAligned(session) && studies.every(({ viewer }) => viewer.images))
    centreLinkedViews(session, study, study.viewer.cursor);
}

/** @param {ComparisonSession} session */
const isAligned = ({ comparison, timeline }) => Boolean(comparison ?? timeline);

/**
 * Build a query for the displayed revisions, so that measurements and downloads match them even if a newer one is
 * signed.
 * @param {ComparisonSession} session
 */
export const buildComparisonQuery = ({ studies: [baseline, followUp], allowsDifferentPatients }) => ({
  baseline: baseline.job.id,
  baseline_revision: baseline.result.revision,
  follow_up: followUp.job.id,
  follow_up_revision: followUp.result.revision,
  allow_different_patients: allowsDifferentPatients,
});

/** @type {(session: ComparisonSession) => Query} */
export const buildTimelineQuery = ({ allStudies, allowsDifferentPatients }) => ({
  job: allStudies.map(({ job }) => job.id),
  revision: allStudies.map(({ result }) => String(result.revision)),
  allow_different_patients: allowsDifferentPatients,
});

/** @type {(session: ComparisonSession, changes?: Partial<ComparisonSession>) => Promise<void>} */
export async function loadComparison(session, changes = {}) {
  updateState(session, { ...changes, error: null });
  try {
    await retryTransientErrors(
      () => (session.allStudies.length > 2 ? loadTimeline : loadPair)(session),
      session.signal,
    );
    linkCursors(session);
  } catch (error) {
    updateState(session, {
      error: { detail: formatError(error), code: error instanceof ApiError ? error.code : undefined },
    });
  }
}

/** @param {ComparisonSession} session */
async function loadPair(session) {
  /** @type {Comparison} */
  const comparison = await fetchJson("/v1/comparisons", {
    query: buildComparisonQuery(session),
    signal: session.signal,
  });
  updateState(session.studies[1], { alignment: comparison.alignment });
  updateState(session, { comparison });
}

/** @param {ComparisonSession} session */
async function loadTimeline(session) {
  /** @type {Timeline} */
  const timeline = await fetchJson("/v1/timelines", { query: buildTimelineQuery(session), signal: session.signal });
  const allStudies = timeline.studies.map(({ input_index, alignment }) =>
    Object.assign(session.allStudies[input_index], { alignment }),
  );
  updateState(session, { timeline, allStudies });
  showStudies(session, 0, allStudies.length - 1);
}

/**
 * Move the cursor of `study` to `point`. If the cursors are linked, move the other study's cursor to the registered
 * point.
 * @type {(session: ComparisonSession, study: ComparedStudy, point: Point, move?: typeof moveCursor) => void}
 */
export function moveLinkedCursors(session, study, point, move = moveCursor) {
  move(study.viewer, point);
  if (!isAligned(session) || !session.isLinked) return;
  const { viewer, alignment } = session.studies[study === session.studies[0] ? 1 : 0];
  const baselinePoint = study.alignment ? transformPoint(study.alignment.follow_up_to_baseline, point) : point;
  move(viewer, alignment ? transformPoint(alignment.baseline_to_follow_up, baselinePoint) : baselinePoint);
}

/** @type {(session: ComparisonSession, study: ComparedStudy, point: Point) => void} */
export const centreLinkedViews = (session, study, point) => moveLinkedCursors(session, study, point, centreViewsOn);

/**
 * Return the number that lesion `id` of `study` has in the timeline, or `id` if there is no timeline.
 * @type {(session: ComparisonSession, study: ComparedStudy, id: number) => number}
 */
export const getComparedNumber = ({ allStudies, timeline }, study, id) =>
  timeline?.lesions.find(({ observations }) => observations[allStudies.indexOf(study)].lesion?.id === id)?.id ?? id;

/**
 * Return the colour of lesion `id` of `study`, as in the pictures: a paired lesion has its baseline colour.
 * @type {(session: ComparisonSession, study: ComparedStudy, id: number) => string}
 */
export function getComparedColour(session, study, id) {
  const { studies, comparison } = session;
  if (study === studies[0] || !comparison) return getLesionColour(getComparedNumber(session, study, id));
  const pair = comparison.pairs.find(({ follow_up }) => follow_up.id === id);
  const newIndex = comparison.new.findIndex((lesion) => lesion.id === id);
  return getLesionColour(pair?.baseline.id ?? studies[0].result.lesions.length + newIndex + 1);
}

/** @type {(id: string, signal: AbortSignal) => Promise<ComparedStudy>} */
async function fetchComparedStudy(id, signal) {
  /** @type {Job} */
  const job = await fetchJson(`/v1/jobs/${id}`, { signal });
  const result = await fetchResult(job, job.revisions.length || 1, signal);
  return {
    job,
    result,
    masks: result.lesions.map(({ slices }) => decodeMask(slices)),
    alignment: null,
    viewer: createViewer(result.study.anatomy === "CT"),
    imageController: new AbortController(),
  };
}
