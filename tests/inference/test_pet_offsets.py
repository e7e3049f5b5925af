"""The bundled model's main lesion keeps its measurements when the PET is moved along z."""

import pytest

from model_core.dicom.study import open_study
from model_core.options import Options
from model_core.pipeline import StageTimer, analyse_scan
from model_core.scan import load_dicom_scan
from tests.measurement.scans import make_chest_scan, shift_pet


@pytest.mark.parametrize("name", ["phantom", "lung-petct", "lung-baseline", "lung-follow-up"])
def test_main_lesion_is_unchanged_by_a_pet_offset(name, real_data, model, full_run):
    if not full_run:
        pytest.skip("analyses each study three times; run with --full")
    if name == "phantom":
        scan = make_chest_scan()
    else:
        with open_study([real_data / "dicom" / f"{name}.zip"], Options()) as study:
            scan = load_dicom_scan(study, "lungs", None)

    def measure_main_lesion(offset_z_mm):
        result = analyse_scan(shift_pet(scan, (0, 0, offset_z_mm)), model, Options(), StageTimer()).result
        lesion = max(result.lesions, key=lambda lesion: lesion.suv_max or 0)
        return lesion.volume_ml, lesion.suv_max, lesion.tlg

    aligned, *moved = map(measure_main_lesion, (0, -20, 20))
    assert moved == [pytest.approx(aligned, rel=0.1)] * 2
