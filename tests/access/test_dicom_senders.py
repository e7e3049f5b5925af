import os
import socket

import pytest
from pynetdicom import AE

from model_core.errors.commands import InvalidSettingsError
from service import local_users
from service.dimse.admission import AdmissionPolicy
from tests.access.audit_queries import make_patient_study, read_audit_events
from workers.settings import Settings


def store_instances(service, instances, calling_ae_title, called_ae_title):
    """Return the status of each C-STORE, or None if the association is rejected."""
    sender = AE(calling_ae_title)
    sender.add_requested_context(instances[0].SOPClassUID, instances[0].file_meta.TransferSyntaxUID)
    assert service.url
    association = sender.associate("127.0.0.1", int(service.environment["MCIF_DICOM_PORT"]), ae_title=called_ae_title)
    statuses = None if association.is_rejected else [association.send_c_store(entry).Status for entry in instances]
    association.release()
    return statuses


def test_sender_must_call_own_ae_title_and_is_audited_by_title_and_address(hospital):
    instances = make_patient_study("PUSHED")[:2]
    with hospital.pause_worker():  # a slow machine must not trigger the inactivity timeout
        assert store_instances(hospital, instances, "SCANNER", "ARCHIVE") is None
        assert store_instances(hospital, instances, "SCANNER", "MCIF") == [0, 0]
    events = read_audit_events(hospital.data_dir, "--user", "SCANNER")
    assert [(event["event"], event["user"], event["address"], event["details"]) for event in events] == [
        ("association_rejected", "dicom:SCANNER", "127.0.0.1", {"code": "wrong_called_ae_title"}),
        ("instances_received", "dicom:SCANNER", "127.0.0.1", {}),
    ]
    assert events[1] in read_audit_events(hospital.data_dir, "--patient-id", "PUSHED")


def test_other_local_user_needs_allowlist_entry_even_with_key(monkeypatch):
    other_uid = os.geteuid() + 1
    monkeypatch.setattr(local_users, "_query_netlink", lambda *_: other_uid)
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        assert [
            AdmissionPolicy(Settings(api_key="a-key", dicom_allowed_users=users)).is_user_allowed(
                client.getsockname(), server.getsockname()
            )
            for users in ("", "root", f"root,{other_uid}")
        ] == [False, False, True]
    with pytest.raises(InvalidSettingsError, match="no-such-user"):
        AdmissionPolicy(Settings(dicom_allowed_users="no-such-user"))
