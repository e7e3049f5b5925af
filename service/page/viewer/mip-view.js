/** @import { Mip } from "../imaging/mip.js" */
/** @import { Point } from "../imaging/vectors.js" */
import { html, svg } from "../html.js";
import { INVERSE_GREY, applyPalette } from "../imaging/palettes.js";
import { updateState } from "../state.js";
import { renderCrosshair } from "./overlay.js";
import { putPixels } from "./canvas.js";
import { View } from "./view.js";
import { ROTATION_STEP_DEGREES, rotateMip } from "./viewer-state.js";
import { WheelAccumulator } from "./wheel.js";

const ROTATION_INTERVAL_MS = 140;
const DRAG_PIXELS_PER_STEP = 8;
const [RING_RADIUS, RING_HIT_RADIUS] = [7, 10]; // in view pixels
// The projection may be cropped to this width, so that the body fills a narrow view.
const BODY_WIDTH_MM = 380;
const ORIENTATION_LABELS = ["RL", "AP", "LR", "PA"];

/** The maximum-intensity projection (MIP) of the PET. A click moves the cursor to the maximum on the clicked ray. */
class MipView extends View {
  #wheelAccumulator = new WheelAccumulator();
  #rotationTimer = 0;
  /** @type {{ x: number, hasRotated: boolean } | null} */
  #drag = null;

  constructor() {
    super();
    this.addEventListener("pointerdown", this.#handlePointerDown);
    this.addEventListener("pointermove", this.#handlePointerMove);
    this.addEventListener("pointerup", this.#handlePointerUp);
    this.addEventListener("pointercancel", () => (this.#drag = null));
    this.addEventListener("wheel", this.#handleWheel, { passive: false });
    this.addEventListener("keydown", this.#handleKeydown);
  }

  get #mip() {
    return /** @type {Mip} */ (this.scene.images.mip);
  }

  get #angle() {
    return this.#mip.isComplete ? this.scene.display.angle : 0;
  }

  /** View pixels per projection pixel, as [x, y]. */
  get #pixelScale() {
    const { width, height, horizontalSpacing, verticalSpacing } = this.#mip;
    const scale = Math.min(
      this.clientWidth / Math.min(width * horizontalSpacing, BODY_WIDTH_MM),
      this.clientHeight / (height * verticalSpacing),
    );
    return [scale * horizontalSpacing, scale * verticalSpacing];
  }

  get #centrePixel() {
    return [(this.#mip.width - 1) / 2, (this.#mip.height - 1) / 2];
  }

  /** @override */
  connectedCallback() {
    super.connectedCallback();
    this.#rotationTimer = setInterval(
      () => this.scene.display.isRotating && !this.#drag && rotateMip(this.scene.display, 1),
      ROTATION_INTERVAL_MS,
    );
  }

  /** @override */
  disconnectedCallback() {
    super.disconnectedCallback();
    clearInterval(this.#rotationTimer);
  }

  /** @override */
  draw() {
    const { display, viewer } = this.scene;
    const { suvDisplayMax, isRotating } = display;
    const [mip, angle] = [this.#mip, this.#angle];
    this.paintOnChange([angle, suvDisplayMax, mip.isComplete], () =>
      putPixels(this.canvas, applyPalette(mip.getProjection(angle), INVERSE_GREY, [0, suvDisplayMax]), mip.width),
    );
    const [scaleX, scaleY] = this.#pixelScale;
    Object.assign(this.canvas.style, { width: `${mip.width * scaleX}px`, height: `${mip.height * scaleY}px` });
    const label = isRotating ? "Stop the MIP" : "Rotate the MIP";
    this.renderContent({
      name: "MIP",
      caption: `MIP ${angle}°`,
      orientationLabels: ORIENTATION_LABELS[Math.round(angle / 90) % ORIENTATION_LABELS.length],
      overlay: [
        display.showsContours ? this.#renderMarkers() : "",
        renderCrosshair(this.#projectToViewPixel(viewer.cursor)),
      ],
      controls: html`
        <button
          tabindex="-1"
          aria-label=${label}
          title="${label} (R)"
          @click=${() => updateState(display, { isRotating: !isRotating })}
        >
          <svg viewBox="0 0 16 16"><path d=${isRotating ? "M5 3v10M11 3v10" : "M5 3v10l8-5z"} /></svg>
        </button>
      `,
    });
  }

  /** Render a ring and the name for each focus of other uptake, and the number of each lesion. */
  #renderMarkers() {
    const rings = this.scene.foci.map(({ name, physiological, suv_max_mm }) => {
      const [x, y] = this.#projectToViewPixel(suv_max_mm);
      return svg`<g class=${physiological ? "physiological" : ""}><circle class="ring" cx=${x} cy=${y} r=${RING_RADIUS} /><text class="focus-name" x=${x} y=${y + 19}>${name}</text></g>`;
    });
    const numbers = this.scene.maskOverlays.map(({ anchor, colour, label }) => {
      if (!anchor) return "";
      const [x, y] = this.#projectToViewPixel(anchor);
      return svg`<path stroke=${colour} d="M${x} ${y}l14 -14" /><circle fill=${colour} cx=${x + 18} cy=${y - 18} r="8" /><text class="number" x=${x + 18} y=${y - 14}>${label}</text>`;
    });
    return [rings, numbers];
  }

  /** @param {Point} point */
  #projectToViewPixel(point) {
    const pixel = this.#mip.projectPoint(point, this.#angle);
    return pixel.map(
      (coordinate, dimension) =>
        (coordinate - this.#centrePixel[dimension]) * this.#pixelScale[dimension] + this.size[dimension] / 2,
    );
  }

  /** @param {number[]} pixel In projection pixels. */
  #pressToolAtPixel(pixel) {
    if (this.#mip.isComplete) this.scene.tool.press(this.#mip.findMaxPointOnRay(pixel, this.#angle), null);
  }

  /** @param {PointerEvent} event */
  #handlePointerDown(event) {
    if (event.button !== 0) return;
    this.setPointerCapture(event.pointerId);
    this.#drag = { x: event.clientX, hasRotated: false };
  }

  /** @param {PointerEvent} event */
  #handlePointerMove({ clientX }) {
    const steps = this.#drag && Math.trunc((clientX - this.#drag.x) / DRAG_PIXELS_PER_STEP);
    if (!steps) return;
    this.#drag = { x: clientX, hasRotated: true };
    rotateMip(this.scene.display, -steps);
  }

  /** @param {PointerEvent} event */
  #handlePointerUp(event) {
    const pixel = this.getEventPixel(event).map(
      (coordinate, dimension) =>
        (coordinate - this.size[dimension] / 2) / this.#pixelScale[dimension] + this.#centrePixel[dimension],
    );
    const isClick = this.#drag?.hasRotated === false;
    this.#drag = null;
    if (!isClick) return;
    const focusPoint = this.#findRingedFocus(this.getEventPixel(event));
    if (focusPoint) this.scene.tool.press(focusPoint, null);
    else this.#pressToolAtPixel(pixel);
  }

  /**
   * Return the position of the focus whose ring contains the view pixel. A hotter structure may be on the same ray.
   * @param {number[]} pixel
   */
  #findRingedFocus([x, y]) {
    const candidates = (this.scene.display.showsContours ? this.scene.foci : []).map(({ suv_max_mm: point }) => {
      const [ringX, ringY] = this.#projectToViewPixel(point);
      return { point, distance: Math.hypot(ringX - x, ringY - y) };
    });
    return candidates.sort((a, b) => a.distance - b.distance).find(({ distance }) => distance <= RING_HIT_RADIUS)
      ?.point;
  }

  /** @param {WheelEvent} event */
  #handleWheel(event) {
    event.preventDefault();
    rotateMip(this.scene.display, this.#wheelAccumulator.consumeEvent(event));
  }

  /** @param {KeyboardEvent} event */
  #handleKeydown(event) {
    const { display, viewer, images, moveCursorTo } = this.scene;
    const moveSuperior = (/** @type {number} */ steps) =>
      moveCursorTo(images.ct.grid.stepAlongAxis(viewer.cursor, 2, event.shiftKey ? 10 * steps : steps));
    /** @type {Record<string, (() => void) | undefined>} */
    const actions = {
      ArrowLeft: () => rotateMip(display, event.shiftKey ? 90 / ROTATION_STEP_DEGREES : 1),
      ArrowRight: () => rotateMip(display, event.shiftKey ? -90 / ROTATION_STEP_DEGREES : -1),
      ArrowUp: () => moveSuperior(1),
      ArrowDown: () => moveSuperior(-1),
      Enter: () => this.#pressToolAtPixel(this.#findMaxPixelAtCursorLevel()),
    };
    const action = event.target === this && !event.ctrlKey && !event.metaKey && !event.altKey && actions[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }

  #findMaxPixelAtCursorLevel() {
    const { viewer } = this.scene;
    const { width } = this.#mip;
    const level = Math.round(this.#mip.projectPoint(viewer.cursor, this.#angle)[1]);
    const row = this.#mip.getProjection(this.#angle).subarray(level * width, (level + 1) * width);
    return [row.indexOf(Math.max(...row)), level];
  }
}

customElements.define("mip-view", MipView);
