"""Options for the analysis of one study."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Region = Literal["lungs", "all"]
AnatomicalModality = Literal["CT", "MR"]  # the modality on whose grid lesions are segmented
Sex = Literal["M", "F", "O"]
WEIGHT_RANGE_KG = (2.0, 400.0)
HEIGHT_RANGE_M = (0.4, 2.6)


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str | None = Field(None, max_length=4096, description="Model name. Default: the configured default model.")
    score_threshold: float | None = Field(
        None, ge=0, le=1, description="Minimum score of a reported lesion. Default: the model's threshold."
    )
    region: Region | None = Field(None, description="Region to search for lesions. Default: the model's region.")
    ct_series_uid: str | None = Field(
        None, max_length=64, description="Series Instance UID of the CT to use, or of the MR for an MR model."
    )
    pet_series_uid: str | None = Field(None, max_length=64, description="Series Instance UID of the PET to use.")
    use_pet: bool = Field(True, description="If false, ignore the PET and analyse only the CT.")
    patient_weight_kg: float | None = Field(
        None, ge=WEIGHT_RANGE_KG[0], le=WEIGHT_RANGE_KG[1], description="Overrides the weight in the PET header."
    )
    patient_height_m: float | None = Field(
        None,
        ge=HEIGHT_RANGE_M[0],
        le=HEIGHT_RANGE_M[1],
        description="Overrides the height in the PET header. SUL requires a height.",
    )
    patient_sex: Sex | None = Field(None, description="Overrides the sex in the PET header. SUL requires a sex.")
