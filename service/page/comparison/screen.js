// The comparison screen: two studies side by side, and the panel for a pair or for a timeline.

/** @import { Scene } from "../viewer/viewer-state.js" */
/** @import { ComparedStudy, ComparisonSession } from "./session.js" */
import { getComparisonRoute, getJobRoute } from "../routes.js";
import { renderCheckbox } from "../controls.js";
import { html, repeat } from "../html.js";
import { listJobIdsWithUnsavedWork } from "../review/unsaved-work.js";
import { updateState } from "../state.js";
import { createReferenceRegions } from "../viewer/regions.js";
import { renderDisplayControls, renderViews } from "../viewer/viewer.js";
import { nameFoci } from "../viewer/viewer-state.js";
import { formatJobOptions, formatSignature, formatStudyDate, getStudyName, joinNonEmpty } from "../formatting.js";
import { renderPairPanel } from "./pair-panel.js";
import {
  centreLinkedViews,
  getComparedColour,
  getComparedNumber,
  loadComparison,
  loadStudyImages,
  moveLinkedCursors,
} from "./session.js";
import { renderTimelinePanel } from "./timeline-panel.js";

/** @param {ComparisonSession} session */
export function renderComparisonScreen(session) {
  const { allStudies, studies, display, comparison, timeline } = session;
  const [baseline, followUp] = studies.map(({ job }) => job);
  return html`
    <div class="review comparison">
      <section class="viewer" aria-label="Images">
        <div class="studies">
          ${repeat(
            studies,
            (study) => study,
            (study) => renderStudy(session, study),
          )}
        </div>
        ${renderDisplayControls(
          display,
          studies.map(({ viewer }) => viewer),
        )}
      </section>
      <aside>
        <div class="panel">
          <h1>${[...new Set(allStudies.map(({ job }) => getStudyName(job)))].join(" and ")}</h1>
          <p class="actions">
            ${renderCheckbox("Link the cursors", session.isLinked, (isLinked) => updateState(session, { isLinked }))}
            <a ?hidden=${allStudies.length > 2} href=${getComparisonRoute(followUp.id, baseline.id)}>Swap the two</a>
          </p>
          ${timeline ? renderTimelinePanel(session, timeline) : comparison ? renderPairPanel(session, comparison) : renderPendingComparison(session)}
        </div>
      </aside>
    </div>
  `;
}

/** @type {(session: ComparisonSession, study: ComparedStudy) => unknown} */
function renderStudy(session, study) {
  const { job, result } = study;
  const role = study === session.studies[1] ? "Follow-up" : study === session.allStudies[0] ? "Baseline" : "Nadir";
  const reviewStatus = listJobIdsWithUnsavedWork().includes(job.id)
    ? "Without your unsigned changes"
    : formatSignature(job.revisions[result.revision - 1]);
  return html`
    <section class="study" aria-label=${role}>
      <p class="study-name">
        <a href=${getJobRoute(job.id)}>${joinNonEmpty([role, formatStudyDate(job)], ", ")}</a>
        <span class="muted">${joinNonEmpty([formatJobOptions(job), reviewStatus])}</span>
      </p>
      ${renderViews(buildScene(session, study), () => loadStudyImages(session, study))}
    </section>
  `;
}

/** @type {(session: ComparisonSession, study: ComparedStudy) => Omit<Scene, "images">} */
const buildScene = (session, study) => ({
  viewer: study.viewer,
  display: session.display,
  maskOverlays: study.result.lesions.map(({ id, centroid_mm }, index) => ({
    mask: study.masks[index],
    colour: getComparedColour(session, study, id),
    label: String(getComparedNumber(session, study, id)),
    style: "",
    anchor: centroid_mm,
  })),
  regions: createReferenceRegions(
    study.result.reference.liver?.centre_mm,
    study.result.reference.blood_pool?.centre_mm,
  ),
  foci: nameFoci(study.result.other_uptake).filter(({ physiological }) => !physiological),
  lines: [],
  brushRadius: 0,
  tool: {
    press: (point, plane) => (plane ? moveLinkedCursors : centreLinkedViews)(session, study, point),
    move: (point, _, isPressed) => isPressed && moveLinkedCursors(session, study, point),
  },
  moveCursorTo: (point) => moveLinkedCursors(session, study, point),
});

/** @param {ComparisonSession} session */
function renderPendingComparison(session) {
  const { error } = session;
  if (!error) return html`<p class="muted">Aligning the studies…</p>`;
  const allowsDifferentPatients = error.code === "different_patients";
  return html`
    <p class="warning" role="alert">${error.detail}</p>
    <button @click=${() => loadComparison(session, { allowsDifferentPatients })}>
      ${allowsDifferentPatients ? "Compare them anyway" : "Try again"}
    </button>
  `;
}
