// The upload queue. Uploads run sequentially and continue across screens.

/** @import { Job } from "../api/schemas.js" */
/** @import { PathEntry, StudyGroup } from "./study-groups.js" */
import { getJobRoute } from "../routes.js";
import { awaitBody, sendRequest, uploadFiles } from "../api/http.js";
import { generateUid } from "../review/draft.js";
import { state, updateState } from "../state.js";
import { formatError } from "../formatting.js";
import { groupFilesByStudy } from "./study-groups.js";

/**
 * @typedef {object} Upload
 * @property {string} id The idempotency key, so that a retry after a lost response returns the same job.
 * @property {string} name
 * @property {(signal: AbortSignal) => Promise<StudyGroup[]>} readStudies Each study after the first becomes another upload.
 * @property {AbortController} abortController
 * @property {number | null} progress The uploaded fraction, or null while queued.
 * @property {string} error
 * @property {string} jobId Empty until the service has created the job.
 */

const MAX_NAME_LENGTH = 100;

let uploadQueue = Promise.resolve();

/** @param {File[]} files */
export function uploadSelectedFiles(files) {
  const entries = files.map((file) => ({ file, path: file.webkitRelativePath || file.name }));
  if (files.length) addUpload(entries[0].path.split("/")[0], (signal) => groupFilesByStudy(entries, signal));
}

export function uploadPhantom() {
  addUpload("Phantom", async () => [
    { name: "Phantom", files: [await awaitBody((await sendRequest("/v1/phantom")).blob())] },
  ]);
}

/** @param {DataTransfer} dataTransfer */
export function uploadDroppedItems(dataTransfer) {
  const items = [...dataTransfer.items].filter(({ kind }) => kind === "file");
  // DataTransfer items are readable only during the drop event.
  const entries = items.flatMap((item) => item.webkitGetAsEntry() ?? item.getAsFile() ?? []);
  if (entries.length)
    addUpload(entries[0].name, async (signal) =>
      groupFilesByStudy((await Promise.all(entries.map(readFilesRecursively))).flat(), signal),
    );
}

/** @param {Upload} upload */
export function enqueueUpload(upload) {
  updateState(upload, { progress: null, error: "" });
  uploadQueue = uploadQueue
    .then(() => transferUpload(upload))
    .catch((error) => updateState(upload, { error: formatError(error) }));
}

/** @param {Upload} upload */
export function dismissUpload(upload) {
  upload.abortController.abort();
  updateState(state, { uploads: state.uploads.filter((other) => other !== upload) });
}

/** @type {(name: string, readStudies: Upload["readStudies"]) => void} */
function addUpload(name, readStudies) {
  const upload = {
    id: generateUid(),
    name,
    readStudies,
    abortController: new AbortController(),
    progress: null,
    error: "",
    jobId: "",
  };
  updateState(state, { uploads: [...state.uploads, upload] });
  enqueueUpload(upload);
}

/** @param {Upload} upload */
async function transferUpload(upload) {
  const { signal } = upload.abortController;
  const [study, ...otherStudies] = await upload.readStudies(signal);
  signal.throwIfAborted();
  if (!study) throw new Error("The folder has no files. Choose a folder or a zip of DICOM files.");
  updateState(upload, { name: study.name, readStudies: async () => [study] });
  for (const other of otherStudies) addUpload(other.name, async () => [other]);
  const options = {
    query: { name: upload.name.slice(-MAX_NAME_LENGTH) },
    headers: { "Idempotency-Key": upload.id },
    signal,
  };
  /** @type {Job} */
  const job = await uploadFiles("/v1/jobs", study.files, options, (progress) => updateState(upload, { progress }));
  updateState(upload, { jobId: job.id });
  // Open the job only if this is the only upload, and from a screen that offers uploads.
  const { screen } = state;
  if (state.uploads.length === 1 && (screen.kind === "worklist" || (screen.kind === "job" && screen.job.error))) {
    dismissUpload(upload);
    location.hash = getJobRoute(job.id);
  }
}

/** @type {(entry: FileSystemEntry | File) => Promise<PathEntry[]>} */
async function readFilesRecursively(entry) {
  if (entry instanceof File) return [{ file: entry, path: entry.name }];
  if (entry.isFile) {
    const file = await new Promise((resolve, reject) =>
      /** @type {FileSystemFileEntry} */ (entry).file(resolve, reject),
    );
    return [{ file, path: entry.fullPath.slice(1) }];
  }
  const reader = /** @type {FileSystemDirectoryEntry} */ (entry).createReader();
  /** @type {() => Promise<FileSystemEntry[]>} */
  const readNextBatch = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
  const files = [];
  for (let batch = await readNextBatch(); batch.length; batch = await readNextBatch()) {
    files.push(...(await Promise.all(batch.map(readFilesRecursively))).flat());
  }
  return files;
}
