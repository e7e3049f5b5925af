/** @import { Grid } from "./grid.js" */
/** @import { Mask } from "./mask.js" */

/** @typedef {{ slice: number, start: number, end: number, parent: Run | null }} Run A run within one image column. */

/**
 * Return the 26-connected components of `mask`.
 * @type {(mask: Mask, grid: Grid) => Mask[]}
 */
export function findConnectedComponents(mask, { rows }) {
  const runs = [...iterateColumnRuns(mask, rows)];
  const runsByColumn = Map.groupBy(runs, ({ slice, start }) => `${slice} ${Math.floor(start / rows)}`);
  for (const run of runs) {
    const column = Math.floor(run.start / rows);
    for (const [sliceStep, columnStep] of PRECEDING_COLUMN_STEPS) {
      const [start, end] = [run.start + columnStep * rows, run.end + columnStep * rows];
      for (const other of runsByColumn.get(`${run.slice + sliceStep} ${column + columnStep}`) ?? []) {
        const [root, otherRoot] = [findRoot(run), findRoot(other)];
        if (other.start <= end && start <= other.end && root !== otherRoot) root.parent = otherRoot;
      }
    }
  }
  return [...Map.groupBy(runs, findRoot).values()].map(joinRuns);
}

/** [slice, column] steps to the adjacent image columns that precede a column. */
const PRECEDING_COLUMN_STEPS = [
  [0, -1],
  [-1, -1],
  [-1, 0],
  [-1, 1],
];

/**
 * @param {Mask} mask
 * @param {number} rows
 * @returns {Generator<Run>}
 */
function* iterateColumnRuns(mask, rows) {
  for (const [slice, runs] of mask) {
    for (let index = 0; index < runs.length; index += 2) {
      for (let start = runs[index], end; start < runs[index + 1]; start = end) {
        end = Math.min(runs[index + 1], start - (start % rows) + rows);
        yield { slice, start, end, parent: null };
      }
    }
  }
}

/** @param {Run} run */
function findRoot(run) {
  for (; run.parent; run = run.parent) run.parent = run.parent.parent ?? run.parent;
  return run;
}

/** @type {(runs: Run[]) => Mask} */
function joinRuns(runs) {
  /** @type {Map<number, number[]>} */
  const mask = new Map();
  for (const { slice, start, end } of runs) {
    const sliceRuns = mask.get(slice) ?? [];
    if (sliceRuns.at(-1) === start) sliceRuns[sliceRuns.length - 1] = end;
    else sliceRuns.push(start, end);
    mask.set(slice, sliceRuns);
  }
  return mask;
}
