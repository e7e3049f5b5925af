"""A study of a batch: its identity and its input files."""

import hashlib
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Self

from pydicom import Dataset

from model_core.dicom.parsing.frames import get_value
from model_core.outputs.transaction import compute_digest


@dataclass(frozen=True)
class StudyIdentity:
    study_instance_uid: str | None
    patient_id: str | None = field(compare=False)
    study_date: str | None = field(compare=False)
    accession_number: str | None = field(default=None, compare=False)
    case_path: str | None = None  # identifies a NIfTI case, which has no UID; relative to the input directory

    @classmethod
    def from_header(cls, header: Dataset) -> Self:
        uid, patient_id, date_text, accession_number = (
            str(get_value(header, name) or "").strip()
            for name in ("StudyInstanceUID", "PatientID", "StudyDate", "AccessionNumber")
        )
        study_date = None
        with suppress(ValueError):
            study_date = date.fromisoformat(date_text).isoformat()
        return cls(uid, patient_id or None, study_date, accession_number or None)

    @property
    def directory_name(self) -> str:
        """A readable, unique and filesystem-safe name: <patient ID>_<date>_<hash of the study UID or case path>."""
        patient = re.sub(r"[^A-Za-z0-9]+", "-", self.patient_id or "").strip("-")[:40] or "study"
        digest = hash_texts([self.study_instance_uid or self.case_path or ""])[:10]
        return "_".join(filter(None, (patient, self.study_date, digest)))


@dataclass
class StudyFiles:
    """A study's input: either `dicom` files and archives, or the NIfTI files `ct` and optionally `pet`."""

    dicom: list[str] = field(default_factory=list)
    ct: str | None = None
    pet: str | None = None

    def list_paths(self) -> list[Path]:
        return [Path(file) for file in (*self.dicom, self.ct, self.pet) if file]


@dataclass(eq=False)
class DiscoveredStudy:
    identity: StudyIdentity
    source: Path  # the deepest directory or archive that contains all of its files
    files: StudyFiles = field(default_factory=StudyFiles)
    _status_sum: int = 0

    def add_file(self, file: Path, origin: Path) -> None:
        """Add the DICOM `file`. `origin` is the file itself, or the archive that it was extracted from."""
        self.files.dicom.append(str(file))
        self.add_origin(origin)

    def add_origin(self, origin: Path) -> None:
        while not origin.is_relative_to(self.source):
            self.source = self.source.parent
        status = origin.stat()
        # Unlike the modification time, the change time cannot be preserved by a program that rewrites the file.
        self._status_sum += int(hash_texts([f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"]), 16)

    @property
    def status_digest(self) -> str:
        """A cheap digest that changes when a file is added, removed or modified, but also when one is only copied."""
        return f"{self._status_sum:x}"

    @cached_property
    def content_digest(self) -> str:
        """A digest of the files' bytes, which does not depend on their names."""
        return hash_texts(sorted(map(compute_digest, self.files.list_paths())))


def hash_texts(texts: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(texts).encode(errors="replace")).hexdigest()
