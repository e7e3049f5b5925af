"""Separate physiological uptake from unexplained foci. Uptake stays unexplained unless PET and CT both identify it."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from model_core.imaging.geometry import Array
from model_core.measurement.other_uptake.anatomy import Anatomy
from model_core.measurement.other_uptake.head import find_head_organs
from model_core.measurement.other_uptake.heart import find_myocardium
from model_core.measurement.other_uptake.hot_regions import HotRegions, compute_suv_peaks, split_components
from model_core.measurement.other_uptake.kidneys import find_kidney
from model_core.measurement.other_uptake.lower_urinary_tract import MIN_BLADDER_ML, find_bladder, is_ureter
from model_core.measurement.other_uptake.marrow import select_marrow
from model_core.measurement.other_uptake.organ import Organ
from model_core.result import Physiological

FOCUS_SADDLE_RATIO = 0.5  # two maxima are separate foci if the SUV between them falls below this fraction of the lower
NOISE_SADDLE_RATIO = 0.7  # a shallower saddle is noise within the bladder
MIN_PROTRUSION_ML = 0.5  # less is an irregularity of the organ's surface


def split_physiological_uptake(
    anatomy: Anatomy, hot: HotRegions, is_included: Array
) -> tuple[list[Array], dict[Physiological, Array]]:
    """Return the unexplained foci and each physiological source, as ascending positions in `hot.indices`."""
    organs = list(_find_organs(anatomy, hot, is_included))
    peak_points, suv_peaks = hot.points[hot.peaks], compute_suv_peaks(anatomy.suv, hot.indices[hot.peaks])
    sources: dict[Physiological, Array] = defaultdict(lambda: np.zeros(len(hot.values), bool))
    is_in_organ_basin, is_unexplained = np.zeros(len(hot.values), bool), is_included.copy()

    def assign_voxels(name: Physiological, is_selected: Array) -> None:
        sources[name] |= is_selected & is_unexplained
        is_unexplained[is_selected] = False

    for organ in organs:
        is_own_peak = (organ.compute_distances_mm(peak_points) <= 0) & (suv_peaks <= organ.max_suv_peak)
        is_in_organ_basin |= is_own_peak[hot.basins]
    for organ in organs:
        is_spill = is_in_organ_basin & is_unexplained
        is_spill[is_spill] = organ.compute_distances_mm(hot.points[is_spill]) <= organ.spill_mm
        assign_voxels(organ.name, is_spill)
    assign_voxels("marrow", select_marrow(anatomy, peak_points, hot.values[hot.peaks])[hot.basins] & ~is_in_organ_basin)
    # A lesion that touches a hotter organ may have no maximum of its own. It is what extends beyond the organ's spill.
    protruding = np.flatnonzero(is_unexplained & is_in_organ_basin)
    foci = [protruding[members] for members in split_components(hot.indices[protruding])]
    foci = [members for members in foci if _compute_volume_ml(anatomy, hot, members) >= MIN_PROTRUSION_ML]
    foci += hot.merge_basins(is_unexplained & ~is_in_organ_basin, FOCUS_SADDLE_RATIO)
    for members in foci:
        if is_ureter(anatomy, hot.points[members], hot.values[members]):
            sources["urinary"][members], is_unexplained[members] = True, False
    return (
        [members for members in foci if is_unexplained[members[0]]],
        {name: np.flatnonzero(is_member) for name, is_member in sources.items() if is_member.any()},
    )


def _compute_volume_ml(anatomy: Anatomy, hot: HotRegions, members: Array) -> float:
    return float(anatomy.suv.grid.voxel_ml[hot.indices[members, 0]].sum())


def _find_organs(anatomy: Anatomy, hot: HotRegions, is_included: Array) -> Iterator[Organ]:
    points = hot.points[is_included]
    yield from find_head_organs(anatomy, points, hot.points[hot.peaks])
    if myocardium := find_myocardium(anatomy, points):
        yield myocardium
    for side_sign in (-1, 1):
        yield from find_kidney(anatomy, points, side_sign)
    for members in hot.merge_basins(is_included & (hot.points[:, 2] < anatomy.base_z), NOISE_SADDLE_RATIO):
        is_large = _compute_volume_ml(anatomy, hot, members) >= MIN_BLADDER_ML
        if is_large and (bladder := find_bladder(anatomy, hot.points[members], hot.values[members])):
            yield bladder
