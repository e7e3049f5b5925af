"""Random values and filters for batches of cubes, of shape (batch, size, size, size)."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def sample_uniform(low: float, high: float, like: Tensor) -> Tensor:
    """Return one random value per cube of `like`, with shape (batch, 1, 1, 1)."""
    return torch.empty(len(like), 1, 1, 1, device=like.device).uniform_(low, high)


def sample_log_uniform(low: float, high: float, like: Tensor) -> Tensor:
    return sample_uniform(math.log(low), math.log(high), like).exp()


def sample_bernoulli(probability: float, like: Tensor) -> Tensor:
    return sample_uniform(0, 1, like) < probability


def generate_smooth_noise(cell_count: int, like: Tensor) -> Tensor:
    """Return noise that is interpolated from `cell_count` standard normal values along each axis."""
    cells = torch.randn(len(like), 1, cell_count, cell_count, cell_count, device=like.device)
    return functional.interpolate(cells, like.shape[1:], mode="trilinear", align_corners=True)[:, 0]


def blur_cubes(cubes: Tensor, sigma_voxels: Tensor | float) -> Tensor:
    """Apply a Gaussian filter, whose `sigma_voxels` is a scalar or has one value per cube."""
    indices = torch.arange(cubes.shape[1], device=cubes.device)
    sigmas = sigma_voxels if isinstance(sigma_voxels, Tensor) else cubes.new_full((1, 1, 1, 1), sigma_voxels)
    kernels = (-0.5 * ((indices[:, None] - indices) / sigmas) ** 2).softmax(-1)
    return filter_planes(kernels @ cubes @ kernels.mT, kernels[:, 0])


def filter_planes(cubes: Tensor, matrices: Tensor) -> Tensor:
    """Replace each plane with a weighted sum of its cube's planes. `matrices` has the shape (batch, size, size)."""
    return (matrices @ cubes.flatten(2)).view_as(cubes)


def transform_points(matrices: Tensor, points: Tensor) -> Tensor:
    """Multiply (batch, 3, size, size, size) `points` by (batch, n, 3) `matrices`."""
    return (matrices @ points.flatten(2)).unflatten(2, points.shape[2:])
