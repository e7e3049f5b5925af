"""Landmarks of the body on the coarse CT, and the side and region of a point."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from scipy import ndimage

from model_core.imaging.body import COARSE_VOXEL_MM
from model_core.imaging.geometry import Array, Volume, compute_voxel_centres
from model_core.imaging.lung_site import compute_midline_offsets_mm
from model_core.imaging.lungs import TRACHEA_HALF_WIDTH_MM, Lungs, segment_trunk
from model_core.result import BodyRegion, Side

BONE_HU, TRABECULAR_HU = 200, 90
MIDLINE_HALF_WIDTH_MM = 10
MIN_LUNG_AREA_FRACTION = 0.03  # of the largest cross-section; a slice with less is beyond the apex or the base
SPINE_SEARCH_HALF_WIDTH_MM, SPINE_SIGMA_MM = 45, 10
SPINE_STEP_MM, SPINE_WINDOW_STEPS = 12, 9
ARCH_TO_BODY_MM = 36
DOME_MARGIN_MM = 10
MIN_ILIAC_AREA_CM2 = 4  # more than the lowest ribs
# Distances as multiples of the lungs' width, which is about 280 mm in an adult.
NECK_LENGTH, PELVIS_HEIGHT = 0.35, 0.75
APEX_TO_ILIAC_CREST_RANGE = (1.15, 1.9)
ILIAC_OFFSET_RANGE = (0.2, 0.45)  # from the midline
SHOULDER_OFFSET, ARM_OFFSET = 0.4, 0.68  # from the midline


@dataclass(frozen=True, eq=False)
class Anatomy:
    """A PET and the coarse CT of a study that shows the lungs. Positions are LPS coordinates in mm."""

    ct: Volume  # on the grid of `lungs`
    suv: Volume
    lungs: Lungs
    normal_suv: float  # the liver's mean SUV, or its typical value

    @cached_property
    def slice_z(self) -> Array:
        return np.asarray(self.ct.grid.get_slice_corners().mean(axis=1)[:, 2])

    @cached_property
    def _column_offsets(self) -> Array:
        return compute_midline_offsets_mm(self.ct.grid, self.lungs.midline_mm)

    @cached_property
    def _lung_areas(self) -> Array:
        """The lungs' voxel count in each slice. The pharynx and bowel gas, which are apart from them, count as zero."""
        is_lateral = np.abs(self._column_offsets) >= TRACHEA_HALF_WIDTH_MM
        areas = np.array([np.count_nonzero(plane & is_lateral) for plane in self.lungs.aerated.voxels])
        runs, _ = ndimage.label(areas >= MIN_LUNG_AREA_FRACTION * areas.max())
        return np.asarray(areas * (runs == runs[areas.argmax()]))

    @cached_property
    def _lung_slices(self) -> slice:
        indices = np.flatnonzero(self._lung_areas >= MIN_LUNG_AREA_FRACTION * self._lung_areas.max())
        return slice(indices[0], indices[-1] + 1)

    @property
    def base_z(self) -> float:
        return float(self.slice_z[self._lung_slices][0])

    @property
    def apex_z(self) -> float:
        return float(self.slice_z[self._lung_slices][-1])

    @cached_property
    def dome_z(self) -> float:
        """The level of the diaphragm's domes: the lowest slice with half of the lungs' largest cross-section."""
        return float(self.slice_z[self._lung_areas >= self._lung_areas.max() / 2][0])

    @cached_property
    def lung_width_mm(self) -> float:
        """Twice the extent of the wider lung, so that it holds after a pneumonectomy."""
        has_lung = self.lungs.aerated.voxels[self._lung_slices].any(axis=(0, 1))
        return 2 * float(np.abs(self._column_offsets[has_lung]).max(initial=COARSE_VOXEL_MM))

    @cached_property
    def spine_points(self) -> Array:
        """(slices, 3): the centre of the vertebral body in each slice, to about 10 mm."""
        columns = np.flatnonzero(np.abs(self._column_offsets) <= SPINE_SEARCH_HALF_WIDTH_MM)
        step = self.count_slices(SPINE_STEP_MM)
        hu = self.ct.voxels[::step, :, columns[0] : columns[-1] + 1]
        # The densest bone is often the arch. The body is the most solid bone near it or in front of it.
        arches = self._trace_maxima((hu - TRABECULAR_HU).clip(0, BONE_HU), np.ones(hu.shape, bool))
        rows, offsets = (
            np.arange(size) - centres[:, None] for size, centres in zip(hu.shape[1:], arches.T, strict=True)
        )
        is_near_row = (rows <= 0) & (rows >= -ARCH_TO_BODY_MM / COARSE_VOXEL_MM)
        is_near_column = np.abs(offsets) <= MIDLINE_HALF_WIDTH_MM / COARSE_VOXEL_MM
        is_bone = (hu > TRABECULAR_HU).astype(np.float32)
        bodies = self._trace_maxima(is_bone, is_near_row[:, :, None] & is_near_column[:, None])
        indices = np.arange(len(self.slice_z))
        return self.ct.grid.to_points(np.column_stack([indices, bodies[indices // step] + (0, columns[0])]))

    def _trace_maxima(self, values: Array, is_allowed: Array) -> Array:
        """Return the (row, column) of each slice's maximum of the blurred `values`, smoothed along z."""
        sigma = SPINE_SIGMA_MM / COARSE_VOXEL_MM
        blurred = cv2.GaussianBlur(values.reshape(-1, values.shape[2]), (0, 0), sigma, borderType=cv2.BORDER_CONSTANT)
        maxima = np.where(is_allowed, blurred.reshape(values.shape), -1).reshape(len(values), -1).argmax(axis=1)
        window = SPINE_WINDOW_STEPS, 1
        return np.asarray(
            ndimage.median_filter(np.column_stack(np.divmod(maxima, values.shape[2])), window, mode="mirror")
        )

    @cached_property
    def iliac_crest_z(self) -> float:
        """The level at which bone begins beside the lumbar spine, or its typical level if that is out of view."""
        high, low = self.apex_z - self.lung_width_mm * np.array(APEX_TO_ILIAC_CREST_RANGE)
        offsets = np.abs(self._column_offsets) / self.lung_width_mm
        is_iliac_column = (offsets > ILIAC_OFFSET_RANGE[0]) & (offsets < ILIAC_OFFSET_RANGE[1])
        spine_rows = self.ct.grid.to_indices(self.spine_points)[:, 1]
        areas_cm2 = np.zeros(len(self.slice_z))
        for index in np.flatnonzero((self.slice_z > low) & (self.slice_z < min(high, self.base_z))):
            is_bone = self.ct.voxels[index, spine_rows[index] :, is_iliac_column] > BONE_HU
            areas_cm2[index] = np.count_nonzero(is_bone) * COARSE_VOXEL_MM**2 / 100
        is_iliac = ndimage.binary_opening(areas_cm2 >= MIN_ILIAC_AREA_CM2, np.ones(self.count_slices(30)))
        return float(self.slice_z[is_iliac][-1] if is_iliac.any() else (low + high) / 2)

    def count_slices(self, length_mm: float) -> int:
        return max(1, round(length_mm / self.ct.grid.thickness))

    def get_spine_point(self, z: float) -> Array:
        return np.asarray(self.spine_points[np.abs(self.slice_z - z).argmin()])

    def crop(self, low: Array, high: Array) -> tuple[Volume, Volume] | None:
        """Return the CT and the PET between the corners `low` and `high`, on the CT's grid. None if out of view."""
        box = self.ct.grid.get_bounding_box(np.stack([low, high]))
        if not self.ct.voxels[box].size:
            return None
        ct = self.ct.crop(box)
        points = compute_voxel_centres(ct.grid).reshape(-1, 3)
        return ct, Volume(self.suv.sample_nearest(points).reshape(ct.grid.shape), ct.grid)

    def get_side(self, point: Array) -> Side:
        is_beside_lumbar_spine = self.iliac_crest_z < point[2] < self.base_z
        midline_mm = self.get_spine_point(point[2])[0] if is_beside_lumbar_spine else self.lungs.midline_mm
        offset_mm = point[0] - midline_mm
        return "midline" if abs(offset_mm) <= MIDLINE_HALF_WIDTH_MM else "left" if offset_mm > 0 else "right"

    def get_region(self, point: Array) -> BodyRegion:
        z, width_mm = point[2], self.lung_width_mm
        offset = abs(point[0] - self.lungs.midline_mm) / width_mm
        index = self.ct.grid.to_indices(point[None])[0].clip(0, np.array(self.ct.grid.shape) - 1)
        if z > self.apex_z + COARSE_VOXEL_MM:
            return (
                "limb" if offset > SHOULDER_OFFSET else "head" if z > self.apex_z + NECK_LENGTH * width_mm else "neck"
            )
        if offset > ARM_OFFSET or (offset > 0.5 and not self._is_in_trunk(index)):
            return "limb"
        if z >= self.base_z:
            return "abdomen" if self._is_below_diaphragm(index) else "chest"
        if z > self.iliac_crest_z:
            return "abdomen"
        return "pelvis" if z > self.iliac_crest_z - PELVIS_HEIGHT * width_mm else "limb"

    def _is_in_trunk(self, index: Array) -> bool:
        return bool(segment_trunk(self.ct.voxels[index[0]], COARSE_VOXEL_MM)[index[1], index[2]])

    def _is_below_diaphragm(self, index: Array) -> bool:
        """Return whether the voxel is under a lung's base, or lower than all lung in its coronal plane."""
        slice_index, row, column = index
        if self.slice_z[slice_index] > self.dome_z + DOME_MARGIN_MM:
            return False
        plane = self.lungs.aerated.voxels[:, row]
        # The margin keeps a lesion at the lung's base in the chest, since it replaces aerated lung.
        first, last = self._lung_slices.start, slice_index + 1
        nearby = plane[first:last, max(column - 3, 0) : column + 4]
        return bool(not plane[first:last].any() or (plane[last:, column].any() and not nearby.any()))


def make_directions(count: int) -> Array:
    """Return (count, 3) unit vectors that are evenly spread over the sphere (a Fibonacci lattice)."""
    z = 1 - (2 * np.arange(count) + 1) / count
    angles, radii = np.pi * (3 - np.sqrt(5)) * np.arange(count), np.sqrt(1 - z**2)
    return np.column_stack([radii * np.cos(angles), radii * np.sin(angles), z])


def sample_rays(volume: Volume, origins: Array, directions: Array, radii_mm: Array) -> Array:
    """Return the nearest values of `volume`, with shape (origins, directions, radii)."""
    points = origins[:, None, None] + directions[:, None] * radii_mm[:, None]
    return volume.sample_nearest(points.reshape(-1, 3)).reshape(points.shape[:3])


def compute_bone_enclosure(ct: Volume, points: Array, radius_mm: float) -> Array:
    """Return for each of `points` the fraction of axial directions in which bone lies within `radius_mm`."""
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    directions = np.column_stack([np.cos(angles), np.sin(angles), np.zeros(len(angles))])
    hu = sample_rays(ct, points, directions, np.arange(0, radius_mm, COARSE_VOXEL_MM * 0.75))
    return np.asarray((hu.max(axis=2) > BONE_HU).mean(axis=1))
