"""Read and raise this process's limit on open file descriptors."""

import resource

TARGET_OPEN_FILES = 8192


def get_open_files_limit() -> int:
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _clamp_to_target(soft_limit)


def raise_open_files_limit() -> None:
    """Raise the soft limit (typically 1,024) to `TARGET_OPEN_FILES`, or to the hard limit if that is lower."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (_clamp_to_target(hard_limit), hard_limit))


def _clamp_to_target(limit: int) -> int:
    return TARGET_OPEN_FILES if limit == resource.RLIM_INFINITY else min(limit, TARGET_OPEN_FILES)
