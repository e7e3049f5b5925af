"""Check the measurements of lung-petct.zip against values that SimpleITK computes independently."""

import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import SimpleITK as sitk

from model_core.dicom.study import open_study
from model_core.measurement.requests import MeasurementRequest
from model_core.options import Options
from model_core.pipeline import StageTimer, measure_scan
from model_core.scan import load_scan_for_measurement

SUV_FACTOR = 4.2111e-4
MASS_MM, INLET_MM = (-39.8, -25.8, -98.6), (-11.7, -39.8, 19.2)


@pytest.fixture(scope="module")
def case(real_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("known")
    with open_study([real_data / "dicom/lung-petct.zip"], Options()) as study:
        scan = load_scan_for_measurement(study)
    with zipfile.ZipFile(real_data / "dicom/lung-petct.zip") as archive:
        archive.extractall(directory, [name for name in archive.namelist() if "PET_AC" in name])
    (pet,) = directory.rglob("PET_AC")
    suv = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(pet)), sitk.sitkFloat64) * SUV_FACTOR
    tumour = sitk.ReadImage(real_data / "dicom/lung-petct-reference.nii.gz") == 2
    mass = sitk.RelabelComponent(sitk.ConnectedComponent(tumour)) == 1
    sitk.WriteImage(mass, directory / "mass.nrrd")
    result = measure_scan(scan, MeasurementRequest(), directory / "mass.nrrd", StageTimer()).result
    mass = sitk.Resample(mass, suv, interpolator=sitk.sitkNearestNeighbor)
    return SimpleNamespace(scan=scan, suv=suv, mass=mass, result=result)


def measure_with_simpleitk(mask, suv):
    statistics = sitk.LabelIntensityStatisticsImageFilter()
    statistics.Execute(mask, suv)
    return statistics.GetPhysicalSize(1) / 1000, statistics.GetMean(1), statistics.GetMaximum(1)


def test_mass_measurements_match_simpleitk(case):
    (lesion,) = case.result.lesions
    volume_ml, mean, suv_max = measure_with_simpleitk(case.mass, case.suv)
    assert (lesion.volume_ml, lesion.suv_mean, lesion.suv_max) == pytest.approx((volume_ml, mean, suv_max), rel=1e-4)
    assert (round(volume_ml, 1), round(suv_max, 2), lesion.site) == (115.9, 42.22, "lung")
    assert lesion.suv_max_mm == pytest.approx(MASS_MM, abs=0.1)
    for actual, threshold in zip(lesion.uptake_volumes, (0.41 * suv_max, 0.5 * suv_max, 2.5, 4), strict=True):
        volume_ml, mean, _ = measure_with_simpleitk(case.mass * (case.suv > threshold), case.suv)
        assert (actual.mtv_ml, actual.tlg) == pytest.approx((volume_ml, volume_ml * mean), rel=1e-4)
    assert [volume.mtv_ml for volume in lesion.uptake_volumes] == pytest.approx([13.72, 8.12, 80.77, 62.95], abs=0.02)


def test_liver_reference_matches_simpleitk(case):
    liver, suv = case.result.reference.liver, case.suv
    points = sitk.PhysicalPointSource(sitk.sitkVectorFloat64, suv.GetSize(), suv.GetOrigin(), suv.GetSpacing())
    sphere = sitk.GetArrayFromImage(suv)[np.linalg.norm(sitk.GetArrayFromImage(points) - liver.centre_mm, axis=3) <= 15]
    assert (liver.suv_mean, liver.suv_sd) == pytest.approx((sphere.mean(), sphere.std(ddof=1)), rel=1e-3)
    assert 1.6 < liver.suv_mean < 2.05
    assert 0.8 < case.result.reference.blood_pool.suv_mean < 1.4


def test_thoracic_inlet_focus_is_other_uptake_and_segments_from_seed(case):
    focus = case.result.other_uptake[0]
    assert (focus.suv_max, *focus.suv_max_mm) == pytest.approx((13.36, *INLET_MM), abs=0.06)
    seed_result = measure_scan(
        case.scan, MeasurementRequest(at=[focus.suv_max_mm], rule="suv4"), None, StageTimer()
    ).result
    components = sitk.ConnectedComponent(case.suv > 4, True)
    volume_ml, _, _ = measure_with_simpleitk(
        components == components[components.TransformPhysicalPointToIndex(INLET_MM)], case.suv
    )
    (lesion,) = seed_result.lesions
    assert lesion.uptake_volumes[3].mtv_ml == pytest.approx(volume_ml, rel=1e-4)
    assert (round(lesion.volume_ml), lesion.site) == (20, "other")
    assert seed_result.other_uptake[0].suv_max == pytest.approx(42.22, abs=0.01)
