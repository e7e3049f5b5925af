"""Open a DICOM study and select its usable CT and PET series in order of preference."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydicom import Dataset

from model_core.dicom.parsing.frames import get_value
from model_core.dicom.parsing.instances import (
    MODALITY_BY_SOP_CLASS,
    MODALITY_DISPLAY_NAMES,
    ParsedInstances,
    read_instances,
)
from model_core.dicom.parsing.unpacking import Unpacker
from model_core.dicom.segmentations.structures import DicomStructure, has_matching_name, list_structures
from model_core.dicom.series.acquisitions import group_frames
from model_core.dicom.series.image_series import Series
from model_core.dicom.series.ranking import (
    PetSeries,
    SeriesPair,
    is_attenuation_corrected,
    rank_ct,
    rank_pairs,
    rank_pet,
)
from model_core.dicom.series.stacking import stack_images
from model_core.dicom.suv.body_size import BodySize
from model_core.dicom.suv.conversion import compute_suv_scale
from model_core.errors import McifError
from model_core.errors.study import (
    InvalidMaskError,
    InvalidZipError,
    LossyImageError,
    NoCtError,
    NoDicomError,
    NoMrError,
    NoUsableSeriesError,
    PetNotCorrectedError,
    PetNotQuantitativeError,
    PetNotStaticError,
    SeriesNotFoundError,
    SeveralPatientsError,
    SeveralStudiesError,
)
from model_core.io.unsupported_files import UnsupportedFile, describe_unsupported_file
from model_core.options import AnatomicalModality, Options
from model_core.result import SkippedSeries

_UNSUITABLE_SERIES_ERRORS = (NoUsableSeriesError, PetNotQuantitativeError, PetNotCorrectedError)


@contextmanager
def open_study(
    paths: Iterable[Path], options: Options, anatomy: AnatomicalModality | None = "CT", scratch: Path | None = None
) -> Iterator[Study]:
    """Read a study's headers from files, directories and archives. Pixel data is readable only inside the context."""
    with tempfile.TemporaryDirectory(prefix="mcif-", dir=scratch) as scratch_directory:
        yield Study.from_instances(
            read_instances(Unpacker(Path(scratch_directory)).iter_files(paths)), options, anatomy
        )


@dataclass
class Study:
    uid: str
    series: list[Series]
    ignored_files: int
    options: Options
    anatomy: AnatomicalModality
    repeated_images: int = 0
    unsupported_files: dict[str, UnsupportedFile] = field(default_factory=dict)
    cts: list[Series] = field(default_factory=list)
    pets: list[PetSeries] = field(default_factory=list)
    unusable: dict[Series, McifError] = field(default_factory=dict)

    @classmethod
    def from_instances(
        cls, instances: ParsedInstances, options: Options, anatomy: AnatomicalModality | None = "CT"
    ) -> Study:
        """Build a study from parsed headers. If `anatomy` is None, use CT, or MR if there is MR but no CT."""
        if not instances.datasets:
            raise _make_no_dicom_error(instances)
        # Count studies by images only: segmentations and reports sometimes have another Study Instance UID.
        images = [
            instance
            for instance in instances.datasets
            if str(get_value(instance, "SOPClassUID")) in MODALITY_BY_SOP_CLASS
        ]
        images = images or instances.datasets
        if (count := _count_distinct_values(instances.datasets, "PatientID")) > 1:
            raise SeveralPatientsError(f"The files belong to {count} patients. Send one study at a time.")
        if (count := _count_distinct_values(images, "StudyInstanceUID")) > 1:
            raise SeveralStudiesError(f"The files belong to {count} studies. Send one study at a time.")
        all_series, repeated_count = stack_images(instances.datasets)
        modalities = {series.sop_modality for series in all_series}
        anatomy = anatomy or ("MR" if "MR" in modalities and "CT" not in modalities else "CT")
        study = cls(
            images[0].StudyInstanceUID,
            all_series,
            instances.ignored_files,
            options,
            anatomy,
            repeated_count,
            instances.unsupported_files,
        )
        return study.with_options(options)

    def with_options(self, options: Options) -> Study:
        """Return a copy whose series are classified, and whose SUV factors are computed, with `options`."""
        study = replace(self, options=options, cts=[], pets=[], unusable={})
        for series in study.series:
            try:
                study._add_series(series)
            except McifError as error:
                study.unusable[series] = error
        return study

    def describe_contents(self) -> str:
        """Return a sentence listing the study's modalities, for an error about a missing series."""
        names = {
            MODALITY_DISPLAY_NAMES[series.sop_modality] if series.sop_modality else series.first_frame.sop_class.name
            for series in self.series
        }
        return f"It has only {', '.join(sorted(names))}.{describe_unsupported_file(self.unsupported_files)}"

    def _add_series(self, series: Series) -> None:
        if series.skip_reason:
            raise NoUsableSeriesError(series.skip_reason)
        if series.sop_modality not in (("CT", "PT") if self.anatomy == "CT" else ("MR",)):
            raise NoUsableSeriesError(
                f"It is {MODALITY_DISPLAY_NAMES[str(series.sop_modality)]}, which the model does not take."
            )
        if series.sop_modality == self.anatomy:
            if series.sop_modality == "CT":
                _check_ct(series)
            self.cts.append(series)
        else:
            _check_pet(series)
            self.pets.append(PetSeries(series, compute_suv_scale(series.frames, BodySize.from_options(self.options))))

    def select_cts(self) -> list[Series]:
        """Return the usable series of the `anatomy` modality, best first. Empty only if the study has none."""
        requested = self._find_requested_series(self.anatomy, self.options.ct_series_uid)
        return sorted((ct for ct in self.cts if ct in requested), key=rank_ct)

    def select_pets(self) -> list[PetSeries]:
        """Return the usable PET series, best first. Empty only if the study has no PET or PET is disabled."""
        requested = (
            self._find_requested_series("PT", self.options.pet_series_uid)
            if self.options.use_pet and self.anatomy == "CT"
            else []
        )
        return sorted((pet for pet in self.pets if pet.series in requested), key=rank_pet)

    def _find_requested_series(self, modality: str, uid: str | None) -> list[Series]:
        name = MODALITY_DISPLAY_NAMES[modality]
        present = [
            series
            for series in self.series
            if series.sop_modality == modality and (uid is None or uid in series.get_series_uids())
        ]
        if uid and not present:
            raise SeriesNotFoundError(f"The study has no {name} series {uid}. mcif inspect lists its series.")
        if not present and any(file.is_archive for file in self.unsupported_files.values()):
            raise InvalidZipError(
                f"The study has no {name} that can be read.{describe_unsupported_file(self.unsupported_files)}"
            )
        if present and all(series in self.unusable for series in present):
            # Prefer the error of a series of a suitable type, which is the most informative.
            closest = min(present, key=lambda series: isinstance(self.unusable[series], _UNSUITABLE_SERIES_ERRORS))
            error = self.unusable[closest]
            if isinstance(error, NoUsableSeriesError):
                resolution = "Send its axial slices" + (", or set use_pet=false." if modality == "PT" else ".")
                raise NoUsableSeriesError(f"The {name} cannot be used. {error.detail} {resolution}")
            raise error
        return present

    def select_pairs(self) -> list[SeriesPair]:
        """Return the CT and PET pairs, ranked by their headers. Lung coverage is checked later, from the pixels."""
        cts, pets = self.select_cts(), self.select_pets()
        if not cts:
            has_other = any(series.sop_modality in ("CT", "MR") for series in self.series)
            resolution = "Choose a model for those images" if has_other else f"Send the study with its {self.anatomy}"
            raise (NoCtError if self.anatomy == "CT" else NoMrError)(
                f"The study has no {self.anatomy} series, and one is needed. {self.describe_contents()} {resolution}.",
            )
        return rank_pairs(cts, pets) if pets else [SeriesPair(ct, None) for ct in cts]

    def select_labelled_pair(
        self, objects: list[Dataset], patterns: Sequence[str] = ()
    ) -> tuple[SeriesPair, list[DicomStructure]]:
        """Return the best pair on whose CT a structure of `objects` was drawn, and all the structures drawn on it.

        If any structure matches `patterns`, only those that do select the pair.
        """
        structures = list_structures(objects)
        selected = [structure for structure in structures if has_matching_name(structure.name, patterns)] or structures
        for pair in self.select_pairs():
            if not selected or any(structure.is_drawn_on(pair.ct, self.series) for structure in selected):
                return pair, [structure for structure in structures if structure.is_drawn_on(pair.ct, self.series)]
        raise InvalidMaskError(
            f"The segmentations do not apply to this study's {self.anatomy}: they reference another series, or have "
            "another Frame of Reference UID (0020,0052) or Patient ID. Send the images that they were drawn on."
        )

    def list_skipped_series(self, used: list[Series]) -> list[SkippedSeries]:
        """Return a SkippedSeries entry for each series, or part of one, that is not in `used`."""
        used_uids = {uid for series in used for uid in series.get_series_uids()}
        return [
            SkippedSeries(
                series_instance_uid=frames[0].series_uid,
                modality=series.modality,
                description=series.description,
                reason=self.describe_skip_reason(series, used),
                images=len(frames),
                sop_instance_uids=[frame.instance_uid for frame in frames if frame.series_uid in used_uids],
            )
            for series in self.series
            if series not in used
            for frames in group_frames(series.frames, lambda frame: frame.series_uid)
        ]

    def describe_skip_reason(self, series: Series, used: list[Series]) -> str:
        prefix = (
            f"Part of the series ({len(series.frames)} images): "
            if any(series.uid in other.get_series_uids() for other in used)
            else ""
        )
        requested_uid = (
            self.options.ct_series_uid if series.sop_modality == self.anatomy else self.options.pet_series_uid
        )
        if series.sop_modality == "PT" and not self.options.use_pet:
            return "use_pet is false."
        if series in self.unusable:
            detail = self.unusable[series].detail
            # If another series was used, keep the cause (the first sentence) and drop the resolution.
            return prefix + (detail.partition(". ")[0].rstrip(".") + "." if used else detail)
        if requested_uid and requested_uid not in series.get_series_uids():
            return "The caller chose another series."
        return f"{prefix}It is usable, but another ranked higher." if used else "It is usable by itself."


def _count_distinct_values(instances: list[Dataset], keyword: str) -> int:
    return len({str(value).strip() for instance in instances if (value := get_value(instance, keyword))})


def _make_no_dicom_error(instances: ParsedInstances) -> McifError:
    if not instances.ignored_files:
        return NoDicomError("There is no file to read: the directory or the archive is empty.")
    return NoDicomError(
        f"None of the {instances.ignored_files} files is a DICOM instance."
        f"{describe_unsupported_file(instances.unsupported_files)}"
    )


def _check_ct(series: Series) -> None:
    unit = series.first_frame.get_text("RescaleType")
    if unit.upper() not in ("", "HU", "US", "HU_MOD", "UNSPECIFIED", "NORMALIZED") and "HOUNS" not in unit.upper():
        raise NoUsableSeriesError(f"Its values are {unit}, not HU.")
    if (series.first_frame.get_number("BitsStored") or 16) <= 8:
        raise LossyImageError("The CT has only 8 bits per pixel, too few to represent HU. Send the original images.")


def _check_pet(series: Series) -> None:
    if is_attenuation_corrected(series) is False:
        raise PetNotCorrectedError(
            "The PET's Corrected Image (0028,0051) lacks ATTN. Send the corrected PET, or set use_pet=false.",
        )
    if series.is_lossy:
        raise LossyImageError(
            "The PET has been through lossy compression, which changes SUVs. Send the original, or set use_pet=false.",
        )
    if isinstance(series.read_error, PetNotStaticError):
        raise series.read_error
