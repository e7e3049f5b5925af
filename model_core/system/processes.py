"""Linux process control. It has no effect on other platforms."""

import ctypes
import signal
import sys

PR_SET_PDEATHSIG = 1

if sys.platform == "linux":
    _libc = ctypes.CDLL(None)


def set_parent_death_signal() -> None:
    """Ask the kernel to send SIGKILL to this process when its parent exits, even if the parent is killed."""
    if sys.platform == "linux":
        _libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
