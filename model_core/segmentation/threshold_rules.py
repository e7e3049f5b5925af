"""Threshold rules for seed segmentation and MTV, such as "41%", "suv2.5" and "ct-400"."""

import re
from dataclasses import dataclass
from typing import Self

from model_core.errors.files import InvalidRuleError

COLD_SUV = 1.0  # the SUV of uniformly distributed tracer; tissue below it is "cold"
NUMBER_PATTERN = r"\d+(?:\.\d+)?"
RULE_PATTERNS = {
    "percent": rf"({NUMBER_PATTERN})%",
    "suv": rf"suv({NUMBER_PATTERN})",
    "ct": rf"ct([-+]?{NUMBER_PATTERN})?",
}
VALUE_RANGES = {"percent": (1, 99), "suv": (0.1, 1000), "ct": (-950, 200)}


@dataclass(frozen=True)
class ThresholdRule:
    kind: str  # a key of RULE_PATTERNS
    value: float | None  # a percentage of SUVmax, an SUV or HU; None segments the CT with the refiner

    @classmethod
    def parse(cls, text: str) -> Self:
        for kind, pattern in RULE_PATTERNS.items():
            if match := re.fullmatch(pattern, text.replace(" ", "").lower(), re.ASCII):
                value, (low, high) = float(match[1]) if match[1] else None, VALUE_RANGES[kind]
                if value is None or low <= value <= high:
                    return cls(kind, value)
        raise InvalidRuleError(
            f"{text!r} is not a valid rule. Give a percentage of SUVmax (1% to 99%), a fixed SUV (suv2.5, suv4), "
            "or ct with an optional threshold in HU (ct, ct-400)."
        )

    def __str__(self) -> str:
        value = "" if self.value is None else f"{self.value:g}"
        return f"{value}%" if self.kind == "percent" else f"{self.kind}{value}"

    def compute_suv_threshold(self, suv_max: float) -> float:
        """Return the SUV threshold for a focus whose maximum is `suv_max`."""
        assert self.value is not None
        return suv_max * self.value / 100 if self.kind == "percent" else self.value


DEFAULT_PET_RULE, DEFAULT_CT_RULE = ThresholdRule("percent", 41), ThresholdRule("ct", None)
REPORTED_RULES = DEFAULT_PET_RULE, ThresholdRule("percent", 50), ThresholdRule("suv", 2.5), ThresholdRule("suv", 4)
