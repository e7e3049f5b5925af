"""Spool a multipart form that has a study's files and a mask file."""

from pathlib import Path

from python_multipart.multipart import parse_options_header

from model_core.errors.commands import InvalidOptionError
from workers.settings import Settings
from workers.storage.spool import MultipartSpool

MASK_FIELD = b"mask"
MASK_SUFFIXES = ".nii.gz", ".nii", ".nrrd"  # formats detected by suffix; DICOM and archives are detected by content


class MaskSpool(MultipartSpool):
    """Writes the form field `mask` to a separate file, next to the zip of the other parts."""

    def __init__(self, path: Path, settings: Settings, content_type: str) -> None:
        super().__init__(path, settings, content_type)
        self.mask: Path | None = None

    @property
    def has_study(self) -> bool:
        return bool(self._archive.infolist())

    def _start_part(self) -> None:
        headers = {name.lower(): value for name, value in self._headers}
        disposition = parse_options_header(headers.get(b"content-disposition"))[1]
        if disposition.get(b"name") != MASK_FIELD:
            return super()._start_part()
        if self.mask:
            raise InvalidOptionError("The form may have only one field 'mask'.")
        name = disposition.get(b"filename", b"").decode(errors="replace").lower()
        self.mask = self.path.with_name(
            "mask" + next((suffix for suffix in MASK_SUFFIXES if name.endswith(suffix)), "")
        )
        self._headers, self._part = [], self.mask.open("wb")
        self._part_count += 1
        return None
