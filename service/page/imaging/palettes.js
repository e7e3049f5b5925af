import { clamp } from "./vectors.js";

/** @typedef {Uint32Array} Palette 256 colours, each packed as the four bytes of an ImageData pixel. */

const PET_OPACITY = 0.7;

// The same colours, in the same order, as in the SEG and the summary image.
const LESION_COLOURS = ["#06d6a0", "#3a86ff", "#c77dff", "#ff6384", "#00c8ff", "#aae63c"];

/** @type {(number: number) => string} */
export const getLesionColour = (number) => LESION_COLOURS[(number - 1) % LESION_COLOURS.length];

export const GREY = createPalette((level) => [level, level, level, 1]);

export const INVERSE_GREY = createPalette((level) => [1 - level, 1 - level, 1 - level, 1]);

/** Red through yellow to white, and transparent at low uptake. */
export const HEAT = createPalette((level) => [
  ...[0.35, -0.9, -2].map((offset) => 2.6 * level + offset),
  PET_OPACITY * clamp(4 * level - 0.3, 0, 1),
]);

/**
 * Map `values` in [low, high] to RGBA pixels through `palette`. NaN is transparent.
 * @type {(values: Float32Array, palette: Palette, range: readonly number[]) => Uint8ClampedArray<ArrayBuffer>}
 */
export function applyPalette(values, palette, [low, high]) {
  const pixels = new Uint32Array(values.length);
  const scale = 256 / (high - low);
  for (let index = 0; index < values.length; index++) {
    const level = (values[index] - low) * scale;
    pixels[index] = level > 0 ? palette[level < 255 ? level | 0 : 255] : level <= 0 ? palette[0] : 0;
  }
  return new Uint8ClampedArray(pixels.buffer);
}

/** @type {(getChannels: (level: number) => number[]) => Palette} */
function createPalette(getChannels) {
  const channels = Array.from({ length: 256 }, (_, level) => getChannels(level / 255)).flat();
  return new Uint32Array(Uint8ClampedArray.from(channels, (fraction) => 255 * fraction).buffer);
}
