// Templates for the views and readout of one study, and for the display controls.

/** @import { Display, Scene, Viewer } from "./viewer-state.js" */
import { renderButtonGroup, renderCheckbox } from "../controls.js";
import { html, nothing } from "../html.js";
import { PLANES } from "../imaging/planes.js";
import { computeDotProduct, setAxisPosition } from "../imaging/vectors.js";
import { updateState } from "../state.js";
import { formatNumber } from "../formatting.js";
import "./mip-view.js";
import "./plane-view.js";
import { CT_WINDOWS, hasAllSlices, scaleZoom, toggleEnlargedView } from "./viewer-state.js";

const ZOOM_STEP = 1.5;
const [MIN_SUV_SCALE, MAX_SUV_SCALE] = [0.5, 200];
const WINDOW_NAMES = /** @type {Display["window"][]} */ (Object.keys(CT_WINDOWS));
/** @type {[Display["layers"], string][]} */
const LAYERS = [
  ["fused", "Fused"],
  ["ct", "CT"],
  ["pet", "PET"],
];

/** @type {(scene: Omit<Scene, "images">, reloadImages: () => unknown) => unknown} */
export function renderViews(partialScene, reloadImages) {
  const { viewer, display } = partialScene;
  if (!viewer.images) return html`<div class="views loading">${renderLoadingStatus(viewer, reloadImages)}</div>`;
  const scene = { ...partialScene, images: viewer.images };
  const layout = display.enlargedView ? "enlarged" : scene.images.mip ? "with-mip" : "";
  const isComplete = hasAllSlices(viewer);
  const isHidden = (/** @type {string} */ name) => ![null, name].includes(display.enlargedView);
  return html`
    <div class="views ${layout} layers-${display.layers} ${isComplete ? "" : "incomplete"}">
      ${
        scene.images.mip
          ? html`<mip-view
              class="view"
              role="application"
              tabindex="0"
              aria-label="MIP view"
              data-name="MIP"
              ?hidden=${isHidden("MIP")}
              .scene=${scene}
            ></mip-view>`
          : ""
      }
      ${PLANES.map(
        (plane) =>
          html`<plane-view
            class="view"
            role="application"
            tabindex="0"
            aria-label="${plane.name} view"
            data-name=${plane.name}
            ?hidden=${isHidden(plane.name)}
            .plane=${plane}
            .scene=${scene}
          ></plane-view>`,
      )}
      ${isComplete ? "" : html`<div class="loading-status">${renderLoadingStatus(viewer, reloadImages)}</div>`}
    </div>
    ${renderReadout(scene)}
  `;
}

/** @type {(viewer: Viewer, reloadImages: () => unknown) => unknown} */
const renderLoadingStatus = ({ errorMessage, progress }, reloadImages) =>
  errorMessage
    ? html`<p class="danger" role="alert">The images could not be loaded. ${errorMessage}</p>
        <button @click=${reloadImages}>Load the images again</button>`
    : html`<p class="muted">${progress ? "Loading" : "Preparing"} the images…</p>
        <progress aria-label="Images" value=${progress || nothing}></progress>`;

/**
 * Render the voxel values, without interpolation, under the pointer, or at the cursor if the pointer is outside the
 * views.
 * @param {Scene} scene
 */
function renderReadout({ viewer: { pointer, cursor, isCt }, images: { ct, suv } }) {
  const point = pointer
    ? setAxisPosition(pointer.point, pointer.normal, computeDotProduct(cursor, pointer.normal))
    : cursor;
  return html`
    <output class="readout" aria-live="off">
      <span class="muted">${pointer ? "Pointer" : "Cursor"}</span>
      ${isCt ? html`<span>${formatNumber(ct.getValue(point), 0)} HU</span>` : ""}
      ${suv ? html`<span>SUV ${formatNumber(suv.getValue(point), 2)}</span>` : ""}
      <span class="muted">LPS ${point.map(Math.round).join(", ")} mm</span>
    </output>
  `;
}

/** @type {(display: Display, viewers: Viewer[]) => unknown} */
export function renderDisplayControls(display, viewers) {
  const hasPet = viewers.some(({ images }) => images?.suv);
  const handleSuvMaxInput = (/** @type {{ target: HTMLInputElement }} */ { target }) =>
    target.valueAsNumber >= MIN_SUV_SCALE &&
    target.valueAsNumber <= MAX_SUV_SCALE &&
    updateState(display, { suvDisplayMax: target.valueAsNumber });
  // An empty or out-of-range entry is not applied, so restore the displayed scale when editing ends.
  const restoreSuvMax = (/** @type {{ target: HTMLInputElement }} */ { target }) =>
    (target.value = String(display.suvDisplayMax));
  return html`
    <div class="toolbar" role="group" aria-label="Display">
      ${
        viewers[0].isCt
          ? renderButtonGroup(
              "Window",
              WINDOW_NAMES.map((name, index) => [name, name, `Key ${index + 1}`]),
              display.window,
              (window) => updateState(display, { window, isWindowManual: true }),
            )
          : ""
      }
      ${
        hasPet
          ? html`${renderButtonGroup("Layers", LAYERS, display.layers, (layers) => updateState(display, { layers }))}
              <label>
                SUV 0 <span class="scale ${display.layers}"></span>
                <input
                  type="number"
                  min=${MIN_SUV_SCALE}
                  max=${MAX_SUV_SCALE}
                  step="0.5"
                  required
                  aria-label="Top of the SUV scale"
                  .value=${String(display.suvDisplayMax)}
                  @input=${handleSuvMaxInput}
                  @change=${restoreSuvMax}
                />
              </label>`
          : ""
      }
      ${renderCheckbox("Outlines", display.showsContours, (showsContours) => updateState(display, { showsContours }))}
      <span class="button-group">
        <button aria-label="Zoom out" title="Zoom out (-)" @click=${() => scaleZoom(display, 1 / ZOOM_STEP)}>−</button>
        <button aria-label="Zoom in" title="Zoom in (+)" @click=${() => scaleZoom(display, ZOOM_STEP)}>+</button>
      </span>
    </div>
  `;
}

/**
 * Send a key that was pressed outside the plane views to the first visible one.
 * @param {KeyboardEvent} event
 */
const forwardKeyToView = ({ key, shiftKey }) =>
  document.querySelector("plane-view:not([hidden])")?.dispatchEvent(new KeyboardEvent("keydown", { key, shiftKey }));

/**
 * Create the shortcuts that change `display`.
 * @type {(display: Display) => Record<string, (event: KeyboardEvent) => unknown>}
 */
export const createDisplayShortcuts = (display) => ({
  ...Object.fromEntries(
    WINDOW_NAMES.map((window, index) => [index + 1, () => updateState(display, { window, isWindowManual: true })]),
  ),
  f: () =>
    updateState(display, {
      layers: LAYERS[(LAYERS.findIndex(([layers]) => layers === display.layers) + 1) % LAYERS.length][0],
    }),
  o: () => updateState(display, { showsContours: !display.showsContours }),
  r: () => updateState(display, { isRotating: !display.isRotating }),
  z: () => toggleEnlargedView(display, document.activeElement?.closest(".view")?.getAttribute("data-name") ?? "Axial"),
  pageup: forwardKeyToView,
  pagedown: forwardKeyToView,
  "+": () => scaleZoom(display, ZOOM_STEP),
  "=": () => scaleZoom(display, ZOOM_STEP),
  "-": () => scaleZoom(display, 1 / ZOOM_STEP),
});
