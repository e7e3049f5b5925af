"""Which warnings may move SUVs by over 10%."""

import pytest

import mcif
from model_core.result import AnalysisWarning
from tests import studies


def make_study(ct_weight_kg):
    instances = studies.make_slab_study()
    studies.set_attributes(studies.filter_modality(instances, "CT"), PatientWeight=ct_weight_kg)
    return instances


@pytest.mark.parametrize(("ct_weight_kg", "affects_suv"), [(80, False), (90, True), (65, True)])
def test_weight_conflict_affects_suv_only_above_ten_percent(ct_weight_kg, affects_suv, tmp_path):
    result = mcif.measure(
        studies.save_files(make_study(ct_weight_kg), tmp_path), at=studies.RIGHT_NODULE.centre_mm
    ).result
    assert [(warning.code, warning.affects_suv) for warning in result.warnings] == [("weight_uncertain", affects_suv)]


@pytest.mark.parametrize(("code", "affects_suv"), [("unusual_suv", True), ("lossy_ct", False)])
def test_stored_warning_is_classified_by_code(code, affects_suv):
    assert AnalysisWarning.model_validate({"code": code, "detail": ""}).affects_suv == affects_suv
