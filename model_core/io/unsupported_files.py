"""Identify input files that may contain images but whose format is not supported as part of a study."""

from pathlib import PurePath
from typing import NamedTuple

from model_core.io.input_files import InputFile

ARCHIVE_RESOLUTION, VOLUME_RESOLUTION = "Unpack it, or send a zip", "The command takes NIfTI as --ct and --pet"


class UnsupportedFile(NamedTuple):
    description: str
    resolution: str

    @property
    def is_archive(self) -> bool:
        return self.resolution == ARCHIVE_RESOLUTION


FORMATS_BY_MAGIC = {
    b"7z\xbc\xaf\x27\x1c": UnsupportedFile("a 7-Zip archive", ARCHIVE_RESOLUTION),
    b"Rar!\x1a\x07": UnsupportedFile("a RAR archive", ARCHIVE_RESOLUTION),
}
FORMATS_BY_SUFFIX = {
    ".nii": UnsupportedFile("NIfTI", VOLUME_RESOLUTION),
    ".nrrd": UnsupportedFile("NRRD", VOLUME_RESOLUTION),
    ".mha": UnsupportedFile("MetaImage", VOLUME_RESOLUTION),
    **dict.fromkeys((".dcm", ".ima"), UnsupportedFile("DICOM by its name only", "Export it again")),
    **dict.fromkeys(
        (".7z", ".rar", ".zip", ".tar", ".tgz", ".iso", ".z", ".lz", ".lz4", ".lzma"),
        UnsupportedFile("an archive in an unsupported format", ARCHIVE_RESOLUTION),
    ),
}


def identify_unsupported_file(file: InputFile) -> UnsupportedFile | None:
    name = PurePath(file.name.lower().removesuffix(".gz") or ".")
    if name.name.startswith("._"):  # macOS AppleDouble metadata file
        return None
    by_magic = (unsupported for magic, unsupported in FORMATS_BY_MAGIC.items() if file.head_bytes.startswith(magic))
    return next(by_magic, FORMATS_BY_SUFFIX.get(name.suffix))


def describe_unsupported_file(files: dict[str, UnsupportedFile]) -> str:
    """Return error message text about the file most likely to contain a study (archives first), or "" if none."""
    for name, unsupported in sorted(files.items(), key=lambda entry: not entry[1].is_archive):
        return f" {name} is {unsupported.description}, which is not read as part of a study. {unsupported.resolution}."
    return ""
