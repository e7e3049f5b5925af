// Converts masks to and from the API's slices, which use COCO's compressed run-length encoding (RLE).

/** @import { MaskSlice } from "../api/schemas.js" */
/** @import { Grid } from "./grid.js" */
/** @import { Mask, Runs } from "./mask.js" */
import { createMask } from "./mask.js";

// Each character holds 5 bits of a run length, least significant first. From index 3, lengths[i] is stored as its
// difference from lengths[i - 2].
const CHAR_CODE_OFFSET = 48;
const BITS_PER_CHAR = 5;
const [VALUE_MASK, SIGN_BIT, CONTINUATION_BIT] = [0x1f, 0x10, 0x20];

/** @type {(slices: MaskSlice[]) => Mask} */
export const decodeMask = (slices) =>
  createMask(slices.map(({ slice_index, mask }) => [slice_index, decodeRuns(mask.counts)]));

/** @type {(mask: Mask, grid: Grid) => MaskSlice[]} */
export const encodeMask = (mask, { rows, columns }) =>
  [...mask].map(([slice, runs]) => ({
    slice_index: slice,
    mask: { size: [rows, columns], counts: encodeRuns(runs, rows * columns) },
  }));

/** @type {(counts: string) => Runs} */
function decodeRuns(counts) {
  /** @type {number[]} */
  const lengths = [];
  for (let position = 0; position < counts.length;) {
    let [value, shift, digit] = [0, 0, CONTINUATION_BIT];
    for (; digit & CONTINUATION_BIT; shift += BITS_PER_CHAR) {
      digit = counts.charCodeAt(position++) - CHAR_CODE_OFFSET;
      value |= (digit & VALUE_MASK) << shift;
    }
    if (digit & SIGN_BIT) value |= -1 << shift;
    lengths.push(value + (lengths.length > 2 ? lengths[lengths.length - 2] : 0));
  }
  let pixelIndex = 0;
  return lengths.slice(0, lengths.length - (lengths.length % 2)).map((length) => (pixelIndex += length));
}

/** @type {(runs: Runs, pixelCount: number) => string} */
function encodeRuns(runs, pixelCount) {
  const boundaries = runs.at(-1) === pixelCount ? runs : [...runs, pixelCount];
  const lengths = boundaries.map((pixelIndex, index) => pixelIndex - (boundaries[index - 1] ?? 0));
  let counts = "";
  lengths.forEach((length, index) => {
    for (let value = length - (index > 2 ? lengths[index - 2] : 0), hasMore = true; hasMore;) {
      const digit = value & VALUE_MASK;
      value >>= BITS_PER_CHAR;
      hasMore = value !== (digit & SIGN_BIT ? -1 : 0);
      counts += String.fromCharCode(CHAR_CODE_OFFSET + digit + (hasMore ? CONTINUATION_BIT : 0));
    }
  });
  return counts;
}
