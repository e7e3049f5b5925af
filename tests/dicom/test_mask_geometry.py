"""A mask's volume and position are those that its author drew, in every format and on every grid."""

import numpy as np
import pytest

from model_core.imaging.geometry import Grid, Volume, compute_voxel_centres
from model_core.measurement.lesions import measure_lesions
from model_core.scan import Scan
from model_core.segmentation.mask_import import import_masks
from tests.dicom import mask_files, small_study
from tests.dicom.mask_files import make_circle

VOLUME_TOLERANCE, POSITION_TOLERANCE_MM = 0.02, 0.5
CT_Z = np.arange(-30, 31, 3.0)


def make_grid(z_mm, pixel_mm=1.5, angle=0.0, width_mm=80):
    row_step, column_step = pixel_mm * np.array([[-np.sin(angle), np.cos(angle), 0], [np.cos(angle), np.sin(angle), 0]])
    size = round(width_mm / pixel_mm)
    origins = np.outer(z_mm, [0, 0, 1]) - (row_step + column_step) * (size - 1) / 2
    return Grid(origins, row_step, column_step, size, size, float(np.abs(np.diff(z_mm)).min()))


def measure_file(path, ct_grid=None):
    ct_grid = ct_grid or make_grid(CT_Z)
    scan = Scan(Volume(np.zeros(ct_grid.shape, np.int16), ct_grid), None, None)
    return measure_lesions(import_masks(path, scan).masks, scan)


@pytest.fixture(scope="module")
def ct():
    return small_study.make_series()[0]


@pytest.fixture
def measure_contours(ct, tmp_path):
    def measure(contours, ct_grid=None, kind="CLOSED_PLANAR"):
        rtstruct = mask_files.make_rtstruct(ct, {"GTV": contours}, kind)
        return [
            item.volume_ml for item in measure_file(mask_files.write_dataset(tmp_path / "a.dcm", rtstruct), ct_grid)
        ]

    return measure


def draw_grid(random, is_uneven):
    steps = np.full(80, random.uniform(1, 4))
    if is_uneven:
        steps[random.integers(36, 44) :] *= random.uniform(0.6, 1.6)
        steps *= random.uniform(0.9, 1.1, len(steps))
    z_mm = steps.cumsum() - steps[:40].sum() + random.uniform(-1, 1)
    return make_grid(z_mm[np.abs(z_mm) < 36][:: random.choice([1, -1])], random.uniform(0.8, 4), random.uniform(0, 6.3))


@pytest.mark.parametrize("file_format", ["nii.gz", "nrrd", "seg", "rtstruct"])
def test_random_ellipsoid_keeps_volume_and_position(file_format, ct, full_run, tmp_path):
    for seed in range(200 if full_run else 12):
        random, is_dicom = np.random.default_rng(seed), file_format in ("seg", "rtstruct")
        ct_grid = draw_grid(random, is_uneven=seed % 2)
        grid = ct_grid if is_dicom and seed % 3 == 0 else draw_grid(random, is_uneven=is_dicom and seed % 4 > 1)
        centre, radii, path = random.uniform(-4, 4, 3), random.uniform(12, 22, 3), tmp_path / f"mask.{file_format}"
        points, z_mm = compute_voxel_centres(grid), grid.origins[:, 2]
        inside = np.linalg.norm((points - centre) / radii, axis=3) <= 1
        thicknesses = np.abs(np.gradient(z_mm))
        if file_format == "rtstruct":
            scales = np.sqrt((1 - ((z_mm - centre[2]) / radii[2]) ** 2).clip(0))
            contours = [
                make_circle(0, scale) * radii + [*centre[:2], z] for z, scale in zip(z_mm, scales, strict=True) if scale
            ]
            mask_files.write_dataset(path, mask_files.make_rtstruct(ct, {"GTV": contours}))
            weights, points = np.pi * radii[:2].prod() * scales**2 * thicknesses, np.c_[[centre[:2]] * len(z_mm), z_mm]
        else:
            if file_format == "seg":
                mask_files.write_dataset(path, mask_files.make_seg(ct, Volume(inside, grid)))
            else:
                (mask_files.write_nrrd if file_format == "nrrd" else mask_files.write_nifti)(path, inside, grid.affine)
            weights, points = (
                (inside * thicknesses[:, None, None]).ravel() * grid.pixel_mm.prod(),
                points.reshape(-1, 3),
            )
        (lesion,) = measure_file(path, ct_grid)
        assert lesion.volume_ml == pytest.approx(weights.sum() / 1000, rel=VOLUME_TOLERANCE), seed
        assert lesion.centroid_mm == pytest.approx(weights @ points / weights.sum(), abs=POSITION_TOLERANCE_MM), seed


@pytest.mark.parametrize(
    ("ct_z", "contour_z", "heights_mm"),
    [
        (np.sort([*CT_Z, 0.5]), [-6, -3, 0, 0.5, 3, 6], [15]),
        (CT_Z, [-10, -5, 0, 0.14, 5, 10], [25]),
        (CT_Z, [-12, -6, 0, 6], [24]),
        (CT_Z, [-18, -9, 0, 9], [36]),
        (CT_Z, [-9, -6, 0, 3, 6], [6, 9]),
        (CT_Z, [-21, 21], [3, 3]),
        ([-20, -15, -10, -5, 0, 1, 2, 3, 4], [-10, -5, 0, 1, 2], [15]),
    ],
)
def test_plane_thickness_comes_from_neighbours(ct_z, contour_z, heights_mm, measure_contours):
    volumes_ml = measure_contours([make_circle([0, 0, z], 10) for z in contour_z], make_grid(np.array(ct_z)))
    assert sorted(volumes_ml) == pytest.approx(np.pi * np.array(heights_mm) / 10, rel=0.01)


@pytest.mark.parametrize("stated_mm", [0.5, 1, 10])
@pytest.mark.parametrize("grid", [make_grid(CT_Z), make_grid(np.arange(-20, 20, 4.0), 2)])
def test_wrong_seg_thickness_is_ignored(stated_mm, grid, ct, tmp_path):
    inside = np.linalg.norm(compute_voxel_centres(grid), axis=3) < 12
    seg = mask_files.make_seg(ct, Volume(inside, grid))
    seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices = stated_mm
    (lesion,) = measure_file(mask_files.write_dataset(tmp_path / "a.dcm", seg))
    assert lesion.volume_ml == pytest.approx(inside.sum() * grid.voxel_ml[0], rel=1e-3)


def make_square(left_mm, side_mm):
    return np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]]) * side_mm + [left_mm, -side_mm / 2, 0]


@pytest.mark.parametrize(
    ("contours", "kind", "areas_mm2"),
    [
        ([make_square(0.3, 12)], "CLOSED_PLANAR", [144]),
        ([make_square(0, 20), make_square(-10, 20)], "CLOSED_PLANAR", [600]),
        ([make_square(0, 20), make_square(-10, 20)], "CLOSEDPLANAR_XOR", [200, 200]),
        ([make_square(0, 20), make_square(0, 20)[::-1]], "CLOSED_PLANAR", [400]),
        ([make_square(9, 12), make_square(0, 30), make_square(4, 22)], "CLOSED_PLANAR", [416, 144]),
        ([make_circle(np.zeros(3), 10, 5000)], "CLOSED_PLANAR", [np.pi * 100]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*exceeds the size of 64 kByte")
def test_contours_enclose_their_own_area(contours, kind, areas_mm2, measure_contours):
    assert measure_contours(contours, kind=kind) == pytest.approx(np.array(areas_mm2) * 3 / 1000, rel=0.03)
