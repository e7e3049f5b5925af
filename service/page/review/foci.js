// The foci of other uptake, with the labels that the draft gives them.

/** @import { Focus } from "../api/schemas.js" */
/** @import { NamedFocus } from "../viewer/viewer-state.js" */
/** @import { ReaderLabel } from "./draft.js" */
/** @import { Review } from "./session.js" */
import { centreViewsOn, nameFoci } from "../viewer/viewer-state.js";
import { selectWindowForFocus } from "../viewer/windowing.js";
import { findFindingAtPoint } from "./actions.js";
import { getFocusKey } from "./draft.js";

/** @type {Record<ReaderLabel, string>} */
export const FOCUS_LABEL_NAMES = {
  not_physiological: "Not physiological",
  brain: "Brain",
  myocardium: "Myocardium",
  urinary: "Urinary tract",
  bowel: "Bowel",
  marrow: "Marrow",
  muscle: "Muscle",
  brown_fat: "Brown fat",
  other: "Other physiological",
};

/**
 * Return the foci that are not inside an accepted finding. They keep the names of the saved revision.
 * @type {(review: Review) => NamedFocus[]}
 */
export const listFoci = (review) =>
  nameFoci(review.savedResult.other_uptake)
    .filter((focus) => !review.viewer.images || !findFindingAtPoint(review, focus.suv_max_mm))
    .map((focus) => {
      const label = review.history.present.focusLabels[getFocusKey(focus)] ?? getAutomaticLabel(review, focus);
      return { ...focus, physiological: label === "not_physiological" ? null : label };
    });

/** @type {(review: Review, focus: Focus) => Focus["physiological"]} */
export function getAutomaticLabel({ savedResult, firstResult }, focus) {
  const isAutomaticEntry = (/** @type {Focus} */ other) =>
    other.labelled_by !== "reader" && other.suv_max_mm.every((value, axis) => value === focus.suv_max_mm[axis]);
  return (
    (savedResult.other_uptake.find(isAutomaticEntry) ?? firstResult.other_uptake.find(isAutomaticEntry))
      ?.physiological ?? null
  );
}

/** @type {(review: Review, focus: Focus) => void} */
export function goToFocus({ viewer, display }, focus) {
  centreViewsOn(viewer, focus.suv_max_mm);
  selectWindowForFocus(display, viewer, focus);
}
