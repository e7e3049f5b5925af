/** @import { Query } from "../api/http.js" */
import { downloadFile } from "../api/http.js";
import { renderCopyButton } from "../clipboard.js";
import { html } from "../html.js";

/** @type {(name: "comparison" | "timeline", query: Query) => unknown} */
export function renderDownloads(name, query) {
  const path = `/v1/${name}s`;
  return html`
    <h2>Files</h2>
    <p class="actions downloads">
      ${renderCopyButton(`${path}/report`, { ...query, format: "txt" })}
      <button @click=${() => downloadFile(`${path}/report`, query)}>${name}.pdf</button>
      <button @click=${() => downloadFile(`${path}/picture`, query)}>${name}.png</button>
      <button @click=${() => downloadFile(path, query)}>${name}.json</button>
    </p>
  `;
}
