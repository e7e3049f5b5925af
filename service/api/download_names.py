"""File names of downloads, and their Content-Disposition header."""

import re
import unicodedata
from urllib.parse import quote

from workers.jobs.record import Job

MAX_LABEL_BYTES = 64  # keeps a name within the 255 bytes that filesystems allow


def format_download_name(name: str, *revisions: tuple[Job, int]) -> str:
    """Return PATIENT_DATE_JOB_rREVISION_NAME, with a part for each (job, revision) and each patient named once."""
    parts: list[str] = []
    for job, revision in revisions:
        patient_id, date = map(_sanitize_label, (job.study.patient_id, job.study.date) if job.study else ("", ""))
        parts += ["" if patient_id in parts else patient_id, date, job.short_id, f"r{revision}"]
    return "_".join(filter(None, [*parts, name]))


def build_attachment_headers(filename: str) -> dict[str, str]:
    """Return a Content-Disposition header with an ASCII `filename` and, if it differs, the RFC 8187 `filename*`."""
    ascii_name = filename.encode("ascii", "ignore").decode().lstrip("-_")
    extended_parameter = "" if ascii_name == filename else f"; filename*=UTF-8''{quote(filename)}"
    return {"Content-Disposition": f'attachment; filename="{ascii_name}"{extended_parameter}'}


def _sanitize_label(label: str) -> str:
    """Replace each run of characters other than letters, marks and digits, of any script, with a hyphen."""
    text = "".join(character if unicodedata.category(character)[0] in "LMN" else "-" for character in label)
    return re.sub("-+", "-", text).encode()[:MAX_LABEL_BYTES].decode(errors="ignore").strip("-")
