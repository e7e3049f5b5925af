"""Discover NIfTI cases, in nnU-Net's layout or by the modality in each file's name."""

import codecs
import re
from collections import defaultdict
from pathlib import Path

from pydantic import ValidationError

from mcif.batch.studies import DiscoveredStudy, StudyFiles, StudyIdentity
from model_core.errors import McifError
from model_core.errors.files import FileError
from model_core.errors.study import InvalidNiftiError, NoCtError
from model_core.errors.training import InvalidDatasetError
from model_core.errors.validation import format_validation_errors
from model_core.io.nnunet import CT_NAMES, DESCRIPTION_FILE, PET_NAMES, ChannelDescription

NIFTI_SUFFIX_PATTERN = re.compile(r"\.nii(\.gz)?$", re.IGNORECASE)
CHANNEL_PATTERN = re.compile(r"(.+)_(000\d)")
MODALITY_WORDS = "|".join((*CT_NAMES, *PET_NAMES))
# The last run of modality words, as in "ct", "case1__PT", "pet_suv" or "ct_001".
MODALITY_PATTERN = re.compile(rf"(?:(?<![^\W_])({MODALITY_WORDS})(?![^\W_])[\W_]*)+", re.IGNORECASE)
MASK_PATTERN = re.compile(r"(?<![a-z])(d?seg(mentation)?|mask|label|lesion|gtv[a-z]?|roi)s?(tr|ts)?(?![a-z])", re.I)

type CaseFiles = dict[str, list[Path]]  # by modality word, such as "CT" or "SUV"


class NiftiFinder:
    """Collects `studies`, the `invalid` cases, and the directories whose files have `unrecognized` names."""

    def __init__(self, root: Path) -> None:
        self.studies: list[DiscoveredStudy] = []
        self.invalid: dict[Path, McifError] = {}
        self.unrecognized: dict[Path, McifError] = {}
        self._root = root

    def search(self, directory: Path, names: list[str]) -> None:
        stems = {
            directory / name: NIFTI_SUFFIX_PATTERN.sub("", name) for name in names if NIFTI_SUFFIX_PATTERN.search(name)
        }
        directory_name = directory.absolute().name
        if not stems or MASK_PATTERN.fullmatch(directory_name):
            return
        try:
            if directory_name in ("imagesTr", "imagesTs") or all(map(CHANNEL_PATTERN.fullmatch, stems.values())):
                self._add_cases(directory, "", _group_by_channel(stems, directory))
            else:
                self._add_named_cases(directory, stems)
        except McifError as error:
            self.invalid[directory] = error
        except OSError as error:
            self.invalid[directory] = FileError(str(error))

    def _add_named_cases(self, directory: Path, stems: dict[Path, str]) -> None:
        cases: dict[str, CaseFiles] = defaultdict(lambda: defaultdict(list))
        stems = {path: stem for path, stem in stems.items() if not MASK_PATTERN.search(stem)}
        for path, stem in stems.items():
            if matches := list(MODALITY_PATTERN.finditer(stem)):
                name = (stem[: matches[-1].start()] + stem[matches[-1].end() :]).strip("-_. ")
                cases["" if name == directory.name else name][matches[-1][1].upper()].append(path)
        if stems and not cases:
            self.unrecognized[directory] = InvalidNiftiError(
                f"The name {min(stems).name} states no modality. Name each case's files ct.nii.gz and suv.nii.gz, "
                "or use nnU-Net's layout."
            )
        self._add_cases(directory, "/".join(directory.relative_to(self._root).parts), cases)

    def _add_cases(self, directory: Path, prefix: str, cases: dict[str, CaseFiles]) -> None:
        for name, files in cases.items():
            cts, pets = (next((files[word] for word in words if word in files), []) for words in (CT_NAMES, PET_NAMES))
            if not cts:
                self.invalid[pets[0]] = NoCtError(f"{pets[0].name} has no CT with a matching name beside it.")
            elif len(cts) > 1 or len(pets) > 1:
                names = ", ".join(path.name for path in (*cts, *pets))
                self.invalid[cts[0]] = InvalidNiftiError(f"A case has two CTs or two PETs: {names}. Keep one of each.")
            else:
                identity = StudyIdentity(
                    None,
                    "/".join(filter(None, (prefix, name))) or directory.resolve().name,
                    None,
                    case_path=(directory.relative_to(self._root) / name).as_posix(),
                )
                study = DiscoveredStudy(
                    identity, cts[0], StudyFiles(ct=str(cts[0]), pet=str(pets[0]) if pets else None)
                )
                for path in (*cts, *pets):
                    study.add_origin(path)
                self.studies.append(study)


def _group_by_channel(stems: dict[Path, str], directory: Path) -> dict[str, CaseFiles]:
    """Group the files CASE_0000 and so on by case. A file without a channel suffix is a Decathlon case."""
    description_path = directory.absolute().parent / DESCRIPTION_FILE
    ct_channel, pet_channel = _read_channels(description_path) if description_path.exists() else (0, None)
    cases: dict[str, CaseFiles] = defaultdict(lambda: defaultdict(list))
    for path, stem in stems.items():
        match = CHANNEL_PATTERN.fullmatch(stem)
        name, channel = (match[1], int(match[2])) if match else (stem, ct_channel)
        if channel and not description_path.exists():
            raise InvalidDatasetError(f"{description_path} is missing, so the modality of {path.name} is unknown.")
        if word := {ct_channel: "CT", pet_channel: "SUV"}.get(channel):
            cases[name][word].append(path)
    return cases


def _read_channels(path: Path) -> tuple[int, int | None]:
    """Return the indices of the CT channel and the PET channel that the dataset.json at `path` declares."""
    try:
        description = ChannelDescription.model_validate_json(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        raise InvalidDatasetError(f"{path.name}: {format_validation_errors(error.errors()[:3])}") from error
    return description.select_channels()[1:]
