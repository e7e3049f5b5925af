// The cause of a failed job, and a next step that the page offers.

/** @import { AnalysisWarning } from "./api/schemas.js" */
import { formatApiMessage } from "./formatting.js";

const RESOLUTION_PATTERN = /^(Send|Choose|Create|Correct|Export|Unpack|Give|Run|For another|The command) /;
const SPLIT_STEP = "Unpack the archive and drop its folder here: each study then becomes a job.";
const RETRY_STEP = "Try again. If it fails again, tell the service's operator.";

/** @type {Record<string, string>} By error code, for the errors whose message has no resolution that the page offers. */
const NEXT_STEPS = {
  no_dicom: "Upload the study's DICOM files, as a folder or a zip.",
  no_ct: "Upload a study that has an axial CT, together with its PET.",
  no_lungs: "Upload a chest study, or search beyond the lungs and then outline the lesions yourself.",
  unsupported_tracer: "Run on the CT alone, or upload a study with a supported tracer.",
  several_patients: SPLIT_STEP,
  several_studies: SPLIT_STEP,
  worker_crashed: RETRY_STEP,
  worker_timeout: RETRY_STEP,
  worker_lost: RETRY_STEP,
  analysis_error: RETRY_STEP,
  source_unavailable: RETRY_STEP,
};
const DEFAULT_NEXT_STEP = "Export the study again, and upload it.";

/** @type {(error: AnalysisWarning) => boolean} */
export const isRetryable = ({ code }) => NEXT_STEPS[code] === RETRY_STEP;

/** @type {(error: AnalysisWarning) => string} */
export const formatFailureCause = (error) =>
  splitSentences(error)
    .filter((sentence) => !RESOLUTION_PATTERN.test(sentence))
    .join(" ");

/** @type {(error: AnalysisWarning) => string} */
export const formatNextStep = (error) =>
  NEXT_STEPS[error.code] ??
  (splitSentences(error)
    .filter((sentence) => RESOLUTION_PATTERN.test(sentence))
    .join(" ")
    .replaceAll(/\bSend /g, "Upload ") ||
    DEFAULT_NEXT_STEP);

/** @type {(error: AnalysisWarning) => string[]} */
const splitSentences = ({ detail }) => formatApiMessage(detail).split(/(?<=\.) (?=\S)/);
