const PIXELS_PER_STEP = 30;

/** Converts wheel events to integer steps: one per mouse wheel notch, or one per PIXELS_PER_STEP on a trackpad. */
export class WheelAccumulator {
  #accumulatedPixels = 0;

  /** @param {Pick<WheelEvent, "deltaY" | "deltaMode">} event */
  consumeEvent({ deltaY, deltaMode }) {
    const isNotch = deltaMode !== 0 || Math.abs(deltaY) >= PIXELS_PER_STEP;
    this.#accumulatedPixels = isNotch ? Math.sign(deltaY) * PIXELS_PER_STEP : this.#accumulatedPixels + deltaY;
    const steps = Math.trunc(this.#accumulatedPixels / PIXELS_PER_STEP);
    this.#accumulatedPixels -= steps * PIXELS_PER_STEP;
    return steps;
  }
}
