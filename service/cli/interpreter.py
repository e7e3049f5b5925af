"""Interpreter tuning that reduces the start-up and exit time of short-lived commands."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import LazyLoader, find_spec, module_from_spec

# scipy.ndimage imports these for functions that MCIF never calls, and they account for most of its import time.
LAZY_MODULES = ("numpy.testing", "numpy.f2py", "numpy.polynomial", "scipy.special")


@contextmanager
def configure_short_lived_process() -> Iterator[None]:
    """Disable garbage collection, including at exit, and defer LAZY_MODULES.

    Most objects belong to imported libraries, so a collection takes time and frees little.
    """
    from model_core.system.memory import configure_allocator

    configure_allocator()
    atexit.register(gc.freeze)
    gc.disable()
    for name in LAZY_MODULES:
        _import_lazily(name)
    try:
        yield
    finally:
        gc.enable()


def _import_lazily(name: str) -> None:
    if name not in sys.modules and (spec := find_spec(name)) and spec.loader:
        spec.loader = LazyLoader(spec.loader)
        sys.modules[name] = module = module_from_spec(spec)
        spec.loader.exec_module(module)
        package, _, child = name.rpartition(".")
        setattr(sys.modules[package], child, module)
