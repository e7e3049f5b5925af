"""Run `mcif serve` on a free loopback port for the duration of a `with` block, for the demo and tests."""

import json
import os
import secrets
import subprocess
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from model_core.errors.commands import StartFailedError
from model_core.system.processes import set_parent_death_signal
from service.supervisor import MCIF_COMMAND
from workers.settings import ENV_PREFIX


class TemporaryService:
    command = MCIF_COMMAND

    def __init__(self, data_dir: Path, **settings: object) -> None:
        """Use `settings` instead of the `MCIF_*` environment, so that no production Redis or PACS is contacted."""
        merged_settings = {
            "data_dir": data_dir,
            "port": 0,
            "api_key": secrets.token_hex(16),
            "device": os.environ.get("MCIF_DEVICE"),
        } | settings
        self.data_dir, self.api_key = data_dir, str(merged_settings["api_key"] or "")
        self.log_path = data_dir.with_name(f"{data_dir.name}-{secrets.token_hex(4)}.log")
        self.environment = {
            name: value for name, value in os.environ.items() if not name.upper().startswith(ENV_PREFIX)
        }
        for name, value in merged_settings.items():
            if value is not None:
                self.environment[ENV_PREFIX + name.upper()] = (
                    json.dumps(value) if isinstance(value, dict) else str(value)
                )

    def __enter__(self) -> Self:
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [*self.command, "serve"],
                env=self.environment,
                stdout=log,
                stderr=log,
                preexec_fn=set_parent_death_signal,
            )
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait()

    @cached_property
    def url(self) -> str:
        """The service's URL. Blocks until the service is ready, and raises `StartFailedError` if it exits."""
        while self.process.poll() is None:
            for ready_event in self.read_events("ready"):
                return str(ready_event["url"])
            time.sleep(0.05)
        errors = [
            line.removeprefix("error ") for line in self.log_path.read_text().splitlines() if not line.startswith("{")
        ]
        raise StartFailedError(" ".join(errors))

    def read_events(self, name: str) -> Iterator[dict[str, Any]]:
        lines = self.log_path.read_text().split("\n")[:-1]
        return (event for line in lines if line.startswith("{") and (event := json.loads(line))["event"] == name)
