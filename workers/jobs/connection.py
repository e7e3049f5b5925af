"""The Redis connection and its error type."""

from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from model_core.system.tls import EXCLUDED_VERIFY_FLAG

TIMEOUT_SECONDS = 5

JobsUnavailableError = RedisError  # raised by any call in this package while Redis is unavailable


def connect_redis(url: str) -> Redis:
    tls_options = {"ssl_exclude_verify_flags": [EXCLUDED_VERIFY_FLAG]} if url.startswith("rediss:") else {}
    return Redis.from_url(
        url,
        protocol=2,
        socket_timeout=TIMEOUT_SECONDS,
        socket_connect_timeout=TIMEOUT_SECONDS,
        retry=Retry(NoBackoff(), 1),  # reconnect once, after a Redis restart has closed the connection
        max_connections=1000,
        **tls_options,
    )
