/** @import { Scene } from "./viewer-state.js" */
import { html, render } from "../html.js";
import { toggleEnlargedView } from "./viewer-state.js";

/**
 * Base class of the plane and MIP views: a canvas under an SVG overlay, drawn together at most once per animation
 * frame.
 * @abstract
 */
export class View extends HTMLElement {
  canvas = document.createElement("canvas");
  /** @type {Scene} */
  #scene = /** @type {never} */ (null);
  #isDrawScheduled = false;
  #lastPaintInputs = "";
  #resizeObserver = new ResizeObserver(() => this.redraw());

  get scene() {
    return this.#scene;
  }

  set scene(scene) {
    this.#scene = scene;
    this.redraw();
  }

  get size() {
    return [this.clientWidth, this.clientHeight];
  }

  connectedCallback() {
    this.#resizeObserver.observe(this);
  }

  disconnectedCallback() {
    this.#resizeObserver.disconnect();
  }

  redraw() {
    if (this.#isDrawScheduled) return;
    this.#isDrawScheduled = true;
    requestAnimationFrame(() => {
      this.#isDrawScheduled = false;
      if (this.clientWidth && this.clientHeight) this.draw();
    });
  }

  /** @abstract */
  draw() {}

  /**
   * Call `paint` if `inputs` differ from those of the previous call.
   * @param {unknown[]} inputs
   * @param {() => void} paint
   */
  paintOnChange(inputs, paint) {
    if (this.#lastPaintInputs !== (this.#lastPaintInputs = inputs.join())) paint();
  }

  /**
   * @param {object} parts
   * @param {string} parts.name
   * @param {string} parts.caption
   * @param {string} parts.orientationLabels
   * @param {unknown} parts.overlay SVG, in the view's pixels.
   * @param {unknown} parts.controls
   */
  renderContent({ name, caption, orientationLabels, overlay, controls }) {
    const { display } = this.scene;
    const label = display.enlargedView ? "Show all views" : `Enlarge the ${name} view`;
    const content = html`
      ${this.canvas}
      <svg aria-hidden="true">${overlay}</svg>
      <span class="caption">${caption}</span>
      <span class="side left">${orientationLabels[0]}</span>
      <span class="side right">${orientationLabels[1]}</span>
      <div class="controls" @pointerdown=${(/** @type {Event} */ event) => event.stopPropagation()}>
        <button
          tabindex="-1"
          aria-label=${label}
          title="${label} (Z)"
          @click=${() => toggleEnlargedView(display, name)}
        >
          <svg viewBox="0 0 16 16">
            <path d=${display.enlargedView ? "M2 6h4V2M14 10h-4v4" : "M2 7V2h5M14 9v5H9"} />
          </svg>
        </button>
        ${controls}
      </div>
    `;
    render(content, this);
  }

  /** @param {MouseEvent} event */
  getEventPixel({ clientX, clientY }) {
    const { left, top } = this.getBoundingClientRect();
    return [clientX - left, clientY - top];
  }
}
