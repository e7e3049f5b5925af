from datetime import datetime

import highdicom
import pydicom
import pytest

import mcif
from model_core.dicom.writing.sr import build_sr
from tests import studies
from tests.dicom.validity import DICOM_ARTIFACTS, validate_file


def measure_slab(directory, **attributes):
    instances = studies.set_attributes(studies.make_slab_study(), **attributes)
    return mcif.measure(studies.save_files(instances, directory), at=studies.RIGHT_NODULE.centre_mm)


def test_measurement_groups_share_one_order_and_state_the_threshold(tmp_path):
    analysis = measure_slab(tmp_path / "study")
    (added,) = analysis.result.lesions
    no_uptake = dict.fromkeys(("suv_max", "suv_peak", "suv_mean", "sul_peak", "mtv_ml", "tlg"))
    lesions = [added.model_copy(update={"score": 0.9} | fields) for fields in ({}, no_uptake)] + [added]
    pair = analysis.scan.pair
    report = build_sr(pair.ct, pair.pet.series, analysis.result.model_copy(update={"lesions": lesions}))
    report.save_as(tmp_path / "sr.dcm", enforce_file_format=True)
    assert validate_file(tmp_path / "sr.dcm") == []
    groups = highdicom.sr.srread(tmp_path / "sr.dcm").content.get_volumetric_roi_measurement_groups()
    full, uncovered, unscored = (
        [(item.name.meaning, item.derivation, item.method and item.method.meaning) for item in group.get_measurements()]
        for group in groups
    )
    assert (uncovered, unscored) == (full[:4], full[:-1])
    assert [name for name, _, method in full if method and "41%" in method] == [
        "Metabolic Volume",
        "Total Lesion Glycolysis",
    ]


@pytest.mark.parametrize(("source_offset", "is_valid"), [("-0330", True), ("CET", False)])
def test_objects_state_their_time_zone(source_offset, is_valid, tmp_path):
    analysis = measure_slab(tmp_path / "study", TimezoneOffsetFromUTC=source_offset)
    analysis.save(tmp_path / "out")
    for name in DICOM_ARTIFACTS:
        written = pydicom.dcmread(tmp_path / "out" / name)
        timestamp = f"{written.SeriesDate}{written.SeriesTime}{written.TimezoneOffsetFromUTC}"
        assert datetime.strptime(timestamp, "%Y%m%d%H%M%S%z") == analysis.result.created_at.replace(microsecond=0)
        assert (written.TimezoneOffsetFromUTC == source_offset) == is_valid
