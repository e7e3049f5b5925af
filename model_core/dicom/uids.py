"""Generate UUID-derived DICOM UIDs under the 2.25 root (PS3.5 B.2)."""

import uuid


def generate_uid() -> str:
    return f"2.25.{uuid.uuid4().int}"


def derive_uid(*parts: str) -> str:
    """Return a deterministic UID for `parts`, so that a PACS treats a regenerated object as the same instance."""
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, ' '.join(parts)).int}"
