// The panel of a comparison of more than two studies.

/** @import { LesionObservation, Timeline, TrackedLesion } from "../api/schemas.js" */
/** @import { ComparisonSession } from "./session.js" */
import { renderButtonGroup } from "../controls.js";
import { formatNumber, formatPercentChange, formatQuantity, formatStudyDate, joinNonEmpty } from "../formatting.js";
import { html } from "../html.js";
import { getLesionColour } from "../imaging/palettes.js";
import { centreViewsOn } from "../viewer/viewer-state.js";
import { renderDownloads } from "./downloads.js";
import { renderPercistProposal } from "./percist-panel.js";
import { buildTimelineQuery, showStudies } from "./session.js";

/** @type {(session: ComparisonSession, timeline: Timeline) => unknown} */
export function renderTimelinePanel(session, timeline) {
  const [referenceIndex, followUpIndex] = session.studies.map((study) => session.allStudies.indexOf(study));
  const { percist, nadir_index: nadirIndex } = timeline.studies[followUpIndex];
  /** @type {[number, string][]} */
  const references = [
    [0, "Baseline"],
    [nadirIndex ?? 0, "Nadir"],
  ];
  return html`
    <table class="timeline" aria-label="Timeline">
      <tr>
        <th>Study</th>
        <th>SULpeak</th>
        <th>From baseline</th>
        <th>From nadir</th>
        <th>Response</th>
      </tr>
      ${timeline.studies.map((_, index) => renderStudyRow(session, timeline, index, followUpIndex))}
    </table>
    <p class="actions compact" ?hidden=${!nadirIndex}>
      <span class="muted">Show beside the</span>
      ${renderButtonGroup("Earlier study", references, referenceIndex, (index) => showStudies(session, index, followUpIndex))}
    </p>
    ${renderPercistProposal(session, percist)}
    <h2>Lesions <span class="muted">SULpeak and diameter</span></h2>
    <ul class="findings" aria-label="Lesions">
      ${timeline.lesions.map((lesion) => renderTrackedLesion(session, lesion))}
    </ul>
    ${timeline.lesions.length ? "" : html`<p class="muted">No study has a lesion.</p>`}
    ${renderDownloads("timeline", buildTimelineQuery(session))}
  `;
}

/** @type {(session: ComparisonSession, index: number) => string} */
const formatStudyName = ({ allStudies }, index) => formatStudyDate(allStudies[index].job) || `Study ${index + 1}`;

/** @type {(session: ComparisonSession, timeline: Timeline, index: number, followUpIndex: number) => unknown} */
function renderStudyRow(session, { studies }, index, followUpIndex) {
  const { sul_peak, percist, nadir_change_percent } = studies[index];
  const role = joinNonEmpty([index === 0 && "baseline", index === studies[followUpIndex].nadir_index && "nadir"], ", ");
  return html`
    <tr aria-current=${index === followUpIndex}>
      <th>
        <button class="text-button" ?disabled=${!index} @click=${() => showStudies(session, 0, index)}>
          ${formatStudyName(session, index)}
        </button>
        <div class="muted">${role}</div>
      </th>
      <td>${formatNumber(sul_peak)}</td>
      <td>${index ? formatPercentChange(percist.sul_peak_change_percent) : ""}</td>
      <td>${index ? formatPercentChange(nadir_change_percent) : ""}</td>
      <td><strong>${index ? (percist.response ?? "Withheld") : ""}</strong></td>
    </tr>
  `;
}

/** @type {(session: ComparisonSession, lesion: TrackedLesion) => unknown} */
function renderTrackedLesion(session, { id, observations }) {
  const goToLesion = () => {
    for (const study of session.studies)
      centreViewsOn(study.viewer, observations[session.allStudies.indexOf(study)].position_mm);
  };
  return html`
    <li>
      <button class="finding focus" @click=${goToLesion}>
        <span class="number" .style=${`--colour: ${getLesionColour(id)}`}>${id}</span> <strong>Lesion ${id}</strong>
      </button>
      <table class="details changes">
        ${observations.map(
          (observation, index) => html`
            <tr>
              <th>${formatStudyName(session, index)}</th>
              ${renderObservationCells(observation)}
            </tr>
          `,
        )}
      </table>
    </li>
  `;
}

/** @param {LesionObservation} observation */
const renderObservationCells = ({ lesion, status, sul_peak }) =>
  lesion
    ? html`<td>${formatNumber(sul_peak)}</td>
        <td>${formatQuantity(lesion.longest_diameter_mm, "mm", 0)}</td>`
    : html`<td colspan="2" class="muted">${status.replace("_", " ")}</td>`;
