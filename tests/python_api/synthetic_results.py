"""Synthetic results and overviews, for testing the comparison rules without a model."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime

import numpy as np
from scipy import ndimage

from model_core.comparison.overview import Overview
from model_core.comparison.timepoint import Timepoint
from model_core.imaging.geometry import Grid, Volume
from model_core.result import (
    Focus,
    Lesion,
    ModelUsed,
    Reference,
    ReferenceRegion,
    Result,
    StudyUsed,
    Summary,
    SuvMethod,
)

GRID = Grid.from_affine(np.array([[0, 0, 3, -150], [0, 3, 0, -30], [3, 0, 0, -30], [0, 0, 0, 1.0]]), (21, 21, 101))
POINTS = GRID.to_points(np.indices(GRID.shape).reshape(3, -1).T)
TEXTURED_HU = 2000 * ndimage.gaussian_filter(np.random.default_rng(0).standard_normal(GRID.shape, np.float32), 3)
# Lean mass equals weight, so SUL equals SUV.
SUV_METHOD_FIELDS = {
    "uptake_minutes": 60,
    "injected_dose_bq": 3e8,
    "tracer": "FDG",
    "patient_weight_kg": 70,
    "lean_mass_kg": 70,
}


@dataclass
class Sphere:
    x_mm: float
    suv: float
    radius_mm: float = 12
    is_segmented: bool = True
    physiological: str | None = None
    labelled_by: str | None = None


def make_reference_region(mean):
    return ReferenceRegion(centre_mm=(0, 0, 0), suv_mean=mean, suv_sd=0.2, sul_mean=mean, sul_sd=0.2)


def make_timepoint(*spheres, liver=2.0, blood_pool=1.5, method=None, **study):
    suv, labels, lesions, foci = np.full(GRID.shape, 0.5, np.float32), np.zeros(GRID.shape, np.uint8), [], []
    for sphere in spheres:
        centre, volume_ml = (sphere.x_mm, 0, 0), 4.19e-3 * sphere.radius_mm**3
        inside = np.linalg.norm(POINTS - centre, axis=1).reshape(GRID.shape) <= sphere.radius_mm
        suv[inside] = sphere.suv
        if not sphere.is_segmented:
            label = {"physiological": sphere.physiological, "labelled_by": sphere.labelled_by}
            foci.append(Focus(suv_max=sphere.suv, suv_max_mm=centre, volume_ml=volume_ml, **label))
            continue
        labels[inside] = lesion_id = len(lesions) + 1
        uptake = dict.fromkeys(("suv_max", "suv_peak", "sul_peak"), sphere.suv) | {"tlg": sphere.suv * volume_ml}
        size = {"volume_ml": volume_ml, "longest_diameter_mm": 2 * sphere.radius_mm, "box_mm": centre * 2, "slices": []}
        identifiers = {
            "id": lesion_id,
            "tracking_uid": f"1.{lesion_id}",
            "label": "tumor",
            "score": None,
            "side": "left",
        }
        lesions.append(Lesion(centroid_mm=centre, **uptake, **size, **identifiers))
    study_fields = {
        "patient_id": "A",
        "study_date": "2025-01-01",
        "pet_scanner": "One",
        "pet_reconstruction": "OSEM",
    } | study
    result = Result(
        result_uid="1.2",
        created_at=datetime.now(UTC),
        model=None,
        timings_ms={},
        warnings=[],
        study=StudyUsed(suv=SuvMethod(method="BQML", factor=1, **SUV_METHOD_FIELDS | (method or {})), **study_fields),
        summary=Summary.from_lesions(lesions, has_pet=True),
        reference=Reference(
            liver=liver and make_reference_region(liver), blood_pool=blood_pool and make_reference_region(blood_pool)
        ),
        lesions=lesions,
        other_uptake=foci,
        other_uptake_z_range_mm=(-30, 30),
    )
    volumes = TEXTURED_HU.copy(), suv, labels, np.ones(GRID.shape, bool)
    return Timepoint(result, Overview(*(Volume(voxels, GRID) for voxels in volumes)))


def make_focus(x_mm, suv, radius_mm=12, **label):
    return Sphere(x_mm, suv, radius_mm, is_segmented=False, **label)


def with_result_fields(timepoint, **fields):
    return replace(timepoint, result=timepoint.result.model_copy(update=fields))


def make_model_result():
    model = ModelUsed(name="test", version="1", sha256="", precision="float32", provider="CPUExecutionProvider")
    return make_timepoint().result.model_copy(update={"model": model})
