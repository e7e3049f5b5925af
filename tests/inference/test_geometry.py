"""Property tests: a sphere's position and volume are preserved for any grid orientation and spacing."""

import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from model_core.dicom.series.volumes import read_hu
from model_core.dicom.study import open_study
from model_core.imaging import mask_geometry as measure
from model_core.imaging.geometry import Grid, Volume
from model_core.imaging.hounsfield import AIR_HU
from model_core.imaging.lungs import segment_lungs
from model_core.imaging.resampling import resample
from model_core.inference.detection import find_lesions
from model_core.io.nifti import read_nifti, write_labels
from model_core.options import Options
from model_core.phantom.chest import phantom
from model_core.phantom.study import study_instances
from tests import studies
from tests.studies import RIGHT_NODULE

RADIUS_MM = 14
SPHERE_ML = 4 / 3 * np.pi * RADIUS_MM**3 / 1000
points = st.tuples(*[st.floats(-900, 900)] * 3).map(np.array)


@st.composite
def grid_factories(draw, tilt=25):
    """Generate `create_grid(centre, half_extent_mm)` for a rotated, mirrored, tilted, sheared or reversed grid."""
    rotation = Rotation.from_euler(
        "zx", [draw(st.sampled_from([0, 90, 180, 270, 17])), draw(st.floats(-tilt, tilt))], degrees=True
    )
    row, column, normal = rotation.apply(np.diag([draw(st.sampled_from([-1, 1])), 1, draw(st.sampled_from([-1, 1]))]))
    stack = np.array([0, 0, np.sign(normal[2])]) if draw(st.booleans()) else normal
    spacing = np.array([draw(st.floats(1, 4)), draw(st.floats(0.8, 1.6)), draw(st.floats(0.8, 1.6))])

    def create_grid(centre, half_extent_mm):
        shape = (2 * np.array(half_extent_mm) / spacing).astype(int)
        axes = np.stack([stack, row, column], axis=1) * spacing
        return Grid.from_affine(np.r_[np.c_[axes, centre - axes @ (shape - 1) / 2], [[0, 0, 0, 1]]], tuple(shape))

    return create_grid


def draw_sphere(grid, centre):
    distances = np.linalg.norm(grid.to_points(np.indices(grid.shape).reshape(3, -1).T) - centre, axis=1)
    return Volume((distances <= RADIUS_MM).reshape(grid.shape), grid)


def round_trip_through_dicom(ct, seed):
    instances = studies.filter_modality(
        study_instances(ct, Volume(np.ones((1, 1, 1), np.float32), Grid.from_affine(np.eye(4), (1, 1, 1)))), "CT"
    )
    random.Random(seed).shuffle(instances)
    with (
        tempfile.TemporaryDirectory() as directory,
        open_study([studies.save_files(instances, Path(directory))], Options()) as study,
    ):
        return read_hu(study.select_cts()[0])


def assert_matches_sphere(mask, centre):
    assert measure.compute_centroid_mm(mask) == pytest.approx(centre, abs=0.8)
    assert measure.compute_volume_ml(mask) == pytest.approx(SPHERE_ML, rel=0.07)


@given(grid_factories(), points, st.integers())
@settings(max_examples=20)
def test_dicom_and_label_map_round_trip_preserves_sphere(build_grid, centre, seed):
    sphere = draw_sphere(build_grid(centre + np.array([5, -4, 3]), [30] * 3), centre)
    ct = round_trip_through_dicom(Volume(sphere.voxels * np.int16(100), sphere.grid), seed)
    mask = Volume((ct.voxels > 50).astype(np.uint8), ct.grid)
    assert_matches_sphere(mask, centre)
    with tempfile.TemporaryDirectory() as directory:
        write_labels(mask, path := Path(directory) / "labels.nii.gz")
        assert_matches_sphere(read_nifti(path).volume, centre)
        shapes = sitk.LabelShapeStatisticsImageFilter()
        shapes.Execute(sitk.ReadImage(path))
    assert shapes.GetCentroid(1) == pytest.approx(centre, abs=0.8)


def test_regular_grid_tolerates_rounded_positions_and_tiny_gaps():
    def build_stack(z):
        return Grid(np.c_[np.zeros((len(z), 2)), z], np.array([0, 1.0, 0]), np.array([1.0, 0, 0]), 4, 4, 3)

    for start in np.linspace(0, 0.1, 20):
        rounded = build_stack(np.round(start + 3.27 * np.arange(263), 1))
        assert rounded.to_regular() is rounded
    assert len(build_stack(np.sort(np.r_[3.0 * np.arange(300), 30.1])).to_regular().origins) < 2500


@given(grid_factories(), grid_factories(), points)
def test_resampling_between_grids_preserves_sphere(source, target, centre):
    resampled = resample(draw_sphere(source(centre + 3, [28] * 3), centre), target(centre - 2, [26] * 3))
    assert resampled.voxels.sum(axis=(1, 2)) @ resampled.grid.voxel_ml == pytest.approx(SPHERE_ML, rel=0.05)
    assert measure.compute_centroid_mm(Volume(resampled.voxels > 0.5, resampled.grid)) == pytest.approx(centre, abs=1)


@pytest.mark.slow
@given(grid_factories(tilt=8), points)
@settings(max_examples=6)
def test_model_locates_phantom_lesion_on_any_grid(model, build_grid, translation):
    def translate_volume(volume):
        return Volume(
            volume.voxels,
            Grid(
                volume.grid.origins + translation,
                volume.grid.row_step,
                volume.grid.column_step,
                *volume.grid.shape[1:],
                3,
            ),
        )

    (ct, suv), centre = map(translate_volume, phantom()), RIGHT_NODULE.centre_mm + translation
    ct = resample(ct, build_grid(translation + np.array([0, 0, 20]), [35, 180, 180]), AIR_HU)
    ct = round_trip_through_dicom(ct, seed=0)
    detected = find_lesions(ct, suv, segment_lungs(ct).region, model)
    label = detected.labels.sample_nearest(centre[None])[0]
    assert label > 0, f"No lesion was detected at {centre}"
    mask = detected.lesions[label - 1].mask
    assert measure.compute_centroid_mm(mask) == pytest.approx(centre, abs=2)
    assert measure.compute_volume_ml(mask) == pytest.approx(4 / 3 * np.pi * 1.5**3, rel=0.25)
