/** @import { Scene } from "../viewer/viewer-state.js" */
/** @import { Finding } from "./draft.js" */
/** @import { Review } from "./session.js" */
import { getLesionColour } from "../imaging/palettes.js";
import { createReferenceRegions } from "../viewer/regions.js";
import { moveCursor } from "../viewer/viewer-state.js";
import { getListedFindings } from "./actions.js";
import { getAcceptedFindings } from "./draft.js";
import { listFoci } from "./foci.js";
import { getMeasurements, getMetabolicMask } from "./measurements.js";
import { isWithinMask } from "./redrawing.js";
import { getLesionNumber } from "./session.js";
import { canUseTool, createTool } from "./tools.js";

const UNACCEPTED_COLOUR = "#ffffff";

/**
 * Build the scene that the views render for `review`.
 * @type {(review: Review) => Omit<Scene, "images">}
 */
export function buildScene(review) {
  const { viewer, display, savedResult, history, line, rulers } = review;
  const tool = canUseTool(review, review.tool) ? review.tool : "navigate";
  const visibleFindings = getListedFindings(review).filter(
    (finding) => finding.isAccepted || !isCoveredByOtherLesions(review, finding),
  );
  return {
    viewer,
    display,
    maskOverlays: visibleFindings.map((finding) => {
      const [number, lesion] = [getLesionNumber(review, finding), getMeasurements(finding.mask)];
      const isSelected = finding.uid === review.selectedUid;
      const showsPetMask =
        finding.isAccepted && (lesion?.pet_offset_mm?.some(Boolean) || (isSelected && lesion?.is_avid));
      return {
        mask: finding.mask,
        petMask: lesion && showsPetMask ? getMetabolicMask(lesion) : undefined,
        colour: getFindingColour(number),
        label: number ? String(number) : "",
        style: `${number ? "" : "dashed"} ${isSelected ? "selected" : ""}`,
        anchor: number ? (lesion?.suv_max_mm ?? lesion?.centroid_mm) : undefined,
      };
    }),
    regions: createReferenceRegions(
      history.present.liver ?? getAutomaticLiver(review)?.centre_mm,
      savedResult.reference.blood_pool?.centre_mm,
    ),
    foci: listFoci(review).filter(({ physiological }) => !physiological || review.showsPhysiologicalFoci),
    lines: line ? [...rulers, line] : [...rulers],
    brushRadius: tool === "paint" || tool === "erase" ? review.brushMm / 2 : 0,
    tool: createTool(review, tool),
    moveCursorTo: (point) => moveCursor(viewer, point),
  };
}

/** @type {(number: number) => string} */
export const getFindingColour = (number) => (number ? getLesionColour(number) : UNACCEPTED_COLOUR);

/**
 * Return whether `finding` lies within another accepted finding, as after a join.
 * @type {(review: Review, finding: Finding) => boolean}
 */
export const isCoveredByOtherLesions = ({ history, viewer }, finding) =>
  getAcceptedFindings(history.present).some(
    ({ uid, mask }) => uid !== finding.uid && isWithinMask(finding, mask, viewer.images?.ct.grid),
  );

/**
 * Return the liver reference that the service located, or null if it found none.
 * @param {Review} review
 */
export const getAutomaticLiver = ({ firstResult }) => firstResult.reference.liver;
