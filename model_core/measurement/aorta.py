"""Find the descending aorta on CT, with or without contrast."""

import numpy as np
from scipy import ndimage

from model_core.imaging.geometry import Array, Volume, find_bounding_box
from model_core.imaging.lung_site import compute_midline_offsets_mm
from model_core.imaging.lungs import Lungs

SEARCH_OFFSET_RANGE_MM = (-40, 90)  # from the midline, positive towards the patient's left
BLOOD_HU_RANGE = (10, 500)
LUMEN_RADIUS_MM, MAX_LUMEN_HU_SPREAD = 6, 55  # the lumen must be homogeneous within this radius
RING_RADII_MM = (16, 22)  # an annulus just outside the aortic wall
MIN_RING_CONTRAST_HU, MIN_RING_CONTRAST_FRACTION = 35, 0.6  # most of the annulus is lung, fat or bone
BONE_HU = 130
MIN_LENGTH_MM = 36
END_MARGIN_MM, CENTRE_COUNT = 12, 5


def find_aorta_centres(ct: Volume, lungs: Lungs) -> list[Array]:
    """Return centreline points of the longest homogeneous tube between the spine and the left lung.

    `ct` must be on the grid of `lungs`. The list is empty if no such tube is found.
    """
    grid, pixel_mm = ct.grid, float(ct.grid.pixel_mm[0])
    midline_offsets = compute_midline_offsets_mm(grid, lungs.midline_mm)
    columns = slice(*np.searchsorted(midline_offsets, SEARCH_OFFSET_RANGE_MM).tolist())
    left_lung = lungs.aerated.voxels & (midline_offsets > 20)
    if not left_lung[:, :, columns].any():
        return []
    slices, rows, _ = find_bounding_box(left_lung[:, :, columns])
    box = slices, rows, columns
    hu, lung = ct.voxels[box], lungs.aerated.voxels[box]

    def to_pixel_offsets(*millimetres: tuple[float, float]) -> Array:
        return np.rint(np.array(millimetres) / pixel_mm).astype(int)

    def sample_neighbours(values: Array, candidates: Array, steps: Array) -> Array:
        """Sample `values` at (posterior, left) pixel offsets `steps`. The result has shape (candidates, steps)."""
        neighbours = (candidates[:, None, 1:] + steps).clip(0, np.array(values.shape[1:]) - 1)
        slices, rows, columns = candidates[:, :1], neighbours[..., 0], neighbours[..., 1]
        return values[slices, rows, columns]

    candidates = np.argwhere((hu > BLOOD_HU_RANGE[0]) & (hu < BLOOD_HU_RANGE[1]))
    # The aorta has lung both to its left and posterolateral to it.
    for side in (to_pixel_offsets((0, 24)), to_pixel_offsets((14, 20), (20, 14))):
        candidates = candidates[sample_neighbours(lung, candidates, side).any(axis=1)]
    lumen_hu = sample_neighbours(hu, candidates, _make_ring_offsets(0, LUMEN_RADIUS_MM, pixel_mm))
    candidates = candidates[np.ptp(lumen_hu, axis=1) <= MAX_LUMEN_HU_SPREAD]
    spine = to_pixel_offsets(*((posterior, left) for posterior in range(4, 40, 4) for left in range(-36, -4, 4)))
    candidates = candidates[(sample_neighbours(hu, candidates, spine) > BONE_HU).sum(axis=1) >= 3]
    ring = sample_neighbours(hu, candidates, _make_ring_offsets(*RING_RADII_MM, pixel_mm))
    has_contrast = np.abs(ring - hu[tuple(candidates.T)][:, None]) > MIN_RING_CONTRAST_HU
    candidates = candidates[has_contrast.mean(axis=1) >= MIN_RING_CONTRAST_FRACTION]

    lumen = np.zeros(hu.shape, bool)
    lumen[tuple(candidates.T)] = True
    tube_labels, count = ndimage.label(ndimage.maximum_filter(lumen, (2, 2, 2)), np.ones((3, 3, 3)))
    candidate_labels = tube_labels[tuple(candidates.T)]
    lengths = [len(np.unique(candidates[candidate_labels == tube, 0])) for tube in range(1, count + 1)]
    if max(lengths, default=0) * grid.thickness < MIN_LENGTH_MM:
        return []
    tube = candidates[candidate_labels == 1 + np.argmax(lengths)]
    margin_slices = max(round(END_MARGIN_MM / grid.thickness), 1)
    slice_indices = np.unique(
        np.linspace(tube[:, 0].min() + margin_slices, tube[:, 0].max() - margin_slices, CENTRE_COUNT + 2).round()[1:-1]
    )
    segments = ((index, tube[np.abs(tube[:, 0] - index) <= margin_slices, 1:]) for index in slice_indices)
    return [grid.crop(box).to_points(np.array([[index, *segment.mean(axis=0)]]))[0] for index, segment in segments]


def _make_ring_offsets(inner_mm: float, outer_mm: float, pixel_mm: float) -> Array:
    radius = int(outer_mm / pixel_mm)
    steps = np.argwhere(np.ones((2 * radius + 1,) * 2)) - radius
    distances = np.linalg.norm(steps, axis=1) * pixel_mm
    return steps[(distances >= inner_mm) & (distances <= outer_mm)]
