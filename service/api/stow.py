"""STOW-RS (DICOM PS3.18, 10.5)."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from xml.etree import ElementTree

from fastapi import APIRouter, Request, Response
from pydicom import Dataset
from starlette.concurrency import run_in_threadpool

from model_core.dicom.parsing.frames import make_dataset
from model_core.errors import McifError
from model_core.errors.study import InputTooLargeError
from model_core.io.input_files import InputFile
from model_core.limits import check_input_limit
from service.api.audit_notes import note_jobs
from service.api.dependencies import BackendDependency, CallerDependency
from service.api.job_routes import BINARY_SCHEMA, FILES_SCHEMA
from service.api.negotiation import negotiate_media_type
from service.api.problems import describe_problems
from service.api.uploads import FORM, RELATED, spool_request_body
from workers.backend import Backend
from workers.jobs.receiver import InstanceReceiver, PushedInstance
from workers.jobs.record import Job
from workers.storage.spool import DirectorySpool

JSON, XML = "application/dicom+json", "application/dicom+xml"
CANNOT_UNDERSTAND, STUDY_MISMATCH = 0xC000, 0xA900

_RESPONSE_CONTENT = {"content": {JSON: {"schema": {"type": "object"}}, XML: {}}}
_ROUTE_OPTIONS = {
    "response_class": Response,
    "openapi_extra": {
        "requestBody": {
            "required": True,
            "content": {RELATED: {"schema": BINARY_SCHEMA}, FORM: {"schema": FILES_SCHEMA}},
        }
    },
    "responses": describe_problems(400, 401, 403, 408, 413, 415, 422, 429, 503, 507)
    | {
        status: _RESPONSE_CONTENT | {"description": description}
        for status, description in {
            200: "All instances were stored",
            202: "Some instances were stored",
            409: "No instance was stored",
        }.items()
    },
}

router = APIRouter(prefix="/dicomweb/studies", tags=["dicomweb"])


@router.post("", **_ROUTE_OPTIONS)  # type: ignore[arg-type]
async def store_instances(request: Request, backend: BackendDependency, caller: CallerDependency) -> Response:
    """Store DICOM instances. A study may span several requests.

    Its job, in the `Location` header, is queued when no instance has arrived for `MCIF_QUIET_SECONDS`.
    """
    return await store_study_instances(None, request, backend, caller)  # type: ignore[arg-type]


@router.post("/{uid}", **_ROUTE_OPTIONS)  # type: ignore[arg-type]
async def store_study_instances(
    uid: str, request: Request, backend: BackendDependency, caller: CallerDependency
) -> Response:
    """Store DICOM instances of the study `uid`. Instances of any other study are reported as failed."""
    async with spool_request_body(request, backend, (RELATED, FORM), spool_class=DirectorySpool) as upload:
        assert isinstance(upload, DirectorySpool)
        response_dataset, jobs = await run_in_threadpool(_store_parts, backend, upload.files, uid, caller.name)
    note_jobs(*jobs)
    has_failures = "FailedSOPSequence" in response_dataset or "OtherFailuresSequence" in response_dataset
    status = 409 if "ReferencedSOPSequence" not in response_dataset else 202 if has_failures else 200
    headers = {"Location": f"/v1/jobs/{jobs[0].id}"} if len(jobs) == 1 else {}
    if negotiate_media_type(request.headers.get("accept", ""), JSON, XML) == XML:
        root = ElementTree.Element("NativeDicomModel", xmlns="http://dicom.nema.org/PS3.19/models/NativeDICOM")
        return Response(
            ElementTree.tostring(_append_xml(response_dataset, root), "utf-8", xml_declaration=True),
            status,
            headers,
            XML,
        )
    return Response(response_dataset.to_json(), status, headers, JSON)


def _store_parts(
    backend: Backend, parts: list[InputFile], study_uid: str | None, owner: str
) -> tuple[Dataset, list[Job]]:
    items: dict[str, list[Dataset]] = defaultdict(list)
    instances_by_study, receiver = defaultdict(list), InstanceReceiver(backend, owner, "stow-rs")
    for instance in _read_instances(receiver, parts, backend.settings.max_upload_bytes):
        item = Dataset()
        if instance is None:
            item.FailureReason = CANNOT_UNDERSTAND
            items["OtherFailuresSequence"].append(item)
            continue
        item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = (instance.sop_class_uid, instance.sop_instance_uid)
        if study_uid in (None, instance.study_uid):
            item.RetrieveURL = None  # MCIF does not serve WADO-RS
            items["ReferencedSOPSequence"].append(item)
            instances_by_study[instance.study_uid].append(instance)
        else:
            item.FailureReason = STUDY_MISMATCH
            items["FailedSOPSequence"].append(item)
    with closing(receiver):
        jobs = [job for instances in instances_by_study.values() if (job := receiver.store_instances(instances))]
    return make_dataset(RetrieveURL=None, **items), jobs


def _read_instances(
    receiver: InstanceReceiver, parts: list[InputFile], max_bytes: int
) -> Iterator[PushedInstance | None]:
    """Yield the instance in each part, or None for a part that is not a valid instance.

    Raise `InputTooLargeError` if the total decompressed size exceeds `max_bytes`.
    """
    total_bytes = 0
    for part in parts:
        try:
            instance = receiver.read_instance(part)
        except InputTooLargeError:
            raise
        except McifError:
            yield None
            continue
        check_input_limit(total_bytes := total_bytes + instance.inflated_bytes, max_bytes, "bytes when unpacked")
        yield instance


def _append_xml(dataset: Dataset, parent: ElementTree.Element) -> ElementTree.Element:
    for element in dataset:
        xml_attributes = {"tag": f"{element.tag:08X}", "vr": element.VR, "keyword": element.keyword}
        attribute = ElementTree.SubElement(parent, "DicomAttribute", xml_attributes)
        if element.VR == "SQ":
            for number, item in enumerate(element.value, start=1):
                _append_xml(item, ElementTree.SubElement(attribute, "Item", number=str(number)))
        elif not element.is_empty:
            ElementTree.SubElement(attribute, "Value", number="1").text = str(element.value)
    return parent
