"""Handle the C-STORE and C-ECHO requests of an accepted association."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from model_core.errors import McifError
from model_core.errors.study import InputTooLargeError
from model_core.io.input_files import InputFile
from model_core.limits import check_input_limit
from service.dimse.admission import DicomSender
from service.dimse.association import Association
from workers.backend import Backend
from workers.delivery.dimse.connection import ProtocolError
from workers.delivery.dimse.messages import C_ECHO, C_STORE, DimseRequest
from workers.jobs.connection import JobsUnavailableError
from workers.jobs.receiver import InstanceReceiver
from workers.jobs.record import OPERATOR
from workers.logs import log_event
from workers.settings import Settings
from workers.storage.disk_space import check_free_space

SUCCESS, OUT_OF_RESOURCES, CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000


def serve_requests(association: Association, backend: Backend, sender: DicomSender) -> None:
    """Handle requests until the association ends, which raises `AssociationEndedError`."""
    with closing(InstanceReceiver(backend, OPERATOR, "c-store")) as receiver:
        while True:
            request = association.read_request()
            if (request.command, request.has_data_set) == (C_ECHO, False):
                association.respond(request, SUCCESS)
            elif (request.command, request.has_data_set) == (C_STORE, True):
                status = _store_instance(association, request, backend, receiver, sender)
                association.deadline.reset()  # storage time does not count towards the sender's timeout
                association.respond(request, status)
            else:
                raise ProtocolError(f"Expected a C-STORE or C-ECHO request, got the command 0x{request.command:04X}.")


def _store_instance(
    association: Association, request: DimseRequest, backend: Backend, receiver: InstanceReceiver, sender: DicomSender
) -> int:
    """Store one instance and return its DIMSE status. `SUCCESS` means that it is on disk and assigned to a job."""
    data_set, path = association.read_data_set(), backend.scratch.path / f"tmp{secrets.token_hex(8)}.dcm"
    try:
        _write_instance(request.encode_file_header(association.transfer_syntax), data_set, path, backend.settings)
        if job := receiver.store_instances([receiver.read_instance(InputFile("The instance", path))]):
            sender.record_instances(job)
        return SUCCESS
    except McifError as error:
        log_event("instance_refused", logging.WARNING, code=error.code)
        sender.record_rejection("request_rejected", error.code)
        is_out_of_resources = error.is_transient or isinstance(error, InputTooLargeError)
        status = OUT_OF_RESOURCES if is_out_of_resources else CANNOT_UNDERSTAND
    except (JobsUnavailableError, OSError) as error:
        log_event("instance_refused", logging.ERROR, error)
        status = OUT_OF_RESOURCES
    finally:
        path.unlink(missing_ok=True)
    for _ in data_set:  # drain the data set: the sender reads the response only after sending all of it
        pass
    return status


def _write_instance(header: bytes, data_set: Iterator[memoryview], path: Path, settings: Settings) -> None:
    with path.open("wb") as file:
        size = file.write(header)
        for fragment in data_set:
            check_input_limit(size := size + len(fragment), settings.max_upload_bytes, "bytes")
            check_free_space(settings)
            file.write(fragment)
