// Keyboard shortcuts of the review screen, and the dialog that lists them.

/** @import { Finding } from "./draft.js" */
/** @import { Review } from "./session.js" */
/** @import { ToolName } from "./tools.js" */
import { html } from "../html.js";
import { clamp } from "../imaging/vectors.js";
import { updateState } from "../state.js";
import { createDisplayShortcuts } from "../viewer/viewer.js";
import {
  getSelectedFinding,
  goToAdjacentFinding,
  redoEdit,
  setFindingKind,
  toggleAccepted,
  undoEdit,
} from "./actions.js";
import { LESION_KINDS } from "./draft.js";
import { signAndOpenNextStudy, signReview } from "./signing.js";
import { BRUSH_DIAMETER_RANGE_MM, TOOLS, selectTool } from "./tools.js";

/** @type {(review: Review) => Record<string, () => unknown>} */
export function createReviewShortcuts(review) {
  const withSelectedFinding = (/** @type {(finding: Finding) => unknown} */ action) => () => {
    const finding = getSelectedFinding(review);
    if (finding) action(finding);
  };
  const createBrushResizer = (/** @type {number} */ steps) => () =>
    updateState(review, {
      brushMm: clamp(
        review.brushMm + steps * BRUSH_DIAMETER_RANGE_MM[2],
        BRUSH_DIAMETER_RANGE_MM[0],
        BRUSH_DIAMETER_RANGE_MM[1],
      ),
    });
  const toolShortcuts = Object.entries(TOOLS).map(([tool, { key }]) => [
    key,
    () => selectTool(review, /** @type {ToolName} */ (tool)),
  ]);
  return {
    ...createDisplayShortcuts(review.display),
    ...Object.fromEntries(toolShortcuts),
    escape: () => selectTool(review, "navigate"),
    n: () => goToAdjacentFinding(review, 1),
    p: () => goToAdjacentFinding(review, -1),
    x: withSelectedFinding((finding) => toggleAccepted(review, finding)),
    t: withSelectedFinding(
      (finding) =>
        finding.isAccepted &&
        setFindingKind(
          review,
          finding,
          LESION_KINDS[LESION_KINDS.findIndex((kind) => kind === finding.kind) + 1] ?? null,
        ),
    ),
    "[": createBrushResizer(-1),
    "]": createBrushResizer(1),
    "ctrl+z": () => undoEdit(review),
    "ctrl+shift+z": () => redoEdit(review),
    "ctrl+y": () => redoEdit(review),
    "ctrl+s": () => signReview(review),
    "ctrl+enter": () => signAndOpenNextStudy(review),
    "?": showShortcutDialog,
  };
}

export const showShortcutDialog = () => document.querySelector("dialog")?.showModal();

const SHORTCUT_DESCRIPTIONS = [
  ["N, P", "Go to the next or the previous finding"],
  ["X", "Reject it, or accept it"],
  ["T", "Name it a tumour, a node or a metastasis"],
  ["V A B E", "Navigate, add, paint, erase"],
  ["C J M L U", "Cut, join, ruler, liver reference, PET offset"],
  ["Arrows", "Move the cursor in a view; with Shift, ten times as far. On the MIP, turn it and change the level"],
  ["Page Up, Page Down", "Scroll through the slices"],
  ["Enter", "Use the tool at the cursor. On the MIP, at the hottest point of that level"],
  ["[ ]", "A smaller or a larger brush"],
  ["Ctrl Z, Ctrl Y", "Undo, redo"],
  ["1 2 3", "Soft-tissue, lung or bone window"],
  ["F, O", "Fused, CT or PET; outlines on or off"],
  ["+ − Z", "Zoom in, zoom out, enlarge one view"],
  ["R", "Rotate the MIP"],
  ["Ctrl S", "Sign"],
  ["Ctrl Enter", "Sign, and open the next study"],
];

export const renderShortcutDialog = () => html`
  <dialog class="card" aria-label="Keys" closedby="any">
    <form method="dialog" class="actions space-between">
      <h2>Keys</h2>
      <button>Close</button>
    </form>
    <table>
      ${SHORTCUT_DESCRIPTIONS.map(
        ([keys, action]) =>
          html`<tr>
            <th><kbd>${keys}</kbd></th>
            <td>${action}</td>
          </tr>`,
      )}
    </table>
  </dialog>
`;
