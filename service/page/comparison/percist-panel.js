// The PERCIST proposal for the displayed follow-up, with the new foci that withhold a response.

/** @import { NewFocus, Percist } from "../api/schemas.js" */
/** @import { ComparisonSession } from "./session.js" */
import { renderWarnings } from "../controls.js";
import { formatApiMessage, formatFocusLocation, formatNumber, formatPercentChange } from "../formatting.js";
import { html } from "../html.js";
import { getJobRoute } from "../routes.js";
import { selectWindowForFocus } from "../viewer/windowing.js";
import { centreLinkedViews } from "./session.js";

const RESPONSE_LABELS = {
  CMR: "Complete metabolic response",
  PMR: "Partial metabolic response",
  SMD: "Stable metabolic disease",
  PMD: "Progressive metabolic disease",
};

/** @type {(session: ComparisonSession, percist: Percist) => unknown} */
export const renderPercistProposal = (
  session,
  { response, reason, sul_peak_change_percent: percent, is_reviewed, caveats, new_foci },
) => html`
  <section class="percist" aria-label="PERCIST proposal">
    <p class="muted">
      PERCIST proposal, from ${is_reviewed ? "signed reviews or supplied masks" : "lesions that are not all reviewed"}
    </p>
    <h2 class="headline">${response ? `${response}: ${RESPONSE_LABELS[response]}` : "No response can be proposed"}</h2>
    <p>
      ${percent === null ? "" : html`<strong>SULpeak ${formatPercentChange(percent)} from baseline.</strong>`}
      ${formatApiMessage(reason)}
    </p>
  </section>
  ${new_foci.length ? renderNewFoci(session, new_foci) : ""} ${renderWarnings(caveats)}
`;

/** @type {(session: ComparisonSession, foci: NewFocus[]) => unknown} */
const renderNewFoci = (session, foci) => html`
  <h2>New foci</h2>
  <ul class="findings" aria-label="New foci">
    ${foci.map((focus) => renderNewFocusRow(session, focus))}
  </ul>
  <p>
    <a href=${getJobRoute(session.studies[1].job.id)}>Open the follow-up's review</a>, label each focus or add it as a
    lesion, and sign. A physiological label dismisses a focus. Signing without a label decides nothing.
  </p>
`;

/** @type {(session: ComparisonSession, focus: NewFocus) => unknown} */
function renderNewFocusRow(session, focus) {
  const { number, suv_max, suv_max_mm, site_suv_peak } = focus;
  const goToFocus = () => {
    const [, followUp] = session.studies;
    centreLinkedViews(session, followUp, suv_max_mm);
    selectWindowForFocus(session.display, followUp.viewer, { volume_ml: 1, ...focus });
  };
  return html`
    <li>
      <button class="finding" @click=${goToFocus}>
        <span class="focus-name">${number ? `F${number}` : "–"}</span>
        <span>${formatFocusLocation(focus)}</span>
        <span>
          SUVmax ${formatNumber(suv_max)} ·
          <span class="muted"
            >${site_suv_peak === null ? "not scanned before" : `SUVpeak ${formatNumber(site_suv_peak)} before`}</span
          >
        </span>
      </button>
    </li>
  `;
}
