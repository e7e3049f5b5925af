"""Robust ellipsoid fitting, which models the left ventricle and the kidneys."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from model_core.imaging.geometry import Array
from model_core.measurement.other_uptake.anatomy import make_directions

PRIOR_DIRECTIONS = make_directions(24)
PRIOR_WEIGHT = 0.08  # of all points together; determines the surface where no point lies
WEIGHT_SIGMAS_MM = (10, 8, 6, 5, 4, 4)  # one for each iteration of the reweighted least squares


@dataclass(frozen=True, eq=False)
class Ellipsoid:
    centre: Array
    axes: Array  # (3, 3): unit vectors, in rows
    radii_mm: Array  # (3,): along `axes`

    @classmethod
    def from_long_axis(cls, centre: Array, direction: Array, long_radius_mm: float, short_radius_mm: float) -> Self:
        axes = np.linalg.svd(direction[None])[2]
        return cls(centre, axes, np.array([long_radius_mm, short_radius_mm, short_radius_mm]))

    def compute_distances_mm(self, points: Array) -> Array:
        """Return the approximate signed distance of (n, 3) `points` from the surface, which is negative inside."""
        scaled = (points - self.centre) @ self.axes.T / self.radii_mm + 1e-9
        norms = np.linalg.norm(scaled, axis=1)
        return np.asarray((norms - 1) * norms / np.linalg.norm(scaled / self.radii_mm, axis=1))

    def fit(self, points: Array) -> Ellipsoid | None:
        """Return the ellipsoid near this one that fits `points`, ignoring outliers, or None if none does."""
        prior_offsets = (PRIOR_DIRECTIONS * self.radii_mm) @ self.axes
        offsets = np.r_[points - self.centre, prior_offsets]
        # The quadric is x·Ax + b·x = 1, with six coefficients in the symmetric A and three in b.
        rows, columns = np.triu_indices(3)
        terms = np.column_stack([offsets[:, rows] * offsets[:, columns], offsets])
        prior_weights = np.full(len(prior_offsets), PRIOR_WEIGHT * max(len(points), 1) / len(prior_offsets))
        fitted = self
        for sigma_mm in WEIGHT_SIGMAS_MM:
            point_weights = np.exp(-0.5 * (fitted.compute_distances_mm(points) / sigma_mm) ** 2)
            weighted_terms = terms.T * np.r_[point_weights, prior_weights]
            solution = np.linalg.solve(weighted_terms @ terms, weighted_terms.sum(axis=1))
            upper, linear = np.zeros((3, 3)), solution[6:]
            upper[rows, columns] = solution[:6]
            matrix = (upper + upper.T) / 2
            eigenvalues, eigenvectors = np.linalg.eigh(matrix)
            if eigenvalues[0] <= 0:
                return None
            shift = np.linalg.solve(matrix, -linear / 2)
            fitted = Ellipsoid(self.centre + shift, eigenvectors.T, np.sqrt((1 + shift @ matrix @ shift) / eigenvalues))
        return fitted
