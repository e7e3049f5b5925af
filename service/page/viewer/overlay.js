// The SVG overlay of a plane view: contours, reference regions, rulers and the crosshair.

/** @import { Grid } from "../imaging/grid.js" */
/** @import { Mask } from "../imaging/mask.js" */
/** @import { Plane } from "../imaging/planes.js" */
/** @import { Point } from "../imaging/vectors.js" */
/** @import { Camera } from "./camera.js" */
/** @import { Line, MaskOverlay, Region, Scene } from "./viewer-state.js" */
import { svg } from "../html.js";
import { traceContour } from "../imaging/contour.js";
import { computeDotProduct, subtractVectors } from "../imaging/vectors.js";

// The central gap is wide enough not to cover a small nodule and its contour.
const CROSSHAIR_PATH = "M-22 0h8M22 0h-8M0 -22v8M0 22v-8";
const CROSSHAIR_RADIUS = 22;

/**
 * @type {WeakMap<Mask, Map<Plane, { position: number, path: string }>>} The most recent contour of each mask in each
 * plane.
 */
const contourCache = new WeakMap();

/** @type {(scene: Scene, plane: Plane, camera: Camera) => unknown} */
export function renderOverlay(scene, plane, camera) {
  const { viewer, display, maskOverlays, regions, lines, brushRadius } = scene;
  const [x, y] = camera.projectPoint([0, 0, 0]);
  const [brushX, brushY] = camera.projectPoint(viewer.pointer?.point ?? viewer.cursor);
  const hasBrush = brushRadius > 0 && (!viewer.pointer || viewer.pointer.normal === camera.normal);
  return svg`
    <g transform="translate(${x} ${y}) scale(${1 / camera.scale})">
      ${display.showsContours ? maskOverlays.map((maskOverlay) => renderContour(maskOverlay, scene, plane, camera)) : ""}
    </g>
    ${display.showsContours ? regions.map((region) => renderRegion(region, scene, plane, camera)) : ""}
    ${lines.filter((line) => line.plane === plane).map((line) => renderLine(line, scene, camera))}
    ${hasBrush ? svg`<circle class="brush" cx=${brushX} cy=${brushY} r=${brushRadius / camera.scale} />` : ""}
    ${renderCrosshair(camera.projectPoint(viewer.cursor))}
  `;
}

/** @type {(pixel: number[]) => unknown} */
export const renderCrosshair = ([x, y]) =>
  svg`<g transform="translate(${x} ${y})"><path class="halo" d=${CROSSHAIR_PATH} /><path class="crosshair" d=${CROSSHAIR_PATH} /></g>`;

/** @type {(maskOverlay: MaskOverlay, scene: Scene, plane: Plane, camera: Camera) => unknown} */
function renderContour({ mask, petMask, colour, label, style }, { images, viewer }, plane, camera) {
  const path = getContourPath(mask, images.ct.grid, viewer.cursor, plane, camera);
  const petPath = petMask && images.suv && getContourPath(petMask, images.suv.grid, viewer.cursor, plane, camera);
  return [
    petPath ? svg`<path class="metabolic" stroke=${colour} d=${petPath} />` : "",
    path &&
      svg`<path class="halo ${style}" d=${path} /><path class="contour ${style}" data-lesion=${label} stroke=${colour} d=${path} />`,
  ];
}

/** @type {(mask: Mask, grid: Grid, cursor: Point, plane: Plane, camera: Camera) => string} */
function getContourPath(mask, grid, cursor, plane, camera) {
  const position = computeDotProduct(cursor, camera.normal);
  const contoursByPlane = contourCache.get(mask) ?? new Map();
  if (contoursByPlane.get(plane)?.position !== position) {
    contourCache.set(mask, contoursByPlane.set(plane, { position, path: traceContour(mask, grid, plane, cursor) }));
  }
  return contoursByPlane.get(plane).path;
}

/** @type {(region: Region, scene: Scene, plane: Plane, camera: Camera) => unknown} */
function renderRegion({ centre, radius, halfHeight, label }, { viewer }, plane, camera) {
  const distanceToPlane = Math.abs(computeDotProduct(subtractVectors(centre, viewer.cursor), camera.normal));
  const isAxialCylinderSection = halfHeight && plane.normalAxis === 2;
  if (distanceToPlane >= (isAxialCylinderSection ? halfHeight : radius)) return "";
  const radiusX = (isAxialCylinderSection ? radius : Math.sqrt(radius ** 2 - distanceToPlane ** 2)) / camera.scale;
  const radiusY = halfHeight && !isAxialCylinderSection ? halfHeight / camera.scale : radiusX;
  const [x, y] = camera.projectPoint(centre);
  const renderShape = (/** @type {string} */ style) =>
    svg`<rect class=${style} x=${x - radiusX} y=${y - radiusY} width=${2 * radiusX} height=${2 * radiusY} rx=${radiusY === radiusX ? radiusX : 0} />`;
  return svg`
    ${renderShape("halo")} ${renderShape("region")}
    <text x=${x} y=${y - Math.max(radiusY, CROSSHAIR_RADIUS) - 5}>${label}</text>
  `;
}

/** @type {(line: Line, scene: Scene, camera: Camera) => unknown} */
function renderLine({ from, to, plane, label }, { viewer, images }, camera) {
  if (
    Math.abs(computeDotProduct(subtractVectors(from, viewer.cursor), camera.normal)) >
    images.ct.grid.spacing[plane.normalAxis] / 2
  )
    return "";
  const [[x1, y1], [x2, y2]] = [camera.projectPoint(from), camera.projectPoint(to)];
  return svg`
    <path class="halo" d="M${x1} ${y1}L${x2} ${y2}" /><path class="line" d="M${x1} ${y1}L${x2} ${y2}" />
    <circle class="end" cx=${x1} cy=${y1} r="2.5" /><circle class="end" cx=${x2} cy=${y2} r="2.5" />
    <text x=${(x1 + x2) / 2} y=${Math.min(y1, y2) - 8}>${label}</text>
  `;
}
