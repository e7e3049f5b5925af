"""Insert 3D lesions and distractors into real lung, because few labelled lesions have real slices all around them."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from model_core.training.refiner.corpus import Corpus
from model_core.training.refiner.fields import (
    blur_cubes,
    generate_smooth_noise,
    sample_bernoulli,
    sample_log_uniform,
    sample_uniform,
    transform_points,
)

LUNG_MAX_HU = -250
GROUND_GLASS_PROBABILITY = 0.17
CAVITY_PROBABILITY = 0.12
CALCIFICATION_PROBABILITY = 0.04
SPICULATION_PROBABILITY = 0.35
MIN_CONTRAST_HU = 110  # of a ground-glass lesion over the lung around it


class Host(NamedTuple):
    """Crops of real CT to insert into."""

    hu: Tensor
    offsets_mm: Tensor  # (batch, 3, size, size, size): from the centre of the inserted object
    extents_mm: Tensor  # (batch, 1, 1, 1): of the inserted object
    voxel_mm: Tensor  # (batch, 1, 1, 1)


def synthesize_lesions(host: Host, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Insert lobulated solid, part-solid, ground-glass or cavitary lesions. Return the HU and the lesion fraction."""
    hu, radius_mm = host.hu, host.extents_mm / 2
    ratios = np.exp(-np.abs(rng.normal(0, 0.25, (len(hu), 3)) * [0, 1, 1]))
    points = transform_points(_sample_axes(ratios, hu, rng), host.offsets_mm) / radius_mm[:, None]
    distance = points.square().sum(1).sqrt()
    lobulation = sample_uniform(-0.03, 0.16, hu).relu() * _generate_waves(points, 2.2)
    lobulation += sample_uniform(-0.02, 0.06, hu).relu() * _generate_waves(points, 6)
    depth_mm = (1 + lobulation - distance) * radius_mm
    texture = _generate_waves(points, 4)

    tissue_hu = _generate_tissue(hu)
    calcified = (texture + sample_uniform(-1.5, 1.5, hu)).clamp(0, 1) * sample_bernoulli(CALCIFICATION_PROBABILITY, hu)
    tissue_hu += 500 * calcified
    wall_mm = 1.5 + radius_mm * sample_uniform(0.05, 0.6, hu) * (1 + 0.4 * texture).relu()
    has_cavity = sample_bernoulli(CAVITY_PROBABILITY, hu) & (radius_mm > 5)
    lesion_hu = tissue_hu.lerp(torch.full_like(hu, -930), ((depth_mm - wall_mm) / 0.5).sigmoid() * has_cavity)
    ground_glass_hu = hu + (sample_uniform(MIN_CONTRAST_HU, 520, hu) * (1 + 0.2 * texture)) * (-hu / 850).clamp(0, 1)
    solid_core = ((depth_mm / radius_mm - sample_uniform(0.3, 1.4, hu) + 0.2 * texture) * 10).sigmoid()
    is_ground_glass = sample_bernoulli(GROUND_GLASS_PROBABILITY, hu) & (radius_mm < 20)
    lesion_hu = torch.where(is_ground_glass, ground_glass_hu.lerp(tissue_hu, solid_core), lesion_hu)

    edge_mm = (sample_log_uniform(0.15, 0.6, hu) + 0.1 * host.voxel_mm) * (1 + is_ground_glass)
    spicules = (_generate_waves(points / distance[:, None].clamp(min=0.1), 9) - 0.9).clamp(0, 0.8)
    halo = (spicules + sample_uniform(0, 0.15, hu)) * (depth_mm.clamp(max=0) / (1 + 0.2 * radius_mm)).exp()
    opacity = (depth_mm / edge_mm).sigmoid().maximum(halo * sample_bernoulli(SPICULATION_PROBABILITY, hu))
    return _blend_into_lung(hu, lesion_hu, opacity, (depth_mm / host.voxel_mm + 0.5).clamp(0, 1))


def synthesize_distractors(host: Host, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Insert unlabelled curved tubes and sheets, like vessels and bands, so that insertion does not imply a lesion."""
    hu = host.hu
    is_sheet = rng.random(len(hu)) < 0.45
    ratios = np.c_[np.ones(len(hu)), np.where(is_sheet, 40, rng.uniform(1, 1.4, len(hu))), np.full(len(hu), 200)]
    points = transform_points(_sample_axes(ratios, hu, rng), host.offsets_mm)
    points[:, 0] += (200 * points[:, 2]).square() * sample_uniform(-0.5, 0.5, hu) / host.extents_mm.clamp(min=15)
    radius_ratio = torch.tensor(np.where(is_sheet, 0.1, 0.3), dtype=hu.dtype, device=hu.device)[:, None, None, None]
    radius_mm = (host.extents_mm * radius_ratio * sample_uniform(0.5, 1.2, hu)).clamp(0.8, 7)
    depth_mm = radius_mm * (1 + 0.2 * generate_smooth_noise(5, hu)) - points.square().sum(1).sqrt()
    opacity = (depth_mm / (sample_log_uniform(0.15, 0.6, hu) + 0.1 * host.voxel_mm)).sigmoid()
    return _blend_into_lung(hu, _generate_tissue(hu), opacity, torch.zeros_like(hu))


def paste_lesions(host: Host, corpus: Corpus, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Insert real lesions of other cases, rotated in 3D and scaled to `host.extents_mm`."""
    hu = host.hu
    donors = corpus.sample_anchors(["donor"] * len(hu), rng)
    zoom = host.extents_mm / corpus.to_tensor(donors.extents_mm)[:, None, None, None]
    axes = _sample_axes(np.exp(rng.normal(0, 0.1, (len(hu), 3))), hu, rng)
    donor = corpus.resample(donors, transform_points(axes, host.offsets_mm) / zoom[:, None])
    fraction = donor.fraction * donor.is_labelled
    # Include spicules and the halo, or the seam would reveal the boundary. Exclude the donor's chest wall.
    surroundings = (4 * blur_cubes(fraction, 1.5)).clamp(max=1) * ((LUNG_MAX_HU - donor.hu) / 150).clamp(0, 1)
    opacity = fraction.maximum(surroundings * donor.is_labelled)
    lesion_hu = donor.hu.clamp(max=150) + sample_uniform(0, 20, hu) * torch.randn_like(hu)
    return _blend_into_lung(hu, torch.where(fraction > 0.9, lesion_hu, lesion_hu.maximum(hu)), opacity, fraction)


def _blend_into_lung(hu: Tensor, inserted_hu: Tensor, opacity: Tensor, fraction: Tensor) -> tuple[Tensor, Tensor]:
    """Blend `inserted_hu` into the lung and its vessels, but not into the chest wall or the mediastinum."""
    is_lung = hu < LUNG_MAX_HU
    allowed = (is_lung | (blur_cubes(is_lung.float(), sample_uniform(1.5, 4, hu)) > 0.45)).float()
    # The blend reaches a little into the wall, whose partial volume would otherwise leave a dark seam.
    reach = (3 * blur_cubes(allowed, 0.8)).clamp(max=1)
    return hu.lerp(inserted_hu, opacity * torch.where(inserted_hu > hu, reach, allowed)), fraction * allowed


def _generate_tissue(like: Tensor) -> Tensor:
    noise = sample_uniform(5, 60, like) * blur_cubes(torch.randn_like(like), sample_uniform(0.3, 0.7, like))
    return sample_uniform(-40, 80, like) + sample_uniform(0, 20, like) * generate_smooth_noise(10, like) + noise


def _generate_waves(points: Tensor, frequency: float, wave_count: int = 8) -> Tensor:
    """Return a random smooth function of (batch, 3, ...) `points`, with zero mean and unit variance."""
    directions = frequency * torch.randn(len(points), wave_count, 3, device=points.device)
    phases = 2 * torch.pi * torch.rand(len(points), wave_count, 1, 1, 1, device=points.device)
    return (transform_points(directions, points) + phases).cos().sum(1) * (2 / wave_count) ** 0.5


def _sample_axes(ratios: np.ndarray, like: Tensor, rng: np.random.Generator) -> Tensor:
    """Return matrices that map randomly oriented ellipsoids with the (batch, 3) axis `ratios` to spheres."""
    matrices = Rotation.random(len(ratios), rng=rng).as_matrix() / ratios[:, :, None]
    return torch.tensor(matrices, dtype=like.dtype, device=like.device)
