// Re-exports lit-html, which updates only changed DOM nodes and renders interpolated values as text, never as markup.
// `npm run vendor` copies its files here, so that the page needs no build step and no internet access.

export { html, nothing, render, svg } from "./lit-html/lit-html.js";
export { live } from "./lit-html/directives/live.js";
export { repeat } from "./lit-html/directives/repeat.js";
