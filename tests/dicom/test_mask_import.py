"""An imported sphere mask keeps its position and volume in every file format and on every grid."""

import nrrd
import numpy as np
import pytest
import SimpleITK as sitk

from model_core.dicom.parsing.frames import make_dataset
from model_core.dicom.segmentations.structures import group_by_study, is_unreviewed_prediction
from model_core.dicom.study import open_study
from model_core.errors import McifError
from model_core.imaging.geometry import Grid, Volume
from model_core.io.nifti import write_labels
from model_core.options import Options
from model_core.scan import load_scan_for_measurement
from model_core.segmentation.mask_import import import_masks
from tests.dicom import mask_files, small_study
from tests.studies import assign_new_series_uids, build_zip, copy_instances, get_z, save_files, set_attributes

CENTRE, RADIUS_MM = np.array([-70.0, 22.0, 20.0]), 25.0
SPHERE_ML = 4 / 3 * np.pi * RADIUS_MM**3 / 1000


def rasterize_sphere(grid, centre=CENTRE):
    points = grid.to_points(np.indices(grid.shape).reshape(3, -1).T)
    return (np.linalg.norm(points - centre, axis=1) <= RADIUS_MM).reshape(grid.shape).astype(np.uint8)


def make_fine_grid(centre=CENTRE):
    """Return a mirrored grid whose slices run from superior to inferior."""
    affine = np.array([[0, 0, -1.5, 30], [0, 1.5, 0, -30], [-1.25, 0, 0, 30], [0, 0, 0, 1]])
    affine[:3, 3] += centre
    return Grid.from_affine(affine, (48, 40, 40))


def compute_volume_ml(mask):
    return mask.voxels.sum(axis=(1, 2)) @ mask.grid.voxel_ml


def assert_matches_sphere(imported, name):
    assert imported.label == name
    assert compute_volume_ml(imported.cropped.mask) == pytest.approx(SPHERE_ML, rel=0.06)
    assert imported.cropped.mask.grid.to_points(np.argwhere(imported.cropped.mask.voxels)).mean(
        axis=0
    ) == pytest.approx(CENTRE, abs=1)


def import_label_object(labels, directory, *structures):
    (directory / "labels.zip").write_bytes(build_zip([labels]))
    return import_masks(directory / "labels.zip", small_study.read_baseline_scan(), structures).masks


def make_rtstruct(ct, kind="CLOSED_PLANAR", planes=None, axes=(0, 1, 2), centre=CENTRE):
    """Return an RTSTRUCT with the sphere as ROI GTV, contoured normal to `axes[2]`, and a point marker ROI."""
    offsets_mm = [get_z(instance) - centre[2] for instance in ct] if planes is None else planes
    contours = [
        centre + mask_files.make_circle([0, 0, offset_mm], np.sqrt(RADIUS_MM**2 - offset_mm**2))[:, axes]
        for offset_mm in offsets_mm
        if abs(offset_mm) < RADIUS_MM
    ]
    return mask_files.make_rtstruct(ct, {"GTV": contours, "Isocentre": [np.zeros((1, 3))]}, kind)


def make_seg(kind, grid):
    return mask_files.make_seg(small_study.make_series()[0], Volume(rasterize_sphere(grid), grid), kind)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd"])
def test_label_map_is_imported_from_any_grid(suffix, tmp_path):
    for grid in (small_study.read_baseline_scan().ct.grid, small_study.read_baseline_scan().suv.grid, make_fine_grid()):
        write_labels(original := Volume(rasterize_sphere(grid) * 2, grid), tmp_path / "own.nii.gz")
        sitk.WriteImage(sitk.ReadImage(tmp_path / "own.nii.gz"), tmp_path / f"mask{suffix}")
        (imported,) = import_masks(tmp_path / f"mask{suffix}", small_study.read_baseline_scan()).masks
        assert_matches_sphere(imported, "2")
        assert (imported.source_mask is None) == (grid is small_study.read_baseline_scan().ct.grid)
        assert compute_volume_ml(imported.source_mask or imported.cropped.mask) == pytest.approx(
            compute_volume_ml(original) / 2, rel=1e-4
        )


def test_overlapping_slicer_segments_keep_names(tmp_path):
    grid, to_ras = make_fine_grid(), np.array([-1, -1, 1])
    header = {"space": "right-anterior-superior", "space origin": grid.origins[0] * to_ras}
    header["space directions"] = np.r_[[[np.nan] * 3], grid.affine[:3, :3].T * to_ras]
    for layer, name in enumerate(("All", "Tumour")):
        header |= {f"Segment{layer}_Name": name, f"Segment{layer}_Layer": str(layer), f"Segment{layer}_LabelValue": "1"}
    nrrd.write(str(tmp_path / "a.seg.nrrd"), np.stack([np.ones(grid.shape, np.uint8), rasterize_sphere(grid)]), header)
    (imported,) = import_masks(tmp_path / "a.seg.nrrd", small_study.read_baseline_scan(), ["tum*"]).masks
    assert_matches_sphere(imported, "Tumour")
    with pytest.raises(McifError, match=r"structure_not_found.*GTV\. There are: All, Tumour"):
        import_masks(tmp_path / "a.seg.nrrd", small_study.read_baseline_scan(), ["Tumour", "GTV"])


def test_empty_tiny_truncated_and_invalid_masks(tmp_path):
    def import_voxels(voxels, grid):
        write_labels(Volume(voxels, grid), tmp_path / "mask.nii")
        return import_masks(tmp_path / "mask.nii", small_study.read_baseline_scan())

    single_voxel = np.zeros((grid := make_fine_grid()).shape, np.uint8)
    assert import_voxels(single_voxel, grid).masks == []
    single_voxel[24, 20, 20] = 1
    assert import_voxels(single_voxel, grid).masks[0].cropped.mask.voxels.sum() == 1
    truncated = import_voxels(rasterize_sphere(grid), make_fine_grid(np.array([0, 0, 138])))
    assert [warning.code for warning in truncated.warnings] == ["outline_cut_off"]
    with pytest.raises(McifError, match=r"invalid_mask.*outside the CT"):
        import_voxels(rasterize_sphere(grid), make_fine_grid(np.array([0, 0, 500])))
    with pytest.raises(McifError, match=r"invalid_mask.*probabilities"):
        import_voxels(rasterize_sphere(grid) * np.float32(0.7), grid)


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_all_segmentation_types_are_imported(kind, tmp_path):
    for grid in (small_study.read_baseline_scan().ct.grid, make_fine_grid()):
        (imported,) = import_label_object(make_seg(kind, grid), tmp_path)
        assert_matches_sphere(imported, "GTV")


@pytest.mark.parametrize(
    "contour_options",
    [
        {},
        {"kind": "INTERPOLATED_PLANAR"},
        {"kind": "CLOSEDPLANAR_XOR"},
        {"planes": np.arange(-24, 25, 2.0)},
        {"planes": np.arange(-24, 25, 3.0), "axes": (0, 2, 1)},
    ],
)
def test_closed_contours_are_imported_from_any_plane(contour_options, tmp_path):
    (imported,) = import_label_object(make_rtstruct(small_study.make_series()[0], **contour_options), tmp_path)
    assert_matches_sphere(imported, "GTV")


def test_open_contour_error_names_geometric_type(tmp_path):
    ct = small_study.make_series()[0]
    with pytest.raises(McifError, match=r"invalid_mask.*OPEN_PLANAR"):
        import_label_object(make_rtstruct(ct, "OPEN_PLANAR"), tmp_path)
    with pytest.raises(McifError, match=r"invalid_mask.*POINT"):
        import_label_object(make_rtstruct(ct), tmp_path, "Isocentre")


def test_rtstruct_applies_only_to_referenced_breathing_phase(tmp_path):
    ct = small_study.make_series()[0]
    inhaled = assign_new_series_uids(copy_instances(ct), SeriesNumber=7)
    inhaled_rtstruct = make_rtstruct(inhaled, centre=CENTRE - [0, 0, 14])
    directory, rtstruct_directory = (
        save_files([*ct, *inhaled, inhaled_rtstruct, make_rtstruct(ct)], tmp_path / "study"),
        save_files([inhaled_rtstruct], tmp_path / "a"),
    )
    with open_study([directory], Options()) as study:
        assert load_scan_for_measurement(study, rtstruct_directory).study.ct_series_uid == inhaled[0].SeriesInstanceUID
        scan = load_scan_for_measurement(study, directory)
    (imported,) = import_masks(directory, scan).masks
    assert_matches_sphere(imported, "GTV")
    with pytest.raises(McifError, match=r"invalid_mask.*drawn on other images"):
        import_masks(rtstruct_directory, scan)


def test_label_objects_are_grouped_with_referenced_study():
    ct = small_study.make_series()[0]
    labels = set_attributes([make_rtstruct(ct)], StudyInstanceUID="1.2.3")
    assert group_by_study(labels + ct) == {ct[0].StudyInstanceUID: ct + labels}


def test_only_automatic_mcif_object_is_unreviewed_prediction():
    def make_mcif_seg(origin="AUTOMATIC", **values):
        return make_dataset(
            **{"Manufacturer": "MCIF"} | values, SegmentSequence=[make_dataset(SegmentAlgorithmType=origin)]
        )

    assert is_unreviewed_prediction(make_mcif_seg())
    others = (
        make_mcif_seg("MANUAL"),
        make_mcif_seg(Manufacturer="A viewer"),
        make_mcif_seg(RelatedSeriesSequence=[make_dataset(SeriesInstanceUID="1")]),
    )
    assert not any(map(is_unreviewed_prediction, others))
