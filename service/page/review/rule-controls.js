// Controls for the segmentation rule and its threshold.

import { renderButtonGroup, renderSlider } from "../controls.js";
import { html } from "../html.js";

/**
 * Rule syntaxes, each with the [min, max, step] of its threshold. For "ct" without a number, the service selects the
 * threshold.
 */
const RULE_FORMATS = [
  { pattern: /^([\d.]+)%$/, range: [10, 90, 1], rule: "#%", name: "#% of max" },
  { pattern: /^suv([\d.]+)$/, range: [1, 15, 0.1], rule: "suv#", name: "SUV #" },
  { pattern: /^ct(-?\d+)?$/, range: [-800, 100, 10], rule: "ct#", name: "# HU" },
];
const DEFAULT_THRESHOLD_HU = -400;

/** @type {[string, string][]} */
const PET_RULES = [
  ["41%", "41%"],
  ["50%", "50%"],
  ["suv2.5", "SUV 2.5"],
  ["suv4", "SUV 4"],
];

/** @type {(hasPet: boolean, rule: string | null, onSelect: (rule: string) => unknown) => unknown} */
export const renderRuleButtons = (hasPet, rule, onSelect) =>
  renderButtonGroup("Rule", [...(hasPet ? PET_RULES : []), ["ct", "CT"]], rule ?? "", onSelect);

/** @type {(rule: string | null, onSelect: (rule: string) => unknown) => unknown} */
export function renderThresholdSlider(rule, onSelect) {
  const ruleFormat = RULE_FORMATS.find(({ pattern }) => pattern.test(rule ?? ""));
  if (!rule || !ruleFormat) return "";
  const threshold = rule.match(ruleFormat.pattern)?.[1];
  return html`
    <p class="threshold">
      ${renderSlider("Threshold", ruleFormat.range, Number(threshold ?? DEFAULT_THRESHOLD_HU), (value) => onSelect(ruleFormat.rule.replace("#", String(value))))}
      <span>${threshold ? ruleFormat.name.replace("#", threshold) : "Automatic"}</span>
    </p>
  `;
}
