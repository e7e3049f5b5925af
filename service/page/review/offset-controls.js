// The controls that overrule a lesion's PET offset.

/** @import { Point } from "../imaging/vectors.js" */
/** @import { Finding } from "./draft.js" */
/** @import { Review } from "./session.js" */
import { renderButtonGroup } from "../controls.js";
import { html } from "../html.js";
import { arePointsEqual } from "../imaging/vectors.js";
import { MAX_OFFSET_MM, NO_OFFSET, getAppliedOffset, getProposedOffset, setPetOffset } from "./pet-offset.js";
import { selectTool } from "./tools.js";

const AXIS_NAMES = ["left", "posterior", "superior"];

/** @type {(review: Review, finding: Finding) => unknown} */
export function renderOffsetControls(review, finding) {
  const [applied, proposed] = [getAppliedOffset(finding), getProposedOffset(review.firstResult, finding.uid)];
  /** @type {[Point, string, string][]} */
  const presets = [[NO_OFFSET, "None", "Measure the uptake at the CT mask"]];
  if (proposed.some(Boolean)) presets.push([proposed, "Proposed", `${proposed.join(", ")} mm`]);
  const preset = presets.find(([offset]) => arePointsEqual(offset, applied))?.[0] ?? null;
  const handleSelect = (/** @type {Point | null} */ offset) =>
    offset ? setPetOffset(review, finding, offset) : selectTool(review, "offset");
  /** @type {[Point | null, string, string][]} */
  const options = [...presets, [null, "Own", "Click the uptake in a view (U)"]];
  return html`
    <p class="actions">
      <span class="muted">Offset</span>
      ${renderButtonGroup("PET offset", options, applied ? preset : undefined, (offset) => handleSelect(offset ?? null))}
    </p>
    ${applied && (!preset || review.tool === "offset") ? renderOffsetFields(review, finding, applied) : ""}
  `;
}

/** @type {(review: Review, finding: Finding, offset: Point) => unknown} */
function renderOffsetFields(review, finding, offset) {
  const fields = AXIS_NAMES.map((name, axis) => {
    const handleChange = (/** @type {{ target: HTMLInputElement }} */ { target }) => {
      const value = target.valueAsNumber;
      target.value = String(offset[axis]); // an accepted value is rendered again
      if (Number.isFinite(value)) setPetOffset(review, finding, offset.with(axis, value));
    };
    // A signing shortcut does not blur the field, so apply the typed value first.
    const handleKeydown = (/** @type {KeyboardEvent & { target: HTMLInputElement }} */ event) => {
      if ((event.ctrlKey || event.metaKey) && ["s", "Enter"].includes(event.key)) handleChange(event);
    };
    return html`<label>
      ${name[0].toUpperCase()}
      <input
        type="number"
        aria-label="Offset, mm ${name}"
        min=${-MAX_OFFSET_MM}
        max=${MAX_OFFSET_MM}
        step="any"
        .value=${String(offset[axis])}
        @change=${handleChange}
        @keydown=${handleKeydown}
      />
    </label>`;
  });
  return html`<p class="actions offset"><span class="muted">mm</span> ${fields}</p>`;
}
