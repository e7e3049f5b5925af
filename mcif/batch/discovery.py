"""Discover the studies under a directory by grouping DICOM files by StudyInstanceUID, and NIfTI files by case."""

import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from mcif.batch.nifti_cases import NIFTI_SUFFIX_PATTERN, NiftiFinder
from mcif.batch.studies import DiscoveredStudy, StudyIdentity
from model_core.dicom.parsing.frames import get_value
from model_core.dicom.parsing.headers import HeaderParser, is_possibly_dicom
from model_core.dicom.parsing.instances import MANUFACTURER, read_header
from model_core.dicom.parsing.unpacking import Unpacker
from model_core.errors import McifError
from model_core.errors.files import FileError, PathNotFoundError
from model_core.errors.study import InvalidZipError, NoDicomError
from model_core.io.input_files import InputFile
from model_core.progress import ProgressCallback

ARCHIVE_NAME_PATTERN = re.compile(r"\.(zip|7z|rar|tar(\.(gz|bz2|xz|zst))?|t(gz|bz2?|xz|zst))$", re.IGNORECASE)
APPLE_DOUBLE_PREFIX = "._"  # macOS metadata files, which have the same suffix as the file that they describe


type FileClassification = StudyIdentity | McifError | None  # the file's study, its read error, or None to ignore it


class StudyFinder:
    """Collects `studies` and `unreadable` paths. An archive with several studies is extracted to scratch space."""

    def __init__(self, scratch_directory: Path) -> None:
        self.studies: dict[StudyIdentity, DiscoveredStudy] = {}
        # Directories and archives that may contain a study, but in which none could be identified.
        self.unreadable: dict[Path, McifError] = {}
        self._scratch_directory, self._parser = scratch_directory, HeaderParser()
        self._extracted_count = 0
        self._spill_directory = scratch_directory / "unpacked"  # for archive members that do not fit in memory
        self._spill_directory.mkdir()

    def search(self, root: Path, excluded_directory: Path, progress: ProgressCallback) -> None:
        if not root.exists():
            raise PathNotFoundError(f"{root} does not exist.")
        directories = (
            list(self._walk_directories(root, excluded_directory)) if root.is_dir() else [(root.parent, [root.name])]
        )
        file_count, scanned_count = sum(len(names) for _, names in directories), 0
        for directory, names in directories:
            loose_files: dict[Path, FileClassification] = {}
            for name in names:
                progress(f"Scanning: {len(self.studies)} studies found", scanned_count / file_count)
                loose_files |= self._scan_file(directory / name)
                scanned_count += 1
            classifications = _resolve_unreadable_files(list(loose_files.values()))
            for path, classification in zip(loose_files, classifications, strict=True):
                origin = path if isinstance(classification, StudyIdentity) else directory
                self._record_file(classification, path, origin)
        self._search_nifti(root, directories)

    def _search_nifti(self, root: Path, directories: list[tuple[Path, list[str]]]) -> None:
        """Record the NIfTI cases, except those in or above a DICOM study's directory, which are derived from it."""
        sources = (study.source for study in self.studies.values())
        dicom_directories = {directory for source in sources for directory in (source, *source.parents)}
        finder = NiftiFinder(root if root.is_dir() else root.parent)
        for directory, names in directories:
            if directory not in dicom_directories:
                finder.search(directory, names)
        self.unreadable |= finder.invalid | ({} if self.studies else finder.unrecognized)
        self.studies |= {study.identity: study for study in finder.studies}

    def _walk_directories(self, root: Path, excluded_directory: Path) -> Iterator[tuple[Path, list[str]]]:
        """Yield each directory once, with its file names. Symlinks are followed, since cohorts often use them."""
        visited = {excluded_directory.resolve(), root.resolve()}
        for directory, subdirectories, names in root.walk(
            follow_symlinks=True, on_error=self._record_unreadable_directory
        ):
            names_by_target = {(directory / name).resolve(): name for name in sorted(subdirectories)}
            subdirectories[:] = [name for target, name in names_by_target.items() if target not in visited]
            visited.update(names_by_target)
            yield directory, sorted(name for name in names if not name.startswith(APPLE_DOUBLE_PREFIX))

    def _record_unreadable_directory(self, error: OSError) -> None:
        self.unreadable[Path(error.filename)] = FileError(str(error))

    def _scan_file(self, path: Path) -> dict[Path, FileClassification]:
        """Record the studies in an archive and return {}. For a single file, return {path: its classification}."""
        if NIFTI_SUFFIX_PATTERN.search(path.name) or (path.exists() and not path.is_file()):
            return {}
        try:
            members = list(Unpacker(self._spill_directory).iter_files([path]))
            classifications = [self._classify_file(member) for member in members]
            is_unrecognized = [member.content for member in members] == [path] and not classifications[0]
            if is_unrecognized and ARCHIVE_NAME_PATTERN.search(path.name):
                raise InvalidZipError(f"{path.name} cannot be opened as a zip or a tar. Extract it, or recreate it.")
            if len(members) == 1:
                return {path: classifications[0]}
            self._record_archive(path, members, classifications)
        except McifError as error:
            self._record_file(error, path, path)
        except OSError as error:
            self._record_file(FileError(str(error)), path, path)
        finally:
            for spill_file in self._spill_directory.iterdir():
                spill_file.unlink()
        return {}

    def _record_archive(
        self, archive: Path, members: list[InputFile], classifications: list[FileClassification]
    ) -> None:
        studies = {classification for classification in classifications if isinstance(classification, StudyIdentity)}
        if len(studies) > 1:
            self._split_archive(archive, members, classifications)
        else:
            self._record_file(next(iter(studies), None) or next(filter(None, classifications), None), archive, archive)

    def _classify_file(self, file: InputFile) -> FileClassification:
        if not is_possibly_dicom(file.head_bytes):
            name = PurePosixPath(file.name).name
            is_misnamed = name.lower().endswith(".dcm") and not name.startswith(APPLE_DOUBLE_PREFIX)
            return NoDicomError(f"{name} is empty, or is not DICOM. Export the study again.") if is_misnamed else None
        try:
            header = read_header(file, self._parser)
        except McifError as error:
            return error
        if header is None or get_value(header, "Manufacturer") == MANUFACTURER:  # MCIF's own output
            return None
        return StudyIdentity.from_header(header)

    def _split_archive(
        self, archive: Path, members: list[InputFile], classifications: list[FileClassification]
    ) -> None:
        indices_by_directory = defaultdict(list)
        for index, member in enumerate(members):
            indices_by_directory[PurePosixPath(member.name).parent].append(index)
        for indices in indices_by_directory.values():
            reclassified = _resolve_unreadable_files([classifications[index] for index in indices])
            for index, classification in zip(indices, reclassified, strict=True):
                file = self._extract_member(members[index]) if isinstance(classification, StudyIdentity) else archive
                self._record_file(classification, file, archive)

    def _extract_member(self, member: InputFile) -> Path:
        self._extracted_count += 1
        safe_name = re.sub(r"[^\w.]", "-", member.name, flags=re.ASCII)[-100:]
        target = self._scratch_directory / f"{self._extracted_count}-{safe_name}"
        with member.open() as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy)
        return target

    def _record_file(self, classification: FileClassification, file: Path, origin: Path) -> None:
        if isinstance(classification, StudyIdentity):
            self.studies.setdefault(classification, DiscoveredStudy(classification, origin)).add_file(file, origin)
        elif classification:
            # Store a copy without the traceback, which would keep the archive's bytes in memory.
            self.unreadable.setdefault(origin, type(classification)(classification.detail))


def _resolve_unreadable_files(classifications: list[FileClassification]) -> list[FileClassification]:
    """Reclassify the unreadable files of one directory by the studies in that directory.

    If there is exactly one study, corrupt files are assigned to it, so that it fails instead of silently losing slices.
    Non-DICOM files named *.dcm are ignored if there is any study.
    """
    studies = {item for item in classifications if isinstance(item, StudyIdentity)}
    classifications = [None if studies and isinstance(item, NoDicomError) else item for item in classifications]
    if len(studies) != 1:
        return classifications
    return [next(iter(studies)) if isinstance(item, McifError) else item for item in classifications]
