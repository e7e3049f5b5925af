"""The refiner's parameters, as stored in a bundle's manifest."""

import math

from pydantic import BaseModel, ConfigDict, Field

MAX_PROBABILITY = 0.99  # both networks are overconfident beyond this


class RefinerSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    candidate_score: float = Field(0.5, ge=0, le=1, description="Minimum detector score of a refined candidate.")
    detector_weight: float = Field(0.5, ge=0, description="Weight of the detector's logit in a lesion's score.")
    refiner_weight: float = Field(0.5, ge=0, description="Weight of the refiner's logit in a lesion's score.")
    bias: float = Field(0.35, description="Added to the weighted logits.")
    mask_weight: float = Field(0.57, ge=0, le=1, description="The refiner's share of a lesion's mask probability.")
    avid_suv: float = Field(
        2.5, description="SUVmax from which the refiner, which sees only the CT, cannot lower the detector's score."
    )

    def combine_scores(self, detector_score: float, refiner_score: float) -> float:
        logit = self.detector_weight * _to_logit(detector_score) + self.refiner_weight * _to_logit(refiner_score)
        return 1 / (1 + math.exp(-logit - self.bias))


def _to_logit(probability: float) -> float:
    clipped = min(max(probability, 1 - MAX_PROBABILITY), MAX_PROBABILITY)
    return math.log(clipped / (1 - clipped))
