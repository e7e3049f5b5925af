// Downloads a job's voxels: first the key slices and the MIP, which are small and already stored, then the rest.

/** @import { GridFile } from "../imaging/grid.js" */
/** @import { Point } from "../imaging/vectors.js" */
/** @import { Job } from "./schemas.js" */
import { Grid } from "../imaging/grid.js";
import { Mip } from "../imaging/mip.js";
import { Volume } from "../imaging/volume.js";
import { awaitBody, fetchJson, sendRequest } from "./http.js";

/**
 * @typedef {{ ct: Volume, suv: Volume | null }} Volumes On their native grids.
 * @typedef {Volumes & { mip: Mip | null, bodyCentre: Point }} Images
 * @typedef {{ ct: GridFile, suv: GridFile | null }} GridFiles
 * @typedef {(fraction: number) => void} ProgressHandler
 */

const MIN_TISSUE_HU = -200;
const NEWLINE = 10;

/**
 * Fetch the images with their key slices. A job from before release 0.3.0 has none, so all its slices are fetched.
 * @type {(job: Job, onProgress: ProgressHandler, signal: AbortSignal) => Promise<Images>}
 */
export async function fetchInitialImages(job, onProgress, signal) {
  const path = job.links["key_slices.raw"];
  if (path) return awaitBody((await sendRequest(path, { signal })).bytes().then(parseKeySlices), signal);
  const volumes = createEmptyVolumes(await fetchJson(job.links["grid.json"], { signal }));
  await fetchRemainingSlices(job, volumes, onProgress, signal);
  return createImages(volumes, null);
}

/**
 * Complete `volumes`. The PET is first, so that a fused slice is never shown without its uptake.
 * @type {(job: Job, volumes: Volumes, onProgress: ProgressHandler, signal: AbortSignal) => Promise<void>}
 */
export async function fetchRemainingSlices({ links }, { ct, suv }, onProgress, signal) {
  const suvByteCount = suv?.voxels.byteLength ?? 0;

  /** @type {(name: string, volume: Volume | null, precedingByteCount: number) => Promise<void>} */
  async function fetchVolume(name, volume, precedingByteCount) {
    if (!volume || volume.isComplete) return;
    const reportProgress = (/** @type {number} */ byteCount) =>
      onProgress((precedingByteCount + byteCount) / (suvByteCount + ct.voxels.byteLength));
    await awaitBody(readBodyInto(volume, await sendRequest(links[name], { signal }), reportProgress), signal);
  }

  await fetchVolume("suv.raw", suv, 0);
  await fetchVolume("ct.raw", ct, suvByteCount);
}

/** @type {(bytes: Uint8Array) => Images} */
export function parseKeySlices(bytes) {
  let offset = bytes.indexOf(NEWLINE) + 1;
  /** @type {{ grids: GridFiles, ct_range: number[], suv_range: number[], mip: GridFile | null }} */
  const header = JSON.parse(new TextDecoder().decode(bytes.subarray(0, offset)));

  /** @type {(volume: Volume, range: number[]) => Volume} */
  function readSlices(volume, [start, stop]) {
    const sliceByteCount = getSliceByteCount(volume);
    const slab = bytes.subarray(offset, (offset += (stop - start) * sliceByteCount));
    new Uint8Array(volume.voxels.buffer).set(slab, start * sliceByteCount);
    volume.loadedSlices.fill(1, start, stop);
    return volume;
  }

  const { ct, suv } = createEmptyVolumes(header.grids);
  readSlices(ct, header.ct_range);
  if (suv) readSlices(suv, header.suv_range);
  const frontalMip =
    header.mip && readSlices(createEmptyVolume(header.mip, Float32Array), [0, header.mip.origins.length]);
  checkByteCount(bytes.length, offset);
  return createImages({ ct, suv }, frontalMip);
}

/** @type {(volumes: Volumes, frontalMip: Volume | null) => Images} */
const createImages = ({ ct, suv }, frontalMip) => ({
  ct,
  suv,
  mip: suv && new Mip(suv, frontalMip),
  bodyCentre: ct.estimateBodyCentre(MIN_TISSUE_HU),
});

/** @type {(grids: GridFiles) => Volumes} */
const createEmptyVolumes = ({ ct, suv }) => ({
  ct: createEmptyVolume(ct, Int16Array),
  suv: suv && createEmptyVolume(suv, Float32Array),
});

/** @type {(gridFile: GridFile, ArrayType: Int16ArrayConstructor | Float32ArrayConstructor) => Volume} */
const createEmptyVolume = (gridFile, ArrayType) =>
  new Volume(new ArrayType(gridFile.origins.length * gridFile.rows * gridFile.columns), new Grid(gridFile), false);

/** @param {Volume} volume */
const getSliceByteCount = ({ voxels, grid }) => voxels.byteLength / grid.slices;

/**
 * Stream the body of `response` into `volume`, so that a 300 MB CT is never in memory twice.
 * @type {(volume: Volume, response: Response, onProgress: (byteCount: number) => void) => Promise<void>}
 */
async function readBodyInto(volume, response, onProgress) {
  const bytes = new Uint8Array(volume.voxels.buffer);
  let byteCount = 0;
  for await (const chunk of response.body ?? []) {
    bytes.set(chunk, byteCount);
    byteCount += chunk.length;
    volume.loadedSlices.fill(1, 0, Math.floor(byteCount / getSliceByteCount(volume)));
    onProgress(byteCount);
  }
  checkByteCount(byteCount, bytes.length);
}

/** @type {(byteCount: number, expectedCount: number) => void} */
function checkByteCount(byteCount, expectedCount) {
  if (byteCount !== expectedCount) throw new RangeError(`Expected ${expectedCount} bytes, but received ${byteCount}.`);
}
