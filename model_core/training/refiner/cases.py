"""Convert a labelled scan and the detector's candidates in it to a training case for the refiner."""

from collections.abc import Iterable

import numpy as np
from scipy import ndimage

from model_core.imaging.geometry import Array, Grid, Volume, find_bounding_box, get_padded_bounding_box, get_spacing_mm
from model_core.imaging.hounsfield import AIR_HU
from model_core.imaging.lungs import Lungs
from model_core.imaging.resampling import resample, resample_labels
from model_core.inference.postprocessing.linking import LinkedDetection
from model_core.inference.refinement.crop import MIN_VOXEL_MM, Prompt
from model_core.training.datasets.cases import IGNORE_LABEL, LabelledScan
from model_core.training.refiner.corpus import FULL_FRACTION, HU_STEP, IGNORED_FRACTION, MIN_HU, RefinerCase

MIN_SLICE_MM = 1.25
REGION_MARGIN_MM = 12
MIN_LESION_MM3 = 20
MAX_CONTIGUOUS_SLICE_MM, MIN_CONTIGUOUS_LENGTH_MM = 3.3, 10  # limits for a case to give or take pasted lesions
ANCHORS_PER_SLICE = 8
MIN_LABEL_DISTANCE_VOXELS = 3  # of a site or a background anchor, on the grid of the lung mask
MAX_LUNG_END_CM2 = 15  # a smaller cross-section of lung is an apex or a base, and resembles a cavity
MIN_TISSUE_HU = -650


def build_refiner_case(
    scan: LabelledScan, lungs: Lungs, candidates: Iterable[LinkedDetection], dataset_index: int, patient: str
) -> RefinerCase:
    """Resample the lungs' region of `scan`, and list its anchors. All of its classes count as lesion."""
    grid = scan.ct.grid.to_upright(max(MIN_VOXEL_MM, scan.ct.grid.pixel_mm.min()), MIN_SLICE_MM)
    region_points = lungs.region.grid.crop(find_bounding_box(lungs.region.voxels)).get_bounding_points()
    grid = grid.crop(get_padded_bounding_box(grid, region_points, REGION_MARGIN_MM))
    hu = resample(scan.ct, grid, AIR_HU)
    fraction = resample(Volume(scan.lesions, scan.labels.grid), grid)
    labels = np.rint(fraction.voxels * FULL_FRACTION).astype(np.uint8)
    labels[resample_labels(scan.labels, grid).voxels == IGNORE_LABEL] = IGNORED_FRACTION

    lesions = _list_lesions(Volume(fraction.voxels > 0.5, grid))
    sites, background = _sample_unlabelled_points(hu, Volume(labels, grid), lungs)
    is_contiguous = (
        grid.thickness <= MAX_CONTIGUOUS_SLICE_MM and np.ptp(grid.slice_positions) >= MIN_CONTIGUOUS_LENGTH_MM
    )
    return RefinerCase(
        dataset_index,
        patient,
        np.rint((hu.voxels - MIN_HU) / HU_STEP).clip(0, 255).astype(np.uint8),
        labels,
        get_spacing_mm(grid),
        {
            "lesion": lesions,
            "donor": lesions[: len(lesions) * is_contiguous],
            "site": sites[: len(sites) * is_contiguous],
            "false_positive": _list_false_positives(candidates, Volume(labels, grid)),
            "background": background,
        },
    )


def _list_lesions(mask: Volume) -> Array:
    components, _ = ndimage.label(mask.voxels, np.ones((3, 3, 3)))
    spacing_mm = get_spacing_mm(mask.grid)
    anchors = [
        [*((span.start + span.stop - 1) / 2 for span in box), (spacing_mm * components[box].shape).max(), 1]
        for label, box in enumerate(ndimage.find_objects(components), start=1)
        if np.count_nonzero(components[box] == label) * spacing_mm.prod() >= MIN_LESION_MM3
    ]
    return np.reshape(anchors, (-1, 5))


def _list_false_positives(candidates: Iterable[LinkedDetection], labels: Volume) -> Array:
    """Return the candidates that touch no label. A higher score gives a higher sampling weight."""
    anchors = []
    for candidate in candidates:
        probability = candidate.probability
        mask = Volume(probability.voxels >= probability.voxels.max() / 2, probability.grid)
        if not labels.sample_nearest(mask.grid.to_points(np.argwhere(mask.voxels))).any():
            prompt = Prompt.from_mask(mask)
            anchors.append([*labels.grid.to_indices(prompt.seed[None])[0], prompt.extent_mm, 0.1 + candidate.score])
    return np.reshape(anchors, (-1, 5))


def _sample_unlabelled_points(hu: Volume, labels: Volume, lungs: Lungs) -> tuple[Array, Array]:
    """Return sites in the lungs, and background anchors: tissue in or at the lungs, lung ends, and the whole region."""
    rng, aerated, coarse_grid = np.random.default_rng(0), lungs.aerated.voxels, lungs.aerated.grid
    is_labelled = resample(Volume(labels.voxels > 0, labels.grid), coarse_grid).voxels > 0
    is_free = ~ndimage.maximum_filter(is_labelled, 2 * MIN_LABEL_DISTANCE_VOXELS + 1)
    sections, _ = ndimage.label(aerated, np.pad(np.ones((1, 3, 3)), [(1, 1), (0, 0), (0, 0)]))
    section_cm2 = np.bincount(sections.ravel()) * coarse_grid.pixel_mm.prod() / 100
    count = ANCHORS_PER_SLICE * len(aerated)

    def sample_anchors(mask: Array, total_weight: float, min_hu: float = -np.inf) -> Array:
        points = _sample_points(mask & is_free, coarse_grid, count * (1 if np.isinf(min_hu) else 8), rng)
        points = points[hu.grid.contains(hu.grid.to_indices(points)) & (hu.sample_nearest(points) > min_hu)]
        weights = np.full(len(points), total_weight * np.sqrt(len(aerated)) / max(len(points), 1))
        return np.c_[hu.grid.to_indices(points), np.zeros(len(points)), weights]

    background = [
        sample_anchors(aerated, 0.35, MIN_TISSUE_HU),
        sample_anchors(ndimage.maximum_filter(aerated, (1, 5, 5)) & ~aerated, 0.3),
        sample_anchors(aerated & (section_cm2[sections] < MAX_LUNG_END_CM2), 0.2),
        sample_anchors(lungs.region.voxels, 0.15),
    ]
    return sample_anchors(aerated, 1), np.concatenate(background)


def _sample_points(mask: Array, grid: Grid, count: int, rng: np.random.Generator) -> Array:
    indices = np.argwhere(mask)
    indices = indices[rng.integers(len(indices), size=count)] if len(indices) else indices
    return np.asarray(grid.to_points(indices + rng.uniform(-0.5, 0.5, indices.shape) * [0, 1, 1]))
