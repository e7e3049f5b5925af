"""The commands that operate a service: serve, worker, doctor, keys and audit."""

import os
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

from model_core.errors.commands import InvalidOptionError, UnsupportedPlatformError
from service.cli import console

if TYPE_CHECKING:
    from service.keys import KeyStore
    from workers.backend import Backend
    from workers.settings import Settings

COMMAND_NAMES = ("serve", "worker", "api", "doctor", "keys", "audit")

commands = typer.Typer()
key_commands = typer.Typer(help="Add, list and revoke API keys.", no_args_is_help=True)
commands.add_typer(key_commands, name="keys")

DataDirOption = Annotated[
    Path | None, Option(help="The directory for jobs, keys and models.", show_default="~/.local/share/mcif")
]


def check_platform(command_name: str | None) -> None:
    """Raise UnsupportedPlatformError for this module's commands on Windows, which lacks fcntl and Unix sockets."""
    if command_name in COMMAND_NAMES and sys.platform == "win32":
        raise UnsupportedPlatformError(
            f"mcif {command_name} does not run on Windows. Run the service in WSL or in a Linux container. "
            "mcif predict and mcif batch analyse studies without a service."
        )


@commands.command()
def serve(
    host: Annotated[
        str | None, Option(help="The bind address. A non-loopback one requires an API key.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[int | None, Option(help="The HTTP port.", show_default="8000")] = None,
    data_dir: DataDirOption = None,
    workers: Annotated[int | None, Option(help="The number of workers. 0 runs only the API.", show_default="1")] = None,
    dicom_port: Annotated[int | None, Option(help="Also accept C-STORE and C-ECHO on this port.")] = None,
) -> None:
    """Run the API, its workers and, without MCIF_REDIS_URL, a private Redis."""
    from service.supervisor import Supervisor

    Supervisor(_load_settings(host=host, port=port, data_dir=data_dir, workers=workers, dicom_port=dicom_port)).run()


@commands.command()
def worker(
    data_dir: DataDirOption = None,
    check: Annotated[bool, Option("--check", help="Only check that a worker on this host is alive.")] = False,
) -> None:
    """Run one worker for a shared Redis and store."""
    from workers.execution.worker import Worker
    from workers.jobs.counters import get_live_workers

    backend = _open_backend(data_dir)
    if check:
        hosts = {name.rpartition(":")[0] for name in get_live_workers(backend.jobs.redis)}
        raise typer.Exit(0 if socket.gethostname() in hosts else 1)
    Worker(backend).run_until_stopped()


@commands.command(hidden=True)
def api(descriptor: int) -> None:
    """Run the API on the listening socket inherited from mcif serve."""
    from service.api.server import run_api

    run_api(_open_backend(None), socket.socket(fileno=descriptor))


@commands.command()
def doctor(data_dir: DataDirOption = None) -> None:
    """Check the model, execution provider, GPU, codecs, Redis, store and peers, and suggest fixes."""
    from service.doctor import run_checks

    all_passed = True
    for check_result in run_checks(_load_settings(data_dir=data_dir)):
        console.print_output(
            f"{'ok  ' if check_result.passed else 'FAIL'} {check_result.subject:8} {check_result.detail}"
        )
        all_passed &= check_result.passed
    raise typer.Exit(0 if all_passed else 1)


@key_commands.command()
def add(
    name: str,
    role: Annotated[
        Literal["sender", "viewer", "reader", "operator"] | None,
        Option(help="A sender sees only its own jobs, and cannot sign.", show_default="sender"),
    ] = None,
    operator: Annotated[bool, Option("--operator", help="The same as --role operator.")] = False,
    expires_days: Annotated[
        float | None, Option(min=0, max=36525, help="Days until the key expires.", show_default="never")
    ] = None,
    data_dir: DataDirOption = None,
) -> None:
    """Create a key and print it once. It is valid immediately, and from then on every request requires a key."""
    if operator and role not in (None, "operator"):
        raise InvalidOptionError(f"--operator conflicts with --role {role}.")
    typer.echo(_open_key_store(data_dir).add(name, "operator" if operator else role or "sender", expires_days))


@key_commands.command("list")
def list_keys(data_dir: DataDirOption = None) -> None:
    """Print each key's name, role and expiry."""
    for name, key in _open_key_store(data_dir).read_all().items():
        verb = "expired" if key.has_expired else "expires"
        expiry = f", {verb} {key.expires_at:%Y-%m-%d %H:%M %Z}" if key.expires_at else ""
        console.print_output(f"{name} ({key.role}{expiry})")


@key_commands.command()
def revoke(name: str, data_dir: DataDirOption = None) -> None:
    """Revoke a key. Its jobs remain accessible to the other roles, and to a new key with the same name."""
    _open_key_store(data_dir).revoke(name)


@commands.command()
def audit(
    patient_id: Annotated[str | None, Option(help="Only this patient's events, even after erasure.")] = None,
    study_instance_uid: Annotated[str | None, Option(help="Only this study's events.")] = None,
    job: Annotated[str | None, Option(help="Only the events of this job ID.")] = None,
    user: Annotated[str | None, Option(help="A key's name, a person's name or login, or an AE title.")] = None,
    since: Annotated[str | None, Option(help="A date or a time in ISO 8601. The default time zone is UTC.")] = None,
    data_dir: DataDirOption = None,
) -> None:
    """Print the audit trail as JSON lines, oldest first. The service need not be running."""
    from pydantic import ValidationError

    from model_core.errors.validation import format_validation_errors
    from service.audit_search import AuditFilter
    from workers.audit import AuditTrail

    settings = _load_settings(data_dir=data_dir)
    if not settings.audit_path.is_dir():
        raise InvalidOptionError(f"{settings.audit_path} does not exist. Check --data-dir and MCIF_AUDIT_DIR.")
    try:
        audit_filter = AuditFilter(
            patient_id=patient_id, study_instance_uid=study_instance_uid, job=job, user=user, since=since
        )
    except ValidationError as error:
        raise InvalidOptionError(format_validation_errors(error.errors())) from None
    for _, event in audit_filter.find_events(AuditTrail(settings)):
        typer.echo(event.format_line())


def _load_settings(**options: object) -> Settings:
    from workers.settings import export_settings, load_settings

    export_settings(**options)
    return load_settings()


def _open_key_store(data_dir: Path | None) -> KeyStore:
    from service.keys import KeyStore

    return KeyStore(_load_settings(data_dir=data_dir))


def _open_backend(data_dir: Path | None) -> Backend:
    from workers.backend import Backend
    from workers.logs import configure_logging

    backend = Backend.open(_load_settings(data_dir=data_dir))
    os.umask(0o077)
    configure_logging()
    return backend
