import pytest
from pydicom.uid import JPEG2000Lossless, RLELossless

from tests import studies
from tests.pacs.orthanc import Orthanc
from tests.processes import Service, find_free_port, wait_until

ARTIFACTS = ["seg.dcm", "sr.dcm", "report.dcm"]
DOCUMENT_QUERY = {"Level": "Instance", "Query": {"Modality": "DOC"}}
ROUND_TRIP_MODALITIES = ["CT", "DOC", "PT", "SEG", "SR"]


@pytest.fixture
def orthanc(tmp_path):
    return Orthanc(tmp_path)


def create_service(orthanc, tmp_path, default_destination):
    destinations = {
        "c-store": {"type": "c-store", "host": "127.0.0.1", "port": orthanc.dicom_port, "ae_title": "ORTHANC"},
        "stow-rs": {"type": "stow-rs", "url": orthanc.dicomweb_url},
    }
    sources = {"pacs": {"url": orthanc.dicomweb_url}}
    return Service(
        tmp_path / "data",
        dicom_port=find_free_port(),
        quiet_seconds=1,
        destinations={name: destination | {"artifacts": ARTIFACTS} for name, destination in destinations.items()},
        default_deliver_to=default_destination,
        sources=sources,
    )


def get_connection_details(service):
    return service.url, service.api_key, int(service.environment["MCIF_DICOM_PORT"])


def push_study(orthanc, protocol, study_id):
    path = "/modalities/mcif/store" if protocol == "c-store" else "/dicom-web/servers/mcif/stow"
    orthanc.http.post(path, json={"Resources": [study_id], "Synchronous": True}).raise_for_status()


def get_last_delivery(service, job):
    return service.get_job(job)["deliveries"][-1]


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["c-store", "stow-rs"])
def test_round_trip_survives_orthanc_outage(protocol, orthanc, tmp_path):
    instances = studies.make_chest_study()
    with create_service(orthanc, tmp_path, protocol) as service:
        with service.pause_worker(), orthanc.run(*get_connection_details(service)):
            study_id = orthanc.add_instances(instances)
            push_study(orthanc, protocol, study_id)
        (job,) = service.find_jobs(instances)
        wait_until(lambda: get_last_delivery(service, job)["detail"])
    with create_service(orthanc, tmp_path, protocol) as service, orthanc.run(*get_connection_details(service)):
        wait_until(lambda: get_last_delivery(service, job)["state"] == "delivered")
        assert orthanc.list_modalities(study_id) == ROUND_TRIP_MODALITIES
        service.http.post(f"/v1/jobs/{job['id']}/deliveries", params={"deliver_to": protocol}).raise_for_status()
        wait_until(lambda: get_last_delivery(service, job)["state"] == "delivered")
        assert orthanc.list_modalities(study_id) == ROUND_TRIP_MODALITIES  # the same UIDs again
        (document_id,) = orthanc.http.post("/tools/find", json=DOCUMENT_QUERY).json()
        pdf = service.fetch(service.get_job(job), "report.pdf").content
        assert orthanc.http.get(f"/instances/{document_id}/pdf").content.rstrip(b"\0") == pdf
        push_study(orthanc, protocol, study_id)  # the study now includes the results
        assert len(service.find_jobs(instances)) == 1


def test_job_fetches_study_from_source(orthanc, tmp_path):
    instances = studies.make_slab_study()
    with create_service(orthanc, tmp_path, None) as service, orthanc.run(*get_connection_details(service)):
        study_id = orthanc.add_instances(instances)

        def run_source_job(study_uid):
            query = {"source": "pacs", "study_instance_uid": study_uid, "deliver_to": "stow-rs"}
            return service.wait_for_job(service.http.post("/v1/jobs", params=query).json())

        assert run_source_job(instances[0].StudyInstanceUID)["lesion_count"] == 1
        wait_until(lambda: orthanc.list_modalities(study_id) == ROUND_TRIP_MODALITIES)
        compressed = studies.make_slab_study()
        for instance in compressed:
            instance.compress(
                RLELossless if instance.Modality == "CT" else JPEG2000Lossless, generate_instance_uid=False
            )
        orthanc.add_instances(compressed)  # whether or not this Orthanc can convert both
        assert run_source_job(compressed[0].StudyInstanceUID)["lesion_count"] == 1
        failed = run_source_job("1.2.3")
        assert failed["error"]["code"] == "source_unavailable"
        wait_until(lambda: get_last_delivery(service, failed)["state"] == "skipped")
