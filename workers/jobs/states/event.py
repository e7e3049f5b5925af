"""The event base class and the transition check of the three state machines."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from workers.jobs.record import Job
from workers.settings import Settings


@dataclass(frozen=True)
class JobEvent(ABC):
    """An event that updates a job record. `JobRepository.apply` applies and persists it.

    `apply` must be idempotent, because the transaction is retried after a lost Redis reply.
    A stale event is ignored, or raises a McifError if a client is waiting for the response.
    """

    id: str = field(default_factory=lambda: secrets.token_hex(8), kw_only=True)
    requeues_at_front: ClassVar[bool] = False  # if the event requeues the job, put it at the front of the queue

    @abstractmethod
    def apply(self, job: Job, settings: Settings) -> None: ...


class InvalidTransitionError(Exception):
    """Internal error: an event attempted a transition that its state machine does not allow. Nothing is stored."""


def validate_transition[State](transitions: Mapping[State, set[State]], state: State, target: State) -> State:
    """Return `target`, or raise InvalidTransitionError if `transitions` does not allow it from `state`."""
    if target not in transitions.get(state, ()):
        raise InvalidTransitionError(f"Invalid transition from {state!r} to {target!r}.")
    return target
