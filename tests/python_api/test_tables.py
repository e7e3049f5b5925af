import io

import openpyxl
import pandas as pd

from model_core.outputs import tables
from tests.python_api.synthetic_results import Sphere, make_timepoint

PATIENT_IDS = ["007", "1E5", "=1+1", "-5", "@home", 'a,"b"\nc', "Müller 日本", "http://example.org"]
ENTRIES = [
    tables.TableEntry("succeeded", result=make_timepoint(Sphere(-30, 8), patient_id=patient_id).result)
    for patient_id in PATIENT_IDS
]
ENTRIES.append(tables.TableEntry("failed", "0012", error_code="no_ct", error_detail="=cmd"))


def read_dataframe(table):
    return pd.read_csv(io.BytesIO(b"".join(tables.iter_csv_chunks(table, ENTRIES))), dtype={"patient_id": str})


def test_pandas_reads_ids_as_text_and_measurements_as_numbers():
    studies, lesions = read_dataframe(tables.STUDIES), read_dataframe(tables.LESIONS)
    assert list(studies)[:3] == list(lesions)[:3] == ["patient_id", "study_date", "study_instance_uid"]
    assert list(studies.patient_id) == ["007", "1E5", "'=1+1", "'-5", "'@home", *PATIENT_IDS[5:], "0012"]
    assert (studies.total_tlg.dtype, studies.total_tlg.isna().sum(), studies.liver_suv_mean[0]) == (float, 1, 2)
    assert set(lesions.centroid_x_mm) == {-30}
    assert len(lesions.merge(studies, on="patient_id")) == len(PATIENT_IDS)


def test_workbook_stores_ids_unchanged_in_text_cells():
    tables.write_workbook(ENTRIES, file := io.BytesIO())
    workbook = openpyxl.load_workbook(file)
    assert [(cell.value, cell.data_type) for cell in workbook["studies"]["A"][1:]] == [
        (patient_id, "s") for patient_id in [*PATIENT_IDS, "0012"]
    ]
    assert list(pd.read_excel(file, "lesions").suv_max) == [8] * len(PATIENT_IDS)
