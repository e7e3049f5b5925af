/** @import { Query } from "./api/http.js" */
import { awaitBody, buildQueryString, sendRequest } from "./api/http.js";
import { html } from "./html.js";
import { showInfoToast } from "./state.js";

/** @type {WeakMap<object, { url: string, text: string }>} The last text that each button fetched. */
const textsByButton = new WeakMap();

/** @type {(path: string, query: Query) => unknown} */
export const renderCopyButton = (path, query) =>
  html`<button
    title="Copy the report's text, to paste into a RIS"
    @click=${(/** @type {Event} */ { currentTarget }) => copyResponseText(currentTarget ?? {}, path, query)}
  >
    Copy text
  </button>`;

/**
 * Copy with execCommand, because navigator.clipboard does not exist on a page that is served over plain HTTP.
 * @type {(button: object, path: string, query: Query) => Promise<void>}
 */
async function copyResponseText(button, path, query) {
  const [url, cached] = [`${path}?${buildQueryString(query)}`, textsByButton.get(button)];
  const text = cached?.url === url ? cached.text : await awaitBody((await sendRequest(url)).text());
  textsByButton.set(button, { url, text });
  const handleCopy = (/** @type {ClipboardEvent} */ event) => {
    event.clipboardData?.setData("text/plain", text);
    event.preventDefault();
  };
  addEventListener("copy", handleCopy);
  // The browser refuses if the click is more than a few seconds old, as when the service had to write the text first.
  const isCopied = document.execCommand("copy");
  removeEventListener("copy", handleCopy);
  if (!isCopied) throw new Error("Nothing was copied. The text is ready now, so press Copy text again.");
  showInfoToast("The report's text is copied.");
}
