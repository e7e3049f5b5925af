"""Generate augmented batches of crops for the refiner, on the training device."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from model_core.imaging.geometry import Array
from model_core.inference.refinement.crop import CROP_SIZE, UNKNOWN_EXTENT_MM, compute_voxel_mm
from model_core.training.refiner.corpus import AnchorKind, Corpus
from model_core.training.refiner.fields import (
    blur_cubes,
    filter_planes,
    generate_smooth_noise,
    sample_bernoulli,
    sample_uniform,
    transform_points,
)
from model_core.training.refiner.insertion import Host, paste_lesions, synthesize_distractors, synthesize_lesions


class SampleSource(NamedTuple):
    anchor_kind: AnchorKind
    is_lesion: bool
    weight: float


SAMPLE_SOURCES = {
    "real": SampleSource("lesion", True, 0.25),
    "pasted": SampleSource("site", True, 0.13),
    "synthetic": SampleSource("site", True, 0.14),
    "distractor": SampleSource("site", False, 0.06),
    "false_positive": SampleSource("false_positive", False, 0.22),
    "background": SampleSource("background", False, 0.2),
}
INSERTED_EXTENTS_MM = (5, 11, 22, 70)  # quantiles at equal steps, interpolated logarithmically
SEED_POINT_PROBABILITY = 0.2  # of a lesion crop being framed as for a reader's seed point, whatever the lesion's size
MAX_MASK_SLICE_MM = 5.1  # the masks of sparser slices are too coarse to learn boundaries from
THICK_SLICE_PROBABILITY = 0.5
MAX_SLICE_STEP_MM, MAX_SLICE_THICKNESS_MM = 12, 5
TRUNCATION_PROBABILITY, SINGLE_SLICE_PROBABILITY = 0.2, 0.04


class Batch(NamedTuple):
    hu: Tensor
    seed_index: Tensor
    voxel_mm: Tensor
    fraction: Tensor
    is_labelled: Tensor  # per voxel
    is_lesion: Tensor  # this and the following have one value per sample
    has_score_loss: Tensor
    has_mask_loss: Tensor


def generate_batch(corpus: Corpus, batch_size: int, rng: np.random.Generator) -> Batch:
    names = _sample_source_names(corpus, batch_size, rng)
    sources = [SAMPLE_SOURCES[name] for name in names]
    anchors = corpus.sample_anchors([source.anchor_kind for source in sources], rng)
    is_lesion, is_site = np.array([(source.is_lesion, source.anchor_kind == "site") for source in sources]).T
    extents_mm = np.where(is_site | (names == "background"), _sample_extents_mm(batch_size, rng), anchors.extents_mm)
    is_seed_point = is_lesion & (rng.random(batch_size) < SEED_POINT_PROBABILITY)
    framed_extents_mm = np.where(is_seed_point, UNKNOWN_EXTENT_MM, extents_mm * rng.lognormal(0, 0.22, batch_size))
    voxel_mm = compute_voxel_mm(framed_extents_mm)
    # A lesion's seed is drawn from its mask later, so its anchor needs less jitter than that of a negative.
    jitter_mm = 1 + extents_mm * np.select([is_seed_point, is_lesion], [0.2, 0.08], 0.13)
    anchor_index = (CROP_SIZE - 1) / 2 + (rng.normal(size=(batch_size, 3)) * (jitter_mm / voxel_mm)[:, None]).clip(
        -16, 16
    )

    offsets_mm = _compute_offsets_mm(corpus, anchor_index, voxel_mm)
    hu, fraction, is_labelled = corpus.resample(anchors, _augment_offsets(corpus, offsets_mm, voxel_mm, rng))
    extents, voxel_sizes = (corpus.to_tensor(values)[:, None, None, None] for values in (extents_mm, voxel_mm))
    prompted = fraction.clone()  # the lesion that gets the seed: an inserted one, and not its host's own
    inserters: dict[str, Callable[..., tuple[torch.Tensor, torch.Tensor]]] = {
        "pasted": partial(paste_lesions, corpus=corpus),
        "synthetic": synthesize_lesions,
        "distractor": synthesize_distractors,
    }
    for name, insert in inserters.items():
        if len(indices := np.flatnonzero(names == name)):
            rows = slice(indices[0], indices[-1] + 1)
            hu[rows], prompted[rows] = insert(
                Host(hu[rows], offsets_mm[rows], extents[rows], voxel_sizes[rows]), rng=rng
            )
    fraction = fraction.maximum(prompted)

    lesion_seed_index, has_seed = _sample_seeds(prompted * is_labelled)
    is_positive = corpus.to_tensor(is_lesion) > 0
    seed_index = torch.where(is_positive[:, None], lesion_seed_index, corpus.to_tensor(anchor_index))
    slice_mm = corpus.spacings_mm[anchors.case_indices, 0]
    hu, is_acquired = _simulate_slices(hu, seed_index, voxel_sizes, extents, corpus.to_tensor(slice_mm))
    return Batch(
        _augment_intensity(hu),
        seed_index,
        voxel_sizes.flatten(),
        fraction,
        is_labelled & is_acquired,
        is_positive,
        (has_seed | ~is_positive) & (corpus.to_tensor(is_seed_point) == 0),
        has_seed & is_positive & (corpus.to_tensor(slice_mm) <= MAX_MASK_SLICE_MM),
    )


def _sample_source_names(corpus: Corpus, count: int, rng: np.random.Generator) -> Array:
    """Return `count` keys of SAMPLE_SOURCES, with equal keys adjacent."""
    weights = np.array(
        [
            source.weight
            * (corpus.has_anchors(source.anchor_kind) and (name != "pasted" or corpus.has_anchors("donor")))
            for name, source in SAMPLE_SOURCES.items()
        ]
    )
    return np.repeat(list(SAMPLE_SOURCES), rng.multinomial(count, weights / weights.sum()))


def _sample_extents_mm(count: int, rng: np.random.Generator) -> Array:
    quantiles = np.linspace(0, 1, len(INSERTED_EXTENTS_MM))
    return np.asarray(np.exp(np.interp(rng.random(count), quantiles, np.log(INSERTED_EXTENTS_MM))))


def _compute_offsets_mm(corpus: Corpus, anchor_index: Array, voxel_mm: Array) -> Tensor:
    """Return the (batch, 3, size, size, size) offset of each voxel from its crop's anchor."""
    indices = torch.stack(torch.meshgrid([torch.arange(CROP_SIZE, device=corpus.device)] * 3, indexing="ij"))
    centred = indices - corpus.to_tensor(anchor_index)[..., None, None, None]
    return centred * corpus.to_tensor(voxel_mm)[:, None, None, None, None]


def _augment_offsets(corpus: Corpus, offsets_mm: Tensor, voxel_mm: Array, rng: np.random.Generator) -> Tensor:
    """Rotate within the slices, mirror, scale and deform. Half of the samples keep nearly their true orientation."""
    count = len(offsets_mm)
    is_free = rng.random(count) < 0.5
    angles = np.where(is_free, rng.uniform(-np.pi, np.pi, count), rng.normal(0, 0.2, count))
    signs = np.where(np.c_[is_free, is_free, np.ones(count, bool)], rng.choice([-1, 1], (count, 3)), 1)
    scales = signs * rng.lognormal(0, 0.08, (count, 3)) * rng.lognormal(0, 0.1, (count, 1))
    matrices = Rotation.from_rotvec(np.outer(angles, [1, 0, 0])).as_matrix() * scales[:, None]
    amplitudes_mm = corpus.to_tensor(rng.uniform(0, 1.2, count) * voxel_mm)[:, None, None, None, None]
    deformation = generate_smooth_noise(5, offsets_mm.flatten(0, 1)).view_as(offsets_mm) * amplitudes_mm
    deformation[:, 0] = 0  # keeps a short stack's end planes flat
    return transform_points(corpus.to_tensor(matrices), offsets_mm) + deformation


def _sample_seeds(fraction: Tensor) -> tuple[Tensor, Tensor]:
    """Return a random voxel index in each mask, mostly deep inside it, and whether the mask has any voxel."""
    depth = blur_cubes(fraction, 3.0) * (fraction > 0.5)
    max_depth = depth.amax((1, 2, 3), keepdim=True)
    weights = (depth / max_depth.clamp(min=1e-6)) ** sample_uniform(2, 16, fraction)
    flat_indices = (weights / torch.empty_like(weights).exponential_()).flatten(1).argmax(1)
    indices = torch.stack([flat_indices // CROP_SIZE**power % CROP_SIZE for power in (2, 1, 0)], dim=1)
    return indices + torch.rand(indices.shape, device=indices.device) - 0.5, max_depth.flatten() > 0


def _simulate_slices(
    hu: Tensor, seed_index: Tensor, voxel_mm: Tensor, extents_mm: Tensor, slice_mm: Tensor
) -> tuple[Tensor, Tensor]:
    """Simulate thick or sparse slices and short stacks. Return the HU, and which planes lie within the stack."""
    planes = torch.arange(CROP_SIZE, device=hu.device).view(1, -1, 1, 1)
    seed_plane = seed_index[:, 0].view(-1, 1, 1, 1)
    is_thick = sample_bernoulli(THICK_SLICE_PROBABILITY, hu) & (slice_mm.view(-1, 1, 1, 1) <= MAX_MASK_SLICE_MM)
    step_mm = (1 + (MAX_SLICE_STEP_MM - 1) * sample_uniform(0, 1, hu) ** 2).minimum(0.7 * extents_mm)
    step = (step_mm * is_thick / voxel_mm).clamp(min=1)
    thickness = step.minimum(sample_uniform(2.5, MAX_SLICE_THICKNESS_MM, hu) / voxel_mm).clamp(min=1)
    is_single_slice = sample_bernoulli(SINGLE_SLICE_PROBABILITY, hu)
    is_truncated = sample_bernoulli(TRUNCATION_PROBABILITY, hu)
    below, above = (
        torch.where(is_truncated, 1 + sample_uniform(0, 0.8, hu) * extents_mm / voxel_mm, CROP_SIZE) * ~is_single_slice
        for _ in range(2)
    )
    positions = planes.clamp(seed_plane - below, seed_plane + above)
    phase = torch.where(is_single_slice, seed_plane, (step * sample_uniform(0, 1, hu)).floor())
    slice_positions = (positions - phase) / step

    def compute_slab_weights(slice_index: Tensor) -> Tensor:
        centres = (slice_index * step + phase).clamp(0, CROP_SIZE - 1)
        weights = ((thickness + 1) / 2 - (planes.transpose(1, 2) - centres).abs()).clamp(0, 1)
        return weights / weights.sum(2, keepdim=True)

    lower = slice_positions.floor()
    matrices = compute_slab_weights(lower).lerp(compute_slab_weights(lower + 1), slice_positions - lower)
    return filter_planes(hu, matrices[..., 0]), (positions - planes).abs() <= 0.5


def _augment_intensity(hu: Tensor) -> Tensor:
    """Vary the reconstruction kernel, the noise, the depth of inspiration and the calibration."""
    hu = hu.lerp(blur_cubes(hu, sample_uniform(0.5, 1.0, hu)), sample_uniform(-0.6, 1, hu))
    noise = blur_cubes(torch.randn_like(hu), sample_uniform(0.2, 0.7, hu))
    lung_shift = sample_uniform(-60, 170, hu) * sample_bernoulli(0.5, hu) * (1 + 0.3 * generate_smooth_noise(3, hu))
    lung_weight = torch.minimum((hu + 1000) / 150, -hu / 850).clamp(0, 1)
    hu = hu + lung_shift * lung_weight + 60 * sample_uniform(0, 1, hu) ** 2 * noise
    return ((hu + 1000) * sample_uniform(0.96, 1.04, hu) - 1000 + sample_uniform(-15, 15, hu)).clamp(min=-1000)
