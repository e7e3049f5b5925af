"""A model bundle: an ONNX graph, weights for fine-tuning, and the manifest that describes them."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from model_core.errors.commands import ModelCorruptError, ModelTooNewError, UnknownModelError
from model_core.inference.postprocessing.linking import Thresholds
from model_core.inference.preprocessing import Preprocessing
from model_core.inference.refinement.settings import RefinerSettings
from model_core.options import AnatomicalModality, Region
from model_core.result import Precision

FORMAT_VERSION = 3
MANIFEST_FILE, WEIGHTS_FILE = "manifest.json", "weights.safetensors"
# The float32 graph is mandatory. The float32 and float16 graphs load their large tensors from WEIGHTS_FILE.
GRAPH_FILES: dict[Precision, str] = {
    "float32": "model.onnx",
    "float16": "model.float16.onnx",
    "int8": "model.int8.onnx",
}
FLOAT32_GRAPH_FILE = GRAPH_FILES["float32"]
REFINER_GRAPH_FILE, REFINER_WEIGHTS_FILE = "refiner.onnx", "refiner.safetensors"
BUNDLED_MODEL_DIRECTORY = Path(__file__).parents[1] / "weights" / "mcif-compact"


class TrainingRecord(BaseModel):
    datasets: list[str]
    fold: int | None
    extra_folds: dict[str, list[int]] = Field({}, description="By dataset: the folds held out besides `fold`.")
    patients: int
    steps: int
    samples: int
    seed: int
    started_from: str
    real_pet: bool = Field(description="False if every PET in the training data was simulated.")
    shares: list[float] = Field([], description="Each dataset's sampling weight. Empty if they were weighted by size.")
    previous: TrainingRecord | None = Field(None, description="The run that provided the initial weights.")

    def has_trained_on(self, dataset: str, fold: int | None) -> bool:
        """Return whether this run trained on `fold` of a dataset of that name, or on any of it if `fold` is None."""
        is_held_out = fold is not None and fold in (self.fold, *self.extra_folds.get(dataset, ()))
        return dataset in self.datasets and not is_held_out

    def list_lineage(self) -> list[TrainingRecord]:
        """Return this run and all its predecessors, latest first."""
        return [self, *(self.previous.list_lineage() if self.previous else [])]


class RefinerRecord(BaseModel):
    """A bundle's second stage."""

    classes: tuple[str, ...] = Field(description="The classes that it refines. Others keep the detector's output.")
    settings: RefinerSettings = RefinerSettings()
    training: TrainingRecord


class Validation(BaseModel):
    """A bundle's metrics on the held-out cases of one dataset."""

    dataset: str
    folds: list[int] | None = Field(description="Null if every case was scored.")
    studies: int
    lesions: int
    metrics: dict[str, float]


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    name: str
    version: str
    preset: str
    architecture: dict[str, Any]
    classes: tuple[str, ...]
    modalities: tuple[str, ...] = ("CT", "PT")
    tracers: tuple[str, ...] = ("FDG",)
    region: Region
    preprocessing: Preprocessing
    thresholds: Thresholds = Thresholds()
    training: TrainingRecord
    refiner: RefinerRecord | None = None
    metrics: dict[str, float] = Field({}, description="The metrics of the first entry of `validation`.")
    validation: list[Validation] = []
    checksums: dict[str, str]

    @property
    def anatomy(self) -> AnatomicalModality:
        return "MR" if "MR" in self.modalities else "CT"

    @property
    def training_records(self) -> list[TrainingRecord]:
        """The runs that trained the detector and then those that trained the refiner, each latest first."""
        return self.training.list_lineage() + (self.refiner.training.list_lineage() if self.refiner else [])

    @property
    def precisions(self) -> list[Precision]:
        """The precisions for which the bundle has a graph."""
        return [precision for precision, graph in GRAPH_FILES.items() if graph in self.checksums]


@dataclass(frozen=True)
class Bundle:
    directory: Path
    manifest: Manifest

    @classmethod
    def open(cls, directory: Path) -> Self:
        """Read the manifest, and verify its format version and the checksums of the graphs and weights."""
        try:
            fields = json.loads((directory / MANIFEST_FILE).read_bytes())
            if fields["format_version"] > FORMAT_VERSION:
                raise ModelTooNewError(
                    f"The bundle {directory.name} has format version {fields['format_version']}, but this release "
                    f"supports versions up to {FORMAT_VERSION}. Upgrade MCIF.",
                )
            manifest = Manifest.model_validate(fields)
            graph_files = {FLOAT32_GRAPH_FILE, *(GRAPH_FILES[precision] for precision in manifest.precisions)}
            refiner_files = {REFINER_GRAPH_FILE, REFINER_WEIGHTS_FILE} if manifest.refiner else set()
            for name, digest in compute_checksums(directory, graph_files | refiner_files).items():
                if manifest.checksums.get(name) != digest:
                    raise ValueError(f"{name} does not match its checksum")
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = f"{Path(error.filename).name} cannot be read" if isinstance(error, OSError) else error
            raise ModelCorruptError(
                f"The bundle {directory.name} is corrupt: {cause}. Export or copy it again."
            ) from error
        return cls(directory, manifest)


def compute_checksums(directory: Path, file_names: Iterable[str]) -> dict[str, str]:
    """Return the SHA-256 of each of `file_names`, and of WEIGHTS_FILE."""
    return {
        name: hashlib.sha256((directory / name).read_bytes()).hexdigest()
        for name in sorted({*file_names, WEIGHTS_FILE})
    }


@dataclass(frozen=True)
class ModelCatalog:
    """The bundled model and the bundles in `models_dir`, each identified by its directory name."""

    models_dir: Path
    default: str | None = None

    def list_directories(self) -> dict[str, Path]:
        site_directories = sorted(path.parent for path in self.models_dir.glob(f"[!.]*/{MANIFEST_FILE}"))
        # A bundle in models_dir cannot shadow the bundled model.
        return {BUNDLED_MODEL_DIRECTORY.name: BUNDLED_MODEL_DIRECTORY} | {
            directory.name: directory
            for directory in site_directories
            if directory.name != BUNDLED_MODEL_DIRECTORY.name
        }

    def find_directory(self, name: str | None) -> Path:
        directories, name = self.list_directories(), name or self.default or BUNDLED_MODEL_DIRECTORY.name
        if name not in directories:
            raise UnknownModelError(f"There is no model {name!r}. Choose from {', '.join(directories)}.")
        return directories[name]


def record_validation(directory: Path, validation: Validation) -> None:
    """Add `validation` to the bundle's manifest, in place of an earlier one on a dataset of the same name."""
    manifest = Bundle.open(directory).manifest
    entries = list({entry.dataset: entry for entry in (*manifest.validation, validation)}.values())
    write_manifest(directory, manifest.model_copy(update={"metrics": entries[0].metrics, "validation": entries}))


def write_manifest(directory: Path, manifest: Manifest) -> None:
    current = manifest.model_copy(update={"format_version": FORMAT_VERSION})
    (directory / MANIFEST_FILE).write_text(current.model_dump_json(indent=2) + "\n", encoding="utf-8")
