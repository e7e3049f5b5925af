import json

from tests import studies
from tests.processes import run_cli_checked


def read_audit_events(data_dir, *options):
    return [json.loads(line) for line in run_cli_checked("audit", "--data-dir", data_dir, *options).splitlines()]


def make_patient_study(patient_id):
    return studies.set_attributes(studies.make_slab_study(), PatientID=patient_id, PatientName="Zzyzx^Quill")


def analyse_as_sender(hospital, instances):
    response = hospital.clients["sender"].post(
        "/v1/jobs", content=studies.build_zip(instances), headers=studies.ZIP_HEADERS
    )
    return hospital.wait_for_job(response.raise_for_status().json())
