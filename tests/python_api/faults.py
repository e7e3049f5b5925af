"""Interrupt a function at any one of its filesystem changes, with an error or with SIGKILL."""

import errno
import os
import signal
import warnings
from contextlib import ExitStack, contextmanager
from itertools import count
from unittest import mock

MUTATING_CALLS = ("replace", "rename", "unlink", "mkdir", "rmdir", "fsync")


def raise_disk_full():
    raise OSError(errno.ENOSPC, "No space left on device")


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def inject_fault(call_index, fault):
    """Call `fault` before the filesystem change number `call_index`."""
    counter = count()

    def wrap_call(original):
        def call_with_fault(*arguments, **options):
            if next(counter) == call_index:
                fault()
            return original(*arguments, **options)

        return call_with_fault

    with ExitStack() as stack:
        for name in MUTATING_CALLS:
            stack.enter_context(mock.patch.object(os, name, wrap_call(getattr(os, name))))
        yield


def run_until_killed(function, call_index):
    """Run `function` in a forked process that is killed at change number `call_index`. Return whether it was killed."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # the child needs no other thread
        pid = os.fork()
    if pid == 0:
        try:
            with inject_fault(call_index, kill_process):
                function()
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(pid, 0)[1])
