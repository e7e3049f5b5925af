import hmac
import io
import json
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from xml.etree import ElementTree

import numpy as np
import pydicom
import pytest
import trustme
from dicomweb_client import DICOMwebClient
from pynetdicom import AE, evt
from pynetdicom.pdu import P_DATA_TF

from tests import studies
from tests.processes import Service, find_free_port, require_executable, run_command, wait_until
from tests.studies import RELATED_HEADERS, filter_modality, set_pixels

SECRET = "a secret of some length"
VERIFICATION = "1.2.840.10008.1.1"


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.status == 200:
            self.server.events[json.loads(body)["job"]["id"]] = self.headers, body
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def webhook():
    with HTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        server.events, server.status = {}, 200
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def listener(webhook, tmp_path_factory):
    destination = {"type": "webhook", "url": f"http://127.0.0.1:{webhook.server_port}/hook", "secret": SECRET}
    settings = {
        "destinations": {"ris": destination},
        "default_deliver_to": "ris",
        "delivery_attempts": 2,
        "quiet_seconds": 1,
    }
    with Service(
        tmp_path_factory.mktemp("pushes") / "data",
        dicom_port=find_free_port(),
        dicom_allowed_ae_titles="PACS",
        **settings,
    ) as service:
        yield service


def post_stow(service, instances, path="", **headers):
    return service.http.post(
        f"/dicomweb/studies{path}",
        content=studies.build_multipart_related(instances),
        headers=RELATED_HEADERS | headers,
    )


def get_delivery_states(service, job):
    return [delivery["state"] for delivery in service.get_job(job)["deliveries"]]


def send_echo(service, ae_title="PACS", **options):
    sender = AE(ae_title)
    sender.add_requested_context(VERIFICATION)
    assert service.url
    association = sender.associate("127.0.0.1", int(service.environment["MCIF_DICOM_PORT"]), ae_title="MCIF", **options)
    is_successful = association.is_established and association.send_c_echo().Status == 0
    association.release()
    return is_successful


def test_instances_from_storescu_and_dicomweb_client_join_one_job(listener, webhook, tmp_path):
    instances = studies.make_chest_study()
    client = DICOMwebClient(f"{listener.url}/dicomweb", headers=dict(listener.http.headers))
    directory = studies.save_files(filter_modality(instances, "PT"), tmp_path)
    storescu = require_executable("storescu", "/usr/bin")  # dcmtk's, and not the one that pynetdicom installs
    with listener.pause_worker():  # a slow machine must not trigger the inactivity timeout
        assert len(client.store_instances(instances[40:80]).ReferencedSOPSequence) == 40
        run_command(
            storescu,
            "-aet",
            "PACS",
            "-aec",
            "MCIF",
            "+sd",
            "127.0.0.1",
            listener.environment["MCIF_DICOM_PORT"],
            directory,
        )
        client.store_instances(instances[:41])
    (job,) = listener.find_jobs(instances)
    assert (listener.wait_for_job(job)["lesion_count"], listener.get_job(job)["warnings"]) == (2, [])
    headers, body = wait_until(lambda: webhook.events.get(job["id"]))
    signature = hmac.new(SECRET.encode(), f"{headers['MCIF-Timestamp']}.".encode() + body, "sha256")
    assert headers["MCIF-Signature"] == f"sha256={signature.hexdigest()}"
    assert json.loads(body)["result"]["summary"]["lesion_count"] == 2


def test_stalled_transfer_is_held_and_late_series_reruns_whole_study(listener, webhook):
    instances = studies.make_chest_study()
    post_stow(listener, filter_modality(instances, "CT"))
    first = listener.wait_for_job(listener.find_jobs(instances)[0])
    assert (first["warnings"], get_delivery_states(listener, first)) == (["ct_only"], ["held"])
    post_stow(listener, filter_modality(instances, "PT"))
    second = listener.wait_for_job(listener.find_jobs(instances)[0])
    assert second["warnings"] == []
    wait_until(lambda: get_delivery_states(listener, second) == ["delivered"])
    assert (get_delivery_states(listener, first), first["id"] in webhook.events) == (["skipped"], False)
    mcif_output = pydicom.dcmread(io.BytesIO(listener.fetch(second, "seg.dcm").content))
    localizer = studies.assign_new_series_uids(
        studies.copy_instances(filter_modality(instances, "CT")[:1]), ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]
    )
    uncorrected = studies.assign_new_series_uids(
        studies.copy_instances(filter_modality(instances, "PT")[:3]), CorrectedImage="DECY"
    )
    assert post_stow(listener, [*instances, mcif_output, *localizer, *uncorrected]).status_code == 200
    assert len(listener.find_jobs(instances)) == 2
    post_stow(
        listener,
        studies.assign_new_series_uids(
            studies.copy_instances(filter_modality(instances, "CT")[:3]), AcquisitionTime="010000"
        ),
    )
    unchanged = listener.find_jobs(instances)[0]
    wait_until(lambda: get_delivery_states(listener, unchanged) == ["skipped"])
    post_stow(listener, studies.set_attributes(filter_modality(instances, "PT"), PatientWeight=80))
    corrected = listener.wait_for_job(listener.find_jobs(instances)[0])
    assert listener.fetch(corrected, "result").json()["study"]["suv"]["patient_weight_kg"] == 80


def test_superseded_result_is_not_delivered(listener, webhook):
    instances = studies.make_chest_study()
    webhook.status = 500
    post_stow(listener, instances)
    (first,) = listener.find_jobs(instances)
    wait_until(lambda: get_delivery_states(listener, first) == ["failed"])
    post_stow(listener, studies.set_attributes(filter_modality(instances, "PT"), PatientWeight=80))
    webhook.status = 200
    wait_until(lambda: get_delivery_states(listener, first) == ["skipped"])


def test_aborted_instance_leaves_no_file(listener):
    instance, sender = studies.make_slab_study()[0], AE("PACS")
    sender.add_requested_context(instance.SOPClassUID, instance.file_meta.TransferSyntaxUID)
    set_pixels(instance, np.zeros((2000, 2000)))
    partial_file_glob = "scratch/*/tmp*.dcm"

    def abort_transfer(event):
        if isinstance(event.pdu, P_DATA_TF) and len(event.pdu) > 10**6 and not partial_files:
            partial_files.append(wait_until(lambda: list(listener.data_dir.glob(partial_file_glob))))
            event.assoc.dul.socket.close()

    partial_files, port = [], int(listener.environment["MCIF_DICOM_PORT"])
    assert listener.url
    sender.associate(
        "127.0.0.1", port, ae_title="MCIF", evt_handlers=[(evt.EVT_PDU_SENT, abort_transfer)]
    ).send_c_store(instance)
    assert partial_files
    wait_until(lambda: not list(listener.data_dir.glob(partial_file_glob)))


def test_failed_delivery_can_be_retried(listener, webhook, small_zip):
    webhook.status = 500
    job = listener.analyse(small_zip, deliver_to="ris")
    wait_until(lambda: get_delivery_states(listener, job) == ["failed"])
    assert "500" in listener.get_job(job)["deliveries"][0]["detail"]
    webhook.status = 200
    listener.http.post(f"{job['links']['self']}/deliveries")
    wait_until(lambda: get_delivery_states(listener, job) == ["delivered"])


@pytest.mark.parametrize(
    "content_type",
    [
        'Multipart/Related; boundary="part"; type=application/dicom',
        "multipart/related;type=application/dicom;boundary=part",
    ],
)
def test_stow_accepts_content_type_variants_chunking_and_preamble(content_type, service):
    body = b"preamble\r\n" + studies.build_multipart_related(studies.make_slab_study()[:2])
    chunks = (body[first : first + 5000] for first in range(0, len(body), 5000))
    response = service.http.post("/dicomweb/studies", content=chunks, headers={"Content-Type": content_type})
    assert len(pydicom.Dataset.from_json(response.text).ReferencedSOPSequence) == 2
    assert len(list(service.data_dir.glob(f"jobs/{response.headers['Location'][-32:]}/in/*"))) == 2


def test_stow_response_lists_failed_instances(service):
    matching, other = studies.make_slab_study()[:1], studies.make_slab_study()[:1]
    path = f"/{matching[0].StudyInstanceUID}"
    partial_response = post_stow(service, [*matching, *other, b"junk"], path)
    outcome = pydicom.Dataset.from_json(partial_response.text)
    assert (partial_response.status_code, outcome.FailedSOPSequence[0].ReferencedSOPInstanceUID) == (
        202,
        other[0].SOPInstanceUID,
    )
    conflict_response = post_stow(service, other, path, Accept="application/dicom+xml")
    assert (
        conflict_response.status_code,
        ElementTree.fromstring(conflict_response.content).find("*[@keyword='FailedSOPSequence']") is not None,
    ) == (409, True)
    assert service.find_jobs(other) == []


def test_association_requires_allowed_ae_title_and_host(listener, tmp_path):
    assert (send_echo(listener), send_echo(listener, "OTHER")) == (True, False)
    with Service(tmp_path / "data", workers=0, dicom_port=find_free_port(), dicom_allowed_hosts="127.0.0.2") as service:
        assert (send_echo(service), send_echo(service, bind_address=("127.0.0.2", 0))) == (False, True)


@pytest.mark.slow
def test_c_store_over_mutual_tls(tmp_path, small_zip):
    authority, pem, ca = trustme.CA(), tmp_path / "tls.pem", tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca)
    port = find_free_port()
    peer = {
        "type": "c-store",
        "host": "127.0.0.1",
        "port": port,
        "ae_title": "MCIF",
        "tls": True,
        "ca_file": str(ca),
        "cert_file": str(pem),
    }
    with (
        Service(
            tmp_path / "theirs", workers=0, dicom_port=port, dicom_tls=True, tls_cert_file=pem, dicom_tls_ca_file=ca
        ) as receiving_service,
        Service(tmp_path / "ours", destinations={"peer": peer}) as sending_service,
    ):
        assert not send_echo(receiving_service, tls_args=(ssl.create_default_context(cafile=ca), "127.0.0.1"))
        with socket.create_connection(("127.0.0.1", port)):  # an idle connection must not block others
            job = sending_service.analyse(small_zip, deliver_to="peer")
            wait_until(lambda: get_delivery_states(sending_service, job) == ["delivered"], timeout_seconds=25)
