// The review panel's list of other uptake.

/** @import { NamedFocus } from "../viewer/viewer-state.js" */
/** @import { ReaderLabel } from "./draft.js" */
/** @import { Review } from "./session.js" */
import { formatFocusLocation, formatNumber, joinNonEmpty } from "../formatting.js";
import { html, live, repeat } from "../html.js";
import { arePointsEqual } from "../imaging/vectors.js";
import { focusAfterRender, updateState } from "../state.js";
import { addLesionAtPoint } from "./actions.js";
import { getFocusKey, setFocusLabel } from "./draft.js";
import { FOCUS_LABEL_NAMES, getAutomaticLabel, goToFocus, listFoci } from "./foci.js";
import { renderRuleButtons } from "./rule-controls.js";
import { canEdit, editDraft, isReadOnly } from "./session.js";

/** @param {Review} review */
export function renderOtherUptake(review) {
  const foci = listFoci(review);
  if (!foci.length) return "";
  const physiologicalFoci = foci.filter(({ physiological }) => physiological);
  const handleToggle = (/** @type {ToggleEvent} */ { newState }) =>
    updateState(review, { showsPhysiologicalFoci: newState === "open" });
  return html`
    <h2>Other uptake <span class="muted">hotter than the liver</span></h2>
    <p class="actions compact" ?hidden=${isReadOnly(review)}>
      <span class="muted">Add with</span>
      ${renderRuleButtons(true, review.rule, (rule) => updateState(review, { rule }))}
    </p>
    ${renderFocusList(
      review,
      "Other uptake",
      foci.filter(({ physiological }) => !physiological),
    )}
    <details
      class="physiological-foci"
      ?hidden=${!physiologicalFoci.length}
      .open=${review.showsPhysiologicalFoci}
      @toggle=${handleToggle}
    >
      <summary>Physiological uptake (${physiologicalFoci.length})</summary>
      ${renderFocusList(review, "Physiological uptake", physiologicalFoci)}
    </details>
  `;
}

/** @type {(review: Review, label: string, foci: NamedFocus[]) => unknown} */
const renderFocusList = (review, label, foci) => html`
  <ul class="findings foci" aria-label=${label}>
    ${repeat(foci, getFocusKey, (focus) => renderFocusRow(review, focus))}
  </ul>
`;

/** @type {(review: Review, focus: NamedFocus) => unknown} */
function renderFocusRow(review, focus) {
  const { name, suv_max, suv_max_mm: point, volume_ml, physiological } = focus;
  const addLesion = async () => {
    goToFocus(review, focus);
    await addLesionAtPoint(review, point);
    focusAfterRender("[aria-current=true] .finding");
  };
  const isPending = review.pendingSegmentations
    .values()
    .some((request) => arePointsEqual(request.point, point) && !request.errorMessage);
  const readerLabel = review.history.present.focusLabels[getFocusKey(focus)];
  const label = readerLabel ?? physiological;
  return html`
    <li>
      <button class="finding" @click=${() => goToFocus(review, focus)}>
        <span class="focus-name">${name}</span>
        <span>
          <strong>${label ? FOCUS_LABEL_NAMES[label] : ""}</strong>
          <span class=${label ? "muted" : ""}>${formatFocusLocation(focus)}</span>
        </span>
        <span>${joinNonEmpty([`SUVmax ${formatNumber(suv_max)}`, `${formatNumber(volume_ml)} mL`])}</span>
      </button>
      <button ?disabled=${!canEdit(review)} ?hidden=${isReadOnly(review)} @click=${addLesion}>
        ${isPending ? "Adding…" : "Add as lesion"}
      </button>
      ${isReadOnly(review) ? "" : renderLabelSelect(review, focus, readerLabel)}
    </li>
  `;
}

/** @type {(review: Review, focus: NamedFocus, readerLabel: ReaderLabel | undefined) => unknown} */
function renderLabelSelect(review, focus, readerLabel) {
  const options = [
    ["", getAutomaticLabel(review, focus) ? "Automatic" : "Unexplained"],
    ...Object.entries(FOCUS_LABEL_NAMES),
  ];
  const handleChange = (/** @type {{ target: HTMLSelectElement }} */ { target }) => {
    const label = /** @type {ReaderLabel | ""} */ (target.value) || null;
    editDraft(review, setFocusLabel(review.history.present, getFocusKey(focus), label));
    focusAfterRender(`select[aria-label="Label of ${focus.name}"]`); // its row may move to the other list
  };
  return html`
    <select aria-label="Label of ${focus.name}" ?disabled=${!canEdit(review)} @change=${handleChange}>
      ${options.map(([value, text]) => html`<option value=${value} .selected=${live(value === (readerLabel ?? ""))}>${text}</option>`)}
    </select>
  `;
}
