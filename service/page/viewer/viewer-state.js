// The state of one study's viewer, and the scene that its views render.

/** @import { Images } from "../api/images.js" */
/** @import { Focus, Job } from "../api/schemas.js" */
/** @import { Mask } from "../imaging/mask.js" */
/** @import { Plane } from "../imaging/planes.js" */
/** @import { Point } from "../imaging/vectors.js" */
import { fetchInitialImages, fetchRemainingSlices } from "../api/images.js";
import { retryTransientErrors } from "../api/retry.js";
import { clamp } from "../imaging/vectors.js";
import { updateState } from "../state.js";
import { formatError } from "../formatting.js";

/**
 * @typedef {object} Viewer
 * @property {boolean} isCt False for MR, whose values are not HU.
 * @property {Images | null} images At first they may have only the key slices.
 * @property {number} progress The fraction of the images that has been downloaded.
 * @property {string} errorMessage The error of the last image download, or "".
 * @property {Point} cursor The intersection of the three planes.
 * @property {Point} centreTarget The point on which the views were last centred.
 * @property {{ point: Point, normal: Point } | null} pointer The point under the pointer, and the normal of its view.
 *
 * @typedef {object} Display Display settings. Compared studies use the same object, and so the same window and SUV
 *   scale.
 * @property {"fused" | "ct" | "pet"} layers
 * @property {keyof typeof CT_WINDOWS} window
 * @property {boolean} isWindowManual Whether the reader chose `window`.
 * @property {number} suvDisplayMax
 * @property {boolean} showsContours
 * @property {number} zoom
 * @property {string | null} enlargedView The name of the enlarged view, or null to show all views.
 * @property {number} angle The MIP's rotation, in degrees.
 * @property {boolean} isRotating
 *
 * @typedef {object} Tool Handlers for the primary button and Enter. `plane` is null in the MIP view.
 * @property {(point: Point, plane: Plane | null) => unknown} press
 * @property {(point: Point, plane: Plane, isPressed: boolean) => unknown} [move]
 * @property {(point: Point, plane: Plane) => unknown} [release]
 *
 * @typedef {{ mask: Mask, petMask?: Mask, colour: string, label: string, style: string, anchor?: Point }} MaskOverlay
 *   `petMask` is the metabolic mask, on the PET grid.
 * @typedef {{ centre: Point, radius: number, halfHeight?: number, label: string }} Region A sphere, or a cylinder along
 *   the superior-inferior axis if `halfHeight` is set.
 * @typedef {Focus & { name: string }} NamedFocus `name` is F1, F2, and so on, as in the reports.
 * @typedef {{ from: Point, to: Point, plane: Plane, label: string }} Line
 *
 * @typedef {object} Scene
 * @property {Viewer} viewer
 * @property {Images} images
 * @property {Display} display
 * @property {MaskOverlay[]} maskOverlays
 * @property {Region[]} regions
 * @property {NamedFocus[]} foci Other uptake, which the MIP marks.
 * @property {Line[]} lines
 * @property {number} brushRadius 0 without a brush.
 * @property {Tool} tool
 * @property {(point: Point) => void} moveCursorTo Moves the cursor and any linked cursor.
 */

/** Window presets, as the HU displayed as [black, white]. */
export const CT_WINDOWS = { "Soft tissue": [-160, 240], Lung: [-1350, 150], Bone: [-450, 1050] };
export const ROTATION_STEP_DEGREES = 10;
const MAX_ZOOM = 12;
const PROGRESS_STEP = 0.1; // each step repaints the views

/** @type {(isCt: boolean) => Viewer} */
export const createViewer = (isCt) => ({
  isCt,
  images: null,
  progress: 0,
  errorMessage: "",
  cursor: [0, 0, 0],
  centreTarget: [0, 0, 0],
  pointer: null,
});

/** @type {(hasPet: boolean) => Display} */
export const createDisplay = (hasPet) => ({
  layers: "fused",
  window: hasPet ? "Soft tissue" : "Lung",
  isWindowManual: false,
  suvDisplayMax: 8,
  showsContours: true,
  zoom: 1,
  enlargedView: null,
  angle: 0,
  isRotating: false,
});

/** @type {(foci: Focus[]) => NamedFocus[]} */
export const nameFoci = (foci) => foci.map((focus, index) => ({ ...focus, name: `F${index + 1}` }));

/** @param {Viewer} viewer */
export const hasAllSlices = ({ images }) => Boolean(images?.ct.isComplete && (images.suv?.isComplete ?? true));

/**
 * Show the key slices at `initialPoint`, call `onOpen`, and then load the other slices. After a failure, another call
 * continues with the images that are shown.
 * @type {(viewer: Viewer, job: Job, initialPoint: Point | undefined, onOpen: () => void, signal: AbortSignal) => Promise<void>}
 */
export async function loadImages(viewer, job, initialPoint, onOpen, signal) {
  updateState(viewer, { errorMessage: "", progress: 0 });
  const onProgress = (/** @type {number} */ progress) =>
    progress < 1 && progress > viewer.progress + PROGRESS_STEP && updateState(viewer, { progress });
  try {
    const images =
      viewer.images ?? (await retryTransientErrors(() => fetchInitialImages(job, onProgress, signal), signal));
    if (!viewer.images) {
      updateState(viewer, { images });
      centreViewsOn(viewer, initialPoint ?? images.bodyCentre);
      onOpen();
    }
    await retryTransientErrors(() => fetchRemainingSlices(job, images, onProgress, signal), signal);
    updateState(viewer, { progress: 1 });
  } catch (error) {
    updateState(viewer, { errorMessage: formatError(error) });
  }
}

/**
 * Snap the cursor to the voxel centre nearest to `point`, so that no view interpolates between two planes of voxels.
 * @type {(viewer: Viewer, point: Point) => void}
 */
export function moveCursor(viewer, point) {
  if (viewer.images) updateState(viewer, { cursor: viewer.images.ct.grid.snapToVoxel(point) });
}

/** @type {(viewer: Viewer, point: Point) => void} */
export function centreViewsOn(viewer, point) {
  moveCursor(viewer, point);
  updateState(viewer, { centreTarget: viewer.cursor, pointer: null });
}

/** @type {(display: Display, factor: number) => void} */
export const scaleZoom = (display, factor) => updateState(display, { zoom: clamp(display.zoom * factor, 1, MAX_ZOOM) });

/** @type {(display: Display, steps: number) => void} */
export const rotateMip = (display, steps) =>
  updateState(display, { angle: (((display.angle + steps * ROTATION_STEP_DEGREES) % 360) + 360) % 360 });

/** @type {(display: Display, name: string) => void} */
export const toggleEnlargedView = (display, name) =>
  updateState(display, { enlargedView: display.enlargedView ? null : name });
