"""The supervisor of `mcif serve`: starts, restarts and stops the API, the workers and the private Redis."""

import fcntl
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from model_core.errors.commands import AddressUnavailableError, DataDirInUseError, StartFailedError
from model_core.system.cores import count_gpus, count_usable_cores
from model_core.system.processes import set_parent_death_signal
from service import private_redis
from service.keys import KeyStore
from service.transport_security import require_tls_unless_loopback
from workers.backend import make_private_directory, open_store
from workers.jobs.connection import JobsUnavailableError, connect_redis
from workers.jobs.counters import get_live_workers
from workers.logs import configure_logging, log_event
from workers.settings import Settings, export_settings
from workers.storage.ownership import StoreOwnership

MCIF_COMMAND = [sys.executable, "-P", "-m", "service"]
POLL_SECONDS = 0.05
MIN_RESTART_INTERVAL_SECONDS = 1.0
DRAIN_SECONDS = 60
LOCK_TIMEOUT_SECONDS = 3  # time for the children of a killed supervisor to exit and release the lock


@dataclass
class ChildProcess:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    descriptors: tuple[int, ...] = ()
    prepare: Callable[[], None] = lambda: None  # called before each start
    maintain: Callable[[], None] = lambda: None  # called periodically while the process runs
    failure_hint: str = "See the previous log line."  # appended to the error if the process fails to start
    process: subprocess.Popen[bytes] = field(init=False)
    started_at: float = 0.0

    def start(self) -> None:
        self.prepare()
        # Start a new session, so that only the supervisor receives Ctrl-C and can stop Redis last.
        self.process = subprocess.Popen(
            self.command,
            env=os.environ | self.environment,
            stdin=subprocess.DEVNULL,
            pass_fds=self.descriptors,
            start_new_session=True,
            preexec_fn=set_parent_death_signal,
        )
        self.started_at = time.monotonic()


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._children: list[ChildProcess] = []
        self._signal_count = 0

    def run(self) -> None:
        """Serve until SIGINT or SIGTERM. A second signal kills the children without waiting for running jobs."""
        settings = self._settings
        KeyStore(settings).require_key_unless_loopback()
        require_tls_unless_loopback(settings)
        settings.catalog.find_directory(None)
        configure_logging()
        os.umask(0o077)
        make_private_directory(settings.data_dir)
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(signal_number) != signal.SIG_IGN or signal_number != signal.SIGHUP:
                signal.signal(signal_number, self._handle_signal)
        with ExitStack() as stack:
            server_socket = stack.enter_context(self._bind_http_port())
            url = settings.redis_url.get_secret_value() if settings.redis_url else self._start_redis(stack)
            redis = connect_redis(url)
            self._wait_until_ready(redis.ping, "Redis")
            with suppress(OSError):  # during an outage of the store, the workers claim it later
                default_id = None if settings.redis_url else private_redis.get_service_id(settings.data_dir)
                StoreOwnership(redis, open_store(settings), default_id).claim(settings.data_dir)
            stack.callback(self._stop_children, len(self._children))
            self._start_child(
                ChildProcess(
                    "api", [*MCIF_COMMAND, "api", str(server_socket.fileno())], descriptors=(server_socket.fileno(),)
                )
            )
            workers = [self._start_child(worker) for worker in self._build_workers()]
            worker_names = {f"{socket.gethostname()}:{worker.process.pid}" for worker in workers}
            self._wait_until_ready(
                lambda: worker_names <= get_live_workers(redis).keys() and _is_api_responding(server_socket),
                "The service",
            )
            scheme, (host, port) = "https" if settings.tls_cert_file else "http", server_socket.getsockname()[:2]
            log_event("ready", url=f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}", workers=len(workers))
            self._restart_dead_children()

    def _bind_http_port(self) -> socket.socket:
        """Open the HTTP listening socket. The supervisor owns it, so connections queue while the API restarts."""
        host, port = self._settings.host, self._settings.port
        try:
            server_socket = socket.create_server(
                (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
            )
        except OSError as error:
            raise AddressUnavailableError(
                f"{host}:{port} cannot be opened: {error.strerror}. Choose another --port."
            ) from error
        server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return server_socket

    def _start_redis(self, stack: ExitStack) -> str:
        lock = stack.enter_context((self._settings.data_dir / "serve.lock").open("w"))
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        while not _try_lock(lock.fileno()):
            if time.monotonic() > deadline:
                raise DataDirInUseError(
                    f"Another mcif serve is using {self._settings.data_dir}. Stop it, or choose another --data-dir.",
                )
            time.sleep(POLL_SECONDS)
        directory = self._settings.data_dir.resolve() / "redis"
        path = link = private_redis.get_socket_path(self._settings.data_dir)
        link.unlink(missing_ok=True)
        if len(bytes(link)) > private_redis.MAX_SOCKET_PATH_BYTES:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mcif-", dir="/tmp"))) / link.name
            link.symlink_to(path)
            stack.callback(link.unlink, missing_ok=True)
        stack.callback(self._stop_children, 0)
        redis = ChildProcess(
            "redis",
            private_redis.build_command(directory, path),
            descriptors=(lock.fileno(),),  # Redis inherits the lock, so a second Redis can never open its files
            prepare=partial(private_redis.prepare_start, directory),
            maintain=partial(private_redis.reserve_disk_space, directory),
            failure_hint=f"See {directory}/redis.log. {private_redis.describe_repair(directory)}",
        )
        self._start_child(redis)
        export_settings(redis_url=(url := private_redis.get_url(self._settings.data_dir)))
        return url

    def _build_workers(self) -> list[ChildProcess]:
        """Return the workers, not yet started. CPU cores are divided equally, and GPUs are assigned round-robin."""
        settings = self._settings
        visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = (
            visible_devices.split(",") if visible_devices is not None else [str(index) for index in range(count_gpus())]
        )
        threads = {"MCIF_THREADS": str(settings.threads or max(1, count_usable_cores() // max(settings.workers, 1)))}
        return [
            ChildProcess(
                "worker",
                [*MCIF_COMMAND, "worker"],
                threads | ({"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {}),
            )
            for index in range(settings.workers)
        ]

    def _start_child(self, child: ChildProcess) -> ChildProcess:
        child.start()
        self._children.append(child)
        log_event("child_started", child=child.name, pid=child.process.pid)
        return child

    def _wait_until_ready(self, is_ready: Callable[[], object], component_name: str) -> None:
        """Poll `is_ready`. If a child exits first, raise `StartFailedError`: a restart would fail the same way."""
        last_warning_at = time.monotonic()
        while not self._signal_count:
            with suppress(JobsUnavailableError):
                if is_ready():
                    return
            for child in self._children:
                if child.process.poll() is not None:
                    raise StartFailedError(f"The {child.name} process exited during startup. {child.failure_hint}")
                child.maintain()
            if time.monotonic() - last_warning_at > 10:
                log_event("waiting", logging.WARNING, detail=f"{component_name} is not responding yet.")
                last_warning_at = time.monotonic()
            time.sleep(POLL_SECONDS)
        sys.exit(0)

    def _restart_dead_children(self) -> None:
        while not self._signal_count:
            for child in self._children:
                if (
                    child.process.poll() is not None
                    and time.monotonic() - child.started_at > MIN_RESTART_INTERVAL_SECONDS
                ):
                    log_event("child_died", logging.WARNING, child=child.name, status=child.process.returncode)
                    child.start()
                    log_event("child_started", child=child.name, pid=child.process.pid)
                child.maintain()
            time.sleep(POLL_SECONDS)

    def _stop_children(self, first_index: int) -> None:
        stopping, self._children = self._children[first_index:], self._children[:first_index]
        for child in stopping:
            child.process.terminate()
        deadline = time.monotonic() + DRAIN_SECONDS
        while (
            any(child.process.poll() is None for child in stopping)
            and time.monotonic() < deadline
            and self._signal_count < 2
        ):
            time.sleep(POLL_SECONDS)
        for child in stopping:
            child.process.kill()
            child.process.wait()

    def _handle_signal(self, *_: object) -> None:
        self._signal_count += 1


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_api_responding(server_socket: socket.socket) -> bool:
    """Return whether the API responds to a plain HTTP request. With TLS, closing the connection counts."""
    host, port = server_socket.getsockname()[:2]
    with socket.create_connection(({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port), timeout=1) as probe:
        probe.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
        try:
            probe.recv(1)
        except OSError as error:
            return not isinstance(error, TimeoutError)
    return True
