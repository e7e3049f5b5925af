"""Build the network's input images. Training and inference share this code."""

from bisect import bisect
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveFloat

from model_core.imaging.geometry import Array, Grid, Volume, find_bounding_box
from model_core.imaging.hounsfield import AIR_HU
from model_core.imaging.resampling import NEGLIGIBLE_WEIGHT, resample

NEAR_PLANE_COUNT = 3
MIN_CROP_MM = (200, 250)  # height and width, so that the network has enough anatomical context
SIZE_MULTIPLE = 32  # the stride of a backbone's last stage


class Preprocessing(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    pixel_mm: PositiveFloat
    min_step_mm: PositiveFloat = 2.5  # thinner slices are averaged to this spacing
    context_mm: PositiveFloat = 4.0  # offset of the context slices above and below
    far_context_mm: PositiveFloat | None = None  # offset of a second pair, which distinguishes vessels from tumours
    wide_window_hu: tuple[float, float] = (-1000, 400)
    soft_window_hu: tuple[float, float] = (-200, 300)

    @property
    def channels(self) -> int:
        """The number of channels: CT below, at and above the slice; soft-tissue window; any far context; PET."""
        return 5 + len(self._far_offsets_mm)

    @property
    def _far_offsets_mm(self) -> list[float]:
        return [-self.far_context_mm, self.far_context_mm] if self.far_context_mm else []

    def build_network_grid(self, ct: Grid, region: Volume | None) -> Grid:
        """Return an upright grid that covers `region`, or else `ct`, padded in-plane to a multiple of SIZE_MULTIPLE."""
        grid = ct.to_upright(self.pixel_mm, self.min_step_mm)
        region_grid = region.grid.crop(find_bounding_box(region.voxels)) if region else grid
        slices, rows, columns = grid.get_bounding_box(region_grid.get_bounding_points())
        return grid.crop((slices, _pad_to_multiple(rows), _pad_to_multiple(columns)))

    def get_plane_offsets(self, grid: Grid, position_mm: float) -> Array:
        """Return the offsets in mm of a slice's input planes: three near planes, then the far ones within `grid`."""
        far_offsets = [
            offset
            for offset in self._far_offsets_mm
            if grid.slab_boundaries[0] <= position_mm + offset <= grid.slab_boundaries[-1]
        ]
        return np.array([-self.context_mm, 0, self.context_mm, *far_offsets])

    def encode(self, hu: Array, offsets_mm: Array, suv: Array | None) -> Array:
        """Build a (channels, rows, columns) image from the `hu` planes at `offsets_mm`. Missing channels are zero."""
        channels = np.zeros((self.channels, *hu.shape[1:]), np.float32)
        channel_indices = [0, 1, 2, *(4 + int(offset > 0) for offset in offsets_mm[NEAR_PLANE_COUNT:])]
        channels[channel_indices] = _apply_window(hu, self.wide_window_hu)
        channels[3] = _apply_window(hu[1], self.soft_window_hu)
        if suv is not None:
            # The offset distinguishes a PET without uptake (0.25) from a missing PET (0).
            channels[-1] = 0.25 + np.log1p(suv.clip(0, 50))
        return channels


class SliceCrop(NamedTuple):
    """A rectangle within a slice, in pixels."""

    top: int
    left: int
    rows: int
    columns: int


@dataclass(frozen=True)
class NetworkInput:
    """A study resampled to the network grid."""

    ct: Volume
    suv: Volume | None
    has_pet: Array  # one bool per slice, because a PET can cover fewer slices than its CT
    preprocessing: Preprocessing
    region: Volume | None

    @classmethod
    def from_volumes(cls, ct: Volume, suv: Volume | None, region: Volume | None, preprocessing: Preprocessing) -> Self:
        grid = preprocessing.build_network_grid(ct.grid, region)
        pet = resample(suv, grid) if suv else None
        has_pet = pet.voxels.any(axis=(1, 2)) if pet else np.zeros(len(grid.origins), bool)
        return cls(resample(ct, grid, AIR_HU), pet, np.asarray(has_pet), preprocessing, region)

    @property
    def grid(self) -> Grid:
        return self.ct.grid

    def is_inside_region(self, index: int, inset_mm: float) -> bool:
        """Return whether `region` extends `inset_mm` above and below slice `index`, or to that end of the scan."""
        if self.region is None:
            return True
        origins = self.grid.origins[index] + np.outer([-inset_mm, inset_mm], self.grid.normal)
        region_indices = self.region.grid.to_indices(origins)[:, 0].clip(0, len(self.region.voxels) - 1)
        return bool(self.region.voxels[region_indices].any(axis=(1, 2)).all())

    def compute_crop(self, index: int) -> SliceCrop:
        """Return a crop of slice `index` that contains `region` in that slice and is at least MIN_CROP_MM large."""
        if self.region is None:
            return self.full_crop
        last_index = len(self.region.voxels) - 1
        region_index = int(self.region.grid.to_indices(self.grid.origins[index][None])[0, 0].clip(0, last_index))
        x, y, width, height = cv2.boundingRect(self.region.voxels[region_index].view(np.uint8))
        if not width:
            return self.full_crop
        corners = self.region.grid.to_points(
            np.array([[region_index, y - 0.5, x - 0.5], [region_index, y + height - 0.5, x + width - 0.5]])
        )
        corner_pixels = (corners - self.grid.origins[index]) @ self.grid.pixel_transform.T
        min_size = np.maximum(np.ptp(corner_pixels, axis=0), MIN_CROP_MM / self.grid.pixel_mm)
        size = np.minimum(np.ceil(min_size / SIZE_MULTIPLE) * SIZE_MULTIPLE, self.grid.shape[1:])
        start = np.rint(corner_pixels.mean(axis=0) - size / 2).clip(0, self.grid.shape[1:] - size)
        return SliceCrop(*start.astype(int).tolist(), *size.astype(int).tolist())

    @property
    def full_crop(self) -> SliceCrop:
        return SliceCrop(0, 0, self.grid.rows, self.grid.columns)

    def build_image(self, index: int, slice_crop: SliceCrop | None = None) -> Array:
        top, left, rows, columns = slice_crop or self.full_crop
        pixel_slices = slice(top, top + rows), slice(left, left + columns)
        position_mm = self.grid.slice_positions[index]
        offsets_mm = self.preprocessing.get_plane_offsets(self.grid, position_mm)
        suv = self.suv.voxels[index][pixel_slices] if self.suv and self.has_pet[index] else None
        return self.preprocessing.encode(
            compute_slabs(self.ct, position_mm, offsets_mm, self.grid.thickness)[:, *pixel_slices], offsets_mm, suv
        )


def compute_slabs(volume: Volume, position_mm: float, offsets_mm: Array, thickness_mm: float) -> Array:
    """Return one slab average per offset from `position_mm`. Offsets beyond the stack are clamped to its ends."""
    boundaries = volume.grid.slab_boundaries
    half_thickness = min(thickness_mm, boundaries[-1] - boundaries[0]) / 2
    positions_mm = np.where(
        offsets_mm,
        (position_mm + offsets_mm).clip(boundaries[0] + half_thickness, boundaries[-1] - half_thickness),
        position_mm,
    )
    return np.stack([compute_slab(volume, centre, thickness_mm) for centre in positions_mm])


def compute_slab(volume: Volume, position_mm: float, thickness_mm: float) -> Array:
    """Return the mean of the slices in a slab centred on `position_mm`, weighted by their overlap with the slab."""
    boundaries = volume.grid.slab_boundaries
    centre_index = min(max(bisect(boundaries, position_mm), 1), len(boundaries) - 1) - 1
    # The slab is at least as thick as its centre slice, so a thin slab reduces to linear interpolation.
    half_thickness = max(thickness_mm, volume.grid.slab_thicknesses[centre_index]) / 2
    weights = np.diff(boundaries.clip(position_mm - half_thickness, position_mm + half_thickness)).astype(np.float32)
    first, *rest = np.flatnonzero(weights > NEGLIGIBLE_WEIGHT * weights.max())
    if not rest:
        return volume.voxels[first].astype(np.float32)
    used = slice(first, rest[-1] + 1)
    return np.einsum("k,krc->rc", weights[used] / weights[used].sum(), volume.voxels[used], dtype=np.float32)


def _apply_window(hu: Array, window: tuple[float, float]) -> Array:
    low, high = window
    scaled = hu - (low + high) / 2
    scaled *= 3 / (high - low)
    return scaled.clip(-1.5, 1.5, out=scaled)


def _pad_to_multiple(span: slice) -> slice:
    padding = -(span.stop - span.start) % SIZE_MULTIPLE
    return slice(span.start - padding // 2, span.stop + padding - padding // 2)
