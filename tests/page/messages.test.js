import assert from "node:assert/strict";
import { test } from "node:test";

import { formatApiMessage } from "../../service/page/formatting.js";
import { formatFailureCause, formatNextStep } from "../../service/page/messages.js";

for (const [code, detail, expectedCause, expectedStep] of [
  ["no_dicom", "None of the 1 files is a DICOM instance.", "The file is not DICOM.", /^Upload the study's DICOM/],
  [
    "no_dicom",
    "None of the 2 files is a DICOM instance. a.nii is NIfTI, which is not read as part of a study. The command takes NIfTI as --ct and --pet.",
    "None of the 2 files is a DICOM instance. a.nii is NIfTI, which is not read as part of a study.",
    /^Upload the study's DICOM/,
  ],
  ["no_ct", "It has only MR. Choose a model for those images.", "It has only MR.", /^Upload a study that has/],
  [
    "no_lungs",
    "No lungs are in view on the CT. Send a chest study. For another part of the body, use mcif measure, or region=all with a model trained on that part.",
    "No lungs are in view on the CT.",
    /search beyond the lungs/,
  ],
  [
    "pet_not_corrected",
    "The PET lacks ATTN. Send the corrected PET, or set use_pet=false.",
    "The PET lacks ATTN.",
    /^Upload the corrected PET, or run on the CT alone\.$/,
  ],
  ["unknown_code", "It is damaged.", "It is damaged.", /upload it/],
]) {
  test(`${code} has a cause and a next step: ${expectedCause}`, () => {
    assert.equal(formatFailureCause({ code, detail }), expectedCause);
    assert.match(formatNextStep({ code, detail }), expectedStep);
  });
}

test("segmentation messages use the names of the page's rule buttons", () => {
  assert.equal(
    formatApiMessage("With the rule suv2.5, it leaks. Give that point or, for a cold nodule, use the rule ct."),
    "With the rule SUV 2.5, it leaks. Click that point or, for a cold nodule, use the rule CT.",
  );
});
