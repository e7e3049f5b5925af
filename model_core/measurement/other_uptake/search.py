"""Build the `other_uptake` list of a result."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from model_core.imaging.geometry import Array, Volume
from model_core.imaging.mask_geometry import shift_volume
from model_core.measurement.other_uptake.anatomy import Anatomy
from model_core.measurement.other_uptake.hot_regions import HotRegions, Thresholds, compute_suv_peaks
from model_core.measurement.other_uptake.physiological import FOCUS_SADDLE_RATIO, split_physiological_uptake
from model_core.measurement.requests import FocusLabel
from model_core.result import BodyRegion, Focus, Physiological, ReferenceRegion
from model_core.scan import Scan

LESION_MARGIN_MM = 4
LABEL_TOLERANCE_MM = 3  # less than the distance between two maxima
ORGAN_REGIONS: dict[Physiological | None, BodyRegion] = {"brain": "head", "myocardium": "chest"}


def find_other_uptake(
    scan: Scan, labels: Volume, liver: ReferenceRegion | None, focus_labels: Sequence[FocusLabel] = ()
) -> list[Focus]:
    """Return the foci of the whole PET outside the lesions of `labels`: unexplained ones first, each by SUVmax."""
    if not (scan.suv and scan.aligned_suv):
        return []
    suv, thresholds = scan.suv, Thresholds.from_liver(liver)
    anatomy = Anatomy(scan.coarse_ct, scan.aligned_suv, scan.lungs, thresholds.voxel_suv / 2) if scan.lungs else None
    is_fdg = scan.study.suv is None or scan.study.suv.tracer in ("FDG", None)
    aligned_labels = shift_volume(labels, -np.array(scan.pet_offset_mm))
    regions = _find_regions(scan.aligned_suv, aligned_labels, thresholds, anatomy if is_fdg else None)
    foci = [_measure_focus(scan, anatomy, indices, name) for name, indices in regions]
    for label in focus_labels:
        point = np.array([label.suv_max_mm])
        distances = [np.linalg.norm(point - focus.suv_max_mm) for focus in foci]
        fields = {"physiological": label.physiological, "labelled_by": "reader"}
        if min(distances, default=np.inf) <= LABEL_TOLERANCE_MM:
            foci.append(foci.pop(int(np.argmin(distances))).model_copy(update=fields))
        elif label.physiological is None and suv.sample_nearest(point)[0] > 0 and not _is_near_lesion(labels, point)[0]:
            # A reader's suspicious focus stays listed when a new liver reference or lesion changes the regions.
            foci.append(_measure_focus(scan, anatomy, suv.grid.to_indices(point), None).model_copy(update=fields))
    return sorted(foci, key=lambda focus: (focus.physiological is not None, -focus.suv_max))


def get_focus_labels(foci: list[Focus]) -> list[FocusLabel]:
    """Return the labels that readers gave to `foci`."""
    return [
        FocusLabel(suv_max_mm=focus.suv_max_mm, physiological=focus.physiological)
        for focus in foci
        if focus.labelled_by == "reader"
    ]


def get_searched_z_range_mm(suv: Volume) -> tuple[float, float]:
    z = suv.grid.get_bounding_points()[:, 2]
    return round(float(z.min()), 4), round(float(z.max()), 4)


def _find_regions(
    suv: Volume, labels: Volume, thresholds: Thresholds, anatomy: Anatomy | None
) -> list[tuple[Physiological | None, Array]]:
    """Return the label and the (n, 3) voxel indices, by descending SUV, of each entry."""
    if not (hot := HotRegions.from_suv(suv, thresholds)):
        return []
    # A basin that peaks at a lesion is that lesion's spill-out.
    is_included = ~_is_near_lesion(labels, hot.points[hot.peaks])[hot.basins] & (labels.sample_nearest(hot.points) == 0)
    unexplained, sources = (
        split_physiological_uptake(anatomy, hot, is_included)
        if anatomy
        else (hot.merge_basins(is_included, FOCUS_SADDLE_RATIO), {})
    )
    entries = [*((None, members) for members in unexplained), *sources.items()]
    is_measurable = thresholds.select_measurable(suv, hot.indices[[members[0] for _, members in entries]])
    return [(name, hot.indices[members]) for name, members in compress(entries, is_measurable)]


def _measure_focus(scan: Scan, anatomy: Anatomy | None, indices: Array, name: Physiological | None) -> Focus:
    assert scan.suv
    point = scan.suv.grid.to_points(indices[:1])[0]
    ct_point = point - scan.pet_offset_mm
    suv_peak = round(float(compute_suv_peaks(scan.suv, indices[:1])[0]), 4)
    return Focus(
        suv_max=round(float(scan.suv.voxels[tuple(indices[0])]), 4),
        suv_max_mm=point.round(4).tolist(),
        volume_ml=round(scan.suv.grid.voxel_ml[indices[:, 0]].sum(), 4),
        suv_peak=suv_peak,
        sul_peak=scan.study.suv.to_sul(suv_peak) if scan.study.suv else None,
        side=anatomy.get_side(ct_point) if anatomy else "left" if point[0] > 0 else "right",
        region=ORGAN_REGIONS.get(name) or anatomy.get_region(ct_point) if anatomy else None,
        image_number=scan.get_image_number(point),
        physiological=name,
        labelled_by="mcif",
    )


def _is_near_lesion(labels: Volume, points: Array) -> Array:
    steps = LESION_MARGIN_MM * np.r_[np.zeros((1, 3)), np.eye(3), -np.eye(3)]
    return np.asarray(
        labels.sample_nearest((points[:, None] + steps).reshape(-1, 3)).reshape(len(points), -1).any(axis=1)
    )
