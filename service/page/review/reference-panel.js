// The review panel's list of reference regions.

/** @import { ReferenceRegion } from "../api/schemas.js" */
/** @import { Review } from "./session.js" */
import { renderRetry } from "../controls.js";
import { formatNumber, joinNonEmpty } from "../formatting.js";
import { html } from "../html.js";
import { arePointsEqual } from "../imaging/vectors.js";
import { centreViewsOn } from "../viewer/viewer-state.js";
import { resetLiverReference } from "./actions.js";
import { getLiverMeasurements, getMeasurementError } from "./measurements.js";
import { getAutomaticLiver } from "./scene.js";
import { canEdit, isReadOnly, measureDraft } from "./session.js";

/** @param {Review} review */
export function renderReferenceRegions(review) {
  const { liver: manualCentre } = review.history.present;
  const { reference, study } = review.savedResult;
  const uptakeMinutes = study.suv?.uptake_minutes;
  const errorMessage = manualCentre && getMeasurementError(manualCentre);
  // An earlier release accepted positions that are now rejected. Signing keeps such a position until it is changed.
  const savedLiver = arePointsEqual(manualCentre, reference.liver?.centre_mm ?? null) ? reference.liver : null;
  const nextStep = savedLiver
    ? " The signed position stays in use. Press Reset, or choose another with the Liver tool."
    : "";
  const liverRow = manualCentre
    ? html`
        ${renderRegion(review, "Liver, moved", savedLiver ?? getLiverMeasurements(manualCentre), errorMessage ? "Not measured" : "Measuring…")}
        <button
          title="Use the automatic position"
          ?disabled=${!canEdit(review)}
          ?hidden=${isReadOnly(review)}
          @click=${() => resetLiverReference(review)}
        >
          Reset
        </button>
        ${errorMessage ? renderRetry(errorMessage + nextStep, () => measureDraft(review)) : ""}
      `
    : renderRegion(review, "Liver", getAutomaticLiver(review), "Not placed. Use the Liver tool.");
  return html`
    <h2>
      References
      <span class="muted">${uptakeMinutes ? `${formatNumber(uptakeMinutes, 0)} min after injection` : ""}</span>
    </h2>
    <ul class="findings" aria-label="References">
      <li>${liverRow}</li>
      <li>${renderRegion(review, "Blood pool", reference.blood_pool, "Not placed")}</li>
    </ul>
  `;
}

/** @type {(review: Review, label: string, region: ReferenceRegion | null | undefined, placeholder: string) => unknown} */
const renderRegion = (review, label, region, placeholder) => html`
  <button
    class="finding focus"
    ?disabled=${!region}
    @click=${() => region && centreViewsOn(review.viewer, region.centre_mm)}
  >
    <strong>${label}</strong>
    ${
      region
        ? joinNonEmpty([
            `SUV ${formatNumber(region.suv_mean, 2)} ± ${formatNumber(region.suv_sd, 2)}`,
            region.sul_mean && `SUL ${formatNumber(region.sul_mean, 2)}`,
          ])
        : placeholder
    }
  </button>
`;
