// The panel of a comparison of two studies.

/** @import { Comparison, LesionCompared, LesionPair, Unpaired } from "../api/schemas.js" */
/** @import { ComparisonSession } from "./session.js" */
import { formatNumber, formatPercentChange } from "../formatting.js";
import { html } from "../html.js";
import { centreViewsOn } from "../viewer/viewer-state.js";
import { renderDownloads } from "./downloads.js";
import { renderPercistProposal } from "./percist-panel.js";
import { buildComparisonQuery, centreLinkedViews, getComparedColour } from "./session.js";

/** @type {[keyof LesionPair["change_percent"], string][]} */
const MEASUREMENT_LABELS = [
  ["sul_peak", "SULpeak"],
  ["suv_max", "SUVmax"],
  ["volume_ml", "Volume, mL"],
  ["longest_diameter_mm", "Diameter, mm"],
];

/** @type {(session: ComparisonSession, comparison: Comparison) => unknown} */
export function renderPairPanel(session, { percist, pairs, new: newLesions, gone: resolvedLesions }) {
  const [baselineStudy, followUpStudy] = session.studies;
  const createPairHandler =
    (/** @type {LesionPair} */ { baseline, follow_up }) =>
    () => {
      centreViewsOn(baselineStudy.viewer, baseline.centroid_mm);
      centreViewsOn(followUpStudy.viewer, follow_up.centroid_mm);
    };
  return html`
    ${renderPercistProposal(session, percist)}
    <h2>Lesions</h2>
    <ul class="findings" aria-label="Lesions">
      ${pairs.map((pair) => renderLesionRow(session, "Paired", [pair.baseline, pair.follow_up], createPairHandler(pair), pair.change_percent))}
      ${newLesions.map((lesion) => renderLesionRow(session, formatUnpairedStatus(lesion, "New", "baseline"), [null, lesion], () => centreLinkedViews(session, followUpStudy, lesion.centroid_mm)))}
      ${resolvedLesions.map((lesion) => renderLesionRow(session, formatUnpairedStatus(lesion, "Gone", "follow-up"), [lesion, null], () => centreLinkedViews(session, baselineStudy, lesion.centroid_mm)))}
    </ul>
    ${pairs.length + newLesions.length + resolvedLesions.length ? "" : html`<p class="muted">Neither study has a lesion.</p>`}
    ${renderDownloads("comparison", buildComparisonQuery(session))}
  `;
}

/** @type {(lesion: Unpaired, changeLabel: string, otherRole: string) => string} */
const formatUnpairedStatus = ({ is_in_view, is_unsegmented }, changeLabel, otherRole) =>
  !is_in_view ? `Outside the ${otherRole}` : is_unsegmented ? `Not segmented in the ${otherRole}` : changeLabel;

/** @type {(session: ComparisonSession, status: string, lesions: (LesionCompared | null)[], onClick: () => void, changes?: LesionPair["change_percent"]) => unknown} */
const renderLesionRow = (session, status, lesions, onClick, changes) => html`
  <li>
    <button class="finding focus" @click=${onClick}>
      ${lesions.map((lesion, index) => html`${index ? "→" : ""} <span class="number" .style=${`--colour: ${lesion ? getComparedColour(session, session.studies[index], lesion.id) : "#ffffff"}`}>${lesion?.id ?? "–"}</span>`)}
      <strong>${status}</strong>
    </button>
    <table class="details changes">
      ${MEASUREMENT_LABELS.filter(([name]) => lesions.some((lesion) => lesion?.[name])).map(
        ([name, label]) => html`
          <tr>
            <th>${label}</th>
            <td>${lesions.map((lesion) => formatNumber(lesion?.[name])).join(" → ")}</td>
            <td>${changes && formatPercentChange(changes[name])}</td>
          </tr>
        `,
      )}
    </table>
  </li>
`;
