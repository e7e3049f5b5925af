"""Create the FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import Depends, FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

from model_core import __version__
from service.api import (
    audit_routes,
    comparison_routes,
    file_routes,
    job_routes,
    login_routes,
    measurement_routes,
    oversight,
    preview_routes,
    review_routes,
    source_routes,
    status_routes,
    stow,
    table_routes,
)
from service.api.auditing import AuditMiddleware
from service.api.authorization import authorize_request
from service.api.long_poll import LongPollRegistry
from service.api.middleware import RequestValidationMiddleware
from service.api.previews import PreviewCache
from service.api.problems import Problem, install_exception_handlers
from service.api.route_rules import document_rules
from service.api.uploads import UploadLimiter
from service.keys import KeyStore
from service.oidc.sessions import SessionStore
from workers.backend import Backend

PAGE_DIRECTORY = Path(__file__).parent.parent / "page"
DESCRIPTION = "Post a PET/CT study, wait for its job, and fetch its lung lesions. For research use."


def create_app(backend: Backend) -> FastAPI:
    backend.audit.require_writable()
    app: FastAPI = FastAPIOffline(
        title="MCIF",
        version=__version__,
        description=DESCRIPTION,
        redoc_url=None,
        lifespan=_run_lifespan,
        generate_unique_id_function=lambda route: route.name,
        swagger_ui_parameters={"validatorUrl": None},
        telemetry=dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False),
    )
    app.state.backend, app.state.keys = backend, KeyStore(backend.settings)
    app.state.long_polls, app.state.upload_limiter = LongPollRegistry(backend.jobs), UploadLimiter()
    app.state.preview_cache = PreviewCache(backend)
    app.state.oidc_provider = None
    if backend.settings.oidc_issuer:
        from service.oidc.provider import OidcProvider  # Authlib is slow to import

        app.state.oidc_provider = OidcProvider(backend.settings)
    app.state.sessions = SessionStore(backend.jobs.redis, backend.settings.session_hours)
    app.state.listener = None  # run_api sets it if the DICOM listener is enabled
    app.add_middleware(
        RequestValidationMiddleware, keys=app.state.keys, timeout_seconds=backend.settings.sender_timeout_seconds
    )
    app.add_middleware(AuditMiddleware, trail=backend.audit)
    install_exception_handlers(app)
    for router in (
        job_routes.router,
        measurement_routes.router,
        preview_routes.router,
        review_routes.router,
        file_routes.router,
        comparison_routes.router,
        oversight.router,  # before table_routes, whose path parameter would match its path
        source_routes.router,
        table_routes.router,
        stow.router,
        audit_routes.router,
        login_routes.router,
        status_routes.router,
        status_routes.probe_router,
    ):
        app.include_router(router, dependencies=[Depends(authorize_request)])
    app.mount("/page", StaticFiles(directory=PAGE_DIRECTORY))
    app.add_route("/", lambda _: FileResponse(PAGE_DIRECTORY / "index.html"), include_in_schema=False)
    app.openapi()["components"]["schemas"]["Problem"] = Problem.model_json_schema()
    document_rules(app.openapi())
    return app


@asynccontextmanager
async def _run_lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.long_polls.start(on_change=app.state.preview_cache.handle_job_change)
    yield
    app.state.long_polls.close()
