"""Each image is used or skipped with a reason, and spatially contiguous slices form one stack."""

import bz2
import gzip
import lzma
from compression import zstd

import imagecodecs
import numpy as np
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from model_core.dicom.study import open_study
from model_core.errors import McifError
from model_core.io.nifti import read_nifti
from model_core.options import Options
from model_core.outputs.conversion import convert_study
from tests.dicom import small_study
from tests.dicom.small_study import get_warning_codes, has_baseline_volumes, read_scan, set_raw_value
from tests.studies import (
    assign_new_series_uids,
    build_tar,
    copy_instances,
    encode_instance,
    get_z,
    save_files,
    set_attributes,
    set_pixels,
)

EQUIVALENT_VARIANTS = []


def register_equivalent_variant(skipped_images=0):
    return lambda make: EQUIVALENT_VARIANTS.append(pytest.param(make, skipped_images, id=make.__name__)) or make


def copy_with_new_uids(instances, **values):
    """Return copies in the same series with new SOP Instance UIDs."""
    return set_attributes(
        assign_new_series_uids(copy_instances(instances)), SeriesInstanceUID=instances[0].SeriesInstanceUID, **values
    )


def copy_with_shifted_pixels(instances, **values):
    """Return copies in the same series with the pixels shifted by one row."""
    copies = copy_with_new_uids(instances, **values)
    for instance in copies:
        set_pixels(instance, np.roll(instance.pixel_array, 1, axis=0))
        instance.InstanceNumber += 100
    return copies


@register_equivalent_variant()
def make_series_uid_per_slice(ct, pet):
    return [assign_new_series_uids([instance])[0] for instance in ct + pet]


@register_equivalent_variant(35)
def make_series_uid_per_slice_with_uncorrected_pet(ct, pet):
    return make_series_uid_per_slice(ct, pet + set_attributes(copy_instances(pet), CorrectedImage=["DECY"]))


@register_equivalent_variant()
def make_three_consecutive_series(ct, pet):
    return (
        ct[:15]
        + assign_new_series_uids(ct[15:28], SeriesNumber=8)
        + assign_new_series_uids(ct[28:], SeriesNumber=9)
        + pet
    )


@register_equivalent_variant(3)
def make_two_overlapping_series(ct, pet):
    return ct[:25] + assign_new_series_uids(copy_instances(ct[22:])) + pet


@register_equivalent_variant()
def make_interleaved_acquisition_numbers(ct, pet):
    return set_attributes(ct[::2], AcquisitionNumber=1) + set_attributes(ct[1::2], AcquisitionNumber=2) + pet


@register_equivalent_variant(3)
def make_overlapping_acquisitions(ct, pet):
    second = copy_with_shifted_pixels(ct[24:27], AcquisitionNumber=2) + set_attributes(ct[27:], AcquisitionNumber=2)
    return set_attributes(ct[:27], AcquisitionNumber=1) + second + pet


@register_equivalent_variant(40)
def make_offset_second_acquisition(ct, pet):
    second = copy_with_shifted_pixels(ct, AcquisitionNumber=2)
    for instance in second:
        instance.ImagePositionPatient[2] += 2
    return set_attributes(ct, AcquisitionNumber=1) + second + pet


@register_equivalent_variant(40)
def make_gated_phases_in_one_series(ct, pet):
    return (
        copy_with_shifted_pixels(ct, NominalPercentageOfCardiacPhase=40)
        + set_attributes(ct, NominalPercentageOfCardiacPhase=75)
        + pet
    )


@register_equivalent_variant(75)
def make_duplicates_with_new_instance_uids(ct, pet):
    copies = copy_with_new_uids(ct) + copy_with_new_uids(pet)
    copies[20].compress(uid.RLELossless, generate_instance_uid=False)
    return copies + ct + pet


@register_equivalent_variant(75)
def make_duplicates_with_new_series_uids(ct, pet):
    return ct + pet + assign_new_series_uids(copy_instances(ct)) + assign_new_series_uids(copy_instances(pet))


@register_equivalent_variant(2)
def make_overlapping_bed_positions(ct, pet):
    second = copy_with_shifted_pixels(pet[18:20], AcquisitionNumber=2) + set_attributes(pet[20:], AcquisitionNumber=2)
    return ct + set_attributes(pet[:20], AcquisitionNumber=1) + second


@register_equivalent_variant()
def make_files_with_prefix_but_no_preamble(ct, pet):
    return ct + [encode_instance(instance)[128:] for instance in pet]


@register_equivalent_variant()
def make_truncated_duplicate(ct, pet):
    return [*ct, encode_instance(ct[20])[:-99], *pet]


@register_equivalent_variant()
def make_partly_rounded_geometry(ct, pet):
    set_attributes(
        ct[28:], PixelSpacing=[2.804, 2.804], ImageOrientationPatient=[0.999997, 0.0025, 0, -0.0025, 0.999997, 0]
    )
    return ct + pet


@register_equivalent_variant()
def make_decimal_commas(ct, pet):
    set_raw_value(small_study.get_injection_items(pet), "RadionuclideHalfLife", "DS", b"6586,2")
    return set_raw_value(ct, "PixelSpacing", "DS", b"2,8\\2,8") + pet


@register_equivalent_variant()
def make_hashed_sop_classes(ct, pet):
    return set_attributes(ct, SOPClassUID="2.25.1") + set_attributes(pet, SOPClassUID="2.25.2")


@register_equivalent_variant()
def make_ct_without_rescale(ct, pet):
    for instance in set_attributes(ct, RescaleSlope=..., RescaleIntercept=...):
        set_pixels(instance, instance.pixel_array - 1024)
    return ct + pet


@register_equivalent_variant()
def make_lossless_pet_in_near_lossless_syntax(ct, pet):
    pet[20].compress(uid.JPEGLSNearLossless, jls_error=0, generate_instance_uid=False)
    return ct + pet


@register_equivalent_variant()
def make_signed_12_bit_codecs(ct, pet):
    codecs = {
        uid.JPEGLosslessSV1: lambda signed: imagecodecs.jpeg8_encode(
            signed.view("u2") & 4095, lossless=True, bitspersample=12
        ),
        uid.JPEG2000Lossless: lambda signed: imagecodecs.jpeg2k_encode(signed, codecformat="j2k", bitspersample=12),
        uid.HTJ2KLossless: lambda signed: imagecodecs.htj2k_encode(signed, reversible=True),
    }
    for instance, (syntax, encoder) in zip(ct[20:], codecs.items(), strict=False):
        encoded = encapsulate([bytes(encoder(instance.pixel_array - 1024))])
        set_attributes([instance], PixelData=encoded, RescaleIntercept=0, BitsStored=12, HighBit=11)
        instance["PixelData"].is_undefined_length, instance.file_meta.TransferSyntaxUID = True, syntax
    return ct + pet


@register_equivalent_variant()
def make_all_archive_formats(ct, pet):
    packers = (gzip.compress, bz2.compress, lzma.compress, zstd.compress)
    singles = [pack(encode_instance(instance)) for pack, instance in zip(packers, pet, strict=False)]
    return [gzip.compress(build_tar(ct), 1), build_tar(singles + pet[4:]), gzip.compress(b"notes")]


@register_equivalent_variant(1)
def make_report_with_other_study_uid(ct, pet):
    return (
        assign_new_series_uids(copy_instances(ct[:1]), SOPClassUID=uid.BasicTextSRStorage, StudyInstanceUID="1.2.3")
        + ct
        + pet
    )


@pytest.mark.parametrize(("make", "skipped_images"), EQUIVALENT_VARIANTS)
def test_equivalent_variant_gives_baseline_volumes(make, skipped_images):
    scan = read_scan(make(*small_study.make_series()))
    assert has_baseline_volumes(scan)
    assert get_warning_codes(scan) == []
    assert sum(series.images for series in scan.study.skipped_series) == skipped_images


@pytest.mark.parametrize(
    "attributes",
    [
        {"ImageType": ["DERIVED", "SECONDARY", "AXIAL", "MAT_SPECIFIC"]},
        {"ImageType": ["DERIVED", "SECONDARY", "AXIAL"]},
        {"SeriesDescription": "VNC 70 keV"},
        {"SeriesDescription": "Lung MIP"},
    ],
)
def test_original_ct_outranks_derived_ct(attributes, tmp_path):
    ct, pet = small_study.make_series()
    files = assign_new_series_uids(copy_with_shifted_pixels(ct), SeriesNumber=0, **attributes) + ct + pet
    assert has_baseline_volumes(read_scan(files))
    with open_study([save_files(files, tmp_path / "study")], Options(use_pet=False)) as study:
        convert_study(study, tmp_path)
    assert np.array_equal(read_nifti(tmp_path / "ct.nii.gz").volume.voxels, small_study.read_baseline_scan().ct.voxels)


def test_result_lists_skipped_instances_of_used_series():
    ct, pet = small_study.make_series()
    mismatched = set_attributes(ct[-3:], PixelSpacing=[2, 2])
    scan = read_scan(ct + pet + pet[:2])
    (skipped,) = scan.study.skipped_series
    assert skipped.sop_instance_uids == [instance.SOPInstanceUID for instance in mismatched]
    assert (scan.study.images_received, scan.study.images_used, scan.study.repeated_images) == (77, 72, 2)
    assert "images_left_out" in get_warning_codes(scan)


@pytest.mark.parametrize("attributes", [{"PixelSpacing": [2.9, 2.9]}, {"ImageType": ["DERIVED", "SECONDARY", "MIP"]}])
def test_skipping_alternate_slices_warns(attributes):
    ct, pet = small_study.make_series()
    set_attributes(ct[::2], **attributes)
    assert get_warning_codes(read_scan(ct + pet)) == ["images_left_out"]


def test_repeated_instance_uid_uses_all_slices_and_warns():
    ct, pet = small_study.make_series()
    scan = read_scan(set_attributes(ct, SOPInstanceUID="1.2.3") + pet)
    assert has_baseline_volumes(scan)
    assert get_warning_codes(scan) == ["instance_uids_repeated"]


def test_bright_padding_range_becomes_air():
    ct, pet = small_study.make_series()
    for instance in ct:
        instance.pixel_array[:5] = np.arange(4091, 4096)[:, None]
        set_pixels(instance, instance.pixel_array)
        instance.add_new("PixelPaddingValue", "SS", 4095)
        instance.add_new("PixelPaddingRangeLimit", "SS", 4090)
    assert (read_scan(ct + pet).ct.voxels[:, :5] == -1024).all()


def test_unsupported_archive_is_reported():
    ct, pet = small_study.make_series()
    archive = {"pet.7z": b"7z\xbc\xaf\x27\x1c" + bytes(99)}
    assert get_warning_codes(
        read_scan({str(number): instance for number, instance in enumerate(ct + pet)} | archive)
    ) == ["files_not_read"]
    with pytest.raises(McifError, match=r"no PET that can be read\. pet\.7z is a 7-Zip archive"):
        read_scan({str(number): instance for number, instance in enumerate(ct)} | archive)


def test_unsupported_file_is_reported_when_pet_is_missing():
    files = {str(number): instance for number, instance in enumerate(small_study.make_series()[0])}
    assert get_warning_codes(read_scan(files | {"._pet.zip": b"attributes"})) == ["ct_only"]
    with pytest.raises(McifError, match=r"pet\.tar\.Z is an archive"):
        read_scan(files | {"pet.tar.Z": b"unknown"})
    for name in ("pet.nii.gz", "PT001.DCM"):
        assert get_warning_codes(read_scan(files | {name: b""})) == ["files_not_read", "ct_only"]


def make_undeclared_lossy_pet(ct, pet):
    pet[20].compress(uid.JPEGLSNearLossless, jls_error=2, generate_instance_uid=False)
    return ct + set_attributes(pet, LossyImageCompression=...)


INVALID_VARIANTS = {
    "duplicate_position.*gated": lambda ct, pet: ct + copy_with_shifted_pixels(ct) + pet,
    "duplicate_position.*z = 1.8": lambda ct, pet: (
        ct + set_attributes(copy_with_shifted_pixels(ct[20:21]), SOPInstanceUID=ct[20].SOPInstanceUID)
    ),
    "duplicate_position.*The PET": lambda ct, pet: ct + pet + copy_with_shifted_pixels(pet, AcquisitionNumber=2),
    "missing_slices": lambda ct, pet: make_series_uid_per_slice(
        [instance for instance in ct if get_z(instance) != 1.75], pet
    ),
    "damaged_file.*inconsistent with its header": lambda ct, pet: set_attributes(ct, Columns=120) + pet,
    "lossy_image": make_undeclared_lossy_pet,
    "input_too_large.*mm of in-plane extent": lambda ct, pet: set_attributes(ct, PixelSpacing=[22, 22], PixelData=b""),
    "no_ct.*only MR.*Choose a model": lambda ct, pet: set_attributes(ct, SOPClassUID=uid.MRImageStorage, Modality="MR"),
    "no_dicom.*empty": lambda ct, pet: [],
    "no_dicom.*ct.nii.gz is NIfTI": lambda ct, pet: {"ct.nii.gz": gzip.compress(bytes(400))},
}


@pytest.mark.parametrize("message", INVALID_VARIANTS)
def test_invalid_study_error_names_cause(message):
    with pytest.raises(McifError, match=message):
        read_scan(INVALID_VARIANTS[message](*small_study.make_series()))
