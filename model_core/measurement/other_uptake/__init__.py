"""Find, locate and label the foci of high uptake outside the lesions, over the whole PET."""

from model_core.measurement.other_uptake.search import find_other_uptake, get_focus_labels, get_searched_z_range_mm

__all__ = ["find_other_uptake", "get_focus_labels", "get_searched_z_range_mm"]
