"""Clocks for jobs. The wall clock can step, so it gives timestamps only. Timeouts use the monotonic clock."""

import time
from collections.abc import Hashable, Iterator, Mapping
from datetime import UTC, datetime, timedelta


def get_utc_now() -> datetime:
    return datetime.fromtimestamp(time.time(), UTC)


def get_time_after(seconds: float) -> datetime:
    return get_utc_now() + timedelta(seconds=seconds)


class StalenessDetector[Token: Hashable]:
    """Detects tokens that stay unchanged for longer than their timeout, on this process's monotonic clock.

    A token is a value that changes with activity, such as a job id paired with the id of its last lease renewal.
    """

    def __init__(self, max_gap_seconds: float = 1.0) -> None:
        """Count at most `max_gap_seconds` between two polls, since no token can change during a Redis outage."""
        self._max_gap_seconds = max_gap_seconds
        self._unchanged_seconds: dict[Token, float] = {}
        self._polled_at = time.monotonic()

    def find_expired(self, timeout_seconds: Mapping[Token, float]) -> Iterator[Token]:
        """Return the expired tokens. `timeout_seconds` maps every current token to its timeout; others are dropped."""
        previous_poll, self._polled_at = self._polled_at, time.monotonic()
        elapsed_seconds = min(self._polled_at - previous_poll, self._max_gap_seconds)
        self._unchanged_seconds = {
            token: self._unchanged_seconds.get(token, -elapsed_seconds) + elapsed_seconds for token in timeout_seconds
        }
        return (token for token, seconds in self._unchanged_seconds.items() if seconds >= timeout_seconds[token])
