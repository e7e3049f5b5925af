/** @import { Point } from "../imaging/vectors.js" */
import { html, live } from "../html.js";
import { PLANES } from "../imaging/planes.js";
import { computeDotProduct, setAxisPosition } from "../imaging/vectors.js";
import { updateState } from "../state.js";
import { Camera } from "./camera.js";
import { renderOverlay } from "./overlay.js";
import { paintPlane } from "./canvas.js";
import { View } from "./view.js";
import { scaleZoom } from "./viewer-state.js";
import { WheelAccumulator } from "./wheel.js";

const SHIFT_STEP_COUNT = 10;
const ZOOM_PER_WHEEL_PIXEL = 1.004;

/** An axial, coronal or sagittal view through the cursor, with pointer and keyboard handling. */
class PlaneView extends View {
  plane = PLANES[0];
  #wheelAccumulator = new WheelAccumulator();
  /** @type {Camera | null} */
  #camera = null;
  /** @type {{ cursor?: Point, centreTarget?: Point }} The cursor and centre target at the last camera update. */
  #lastCameraTarget = {};
  /** @type {"tool" | Point | null} "tool" during a tool drag, or the anchor point during a pan. */
  #dragTarget = null;

  constructor() {
    super();
    this.addEventListener("pointerdown", this.#handlePointerDown);
    this.addEventListener("pointermove", this.#handlePointerMove);
    this.addEventListener("lostpointercapture", this.#handlePointerRelease);
    this.addEventListener("pointerleave", () => updateState(this.scene.viewer, { pointer: null }));
    this.addEventListener("wheel", this.#handleWheel, { passive: false });
    this.addEventListener("keydown", this.#handleKeydown);
    this.addEventListener("contextmenu", (event) => event.preventDefault());
  }

  get #grid() {
    return this.scene.images.ct.grid;
  }

  get camera() {
    return (this.#camera ??= new Camera(this.plane, this.#grid, this.scene.images.bodyCentre));
  }

  /** @override */
  draw() {
    const { scene, plane, camera } = this;
    const { layers, window, suvDisplayMax } = scene.display;
    this.#updateCamera();
    const position = computeDotProduct(scene.viewer.cursor, camera.normal);
    const inputs = [position.toFixed(3), camera.centre, camera.size, camera.zoom, layers, window, suvDisplayMax];
    this.paintOnChange([...inputs, scene.viewer.progress], () => paintPlane(this.canvas, scene, camera));
    const { name, orientationLabels } = plane;
    this.renderContent({
      name,
      orientationLabels,
      caption: this.#formatCaption(),
      overlay: renderOverlay(scene, plane, camera),
      controls: this.#renderPositionSlider(position),
    });
  }

  #updateCamera() {
    const { camera } = this;
    const { viewer, display } = this.scene;
    const shouldRecentre =
      viewer.centreTarget !== this.#lastCameraTarget.centreTarget ||
      display.zoom !== camera.zoom ||
      `${this.size}` !== `${camera.size}`;
    const previousCursor = this.#lastCameraTarget.cursor ?? viewer.cursor;
    const hasMovedInPlane = camera.axes.some(
      (axis) => Math.abs(computeDotProduct(viewer.cursor, axis) - computeDotProduct(previousCursor, axis)) > 0.01,
    );
    Object.assign(camera, { size: this.size, zoom: display.zoom });
    if (shouldRecentre) camera.centreOn(viewer.cursor);
    else if (hasMovedInPlane && !this.#dragTarget) camera.keepInView(viewer.cursor);
    this.#lastCameraTarget = { cursor: viewer.cursor, centreTarget: viewer.centreTarget };
  }

  #formatCaption() {
    const grid = this.#grid;
    if (this.plane.normalAxis !== 2) return this.plane.name;
    const sliceOffset = grid.getSliceOffset(grid.findVoxel(this.scene.viewer.cursor)[0]);
    const instanceNumber = grid.instanceNumbers[sliceOffset];
    // Show the Instance Number, as a PACS does, unless it is missing or not unique in the series.
    const isUnique =
      instanceNumber !== null &&
      grid.instanceNumbers.indexOf(instanceNumber) === grid.instanceNumbers.lastIndexOf(instanceNumber);
    return isUnique ? `Axial · image ${instanceNumber}` : `Axial · slice ${sliceOffset + 1} of ${grid.slices}`;
  }

  /** @param {number} position */
  #renderPositionSlider(position) {
    const { normal } = this.camera;
    const [low, high] = this.#grid.getExtent(normal);
    const handleInput = (/** @type {{ target: HTMLInputElement }} */ { target }) =>
      this.scene.moveCursorTo(setAxisPosition(this.scene.viewer.cursor, normal, target.valueAsNumber));
    return html`<input
      type="range"
      tabindex="-1"
      aria-label="${this.plane.name} position"
      min=${low}
      max=${high}
      step="any"
      .value=${live(String(position))}
      @input=${handleInput}
    />`;
  }

  /** @param {MouseEvent} event */
  #updatePointer(event) {
    const point = this.camera.unprojectPixel(this.getEventPixel(event), this.scene.viewer.cursor);
    updateState(this.scene.viewer, { pointer: { point, normal: this.camera.normal } });
    return point;
  }

  /** @param {PointerEvent} event */
  #handlePointerDown(event) {
    if (this.#dragTarget) return;
    const point = this.#updatePointer(event);
    this.setPointerCapture(event.pointerId);
    this.#dragTarget = event.button === 0 && !event.shiftKey ? "tool" : point;
    if (this.#dragTarget === "tool") this.scene.tool.press(point, this.plane);
  }

  /** @param {PointerEvent} event */
  #handlePointerMove(event) {
    if (!event.isPrimary) return;
    if (this.#dragTarget && this.#dragTarget !== "tool")
      this.camera.panPointToPixel(this.#dragTarget, this.getEventPixel(event));
    const point = this.#updatePointer(event);
    this.scene.tool.move?.(point, this.plane, this.#dragTarget === "tool");
  }

  #handlePointerRelease() {
    const { tool, viewer } = this.scene;
    if (this.#dragTarget === "tool") tool.release?.(viewer.pointer?.point ?? viewer.cursor, this.plane);
    this.#dragTarget = null;
  }

  /** @param {WheelEvent} event */
  #handleWheel(event) {
    event.preventDefault();
    const point = this.#updatePointer(event);
    if (!event.ctrlKey) return this.#stepCursor(this.plane.normalAxis, -this.#wheelAccumulator.consumeEvent(event));
    scaleZoom(this.scene.display, ZOOM_PER_WHEEL_PIXEL ** -event.deltaY);
    this.camera.zoom = this.scene.display.zoom;
    this.camera.panPointToPixel(point, this.getEventPixel(event));
  }

  /** @param {KeyboardEvent} event */
  #handleKeydown(event) {
    const { horizontalAxis, verticalAxis, verticalSign, normalAxis } = this.plane;
    /** @type {Record<string, number[] | undefined>} */
    const moves = {
      ArrowLeft: [horizontalAxis, -1],
      ArrowRight: [horizontalAxis, 1],
      ArrowUp: [verticalAxis, -verticalSign],
      ArrowDown: [verticalAxis, verticalSign],
      PageUp: [normalAxis, 1],
      PageDown: [normalAxis, -1],
    };
    const [move, { tool, viewer }] = [moves[event.key], this.scene];
    if (event.target !== this || event.ctrlKey || event.metaKey || event.altKey || !(move || event.key === "Enter"))
      return;
    event.preventDefault();
    updateState(viewer, { pointer: null });
    if (move) {
      this.#stepCursor(move[0], move[1] * (event.shiftKey ? SHIFT_STEP_COUNT : 1));
      tool.move?.(viewer.cursor, this.plane, false);
    } else {
      tool.press(viewer.cursor, this.plane);
      tool.release?.(viewer.cursor, this.plane);
    }
  }

  /**
   * @param {number} axis
   * @param {number} steps
   */
  #stepCursor(axis, steps) {
    if (steps) this.scene.moveCursorTo(this.#grid.stepAlongAxis(this.scene.viewer.cursor, axis, steps));
  }
}

customElements.define("plane-view", PlaneView);
