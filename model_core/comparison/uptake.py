"""A timepoint's uptake in SUL, and PERCIST's thresholds for it."""

from dataclasses import dataclass

from model_core.comparison.timepoint import Timepoint
from model_core.result import Lesion, ReferenceRegion, SuvMethod

MIN_CHANGE_FRACTION, MIN_CHANGE_SUL = 0.3, 0.8


@dataclass(frozen=True)
class TimepointUptake:
    """A timepoint with a known lean body mass, and the reference region that defines its uptake thresholds."""

    timepoint: Timepoint
    method: SuvMethod
    reference: ReferenceRegion

    def to_sul(self, suv: float) -> float:
        sul = self.method.to_sul(suv)
        assert sul is not None
        return sul

    def compute_threshold(self, mean_factor: float = 1.0, sd_factor: float = 2.0) -> float:
        """Return `mean_factor` × mean + `sd_factor` × SD of the reference, in SUL. The default is the avidity limit."""
        return self.to_sul(mean_factor * self.reference.suv_mean + sd_factor * self.reference.suv_sd)

    def is_avid(self, suv_peak: float) -> bool:
        return self.to_sul(suv_peak) > self.compute_threshold()

    @property
    def avid_lesions(self) -> list[Lesion]:
        lesions = self.timepoint.result.lesions
        return [lesion for lesion in lesions if lesion.suv_peak is not None and self.is_avid(lesion.suv_peak)]


def has_increased(before_sul: float, after_sul: float) -> bool:
    return after_sul - before_sul >= max(MIN_CHANGE_FRACTION * before_sul, MIN_CHANGE_SUL)


def has_decreased(before_sul: float, after_sul: float) -> bool:
    return before_sul - after_sul >= max(MIN_CHANGE_FRACTION * before_sul, MIN_CHANGE_SUL)
