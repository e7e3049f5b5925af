// Templates of controls that several screens use.

/** @import { AnalysisWarning } from "./api/schemas.js" */
import { html, live } from "./html.js";
import { formatApiMessage } from "./formatting.js";

/**
 * Render a single-select group of toggle buttons.
 * @template T
 * @param {string} label
 * @param {(readonly [value: T, name: string, hint?: string])[]} options
 * @param {T} selectedValue
 * @param {(value: T) => unknown} onSelect
 */
export const renderButtonGroup = (label, options, selectedValue, onSelect) => html`
  <span class="button-group" role="group" aria-label=${label}>
    ${options.map(
      ([value, name, hint]) =>
        html`<button aria-pressed=${value === selectedValue} title=${hint ?? ""} @click=${() => onSelect(value)}>
          ${name}
        </button>`,
    )}
  </span>
`;

/** @type {(label: string, isChecked: boolean, onChange: (isChecked: boolean) => unknown) => unknown} */
export const renderCheckbox = (label, isChecked, onChange) => html`
  <label>
    <input
      type="checkbox"
      .checked=${live(isChecked)}
      @change=${(/** @type {{ target: HTMLInputElement }} */ { target }) => onChange(target.checked)}
    />
    ${label}
  </label>
`;

/** @type {(label: string, range: readonly number[], value: number, onInput: (value: number) => unknown) => unknown} */
export const renderSlider = (label, [min, max, step], value, onInput) => html`
  <input
    type="range"
    aria-label=${label}
    min=${min}
    max=${max}
    step=${step}
    .value=${live(String(value))}
    @input=${(/** @type {{ target: HTMLInputElement }} */ { target }) => onInput(target.valueAsNumber)}
  />
`;

/** @param {readonly AnalysisWarning[]} warnings */
export const renderWarnings = (warnings) =>
  warnings.map(({ detail }) => html`<p class="warning">${formatApiMessage(detail)}</p>`);

/** @type {(errorMessage: string, onRetry: () => unknown) => unknown} */
export const renderRetry = (errorMessage, onRetry) => html`
  <p class="danger" role="alert">${errorMessage} <button class="text-button" @click=${onRetry}>Try again</button></p>
`;

/**
 * Render [name, value] pairs as a definition list, omitting pairs with a falsy value.
 * @param {unknown[][]} entries
 */
export const renderDefinitionList = (entries) => html`
  <dl>
    ${entries
      .filter(([, value]) => value)
      .map(
        ([name, value]) =>
          html`<div>
            <dt>${name}</dt>
            <dd>${value}</dd>
          </div>`,
      )}
  </dl>
`;
