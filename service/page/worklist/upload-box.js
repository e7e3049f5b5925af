/** @import { Upload } from "./uploads.js" */
import { getJobRoute } from "../routes.js";
import { html, repeat } from "../html.js";
import { dismissUpload, enqueueUpload, uploadPhantom, uploadSelectedFiles } from "./uploads.js";

export const renderUploadBox = () => html`
  <section class="card drop-zone">
    <div>
      <h2>Drop studies here</h2>
      <p class="muted">Folders or zips of DICOM files, with the CT and its PET. Each study becomes a job.</p>
    </div>
    ${renderFilePickers(html`<button @click=${uploadPhantom}>Try the phantom</button>`)}
  </section>
`;

/** @param {unknown} otherButtons */
export const renderFilePickers = (otherButtons = "") => html`
  <p class="actions">
    <button @click=${() => document.getElementById("directory")?.click()}>Choose a folder</button>
    <button @click=${() => document.getElementById("files")?.click()}>Choose zips or files</button>
    ${otherButtons}
  </p>
  <input id="directory" type="file" webkitdirectory hidden @change=${handleFileInput} />
  <input id="files" type="file" multiple hidden @change=${handleFileInput} />
`;

/** @param {readonly Upload[]} uploads */
export const renderUploadList = (uploads) => html`
  <ul class="uploads" aria-label="Uploads">
    ${repeat(uploads, ({ id }) => id, renderUploadRow)}
  </ul>
`;

/** @param {{ currentTarget: HTMLInputElement }} event */
function handleFileInput({ currentTarget: input }) {
  uploadSelectedFiles([...(input.files ?? [])]);
  input.value = "";
}

/** @param {Upload} upload */
const renderUploadRow = (upload) => html`
  <li>
    <strong>${upload.name}</strong>
    ${renderUploadStatus(upload)}
    <button class="text-button" @click=${() => dismissUpload(upload)}>
      ${upload.error || upload.jobId ? "Dismiss" : "Cancel"}
    </button>
  </li>
`;

/** @param {Upload} upload */
function renderUploadStatus(upload) {
  if (upload.jobId)
    return html`<span
      >Received. <a href=${getJobRoute(upload.jobId)} @click=${() => dismissUpload(upload)}>Open</a></span
    >`;
  if (upload.error) {
    return html`<span class="danger" role="alert">${upload.error}</span>
      <button @click=${() => enqueueUpload(upload)}>Send again</button>`;
  }
  if (upload.progress === null) return html`<span class="muted">Waiting to be sent</span>`;
  return html`<progress aria-label="Upload" value=${upload.progress}></progress>`;
}
