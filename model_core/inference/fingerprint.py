"""Detect a change of anything in a bundle that affects its results."""

import hashlib

from model_core import __version__
from model_core.inference.bundle import Manifest


def compute_model_fingerprint(manifest: Manifest) -> str:
    """Return a digest of this release and of `manifest`, without the metrics that an evaluation adds to it."""
    settings = manifest.model_dump_json(exclude={"metrics", "validation"})
    return hashlib.sha256(f"{__version__} {settings}".encode()).hexdigest()
