// Paints a plane of the CT and the PET on a canvas, which the browser scales to the view.

/** @import { Palette } from "../imaging/palettes.js" */
/** @import { Camera } from "./camera.js" */
/** @import { Scene } from "./viewer-state.js" */
import { GREY, HEAT, INVERSE_GREY, applyPalette } from "../imaging/palettes.js";
import { CT_WINDOWS } from "./viewer-state.js";

// More pixels than a 512 × 512 CT slice, and few enough for 30 frames per second without a GPU.
const MAX_PIXEL_COUNT = 400_000;
// Denser sampling does not improve the interpolated image.
const MAX_SAMPLES_PER_VOXEL = 2.5;
const MR_WINDOW = [-1000, 400];

/** @type {(canvas: HTMLCanvasElement, scene: Scene, camera: Camera) => void} */
export function paintPlane(canvas, { images: { ct, suv }, display, viewer }, camera) {
  const minCellPixels = Math.max(Math.sqrt((camera.size[0] * camera.size[1]) / MAX_PIXEL_COUNT), 1 / devicePixelRatio);

  /** @type {(target: HTMLCanvasElement, volume: typeof ct, palette: Palette, range: number[]) => HTMLCanvasElement} */
  function paintLayer(target, volume, palette, range) {
    const raster = camera.createRaster(
      viewer.cursor,
      Math.max(minCellPixels, volume.grid.spacing[0] / MAX_SAMPLES_PER_VOXEL / camera.scale),
    );
    return putPixels(target, applyPalette(volume.sample(raster), palette, range), raster.width);
  }

  if (suv && display.layers === "pet") return void paintLayer(canvas, suv, INVERSE_GREY, [0, display.suvDisplayMax]);
  paintLayer(canvas, ct, GREY, viewer.isCt ? CT_WINDOWS[display.window] : MR_WINDOW);
  if (suv && display.layers === "fused") {
    const petCanvas = paintLayer(document.createElement("canvas"), suv, HEAT, [0, display.suvDisplayMax]);
    getContext2d(canvas).drawImage(petCanvas, 0, 0, canvas.width, canvas.height);
  }
}

/** @type {(canvas: HTMLCanvasElement, pixels: Uint8ClampedArray<ArrayBuffer>, width: number) => HTMLCanvasElement} */
export function putPixels(canvas, pixels, width) {
  const image = new ImageData(pixels, width);
  if (canvas.width !== width || canvas.height !== image.height) Object.assign(canvas, { width, height: image.height });
  getContext2d(canvas).putImageData(image, 0, 0);
  return canvas;
}

/** @type {(canvas: HTMLCanvasElement) => CanvasRenderingContext2D} */
const getContext2d = (canvas) => /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
