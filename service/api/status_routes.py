"""Routes for health checks, metrics and the service's configuration."""

import io
import zipfile
from pathlib import Path

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from model_core.errors import McifError
from model_core.inference.bundle import Bundle
from model_core.inference.fingerprint import compute_model_fingerprint
from model_core.phantom.study import write_phantom_study
from service.api.dependencies import BackendDependency, CallerDependency
from service.api.job_routes import BINARY_SCHEMA
from service.api.metrics import ServiceMetrics
from service.api.problems import describe_problems
from service.api.schemas import DestinationList, Health, ModelList, ModelView, Readiness
from service.api.uploads import ZIP
from service.errors import NoWorkerError
from service.roles import Caller
from workers.jobs.counters import get_live_workers
from workers.jobs.record import Failure
from workers.storage.disk_space import check_free_space

probe_router = APIRouter(tags=["service"], responses=describe_problems(403))
router = APIRouter(tags=["service"], responses=describe_problems(401, 403, 503))


@probe_router.get("/healthz")
async def check_health(request: Request) -> Health:
    """Liveness probe: succeeds if this API process is responding."""
    state = request.app.state
    return Health(key_required=state.keys.are_required, has_single_sign_on=state.oidc_provider is not None)


@probe_router.get("/readyz", responses=describe_problems(503, 507))
def check_readiness(request: Request, backend: BackendDependency) -> Readiness:
    """Readiness probe: succeeds if a study sent now, by HTTP or DICOM, would be stored and analysed."""
    check_free_space(backend.settings)  # checked first, because a full disk also makes Redis and the store fail
    workers = get_live_workers(backend.jobs.redis)
    backend.store.check_health()
    if listener := request.app.state.listener:
        listener.require_ready()
    if not workers:
        raise NoWorkerError("No worker is running. Studies are still accepted, and stay queued until one starts.")
    return Readiness(workers=len(workers), providers=sorted(set(workers.values())))


@probe_router.get(
    "/metrics",
    response_class=Response,
    responses=describe_problems(401, 503) | {200: {"content": {"text/plain": {"schema": {"type": "string"}}}}},
)
def get_metrics(backend: BackendDependency) -> Response:
    """Return Prometheus metrics. Every API process reports the values for the whole service."""
    return Response(generate_latest(ServiceMetrics(backend)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/v1/caller")
async def get_caller(caller: CallerDependency) -> Caller:
    """Return the caller's name, role and permissions."""
    return caller


@router.get("/v1/models")
def list_models(backend: BackendDependency) -> ModelList:
    catalog = backend.settings.catalog
    return ModelList(
        models=[
            _describe_model(directory, directory == catalog.find_directory(None))
            for directory in catalog.list_directories().values()
        ]
    )


@router.get("/v1/destinations")
def list_destinations(backend: BackendDependency) -> DestinationList:
    """List the destination names that `deliver_to` accepts."""
    return DestinationList(destinations=list(backend.settings.destinations))


@router.get("/v1/phantom", response_class=Response, responses={200: {"content": {ZIP: {"schema": BINARY_SCHEMA}}}})
def get_phantom(backend: BackendDependency) -> Response:
    """Download a synthetic PET/CT study with two lesions, for testing."""
    buffer = io.BytesIO()
    with backend.scratch.create_directory() as directory, zipfile.ZipFile(buffer, "w") as archive:
        for path in write_phantom_study(directory):
            archive.write(path, path.name)
    return Response(
        buffer.getvalue(), media_type=ZIP, headers={"Content-Disposition": 'attachment; filename="phantom.zip"'}
    )


def _describe_model(directory: Path, is_default: bool) -> ModelView:
    try:
        manifest = Bundle.open(directory).manifest
        fields = manifest.model_dump(exclude={"name"}) | {"fingerprint": compute_model_fingerprint(manifest)}
    except McifError as error:
        fields = {"error": Failure(code=error.code, detail=error.detail)}
    return ModelView(name=directory.name, is_default=is_default, **fields)
