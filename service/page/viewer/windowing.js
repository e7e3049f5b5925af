// Selects the CT window for a finding: lung within aerated lung, and otherwise soft tissue.

/** @import { Focus, Lesion } from "../api/schemas.js" */
/** @import { Point } from "../imaging/vectors.js" */
/** @import { Volume } from "../imaging/volume.js" */
/** @import { Display, Viewer } from "./viewer-state.js" */
import { translatePoint } from "../imaging/vectors.js";
import { updateState } from "../state.js";

const MAX_AERATED_HU = -400;
const MARGIN_MM = 5;
const SAMPLE_COUNT = 24;

/** @type {(display: Display, viewer: Viewer, lesion: Lesion | undefined) => void} */
export function selectWindowForLesion(display, { images }, lesion) {
  if (!lesion || !images) return;
  const { site, centroid_mm, longest_diameter_mm } = lesion;
  selectWindow(display, site !== "other" && isSurroundedByAir(images.ct, centroid_mm, longest_diameter_mm / 2));
}

/** @type {(display: Display, viewer: Viewer, focus: Pick<Focus, "region" | "suv_max_mm" | "volume_ml">) => void} */
export function selectWindowForFocus(display, { images }, { region, suv_max_mm, volume_ml }) {
  const radiusMm = 10 * Math.cbrt((3 * volume_ml) / (4 * Math.PI));
  if (images)
    selectWindow(display, (region ?? "chest") === "chest" && isSurroundedByAir(images.ct, suv_max_mm, radiusMm));
}

/**
 * A window that the reader chose is kept, except the lung window outside the lungs, where it shows nothing.
 * @type {(display: Display, isInLung: boolean) => void}
 */
function selectWindow(display, isInLung) {
  if (display.isWindowManual && (isInLung || display.window !== "Lung")) return;
  updateState(display, { window: isInLung ? "Lung" : "Soft tissue", isWindowManual: false });
}

/**
 * Return whether most of an axial circle just outside `radiusMm` is aerated. A missing slice is not.
 * @type {(ct: Volume, centre: Point, radiusMm: number) => boolean}
 */
function isSurroundedByAir(ct, centre, radiusMm) {
  const [[left, back], distance] = [ct.grid.axes, radiusMm + MARGIN_MM];
  const values = Array.from({ length: SAMPLE_COUNT }, (_, index) => {
    const angle = (2 * Math.PI * index) / SAMPLE_COUNT;
    const point = translatePoint(centre, left, distance * Math.cos(angle));
    return ct.getValue(translatePoint(point, back, distance * Math.sin(angle)));
  });
  return values.filter((value) => value !== null && value < MAX_AERATED_HU).length > SAMPLE_COUNT / 2;
}
