// The tools, which handle pointer presses, drags and Enter in a view.

/** @import { Mask } from "../imaging/mask.js" */
/** @import { Point } from "../imaging/vectors.js" */
/** @import { Line, Tool } from "../viewer/viewer-state.js" */
/** @import { Review } from "./session.js" */
import { EMPTY_MASK, hasOverlap, mergeMasks } from "../imaging/mask.js";
import { getViewDirections } from "../imaging/planes.js";
import { createStrokeMask } from "../imaging/brush-masks.js";
import { computeDistance, computeDotProduct, setAxisPosition } from "../imaging/vectors.js";
import { focusAfterRender, showInfoToast, updateState } from "../state.js";
import { centreViewsOn, hasAllSlices, moveCursor } from "../viewer/viewer-state.js";
import {
  addLesionAtPoint,
  cutLesionAlongLine,
  findFindingAtPoint,
  getCtGrid,
  getListedFindings,
  getSelectedFinding,
  joinSelectedWith,
  setLiverReference,
} from "./actions.js";
import { createFinding, generateUid, getAcceptedFindings, getFinding, paintStroke } from "./draft.js";
import { eraseStrokeAndFragments } from "./erasing.js";
import { setPetOffsetToPoint } from "./pet-offset.js";
import { canEdit, editDraft, updateWork } from "./session.js";

/**
 * @typedef {"navigate" | "add" | "paint" | "erase" | "cut" | "join" | "ruler" | "liver" | "offset"} ToolName
 * @typedef {{ name: string, key: string, hint: string, modifiesDraft: boolean, needsPet?: boolean, create: (review: Review) => Tool }} ToolDefinition
 */

/** [min, max, step]. */
export const BRUSH_DIAMETER_RANGE_MM = [2, 60, 2];
const MIN_LINE_LENGTH_MM = 1;

/** @type {Record<ToolName, ToolDefinition>} */
export const TOOLS = {
  navigate: {
    name: "Navigate",
    key: "v",
    hint: "Click to move the cursor. The wheel scrolls, Ctrl and the wheel zoom, the right button pans.",
    modifiesDraft: false,
    create: createNavigateTool,
  },
  add: {
    name: "Add",
    key: "a",
    hint: "Click a hot spot or a nodule to outline it.",
    modifiesDraft: true,
    create: (review) => createPointTool(review, (point) => addLesionAtPoint(review, point)),
  },
  paint: {
    name: "Paint",
    key: "b",
    hint: "Start on a lesion to extend it, or elsewhere for a new one.",
    modifiesDraft: true,
    create: (review) => createBrushTool(review, true),
  },
  erase: {
    name: "Erase",
    key: "e",
    hint: "The brush is a ball, so it reaches the slices above and below.",
    modifiesDraft: true,
    create: (review) => createBrushTool(review, false),
  },
  cut: {
    name: "Cut",
    key: "c",
    hint: "Draw a line across a lesion to split it in two, through all its slices.",
    modifiesDraft: true,
    create: (review) =>
      createLineTool(
        review,
        () => "",
        (line) => cutLesionAlongLine(review, line),
      ),
  },
  join: {
    name: "Join",
    key: "j",
    hint: "Click the lesion to join to the selected one, in a view or in the list.",
    modifiesDraft: true,
    create: (review) =>
      createPointTool(review, (point) => {
        const other = findFindingAtPoint(review, point);
        if (other) joinSelectedWith(review, other);
      }),
  },
  ruler: {
    name: "Ruler",
    key: "m",
    hint: "Drag, or click both ends. Rulers are not saved.",
    modifiesDraft: false,
    create: (review) =>
      createLineTool(
        review,
        (mm) => `${mm.toFixed(1)} mm`,
        (line) => updateState(review, { rulers: [...review.rulers, line] }),
      ),
  },
  liver: {
    name: "Liver",
    key: "l",
    hint: "Click normal liver in the right lobe, to put the 3 cm reference there.",
    modifiesDraft: true,
    needsPet: true,
    create: (review) => createPointTool(review, (point) => setLiverReference(review, point)),
  },
  offset: {
    name: "Offset",
    key: "u",
    hint: "Click the centre of the selected lesion's uptake, to measure it there.",
    modifiesDraft: true,
    needsPet: true,
    create: (review) =>
      createPointTool(review, (point) => setPetOffsetToPoint(review, getSelectedFinding(review), point)),
  },
};

/** @type {(review: Review, tool: ToolName) => boolean} */
export const canUseTool = (review, tool) =>
  (canEdit(review) || !TOOLS[tool].modifiesDraft) && (!TOOLS[tool].needsPet || Boolean(review.viewer.images?.suv));

/**
 * Create the handlers of `tool`. Only navigation works before all slices are loaded, so that nothing is drawn on a slice
 * that the reader cannot see.
 * @type {(review: Review, tool: ToolName) => Tool}
 */
export const createTool = (review, tool) =>
  tool === "navigate" || hasAllSlices(review.viewer)
    ? TOOLS[tool].create(review)
    : { press: () => showInfoToast(`${TOOLS[tool].name} is available when all slices have loaded.`) };

/**
 * Activate `tool` and focus a view, where Enter applies it.
 * @type {(review: Review, tool: ToolName) => void}
 */
export function selectTool(review, tool) {
  if (!canUseTool(review, tool)) return;
  updateWork(review, { tool, line: null, stroke: null });
  if (TOOLS[tool].modifiesDraft) updateState(review.display, { showsContours: true });
  if (!document.activeElement?.matches(".view")) focusAfterRender("plane-view:not([hidden])");
}

/** @type {(review: Review) => Tool} */
function createNavigateTool(review) {
  return {
    ...createPointTool(review, (point) => {
      const finding = findFindingAtPoint(review, point) ?? findFindingAtPoint(review, point, getListedFindings(review));
      if (finding) updateState(review, { selectedUid: finding.uid });
    }),
    move: (point, _, isPressed) => isPressed && moveCursor(review.viewer, point),
  };
}

/**
 * Create a tool that moves the cursor to the pressed point and calls `action` with it. It also works on the MIP.
 * @type {(review: Review, action: (point: Point) => unknown) => Tool}
 */
const createPointTool = (review, action) => ({
  press(point, plane) {
    (plane ? moveCursor : centreViewsOn)(review.viewer, point);
    action(review.viewer.cursor);
  },
});

/** @type {(review: Review, isPainting: boolean) => Tool} */
function createBrushTool(review, isPainting) {
  /** @type {(from: Point, to: Point) => Mask} */
  const createBrushMask = (from, to) => createStrokeMask(getCtGrid(review), from, to, review.brushMm / 2);

  /** @param {Point} point */
  function extendStroke(point) {
    const { stroke, history } = review;
    if (!stroke) return;
    const [draft, mask] = [history.present, createBrushMask(stroke.lastPoint, point)];
    const finding = getFinding(draft, stroke.uid) ?? createFinding(EMPTY_MASK, stroke.uid);
    updateState(stroke, { lastPoint: point, mask: mergeMasks(stroke.mask, mask) });
    // Erasing applies the whole stroke to the initial draft, so that a fully erased lesion keeps its previous mask.
    const next = isPainting
      ? paintStroke(draft, finding, mask)
      : eraseStrokeAndFragments(stroke.initialDraft, stroke.mask, getCtGrid(review));
    editDraft(review, next, stroke);
  }

  return {
    press(point, plane) {
      if (!plane) return centreViewsOn(review.viewer, point);
      const brushMask = createBrushMask(point, point);
      const overlappingFindings = getAcceptedFindings(review.history.present).filter(({ mask }) =>
        hasOverlap(mask, brushMask),
      );
      const finding =
        findFindingAtPoint(review, point) ??
        overlappingFindings.find(({ uid }) => uid === review.selectedUid) ??
        overlappingFindings[0];
      const uid = finding?.uid ?? generateUid();
      updateState(review, {
        stroke: { uid, lastPoint: point, mask: EMPTY_MASK, initialDraft: review.history.present },
        selectedUid: finding || isPainting ? uid : review.selectedUid,
      });
      extendStroke(point);
    },
    move: (point, _, isPressed) => isPressed && extendStroke(point),
    release: () => updateWork(review, { stroke: null }),
  };
}

/**
 * Create a tool that draws a line in one plane, by a drag, by two clicks, or by Enter at each end.
 * @type {(review: Review, formatLabel: (millimetres: number) => string, onComplete: (line: Line) => void) => Tool}
 */
function createLineTool(review, formatLabel, onComplete) {
  /** @type {NonNullable<Tool["move"]>} */
  function move(point, plane) {
    if (review.line?.plane !== plane) return;
    // Project the start point onto the current slice, so that the line stays in the plane.
    const { normal } = getViewDirections(plane, getCtGrid(review));
    const from = setAxisPosition(review.line.from, normal, computeDotProduct(point, normal));
    updateState(review, { line: { from, to: point, plane, label: formatLabel(computeDistance(from, point)) } });
  }

  return {
    press(point, plane) {
      if (!plane) centreViewsOn(review.viewer, point);
      else if (review.line?.plane !== plane)
        updateState(review, { line: { from: point, to: point, plane, label: "" } });
    },
    move,
    release(point, plane) {
      move(point, plane, false);
      const { line } = review;
      if (!line || computeDistance(line.from, line.to) < MIN_LINE_LENGTH_MM) return;
      updateState(review, { line: null });
      onComplete(line);
    },
  };
}
