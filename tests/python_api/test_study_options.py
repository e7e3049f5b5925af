import pytest

from mcif.batch.studies import StudyIdentity
from mcif.batch.study_options import StudyOptions
from model_core.errors.commands import InvalidOptionError
from model_core.options import Options


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("patient_id,age,patient_height_m\n007,60,1.8\n7,61,1.5\n\n", "utf-8"),
        ("Patient_ID;patient_height_m\r\n007;1,8\r\n", "utf-8-sig"),
        ("patient_id\tstudy_date\tpatient_height_m\r007\t2025-01-01\t1.8\r007\t2026-01-01\t1.7", "utf-8"),
        ("Cohort, 2025\n\nPatient ID;Study date;Patient height (m);patient_sex\n007;2025/01/01;1,8;NA", "utf-8"),
        (
            'sep=|\npatient_id | study_date | patient_height_m | patient_sex\n"007"|2025-1-1 00:00:00|1.8|female',
            "utf-8",
        ),
        ("patient_id,patient_height_m\n007,1.8\n007,1.80\n,\nTotal,", "utf-8"),
        ("patient_id,study_date,patient_height_m\n007,20250101,1.8\n007,,1.7", "utf-8"),
        ("patient_id,study_date,study_instance_uid,patient_height_m\n,,1.2,1.8\n007,,,1.7\n007,20250101,,1.6", "utf-8"),
    ],
)
def test_study_options_accept_spreadsheet_formats(text, encoding, tmp_path):
    (tmp_path / "options.csv").write_bytes(text.encode(encoding))
    options = StudyOptions.read_csv(tmp_path / "options.csv", Options(patient_sex="F"))
    assert options.resolve_for_study(StudyIdentity("1.2", "007", "2025-01-01")) == Options(
        patient_sex="F", patient_height_m=1.8
    )


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "must be a CSV with"),
        ("id,height\n1,2", "must be a CSV with"),
        ("patient_id,patient_height_m\n1,180", "line 2: patient_height_m"),
        ('patient_id,patient_height_m,note\n1,1.8,"tall\n2,1.6,', "line 2: Check the quotation marks"),
        ("patient_id,patient_weight_kg\n1,80 kg", "line 2: patient_weight_kg.*'80 kg'"),
        ("patient_id,use_pet\n,no", "neither a patient_id nor"),
        ("patient_id,patient_weight_kg,Patient weight (kg)\n1,80,70", "several patient_weight_kg columns"),
        ("patient_id,study_date,use_pet\n1,01/02/2025,no", "year first"),
        ("patient_id,patient_weight_kg\n1,80\n1,70", "line 3: The row conflicts with line 2"),
    ],
)
def test_invalid_study_options_are_rejected(text, expected_message, tmp_path):
    (tmp_path / "options.csv").write_text(text)
    with pytest.raises(InvalidOptionError, match=expected_message):
        StudyOptions.read_csv(tmp_path / "options.csv", Options())


def test_unused_study_option_columns_and_rows_are_reported(tmp_path):
    (tmp_path / "options.csv").write_text("patient_id,patient_sex,height\n8,F,1.8\nMu\u0308ller,M,1.7", "utf-8")
    options = StudyOptions.read_csv(tmp_path / "options.csv", Options())
    columns, lines = options.validate_for_studies(
        [StudyIdentity("1.2", "007", None), StudyIdentity("1.3", "Müller", None)]
    )
    assert (columns.endswith(": height."), lines.endswith(": 2.")) == (True, True)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings_are_rejected(encoding, tmp_path):
    (tmp_path / "options.csv").write_text("patient_id,patient_sex\nMüller,M", encoding)
    with pytest.raises(InvalidOptionError, match='save it as "CSV UTF-8"'):
        StudyOptions.read_csv(tmp_path / "options.csv", Options())


@pytest.mark.parametrize(
    ("cell", "patient_id"), [("7", "007"), ("7.0", "7"), ("1.23E+11", "123456789012"), ("ab1", "AB1"), ("'-5", "-5")]
)
def test_reformatted_patient_id_is_rejected(cell, patient_id, tmp_path):
    (tmp_path / "options.csv").write_text(f"patient_id,patient_weight_kg\n{cell},110")
    options = StudyOptions.read_csv(tmp_path / "options.csv", Options())
    with pytest.raises(InvalidOptionError, match=f"Line 2 .* the study has {patient_id}"):
        list(options.validate_for_studies([StudyIdentity("1.2", patient_id, None)]))


def test_each_of_many_studies_gets_its_own_row(tmp_path):
    weights = {StudyIdentity(f"1.{number}", f"p{number}", None): 40 + number / 100 for number in range(3000)}
    rows = "".join(f"{study.patient_id},{weight}\n" for study, weight in weights.items())
    (tmp_path / "options.csv").write_text(f"patient_id,patient_weight_kg\n{rows}")
    options = StudyOptions.read_csv(tmp_path / "options.csv", Options())
    assert list(options.validate_for_studies(weights)) == []
    assert {study: options.resolve_for_study(study).patient_weight_kg for study in weights} == weights
