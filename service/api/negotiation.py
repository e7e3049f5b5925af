"""Choose a response's media type and encoding from the Accept and Accept-Encoding headers."""

import re
from collections.abc import Iterable


def negotiate_media_type(accept: str, default: str, alternative: str) -> str:
    weights = _parse_weights(accept)
    return alternative if weights.get(alternative, 0) > weights.get(default, 0) else default


def negotiate_encoding(accept_encoding: str, encodings: Iterable[str]) -> str | None:
    """Return the first of `encodings` that `accept_encoding` names as acceptable, or None."""
    weights = _parse_weights(accept_encoding)
    return next((encoding for encoding in encodings if weights.get(encoding)), None)


def _parse_weights(header: str) -> dict[str, float]:
    weights = {}
    for entry in header.lower().split(","):
        weight = re.search(r";\s*q=([01](\.\d+)?)", entry)
        weights[entry.partition(";")[0].strip()] = float(weight[1]) if weight else 1.0
    return weights
