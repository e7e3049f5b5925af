"""An imported mask is split into lesions, decoded exactly, and measured only on the images that it was drawn on."""

import gzip
from dataclasses import replace

import nibabel
import numpy as np
import pytest

import mcif
from model_core.dicom.parsing.frames import make_dataset
from model_core.dicom.segmentations.seg import SegReader
from model_core.dicom.study import open_study
from model_core.errors import McifError
from model_core.imaging.geometry import Volume, compute_voxel_centres
from model_core.measurement.requests import MeasurementRequest
from model_core.options import Options
from model_core.outputs.artifacts import write_artifact
from model_core.pipeline import AnalysisOutput, StageTimer, measure_scan
from model_core.result import Review
from model_core.scan import load_scan_for_measurement
from model_core.segmentation.mask_import import import_masks
from tests.dicom import mask_files, small_study
from tests.studies import RIGHT_NODULE, assign_new_series_uids, copy_instances, save_files

RIGHT_MM, LEFT_MM = np.array(RIGHT_NODULE.centre_mm), np.array([72.0, 35, 20])


@pytest.fixture
def scan():
    return small_study.read_baseline_scan()


@pytest.fixture(scope="module")
def ct():
    return small_study.make_series()[0]


def draw_sphere(scan, centre_mm=RIGHT_MM, radius_mm=15):
    return np.linalg.norm(compute_voxel_centres(scan.ct.grid) - centre_mm, axis=3) <= radius_mm


def draw_contours(centre_mm):
    return [mask_files.make_circle(centre_mm + np.array([0, 0, offset_mm]), 10) for offset_mm in (-5, 0, 5)]


def measure(scan, path=None, **request):
    return measure_scan(scan, MeasurementRequest(**request), path, StageTimer())


def test_each_separate_part_is_a_lesion(scan, ct, tmp_path):
    inside = draw_sphere(scan) | draw_sphere(scan, LEFT_MM)
    rtstruct = mask_files.make_rtstruct(ct, {"GTV": draw_contours(RIGHT_MM) + draw_contours(LEFT_MM)})
    for name, path in (
        ("1", mask_files.write_nifti(tmp_path / "a.nii", inside, scan.ct.grid.affine)),
        ("GTV", mask_files.write_dataset(tmp_path / "a.dcm", mask_files.make_seg(ct, Volume(inside, scan.ct.grid)))),
        ("GTV", mask_files.write_dataset(tmp_path / "b.dcm", rtstruct)),
    ):
        lesions = measure(scan, path).result.lesions
        assert sorted((lesion.side, lesion.label) for lesion in lesions) == [("left", name), ("right", name)]
        assert max(lesion.longest_diameter_mm for lesion in lesions) < 34


def test_own_result_keeps_its_lesions_and_totals(scan, tmp_path):
    path = mask_files.write_nifti(
        tmp_path / "a.nii", draw_sphere(scan) | draw_sphere(scan, LEFT_MM + 40), scan.ct.grid.affine
    )
    result = measure(scan, path).result
    first, second = result.lesions
    merged = first.model_copy(update={"slices": first.slices + second.slices})
    analysis = AnalysisOutput.from_result(scan, result.model_copy(update={"lesions": [merged]}))
    (directory := tmp_path / "result").mkdir()
    for name in ("seg.dcm", "rtstruct.dcm", "labels.nii.gz"):
        write_artifact(analysis, directory / name)
    for path in (directory, *directory.iterdir()):
        (lesion,) = measure(scan, path).result.lesions
        assert lesion.volume_ml == pytest.approx(result.summary.total_volume_ml, rel=0.01)
    shifted = merged.model_copy(update={"pet_offset_mm": (0, 0, 7)})
    (directory / "result.json").write_text(result.model_copy(update={"lesions": [shifted]}).model_dump_json())
    assert measure(scan, directory).result.lesions[0].pet_offset_mm == (0, 0, 7)
    for path in directory.glob("*.dcm"):
        path.unlink()
    assert measure(replace(scan, pair=None), directory).result.lesions[0].pet_offset_mm == (0, 0, 7)


def test_edited_own_label_map_is_split_into_parts(scan, tmp_path):
    mask = draw_sphere(scan) | draw_sphere(scan, LEFT_MM + 40)
    analysis = measure(scan, mask_files.write_nifti(tmp_path / "a.nii", mask, scan.ct.grid.affine))
    write_artifact(analysis, tmp_path / "labels.nii.gz")
    image = nibabel.load(tmp_path / "labels.nii.gz")
    nibabel.save(nibabel.Nifti1Image(image.get_fdata().clip(max=1), image.affine, image.header), tmp_path / "b.nii")
    diameters = [lesion.longest_diameter_mm for lesion in measure(scan, tmp_path / "b.nii").result.lesions]
    assert diameters == [lesion.longest_diameter_mm for lesion in analysis.result.lesions]


def test_directory_with_several_results_is_rejected(scan, tmp_path):
    first, other = (measure(scan, at=[RIGHT_NODULE.centre_mm]) for _ in range(2))
    review = Review(predecessor_uid=first.result.result_uid, rejected=[])
    revised = first.with_result_fields(result_uid="1.2.3", revision=2, review=review, lesions=[])

    def import_analyses(*analyses):
        for index, analysis in enumerate(analyses):
            (directory := tmp_path / str(index)).mkdir(exist_ok=True)
            write_artifact(analysis, directory / "seg.dcm")
        return import_masks(tmp_path, scan).masks

    assert import_analyses(first, revised) == []
    for analysis in (first, revised):
        with pytest.raises(McifError, match=r"invalid_mask.*several MCIF results"):
            import_analyses(other, analysis)


def test_shared_voxels_count_once_in_totals(scan, ct, tmp_path):
    once, twice = (measure(scan, at=[RIGHT_NODULE.centre_mm] * count).result.summary for count in (1, 2))
    for name in ("total_volume_ml", "total_mtv_ml", "total_tlg"):
        assert getattr(twice, name) == pytest.approx(getattr(once, name), abs=1e-3)
    contours = draw_contours(RIGHT_MM), draw_contours(RIGHT_MM + np.array([8, 0, 0]))
    separate, united = (
        measure(scan, mask_files.write_dataset(tmp_path / "a.dcm", mask_files.make_rtstruct(ct, rois))).result.summary
        for rois in ({"A": contours[0], "B": contours[1]}, {"A": contours[0] + contours[1]})
    )
    assert separate.total_volume_ml == pytest.approx(united.total_volume_ml, rel=0.05)


def test_misplaced_mask_is_rejected(scan, tmp_path):
    with pytest.raises(McifError, match=r"invalid_mask.*origin is 0, 0, 0"):
        import_masks(mask_files.write_nifti(tmp_path / "a.nii", draw_sphere(scan), np.eye(4)), scan)
    in_air = draw_sphere(scan, np.array([-150, -150, 0]))
    with pytest.raises(McifError, match=r"invalid_mask.*outside the body"):
        import_masks(mask_files.write_nifti(tmp_path / "a.nii", in_air, scan.ct.grid.affine), scan)
    inside = in_air | draw_sphere(scan, radius_mm=25)
    imported = import_masks(mask_files.write_nifti(tmp_path / "a.nii", inside, scan.ct.grid.affine), scan)
    assert (len(imported.masks), [warning.code for warning in imported.warnings]) == (1, ["structure_skipped"])


def test_references_are_followed_for_each_structure(scan, ct, tmp_path):
    rtstruct = mask_files.make_rtstruct(ct, {"A": draw_contours(RIGHT_MM), "B": draw_contours(LEFT_MM), "C": []})
    rtstruct.StructureSetROISequence[1].ReferencedFrameOfReferenceUID = "1.2.3"
    imported = import_masks(path := mask_files.write_dataset(tmp_path / "a.dcm", rtstruct), scan)
    assert [mask.label for mask in imported.masks] == ["A"]
    assert [warning.detail.partition(",")[0] for warning in imported.warnings] == [
        "The mask B was drawn on other images",
        "The mask C is empty",
    ]
    with pytest.raises(McifError, match=r"invalid_mask.*B was drawn on other images"):
        import_masks(path, scan, ["B"])
    rtstruct.PatientID = "another"
    with pytest.raises(McifError, match=r"invalid_mask.*Patient ID"):
        import_masks(mask_files.write_dataset(path, rtstruct), scan)


def test_image_references_select_the_ct(scan, ct, tmp_path):
    series = ct, assign_new_series_uids(copy_instances(ct), SeriesNumber=7)
    rtstruct = mask_files.make_rtstruct(ct, {"1": draw_contours(RIGHT_MM), "2": draw_contours(LEFT_MM)})
    seg = mask_files.make_seg(ct, Volume(draw_sphere(scan), scan.ct.grid))
    references = [[make_dataset(ReferencedSOPInstanceUID=images[9].SOPInstanceUID)] for images in series]
    for roi, reference in zip(rtstruct.ROIContourSequence, references, strict=True):
        roi.ContourSequence[0].ContourImageSequence = reference
    with open_study([save_files([*series[0], *series[1]], tmp_path / "study")], Options()) as study:
        for index, images in enumerate(series):
            seg.SourceImageSequence = references[index]
            for labels, patterns in ((seg, []), (rtstruct, [str(index + 1)])):
                path = mask_files.write_dataset(tmp_path / "a.dcm", labels)
                assert load_scan_for_measurement(study, path, patterns).pair.ct.uid == images[0].SeriesInstanceUID


def test_seg_pixels_are_decoded_exactly_or_rejected(scan, ct, tmp_path):
    mask = Volume(draw_sphere(scan), scan.ct.grid).crop((slice(0, 40), slice(1, 126), slice(3, 126)))
    frames = mask.voxels[mask.voxels.any(axis=(1, 2))]

    def import_seg(seg):
        (imported,) = import_masks(mask_files.write_dataset(tmp_path / "a.dcm", seg), scan).masks
        voxels = np.zeros(scan.ct.grid.shape, bool)
        voxels[imported.cropped.bounding_box] = imported.cropped.mask.voxels
        return voxels

    binary, label_map, fractional = (
        mask_files.make_seg(ct, mask, kind) for kind in ("BINARY", "LABELMAP", "FRACTIONAL")
    )
    assert np.array_equal(import_seg(binary), draw_sphere(scan))
    binary.PixelData = binary.PixelData[:-100]
    label_map.PixelData = np.where(frames, 3, 255).astype(np.uint8).tobytes()
    fractional.PixelData = frames.tobytes()
    for seg, message in ((binary, "Pixel Data has"), (label_map, "pixel value 255"), (fractional, "GTV reach only 1")):
        with pytest.raises(McifError, match=f"invalid_mask.*{message}"):
            import_seg(seg)
    code = make_dataset(CodeValue="125040")
    label_map.SegmentSequence[0] = make_dataset(SegmentNumber=255, SegmentedPropertyTypeCodeSequence=[code])
    assert np.array_equal(import_seg(label_map), draw_sphere(scan))


@pytest.mark.parametrize("alignment_bits", [1, 8, 16])
@pytest.mark.parametrize("shape", [(2, 5, 5), (6, 5, 3), (9, 7, 7)])
def test_padded_one_bit_frames_are_decoded_exactly(scan, ct, shape, alignment_bits):
    voxels = np.random.default_rng(0).random(shape) < 0.5
    voxels[:, 0, 0] = voxels[:, -1, -1] = True
    grid = scan.ct.grid.crop(tuple(slice(0, size) for size in shape))
    seg, frames = mask_files.make_seg(ct, Volume(voxels, grid)), voxels.reshape(len(voxels), -1)
    padded_frames = np.pad(frames, [(0, 0), (0, -frames.shape[1] % alignment_bits)])
    packed = np.packbits(padded_frames, bitorder="little").tobytes()
    seg.PixelData = packed + bytes(len(packed) % 2)
    (mask,) = SegReader(seg).read_masks(3, [scan.ct.grid])
    assert np.array_equal(mask.voxels, voxels)


def test_nrrd_names_and_ct_are_read(scan, tmp_path):
    names, affine = ["L\u00e4sion", "\u6dcb\u5df4\u7ed3", "Empty"], scan.ct.grid.affine
    fields = "".join(f"Segment{n}_Name:={name}\nSegment{n}_LabelValue:={n + 1}\n" for n, name in enumerate(names))
    labels = (draw_sphere(scan) + 2 * draw_sphere(scan, LEFT_MM)).astype(np.uint8)
    result = mcif.measure(
        ct=mask_files.write_nrrd(tmp_path / "ct.nrrd", scan.ct.voxels, affine),
        mask=mask_files.write_nrrd(tmp_path / "a.seg.nrrd", labels, affine, fields),
    ).result
    assert [lesion.label for lesion in result.lesions] == names[:2]
    assert result.lesions[0].mean_hu == pytest.approx(scan.ct.voxels[labels == 1].mean(), abs=0.01)
    assert [warning.code for warning in result.warnings] == ["ct_only", "structure_skipped"]


def test_oversized_label_maps_are_rejected(scan, tmp_path):
    path, voxels = tmp_path / "a.nrrd", np.ones((4, 4, 4), np.uint8)
    header = mask_files.write_nrrd(path, voxels, np.eye(4)).read_bytes().partition(b"\n\n")[0] + b"\n\n"
    for content, message in (
        (header + gzip.compress(bytes(10**6)), "does not decompress to the 64 bytes"),
        (header.replace(b"4 4 4", b"1100 1100 1100"), "input_too_large.*bytes of voxels"),
    ):
        path.write_bytes(content)
        with pytest.raises(McifError, match=message):
            import_masks(path, scan)
    for write, name in ((mask_files.write_nrrd, "a.nrrd"), (mask_files.write_nifti, "a.nii")):
        for spacing_mm in (1e-7, 1e6):
            with pytest.raises(McifError, match=r"spacing is 1e-07 mm|input_too_large"):
                import_masks(write(tmp_path / name, voxels, np.diag([spacing_mm, 1, 1, 1])), scan)


def test_scattered_label_is_cropped_to_its_voxels(scan, tmp_path):
    labels = np.zeros(scan.ct.grid.shape, np.uint8)
    labels[2, 50, 30:50] = labels[37, 80, 70:90] = np.arange(1, 21)
    masks = import_masks(mask_files.write_nifti(tmp_path / "a.nii", labels, scan.ct.grid.affine), scan).masks
    assert [mask.cropped.mask.voxels.size for mask in masks] == [1] * 40


def test_real_structure_with_three_nodes_is_three_lesions(real_data):
    path = real_data / "dicom" / "lung-ct-rtstruct.zip"
    lesions = mcif.measure(path, mask=path, structure="LN_c40").result.lesions
    assert [lesion.label for lesion in lesions] == ["LN_c40"] * 3
