// Loads the review of a job, and polls for newer revisions.

/** @import { Job } from "../api/schemas.js" */
/** @import { Review } from "./session.js" */
import { fetchJson } from "../api/http.js";
import { poll } from "../api/retry.js";
import { decodeMask } from "../imaging/rle.js";
import { fetchOtherStudies } from "../job/related-jobs.js";
import { registerShortcuts } from "../shortcuts.js";
import { focusAfterRender, showInfoToast, state, updateState } from "../state.js";
import { createDisplay, createViewer, loadImages } from "../viewer/viewer-state.js";
import { selectWindowForLesion } from "../viewer/windowing.js";
import { fetchNextUnreviewedJob } from "../worklist/session.js";
import { createHistory } from "./history.js";
import { getMeasurements, warmUpScanCache } from "./measurements.js";
import { rebaseOnLatestRevision } from "./rebasing.js";
import { resumeSegmentations } from "./segmentation.js";
import { createPriorSearch } from "./priors.js";
import { createReviewShortcuts } from "./shortcuts.js";
import { convertLesionToFinding, fetchResult, fetchRevision } from "./revisions.js";
import { hasDraftChanges, hasNewerRevision, measureDraft, setJob } from "./session.js";
import { loadUnsavedWork } from "./unsaved-work.js";

const REFRESH_INTERVAL_MS = 2000;

/**
 * Show the review of `job`, and refresh it until `signal` aborts.
 * @type {(job: Job, revision: number | null, signal: AbortSignal) => Promise<void>}
 */
export async function openReview(job, revision, signal) {
  const unsaved = loadUnsavedWork(job.id);
  const revisionNumber = revision ?? unsaved?.basedOn ?? job.revisions.length;
  const [firstResult, { destinations }, otherStudies, priorSearch] = await Promise.all([
    fetchResult(job, 1, signal),
    /** @type {Promise<{ destinations: string[] }>} */ (fetchJson("/v1/destinations", { signal })),
    fetchOtherStudies(job, signal),
    createPriorSearch(signal),
  ]);
  const { result: savedResult, draft: baseDraft } = await fetchRevision(job, revisionNumber, firstResult, signal);
  const restoredWork = revision ? null : unsaved;
  /** @type {Review} */
  const review = {
    kind: "review",
    signal,
    job,
    isPinned: revision !== null,
    firstResult,
    originalFindings: new Map(
      [...firstResult.lesions, ...firstResult.candidates].map(({ tracking_uid, score, slices }) => [
        tracking_uid,
        { score, mask: decodeMask(slices) },
      ]),
    ),
    revision: revisionNumber,
    savedResult,
    baseDraft,
    history: restoredWork?.history ?? createHistory(baseDraft),
    candidates: firstResult.candidates.map((lesion) => convertLesionToFinding(lesion, false)),
    showsCandidates: false,
    showsPhysiologicalFoci: false,
    selectedUid: baseDraft.findings[0]?.uid ?? null,
    tool: "navigate",
    rule: savedResult.study.pet_series_uid ? "41%" : "ct",
    brushMm: 10,
    stroke: null,
    line: null,
    rulers: [],
    pendingSegmentations: new Map(restoredWork?.pendingSegmentations),
    comment: restoredWork?.comment ?? "",
    destinations,
    selectedDestinations: new Set(destinations.filter((name) => sessionStorage.getItem(`send to ${name}`))),
    isSaving: false,
    wasSigningRefused: false,
    rebase: null,
    otherStudies,
    priorSearch,
    viewer: createViewer(savedResult.study.anatomy === "CT"),
    display: createDisplay(Boolean(savedResult.study.pet_series_uid)),
  };
  updateState(state, { screen: review });
  if (restoredWork) showInfoToast("Your unsigned changes to this study are back as you left them.");
  registerShortcuts(createReviewShortcuts(review), signal);
  loadReviewImages(review);
  await poll(() => refreshReview(review), REFRESH_INTERVAL_MS, signal);
}

/** @param {Review} review */
export async function loadReviewImages(review) {
  const lesion = review.baseDraft.findings[0] && getMeasurements(review.baseDraft.findings[0].mask);
  const handleOpen = () => {
    selectWindowForLesion(review.display, review.viewer, lesion);
    measureDraft(review);
    resumeSegmentations(review);
    if (document.activeElement === document.body) focusAfterRender("plane-view");
  };
  await loadImages(review.viewer, review.job, lesion?.suv_max_mm ?? lesion?.centroid_mm, handleOpen, review.signal);
  if (!review.viewer.images || review.isPinned) return;
  // Both calls only reduce later latency, so errors are ignored here. The actual request reports them.
  warmUpScanCache(review.job, review.viewer.images.ct.grid, review.signal).catch(() => {});
  if (!review.job.reviewed) prefetchNextStudy(review).catch(() => {});
}

/**
 * Trigger generation of the next study's images, so that "Sign and next" does not wait for a worker.
 * @param {Review} review
 */
async function prefetchNextStudy({ job, signal }) {
  const nextJob = await fetchNextUnreviewedJob(job);
  if (nextJob) await fetchJson(nextJob.links["grid.json"], { signal });
}

/** @param {Review} review */
async function refreshReview(review) {
  setJob(review, await fetchJson(review.job.links.self, { signal: review.signal }));
  if (!hasNewerRevision(review) || review.isPinned || review.isSaving || review.rebase) return;
  if (hasDraftChanges(review)) return;
  await rebaseOnLatestRevision(review);
  showInfoToast(`Someone else has saved revision ${review.job.revisions.length}, which is shown now.`);
}
