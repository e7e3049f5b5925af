"""Variants of the phantom study that occur in clinical data, each with its expected outcome."""

import io
import random
import zipfile
from dataclasses import dataclass

import highdicom
import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.filewriter import dcmwrite

from model_core.dicom.parsing.frames import make_dataset
from tests.studies import (
    assign_new_series_uids,
    build_zip,
    copy_instances,
    encode_instance,
    filter_modality,
    get_z,
    set_attributes,
    set_pixels,
)

VARIANTS = {}


@dataclass(frozen=True)
class StudyVariant:
    make: object  # (CT instances, PET instances) -> files as a list, or a dict by file name
    error_code: str | None = None
    error_text: str = ""
    warning: str | None = None
    skipped_series_count: int = 0
    ignored_file_count: int = 0
    has_suv: bool = True
    is_exact: bool = True  # whether the network input equals that of the unmodified phantom


def register_variant(**expected):
    return lambda make: VARIANTS.setdefault(make.__name__.removeprefix("make_"), StudyVariant(make, **expected)).make


def register_pet_header_variant(name, expected, **values):
    VARIANTS[name] = StudyVariant(lambda ct, pet: ct + set_attributes(pet, **values), **expected)


def register_injection_variant(name, expected, **values):
    def make(ct, pet):
        set_attributes([instance.RadiopharmaceuticalInformationSequence[0] for instance in pet], **values)
        return ct + pet

    VARIANTS[name] = StudyVariant(make, **expected)


def encode_with_syntax(instance, syntax):
    if not syntax.is_little_endian:
        instance.PixelData = instance.pixel_array.astype(">i2").tobytes()
    instance.file_meta.TransferSyntaxUID = syntax
    dcmwrite(
        file := io.BytesIO(),
        instance,
        implicit_vr=syntax.is_implicit_VR,
        little_endian=syntax.is_little_endian,
        force_encoding=True,
    )
    return file.getvalue()


def scale_pet(pet, factor, **values):
    for instance in pet:
        instance.RescaleSlope = f"{instance.RescaleSlope * factor:.8e}"
    return set_attributes(pet, **values)


BQ_TO_SUV = 75_000 / (300e6 * 0.5 ** (3600 / 6586.2))

# Packaging


@register_variant(ignored_file_count=4)
def make_cd_export(ct, pet):
    files = ct + pet + ct[:3]
    random.Random(0).shuffle(files)
    directory = Dataset()
    directory.file_meta = pydicom.FileMetaDataset()
    directory.file_meta.update(
        {
            "MediaStorageSOPClassUID": uid.MediaStorageDirectoryStorage,
            "MediaStorageSOPInstanceUID": "1.2",
            "TransferSyntaxUID": uid.ExplicitVRLittleEndian,
        }
    )
    directory.FileSetID = "CD"
    extras = {
        "DICOMDIR": directory,
        "viewer.exe": b"MZ" + bytes(500),
        "../read me.txt": b"",
        "__MACOSX/._1": b"\0\5\26\7" + bytes(200),
    }
    inner = build_zip({f"é/{number}": instance for number, instance in enumerate(files[:40])}, zipfile.ZIP_DEFLATED)
    return (
        {f"患者/{number % 7}/IM{number}": instance for number, instance in enumerate(files[40:])}
        | extras
        | {"more.zip": inner}
    )


@register_variant()
def make_irregular_headers_without_preamble(ct, pet):
    files = []
    for instance in set_attributes(
        ct + pet,
        SpecificCharacterSet="ISO_IR 100",
        PatientName=["Müller^Jörg", "Alias"],
        PatientBirthDate="19500231",
        PatientSex=...,
        StudyTime="",
    ):
        instance.ImagePositionPatient = [f"{value:.12f}" for value in instance.ImagePositionPatient]
        instance.preamble, instance.file_meta = None, pydicom.FileMetaDataset()
        dcmwrite(file := io.BytesIO(), instance, implicit_vr=True, little_endian=True)
        files.append(file.getvalue())
    return files


@register_variant()
def make_all_lossless_syntaxes(ct, pet):
    native_syntaxes = (uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.DeflatedExplicitVRLittleEndian)
    compressed_syntaxes = (uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless)
    files = ct + pet
    for offset, (syntax, codec) in enumerate(zip(native_syntaxes, compressed_syntaxes, strict=True)):
        for start in (44, len(ct) + 38):
            files[start + offset] = encode_with_syntax(files[start + offset], syntax)
            files[start + 3 + offset].compress(codec, generate_instance_uid=False)
    return files


@register_variant(error_code="unsupported_transfer_syntax", error_text="MPEG2")
def make_undecodable_syntax(ct, pet):
    ct[5].compress(uid.RLELossless)
    ct[5].file_meta.TransferSyntaxUID = uid.MPEG2MPML
    return ct + pet


@register_variant(warning="lossy_ct")
def make_lossy_ct(ct, pet):
    return set_attributes(ct, LossyImageCompression="01") + pet


register_pet_header_variant("lossy_pet", {"error_code": "lossy_image"}, LossyImageCompression="01")


@register_variant(error_code="lossy_image", error_text="8 bits")
def make_8_bit_ct(ct, pet):
    return set_attributes(ct, BitsStored=8) + pet


@register_variant()
def make_multi_frame(ct, pet):
    blanks = dict.fromkeys(
        ("PatientBirthDate", "AccessionNumber", "StudyID", "ReferringPhysicianName", "Manufacturer"), ""
    )
    converters = (highdicom.legacy.LegacyConvertedEnhancedCTImage, highdicom.legacy.LegacyConvertedEnhancedPETImage)
    return [
        convert(set_attributes(series, **blanks), uid.generate_uid(), 5, uid.generate_uid(), 1)
        for convert, series in zip(converters, (ct, pet), strict=True)
    ]


@register_variant()
def make_enhanced_multi_frame(ct, pet):
    ct, pet = make_multi_frame(ct, pet)
    ct.SOPClassUID, pet.SOPClassUID = uid.EnhancedCTImageStorage, uid.EnhancedPETImageStorage
    classic = pet.SharedFunctionalGroupsSequence[0].UnassignedSharedConvertedAttributesSequence
    set_attributes([pet, *classic], Units=..., DecayCorrection=..., CorrectedImage=...)
    set_attributes([pet], DecayCorrected="YES", AttenuationCorrected="YES", DecayCorrectionDateTime="20250101100000")
    for groups in pet.PerFrameFunctionalGroupsSequence:
        mapping = make_dataset(
            MeasurementUnitsCodeSequence=[make_dataset(CodeValue="Bq/ml")], RealWorldValueIntercept=0.0
        )
        mapping.RealWorldValueSlope = float(groups.PixelValueTransformationSequence[0].RescaleSlope)
        groups.RealWorldValueMappingSequence = [mapping]
    return [ct, pet]


@register_variant(ignored_file_count=1000)
def make_over_a_thousand_files(ct, pet):
    return [b"note"] * 1000 + ct + pet


@register_variant(error_code="damaged_file")
def make_truncated_last_slice(ct, pet):
    return [*ct[:-1], encode_instance(ct[-1])[:-999], *pet]


@register_variant(error_code="damaged_file")
def make_truncated_header(ct, pet):
    return [*ct, encode_instance(pet[0])[:420], *pet[1:]]


register_pet_header_variant("two_patients", {"error_code": "several_patients"}, PatientID="other")
register_pet_header_variant("two_studies", {"error_code": "several_studies"}, StudyInstanceUID="1.2.3")

# Series selection


@register_variant(skipped_series_count=5)
def make_extra_unusable_series(ct, pet):
    uncorrected = assign_new_series_uids(
        copy_instances(pet), CorrectedImage=["DECY"], SeriesDescription="PET AC", SeriesNumber=0
    )
    scout = assign_new_series_uids(copy_instances(ct[:1]), ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    coronal = assign_new_series_uids(copy_instances(ct[:12]), ImageOrientationPatient=[1, 0, 0, 0, 0, -1])
    capture = assign_new_series_uids(copy_instances(pet[:2]), SOPClassUID=uid.SecondaryCaptureImageStorage)
    inside = set_attributes(
        copy_instances(scout), SeriesInstanceUID=ct[0].SeriesInstanceUID, SOPInstanceUID=uid.generate_uid()
    )
    return (
        uncorrected
        + scout
        + coronal
        + capture
        + inside
        + set_attributes(ct, ImageType=["DERIVED", "SECONDARY", "AXIAL"])
        + pet
    )


@register_variant(skipped_series_count=2, warning="other_pet_available")
def make_delayed_scan_and_breath_hold_ct(ct, pet):
    delayed = scale_pet(
        assign_new_series_uids(copy_instances(pet), SeriesTime="120000", AcquisitionTime="120000", SeriesNumber=0), 3
    )
    return delayed + assign_new_series_uids(copy_instances(ct), FrameOfReferenceUID="1.2.3", SeriesNumber=0) + ct + pet


@register_variant(skipped_series_count=1)
def make_contrast_phases_in_one_series(ct, pet):
    phase = set_attributes(
        assign_new_series_uids(copy_instances(ct[10:40])),
        SeriesInstanceUID=ct[0].SeriesInstanceUID,
        AcquisitionNumber=1,
    )
    return phase + set_attributes(ct, AcquisitionNumber=2) + pet


register_pet_header_variant("other_frame_of_reference", {}, FrameOfReferenceUID="1.2.3")


@register_variant(warning="pet_partial_coverage", is_exact=False)
def make_pet_with_partial_lung_coverage(ct, pet):
    return ct + [instance for instance in pet if get_z(instance) > -30]


@register_variant(warning="lungs_cut_off", skipped_series_count=3, is_exact=False)
def make_partial_ct_with_bolus_tracking_and_mip(ct, pet):
    tracking = assign_new_series_uids(copy_instances(ct[40:41] * 4))
    return (
        tracking
        + assign_new_series_uids(copy_instances(ct), ImageType=["DERIVED", "PRIMARY", "AXIAL", "CT_SOM5 MIP"])
        + [instance for instance in ct if get_z(instance) > -30]
        + pet
    )


@register_variant(error_code="no_overlap")
def make_non_overlapping_pet(ct, pet):
    for instance in pet:
        instance.ImagePositionPatient[2] -= 700
    return ct + pet


@register_variant(warning="ct_only", has_suv=False, is_exact=False)
def make_ct_only(ct, pet):
    return ct


@register_variant(error_code="no_ct")
def make_pet_only(ct, pet):
    return pet


@register_variant(error_code="pet_not_static")
def make_dynamic_pet(ct, pet):
    later = set_attributes(assign_new_series_uids(copy_instances(pet)), SeriesInstanceUID=pet[0].SeriesInstanceUID)
    return ct + set_attributes(pet + later, SeriesType=["DYNAMIC", "IMAGE"])


register_pet_header_variant("one_gated_phase", {}, SeriesType=["GATED", "IMAGE"])


@register_variant(error_code="no_lungs")
def make_no_lungs(ct, pet):
    return ct[:5] + pet


register_pet_header_variant(
    "uncorrected_pet_only", {"error_code": "pet_not_corrected", "error_text": "use_pet=false"}, CorrectedImage=["DECY"]
)
register_injection_variant(
    "another_tracer", {"error_code": "unsupported_tracer", "error_text": "PSMA"}, Radiopharmaceutical="PSMA-1007"
)
register_injection_variant("unstated_tracer", {"warning": "tracer_unstated"}, Radiopharmaceutical=...)

# Geometry


@register_variant()
def make_feet_first_and_prone(ct, pet):
    for number, instance in enumerate(ct + pet):
        is_ct = instance.Modality == "CT"
        set_pixels(instance, instance.pixel_array[::-1, ::-1] if is_ct else instance.pixel_array[:, ::-1])
        x, y, z = instance.ImagePositionPatient
        instance.ImagePositionPatient = [-x, -y if is_ct else y, z]
        instance.ImageOrientationPatient = [-1, 0, 0, 0, -1 if is_ct else 1, 0]
        instance.InstanceNumber, instance.PatientPosition = number * 37 % 101, "FFP"
    return ct + pet


@register_variant(is_exact=False)
def make_non_square_matrix_and_pixels(ct, pet):
    for instance in ct:
        set_pixels(instance, instance.pixel_array[25:-24].repeat(2, axis=1)[:, :-1])
        x, y, z = instance.ImagePositionPatient
        instance.ImagePositionPatient, instance.PixelSpacing = ([round(x - 0.35, 3), round(y + 35, 3), z], [1.4, 0.7])
    return ct + pet


@register_variant(is_exact=False)
def make_jitter_and_changing_spacing(ct, pet):
    for number, instance in enumerate(ct):
        instance.ImagePositionPatient[2] = round(get_z(instance) + 0.02 * (number % 3), 3)
    return ct[:20:2] + ct[20:] + pet


@register_variant(is_exact=False)
def make_gantry_tilt(ct, pet):
    for number, instance in enumerate(ct):
        shift = number // 3 - 13
        set_pixels(instance, np.roll(instance.pixel_array, -shift, axis=0))
        instance.ImagePositionPatient[1] = round(instance.ImagePositionPatient[1] + 1.4 * shift, 3)
    return ct + pet


@register_variant(error_code="missing_slices", error_text="z = -1.8")
def make_slice_missing_in_the_lungs(ct, pet):
    return ct[:40] + ct[41:] + pet


@register_variant(error_code="duplicate_position", error_text="z = 1.8")
def make_two_images_at_one_position(ct, pet):
    return (
        ct
        + set_attributes(copy_instances(ct[40:41]), SOPInstanceUID=uid.generate_uid(), PixelData=ct[9].PixelData)
        + pet
    )


@register_variant(is_exact=False)
def make_padding_outside_fov(ct, pet):
    outside = np.hypot(*np.ogrid[-128:128, -128:128]) > 127
    for instance in ct:
        set_pixels(instance, np.where(outside, -2000, instance.pixel_array))
    return ct + pet


@register_variant(is_exact=False)
def make_fov_truncating_lungs(ct, pet):
    outside = np.hypot(*np.ogrid[-128:128, -128:128]) * 1.4 > 120
    for instance in ct:
        set_pixels(instance, np.where(outside, -2000, instance.pixel_array))
    return ct + pet


@register_variant(error_code="missing_slices")
def make_two_gaps_around_one_slice(ct, pet):
    return [*ct[:34], ct[44], *ct[55:], *pet]


# SUV


@register_variant()
def make_injection_time_in_other_timezone(ct, pet):
    items = [instance.RadiopharmaceuticalInformationSequence[0] for instance in pet]
    set_attributes(
        items,
        RadiopharmaceuticalStartTime=...,
        RadiopharmaceuticalStartDateTime="20250101080000+0000",
        Radiopharmaceutical="Gluscan",
    )
    return ct + set_attributes(pet, TimezoneOffsetFromUTC="+0100")


@register_variant()
def make_scan_past_midnight_with_no_acquisition_date(ct, pet):
    set_attributes(
        [instance.RadiopharmaceuticalInformationSequence[0] for instance in pet], RadiopharmaceuticalStartTime="224500"
    )
    set_attributes(ct + pet, SeriesTime="234500", AcquisitionTime="234500", AcquisitionDate=...)
    set_attributes(pet[35:], AcquisitionTime="000300")
    return ct + pet


@register_variant()
def make_admin_decay_correction(ct, pet):
    return ct + scale_pet(pet, 2 ** (3600 / 6586.2), DecayCorrection="ADMIN")


@register_variant()
def make_not_decay_corrected(ct, pet):
    return ct + scale_pet(pet, 0.5 ** (659.94 / 6586.2), DecayCorrection="NONE", AcquisitionTime="101000")


register_pet_header_variant("series_time_rewritten", {}, SeriesTime="153000")


@register_variant()
def make_ge_series_time_rewritten(ct, pet):
    for instance in set_attributes(pet, SeriesTime="150000", AcquisitionTime="101500"):
        instance.private_block(0x0009, "GEMS_PETD_01", create=True).add_new(0x0D, "DT", "20250101100000.00")
    return ct + pet


@register_variant()
def make_injected_before_midnight(ct, pet):
    set_attributes(
        [instance.RadiopharmaceuticalInformationSequence[0] for instance in pet], RadiopharmaceuticalStartTime="233000"
    )
    return set_attributes(ct + pet, SeriesTime="003000", AcquisitionTime="003000")


@register_variant()
def make_already_in_suv(ct, pet):
    return ct + scale_pet(pet, BQ_TO_SUV, Units="GML", PatientWeight=...)


@register_variant()
def make_philips_counts(ct, pet):
    for instance in scale_pet(pet, BQ_TO_SUV / 0.0005, Units="CNTS"):
        instance.private_block(0x7053, "Philips PET Private Group", create=True).add_new(0x00, "DS", "0.0005")
    return [encode_with_syntax(instance, uid.ImplicitVRLittleEndian) for instance in ct + pet]


NOT_COMPUTABLE = {"error_code": "suv_not_computable"}
register_pet_header_variant("weight_in_grams", {"warning": "unit_inferred"}, PatientWeight=75_000)
register_injection_variant("dose_in_megabecquerels", {"warning": "unit_inferred"}, RadionuclideTotalDose=300)
register_injection_variant(
    "dose_that_may_be_millicuries", NOT_COMPUTABLE | {"error_text": "(0018,1074)"}, RadionuclideTotalDose=10
)
register_injection_variant("no_half_life", NOT_COMPUTABLE | {"error_text": "(0018,1075)"}, RadionuclideHalfLife=...)
register_injection_variant(
    "no_injection_time", NOT_COMPUTABLE | {"error_text": "(0018,1072)"}, RadiopharmaceuticalStartTime=...
)
register_pet_header_variant("impossible_slope", NOT_COMPUTABLE | {"error_text": "(0028,1053)"}, RescaleSlope="1e308")
register_pet_header_variant("no_weight", NOT_COMPUTABLE | {"error_text": "patient_weight_kg"}, PatientWeight=0)
register_pet_header_variant(
    "ideal_weight_without_height", NOT_COMPUTABLE | {"error_text": "(0010,1020)"}, Units="GML", SUVType="IBW"
)
register_pet_header_variant(
    "counts_with_no_factor", {"error_code": "pet_not_quantitative", "error_text": "(7053,1000)"}, Units="CNTS"
)
register_pet_header_variant(
    "proportional_counts", {"error_code": "pet_not_quantitative", "error_text": "PROPCNTS"}, Units="PROPCNTS"
)


def make_variant_files(name, instances):
    files = VARIANTS[name].make(filter_modality(instances, "CT"), filter_modality(instances, "PT"))
    named = files if isinstance(files, dict) else {f"{number}.dcm": instance for number, instance in enumerate(files)}
    return {name: encode_instance(content) for name, content in named.items()}
