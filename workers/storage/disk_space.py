"""Free disk space checks for the data directory."""

import errno
import shutil

from model_core.errors.jobs import DiskLowError
from workers.settings import Settings


def check_free_space(settings: Settings, required_bytes: int = 0) -> None:
    if shutil.disk_usage(settings.data_dir).free - required_bytes < settings.min_free_bytes:
        raise DiskLowError("The service's disk is nearly full. Try again after its operator has freed space.")


def is_disk_full_error(error: BaseException | None) -> bool:
    """Return whether `error`, or any exception in its chain, is ENOSPC or EDQUOT."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return True
    return error is not None and is_disk_full_error(error.__cause__ or error.__context__)
