import json

import pytest

from mcif.batch.discovery import StudyFinder
from model_core.progress import ignore_progress
from tests import studies
from tests.processes import run_cli_checked
from tests.python_api.cohorts import SEED_OPTION, Cohort, make_study, read_table

DESCRIPTION = json.dumps({"channel_names": {"0": "SUV", "1": "CT"}})


def find_cases(root, names):
    """Create the files `names`, and return the (CT, PET) names by case and the error codes by source."""
    for name in names.split():
        (path := root / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(DESCRIPTION)
    (root / "scratch").mkdir()
    (finder := StudyFinder(root / "scratch")).search(root / "in", root / "out", ignore_progress)
    cases = {
        identity.patient_id: " ".join(path.name for path in study.files.list_paths())
        for identity, study in finder.studies.items()
    }
    return cases | {source.name: error.code for source, error in finder.unreadable.items()}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            "dataset.json imagesTr/a_0000.nii.gz imagesTr/a_0001.nii.gz imagesTr/._a_0000.nii.gz labelsTr/a.nii.gz "
            "imagesTs/b_0001.nii imagesTs/c_0000.nii",
            {"a": "a_0001.nii.gz a_0000.nii.gz", "b": "b_0001.nii", "c_0000.nii": "no_ct"},
        ),
        ("imagesTr/lung_001.nii.gz labelsTr/lung_001.nii.gz", {"lung_001": "lung_001.nii.gz"}),
        ("a_0000.nii b_0000.nii", {"a": "a_0000.nii", "b": "b_0000.nii"}),
        ("imagesTr/a_0000.nii imagesTr/a_0001.nii", {"imagesTr": "invalid_dataset"}),
        (
            "p/1/CT.nii.gz p/1/CTres.nii.gz p/1/PET.nii.gz p/1/SUV.nii.gz p/1/SEG.nii.gz q/ct.nii q/pet_labels.nii.gz",
            {"p/1": "CT.nii.gz SUV.nii.gz", "q": "ct.nii"},
        ),
        ("a/a_ct.nii a/a_pet_suv.nii a/a_ct_mask.nii", {"a": "a_ct.nii a_pet_suv.nii"}),
        (
            "PT_1__CT.nii PT_1__PT.nii ct-2.nii pet-2.nii",
            {"PT_1": "PT_1__CT.nii PT_1__PT.nii", "2": "ct-2.nii pet-2.nii"},
        ),
        ("a/ct.nii a/ct.nii.gz b/image.nii", {"ct.nii": "invalid_nifti", "b": "invalid_nifti"}),
    ],
)
def test_cases_are_found_by_layout(names, expected, tmp_path):
    assert find_cases(tmp_path, names) == expected


def test_nifti_beside_its_dicom_study_is_ignored(tmp_path):
    studies.save_files(make_study("a")[:1], tmp_path / "in" / "a" / "dicom")
    assert find_cases(tmp_path, "a/ct.nii a/dicom/ct.nii b/ct.nii c/atlas.nii") == {"a": "0.dcm", "b": "ct.nii"}


def test_nifti_case_is_analysed_corrected_and_remeasured(tmp_path):
    case_directory, cohort = tmp_path / "in" / "007", Cohort(tmp_path)
    run_cli_checked("convert", studies.save_files(make_study("a"), tmp_path / "dicom"), "--out", case_directory)
    (row,) = cohort.run()
    assert (row["patient_id"], row["status"], row["lesion_count"], row["sul_peak"]) == ("007", "succeeded", "1", "")
    images = "--ct", case_directory / "ct.nii.gz", "--pet", case_directory / "suv.nii.gz"
    run_cli_checked("measure", *images, SEED_OPTION, "--out", tmp_path / "out" / row["folder"])
    cohort.run("patient_id,patient_weight_kg,patient_height_m,patient_sex\n007,80,1.8,M")
    (lesion,) = read_table(tmp_path / "out", "lesions.csv")
    assert (lesion["patient_id"], lesion["origin"], lesion["suv_max"]) == ("007", "reader", row["suv_max"])
    assert (float(lesion["sul_peak"]) < float(lesion["suv_peak"]), cohort.analysis_count) == (True, 0)
