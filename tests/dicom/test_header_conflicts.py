"""Conflicting header attributes are resolved by majority, reported as a warning, or rejected."""

import nibabel
import numpy as np
import pytest

from model_core.dicom.parsing.frames import list_frames, make_dataset
from model_core.dicom.suv.body_size import BodySize
from model_core.dicom.suv.conversion import compute_suv_scale
from model_core.errors import McifError
from model_core.io.nifti import read_nifti
from tests.dicom import small_study
from tests.dicom.dicom_variants import BQ_TO_SUV
from tests.dicom.small_study import get_warning_codes, read_scan
from tests.studies import set_attributes

GE_SCAN_TIME, SIEMENS_TIME = 0x0009100D, 0x00711022
FDG_CODE = [make_dataset(CodeValue="C-B1031", CodeMeaning="Fluorodeoxyglucose F^18^")]
MEAN_LAG_S = 59.94  # offset of the mean activity time in a 2-minute frame
DATES = ("StudyDate", "SeriesDate", "AcquisitionDate")


def compute_scale(*slices, overrides=None, **values):
    """Return the SuvScale of a PET injected at 9:00 and scanned at 10:00. `slices` are per-slice attributes."""
    frames = []
    for slice_values in slices or [{}]:
        injection = {"Radiopharmaceutical": "FDG", "RadiopharmaceuticalStartTime": "090000"}
        injection |= {"RadionuclideTotalDose": 300e6, "RadionuclideHalfLife": 6586.2}
        header = make_dataset(Units="BQML", DecayCorrection="START", PatientWeight=75, ActualFrameDuration=120_000)
        header.update(dict.fromkeys(DATES, "20250101") | {"SeriesTime": "100000", "AcquisitionTime": "100000"})
        header.RadiopharmaceuticalInformationSequence = [make_dataset(**injection)]
        for name, value in (values | slice_values).items():
            if isinstance(name, int):
                header.add_new(name, "DT", value)
            else:
                set_attributes(
                    small_study.get_injection_items([header]) if name.startswith("Radio") else [header], **{name: value}
                )
        frames += list_frames(header)
    return compute_suv_scale(frames, overrides)


def make_bed_position(minutes):
    """Return the timing attributes of a bed position that starts `minutes` after 10:00."""
    elapsed_s = minutes * 60 + MEAN_LAG_S
    factor = round(2 ** (elapsed_s / 6586.2), 5)
    return {
        "AcquisitionTime": f"10{minutes:02}00",
        "FrameReferenceTime": round(elapsed_s * 1000),
        "DecayFactor": factor,
    }


RESOLVABLE_HEADERS = {
    "blank dates": ([dict.fromkeys(DATES, "")], None),
    "dates of year 1": ([dict.fromkeys(DATES, "00010101")], None),
    "dates of year 9999": ([dict.fromkeys(DATES, "99991231")], None),
    "a shifted series date": ([{"SeriesDate": "20240101"}], None),
    "a shifted acquisition date": ([{"AcquisitionDate": "20240101"}], None),
    "unshifted dates within times": (
        [{"RadiopharmaceuticalStartDateTime": "20190607090000", GE_SCAN_TIME: "20190607100000"}],
        None,
    ),
    "a dummy acquisition time": ([{"AcquisitionTime": "000000"}], None),
    "an injection in UTC beside a local one": ([{"RadiopharmaceuticalStartDateTime": "20250101080000+0000"}], None),
    "GE and the decay factor against the series": (
        [{GE_SCAN_TIME: "20250101100000", "SeriesTime": "094000", "DecayFactor": 1.0063}],
        None,
    ),
    "Siemens and the frames against the series": (
        [make_bed_position(20) | {SIEMENS_TIME: "20250101100000", "SeriesTime": "102000"}],
        None,
    ),
    "the series and the frames, of later beds": ([make_bed_position(20), make_bed_position(22)], None),
    "the decay factor alone": ([make_bed_position(20) | {"SeriesTime": "150000", "FrameReferenceTime": 0}], None),
    "a series time before the injection, unconfirmed": ([{"SeriesTime": "085500"}], None),
    "no frame duration, with a valid series time": (
        [make_bed_position(20) | {"ActualFrameDuration": ..., "SeriesTime": "100000"}],
        None,
    ),
    "a slice with no dose": ([{"RadionuclideTotalDose": ..., "PatientWeight": ...}, {}], None),
    "the frames against an early series time": (
        [make_bed_position(0) | {"SeriesTime": "094000"}],
        "scan_time_uncertain",
    ),
    "nothing for an early series time": ([{"AcquisitionTime": "102000"}], "scan_time_uncertain"),
    "a stated time and the decay factor against the series": (
        [make_bed_position(20) | {"DecayCorrectionDateTime": "20250101100000", "SeriesTime": "094000"}],
        None,
    ),
    "one possible injection time of two": (
        [{"RadiopharmaceuticalStartDateTime": "20250101110000"}],
        "injection_time_uncertain",
    ),
}


@pytest.mark.parametrize("name", RESOLVABLE_HEADERS)
def test_majority_reference_time_is_used(name):
    slices, warning = RESOLVABLE_HEADERS[name]
    scale = compute_scale(*slices)
    assert scale.factors == pytest.approx(BQ_TO_SUV, rel=1e-3)
    assert [actual.code for actual in scale.warnings] == [warning] * bool(warning)


CONFLICTING_HEADERS = {
    r"reference time is ambiguous.*\(0009,100D\)": [{GE_SCAN_TIME: "20250101094000"}],
    r"reference time is ambiguous.*series time.*frame times": [make_bed_position(20) | {"SeriesTime": "094000"}],
    r"reference time is ambiguous.*\(0018,9701\)": [
        make_bed_position(0) | {"DecayCorrectionDateTime": "20250101093000"}
    ],
    r"09:00:00 with a Start DateTime.*08:30:00": [{"RadiopharmaceuticalStartDateTime": "20250101083000"}],
    r"Acquisition Time \(0008,0032\) of 00:00:00": [
        dict.fromkeys(DATES, "00010101") | dict.fromkeys(("SeriesTime", "AcquisitionTime"), "000000")
    ],
    r"\(0018,1074\).*on some slices": [{}, {"RadionuclideTotalDose": 200e6}],
    r"\(0010,1030\) is 75.* or 90.*patient_weight_kg": [{}, {"PatientWeight": 90}],
    r"\(0054,1102\).*on some slices": [{}, {"DecayCorrection": "ADMIN"}],
    r"Actual Frame Duration": [make_bed_position(20) | {"SeriesTime": "150000", "ActualFrameDuration": ...}],
    r"08:56:59 \(from the frame times": [{"SeriesTime": "150000", "FrameReferenceTime": 64 * 60_000}],
    r"Acquisition Date": [dict.fromkeys(DATES, "") | {"Radiopharmaceutical": "Zr-89", "RadionuclideHalfLife": 282_276}],
}


@pytest.mark.parametrize("message", CONFLICTING_HEADERS)
def test_suv_conflict_error_names_attribute(message):
    with pytest.raises(McifError, match=f"suv_not_computable.*{message}"):
        compute_scale(*CONFLICTING_HEADERS[message])


@pytest.mark.parametrize("correction", ["ADMIN", "NONE"])
def test_decay_factor_contradicting_decay_correction_warns(correction):
    scale = compute_scale(make_bed_position(0), make_bed_position(20), DecayCorrection=correction)
    assert [actual.code for actual in scale.warnings] == ["scan_time_uncertain"]


def test_series_may_start_shortly_before_injection():
    scale = compute_scale(SeriesTime="085700", FrameReferenceTime=64 * 60_000)
    assert scale.factors == pytest.approx(BQ_TO_SUV * 0.5 ** (63 * 60 / 6586.2), rel=1e-3)
    assert not scale.warnings


def test_ct_only_analysis_needs_no_times():
    ct, pet = small_study.make_series()
    set_attributes(ct + pet, **dict.fromkeys(DATES, "00010101"), SeriesTime="000000", AcquisitionTime="000000")
    assert get_warning_codes(read_scan(ct + pet, use_pet=False)) == ["ct_only"]


@pytest.mark.parametrize(
    ("values", "tracer", "warning"),
    [
        ({"Radiopharmaceutical": "플루데옥시글루코스", "RadiopharmaceuticalCodeSequence": FDG_CODE}, "FDG", None),
        ({"Radiopharmaceutical": "Xy-12", "RadiopharmaceuticalCodeSequence": FDG_CODE}, "FDG", "tracer_uncertain"),
        ({"Radiopharmaceutical": "", "SeriesDescription": "WB FDG AC"}, "FDG", None),
        ({"Units": "GML", "RadionuclideHalfLife": 4062}, "FDG", "tracer_uncertain"),
        ({"StudyDescription": "PSMA staging"}, "FDG", None),
        ({"Radiopharmaceutical": "", "SeriesDescription": "WB_PSMA"}, "WB_PSMA", None),
        ({"Radiopharmaceutical": "", "StudyDescription": "PET NaF bone"}, "PET NaF bone", None),
        (
            {"SeriesDescription": "FAPI"},
            "FAPI by its Series Description, but FDG by its Radiopharmaceutical (0018,0031)",
            None,
        ),
        ({"Radiopharmaceutical": "", "SeriesDescription": "PET manifest"}, None, None),
    ],
)
def test_tracer_is_identified_from_all_attributes(values, tracer, warning):
    scale = compute_scale(**values)
    assert scale.method.tracer == tracer
    assert any(actual.affects_suv for actual in scale.warnings) == ("RadionuclideHalfLife" in values)
    assert [actual.code for actual in scale.warnings] == [warning] * bool(warning)


def test_weight_mismatch_and_long_uptake_warn():
    ct, pet = small_study.make_series()
    set_attributes(small_study.get_injection_items(pet), RadiopharmaceuticalStartTime="080000")
    files = set_attributes(ct, PatientWeight=90) + pet
    assert get_warning_codes(read_scan(files)) == ["unusual_uptake_time", "weight_uncertain"]
    assert get_warning_codes(read_scan(files, patient_weight_kg=75)) == ["unusual_uptake_time"]


def test_lean_mass_uses_header_values_or_overrides():
    assert compute_scale(PatientSize=1.8).method.lean_mass_kg is None
    # Expected values are calculated manually from a body mass index of 75 / 1.8².
    assert compute_scale(PatientSize=1.8, PatientSex="M").method.lean_mass_kg == pytest.approx(59.52, abs=0.01)
    method = compute_scale(PatientSize=1.5, PatientSex="M", overrides=BodySize(None, 1.8, "F")).method
    assert (method.lean_mass_kg, method.lean_mass_formula) == (pytest.approx(48.19, abs=0.01), "Janmahasatian")


def write_nifti(directory, sform, qform):
    image = nibabel.Nifti1Image(np.zeros((4, 4, 4), np.int16), None)
    image.set_qform(qform, 1)
    image.set_sform(sform, 2)
    nibabel.save(image, directory / "ct.nii")
    return directory / "ct.nii"


@pytest.mark.parametrize("sform", [np.diag([-1, 1, 1, 1]), np.diag([1, 1, 2, 1]), np.eye(4) + 9 * np.eye(4, k=3)])
def test_nifti_with_conflicting_sform_and_qform_is_rejected(sform, tmp_path):
    with pytest.raises(McifError, match=r"invalid_nifti.*its sform \(axes .*its qform \(axes RAS"):
        read_nifti(write_nifti(tmp_path, sform, np.eye(4)))


def test_qform_without_gantry_tilt_is_accepted(tmp_path):
    tilted = np.diag([1, 1, 3.0, 1])
    tilted[1, 2] = 1.2
    assert read_nifti(write_nifti(tmp_path, tilted, tilted)).volume.grid.origins[1] == pytest.approx([0, -1.2, 3])
