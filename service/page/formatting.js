// Formats jobs, measurements, timestamps and API messages for display to a physician.

/** @import { Delivery, Focus, Job, Options, RevisionFacts } from "./api/schemas.js" */

/**
 * API messages contain option names. These patterns replace each name with the wording of the page's control for it.
 * @type {[RegExp, string][]}
 */
const OPTION_NAME_REPLACEMENTS = [
  [/ \(region=all\)| mcif inspect lists its series\.|,? as Authorization: Bearer KEY/g, ""],
  [/ The command takes NIfTI as --ct and --pet\./g, ""],
  [/None of the 1 files is a DICOM instance/g, "the file is not DICOM"],
  [/Nothing can be segmented at \([^)]*\) mm\. /g, ""],
  [/Fetch the right ones by their study_instance_uid/g, "export the right ones from the PACS, and upload them"],
  [/for MCIF_STALL_SECONDS/g, "before its timeout"],
  [/Give that point/g, "click that point"],
  [/(?<=rule |too low for )suv/g, "SUV "],
  [/(?<=rule )ct\b/g, "CT"],
  [/use_pet is false/g, "the CT alone was asked for"],
  [/so patient_weight_kg/g, "so the given weight"],
  [/(?:set(?:ting)? )?use_pet=false/gi, "run on the CT alone"],
  [/(?:set(?:ting)? )?region=all/gi, "search beyond the lungs"],
  [/patient_weight_kg replaces it/g, "run again with another weight to replace it"],
  [/with patient_height_m and patient_sex/g, "with the patient's height and sex"],
  [/(?:set |give )?patient_weight_kg/gi, "give the patient's weight"],
  [/(?:set |give )?patient_height_m/gi, "give the patient's height"],
  [/(?:set |give )?patient_sex/gi, "give the patient's sex"],
  [/(?:: [\d., ]+)?\. pet_series_uid chooses it/g, ". Run again on that series to use it"],
  [/(?:set |give )?(?:ct|pet)_series_uid/gi, "choose the series"],
  [/(?:set )?allow_different_patients(?:=true)?/gi, "compare them anyway"],
];

/** @type {(detail: string) => string} */
export const formatApiMessage = (detail) =>
  OPTION_NAME_REPLACEMENTS.reduce(
    (text, [pattern, phrase]) =>
      text.replace(pattern, (_, offset) => (/(^|\. )$/.test(text.slice(0, offset)) ? capitalise(phrase) : phrase)),
    detail.replaceAll("`", ""),
  );

/** @type {(error: unknown) => string} */
export const formatError = (error) => formatApiMessage(error instanceof Error ? error.message : String(error));

/** @type {(text: string) => string} */
export const capitalise = (text) => text.slice(0, 1).toUpperCase() + text.slice(1);

/** @type {(parts: unknown[], separator?: string) => string} */
export const joinNonEmpty = (parts, separator = " · ") => parts.filter(Boolean).join(separator);

/** @type {(count: number, noun: string) => string} */
export const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** @type {(value: number | null | undefined, digits?: number) => string} */
export const formatNumber = (value, digits = 1) => value?.toFixed(digits) ?? "–";

/** @type {(value: number | null | undefined, unit: string, digits?: number) => string} */
export const formatQuantity = (value, unit, digits) =>
  typeof value === "number" ? `${formatNumber(value, digits)} ${unit}` : "–";

/** @type {(percent: number | null) => string} */
export const formatPercentChange = (percent) =>
  percent === null ? "–" : `${percent > 0 ? "+" : ""}${Math.round(percent)}%`;

/** @type {(time: string) => string} */
export const formatDateTime = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

/** @type {(revision: RevisionFacts) => string} */
export const formatSignature = ({ number, reviewer, device, created_at }) => {
  const action = device ? `Not reviewed. Edited by the device ${device}` : joinNonEmpty(["Signed", reviewer], " by ");
  return number === 1 ? "Not reviewed" : `${action}, ${formatDateTime(created_at)}`;
};

/** @type {(job: Job) => string} */
export const getStudyName = (job) => job.study?.patient_id || job.name;

/** @type {(job: Job) => string} */
export const formatStudyDate = (job) => job.study?.date.replace(/^(\d{4})(\d\d)(\d\d)$/, "$1-$2-$3") ?? "";

/** @type {(job: Job) => string} */
export const formatStudyTitle = (job) => joinNonEmpty([getStudyName(job), formatStudyDate(job)]);

/**
 * Return the most recent delivery for each destination of `job`.
 * @type {(job: Job) => Delivery[]}
 */
export const getLatestDeliveries = (job) => [
  ...new Map(job.deliveries.map((delivery) => [delivery.destination, delivery])).values(),
];

/**
 * Format the non-default options of a job, which distinguish it from other jobs on the same study.
 * @type {(job: Job) => string}
 */
export function formatJobOptions({ options, series, rerun_of }) {
  const describeSeries = (/** @type {Options["ct_series_uid"]} */ uid) =>
    uid && (series.find((candidate) => candidate.series_instance_uid === uid)?.description || "a chosen series");
  return joinNonEmpty(
    [
      rerun_of && "Rerun",
      !options.use_pet && "CT alone",
      options.patient_weight_kg && `${options.patient_weight_kg} kg`,
      options.patient_height_m && `${options.patient_height_m} m`,
      options.patient_sex && `sex ${options.patient_sex}`,
      options.region === "all" && "beyond the lungs",
      describeSeries(options.ct_series_uid),
      describeSeries(options.pet_series_uid),
      options.score_threshold !== null && `threshold ${options.score_threshold}`,
      options.model,
    ],
    ", ",
  );
}

/** @type {Record<string, string>} */
const WARNING_LABELS = {
  ct_only: "CT only",
  pet_partial_coverage: "PET misses part of the lungs",
  lungs_cut_off: "Lungs partly unsearched",
};

/** @type {(code: string) => string} */
export const formatWarningCode = (code) =>
  WARNING_LABELS[code] ??
  capitalise(code.replaceAll("_", " ")).replace(/\b(ct|pet|suv|sul|mr)\b/gi, (word) => word.toUpperCase());

/** @type {(focus: Pick<Focus, "side" | "region" | "image_number">) => string} */
export const formatFocusLocation = ({ side, region, image_number }) =>
  capitalise(joinNonEmpty([joinNonEmpty([side, region], " "), image_number !== null && `image ${image_number}`], ", "));
