"""A training run's configuration, progress and checkpoint, as stored in its directory."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors
import safetensors.torch
from pydantic import BaseModel
from torch import Tensor, from_numpy, nn
from torch.optim import Optimizer

from model_core.errors.training import InvalidRunError
from model_core.imaging.geometry import Array
from model_core.inference.bundle import Manifest, RefinerRecord, TrainingRecord
from model_core.inference.postprocessing.linking import Thresholds
from model_core.options import AnatomicalModality
from model_core.system.files import write_atomically
from model_core.training.datasets.cases import DatasetOptions
from model_core.training.presets import Preset

CHECKPOINT_FILE, CALIBRATION_FILE = "checkpoint.safetensors", "calibration.safetensors"
HARD_NEGATIVES_KEY = "mistakes"  # tensor name in stored checkpoints


class RunConfig(BaseModel):
    """The options of `mcif train`. Resuming requires an equivalent configuration. Field names are stored."""

    preset: Preset
    datasets: list[Path]
    reading: DatasetOptions = DatasetOptions()
    fold: int | None  # None trains on every patient
    steps: int | None = None
    minutes: float | None = None
    seed: int = 0
    init: Path | None = None
    pretrained: bool = True
    shares: list[float] = []  # sampling fraction per dataset; empty samples in proportion to size
    learning_rate: float | None = None  # None uses the recipe's value
    batch_size: int | None = None  # None uses the recipe's value
    extra_folds: dict[str, list[int]] = {}  # by dataset name: the folds that are held out besides `fold`
    refiner_steps: int = 0

    def to_training_record(self, **results: Any) -> TrainingRecord:
        """Combine the options with `results`, the other fields of TrainingRecord."""
        names = [directory.name for directory in self.datasets]
        return TrainingRecord(
            datasets=names, shares=self.shares, fold=self.fold, extra_folds=self.extra_folds, seed=self.seed, **results
        )

    def is_equivalent_to(self, other: Self) -> bool:
        """Compare all options but the recipe, which a later release may change, to decide if a run can resume."""
        own_options, other_options = (
            (config.preset.name, config.preset.modules, config.model_dump(exclude={"preset"}))
            for config in (self, other)
        )
        return own_options == other_options


class TrainingRun(BaseModel):
    """A run's configuration, dataset summary and progress. This is the schema of run.json."""

    plan: RunConfig
    classes: tuple[str, ...]
    patients: int
    has_real_pet: bool
    has_lungs: bool  # whether most of the sampled training cases have a lesion in the lungs
    anatomy: AnatomicalModality = "CT"
    steps: int = 0
    samples: int = 0
    seconds: float = 0.0
    previous: TrainingRecord | None = None
    thresholds: Thresholds | None = None  # inherited from the initial model
    refiner: RefinerRecord | None = None  # inherited or trained; its weights are a file in the run directory
    has_trained_refiner: bool = False

    def to_training_record(self) -> TrainingRecord:
        """Summarize the detector's training for a bundle's manifest."""
        config = self.plan
        if self.previous and not self.steps:
            return self.previous
        return config.to_training_record(
            patients=self.patients,
            steps=self.steps,
            samples=self.samples,
            started_from=config.init.name if config.init else "ImageNet" if config.pretrained else "random weights",
            real_pet=self.has_real_pet,
            previous=self.previous,
        )

    def to_manifest(self, thresholds: Thresholds, version: str, checksums: dict[str, str]) -> Manifest:
        preset = self.plan.preset
        return Manifest(
            name=preset.name,
            version=version,
            preset=preset.name,
            architecture=preset.network.model_dump(),
            classes=self.classes,
            modalities=("CT", "PT") if self.anatomy == "CT" else ("MR",),
            region="lungs" if self.has_lungs else "all",
            preprocessing=preset.preprocessing,
            thresholds=thresholds,
            training=self.to_training_record(),
            refiner=self.refiner,
            checksums=checksums,
        )


@dataclass(frozen=True)
class Checkpoint:
    run: TrainingRun
    tensors: dict[str, Tensor]

    @classmethod
    def from_state(
        cls, run: TrainingRun, network: nn.Module, averaged: nn.Module, optimizer: Optimizer, hard_negatives: Array
    ) -> Self:
        sections = {"network": network.state_dict(), "averaged": averaged.state_dict()}
        sections |= {f"optimizer{index}": state for index, state in optimizer.state_dict()["state"].items()}
        tensors = {f"{section}/{name}": tensor for section, state in sections.items() for name, tensor in state.items()}
        return cls(run, tensors | {HARD_NEGATIVES_KEY: from_numpy(hard_negatives)})

    @classmethod
    def load(cls, directory: Path) -> Self:
        try:
            with safetensors.safe_open(directory / CHECKPOINT_FILE, "pt") as file:
                return cls(
                    TrainingRun.model_validate_json(file.metadata()["run"]),
                    safetensors.torch.load_file(directory / CHECKPOINT_FILE),
                )
        except (OSError, safetensors.SafetensorError) as error:
            raise InvalidRunError(f"{directory} has no readable checkpoint from mcif train: {error}") from error

    def save(self, directory: Path) -> None:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.tensors.items()}
        write_atomically(
            directory / CHECKPOINT_FILE, safetensors.torch.save(tensors, {"run": self.run.model_dump_json()})
        )
        write_atomically(directory / "run.json", json.dumps(self.run.model_dump(mode="json"), indent=2).encode())

    @property
    def hard_negatives(self) -> Array:
        """The (n, 4) case, slice, row and column of each hard negative. Empty in first-release checkpoints."""
        return self.tensors[HARD_NEGATIVES_KEY].numpy() if HARD_NEGATIVES_KEY in self.tensors else np.zeros((0, 4), int)

    def get_state_dict(self, section: str) -> dict[str, Tensor]:
        """Return the tensors of `section`: "network", "averaged" or "optimizer<parameter index>"."""
        prefix = f"{section}/"
        return {name.removeprefix(prefix): tensor for name, tensor in self.tensors.items() if name.startswith(prefix)}

    def restore(self, network: nn.Module, averaged: nn.Module, optimizer: Optimizer) -> None:
        network.load_state_dict(self.get_state_dict("network"))
        averaged.load_state_dict(self.get_state_dict("averaged"))
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for index, parameter in enumerate(parameters):
            for name, tensor in self.get_state_dict(f"optimizer{index}").items():
                # A fused optimizer requires its state to have the parameter's memory layout.
                state_tensor = parameter.detach().clone() if tensor.ndim else tensor.to(parameter.device)
                optimizer.state[parameter][name] = state_tensor.copy_(tensor)


def save_calibration(directory: Path, images: Tensor) -> None:
    """Save the training `images` that calibrate int8 quantization during export."""
    write_atomically(directory / CALIBRATION_FILE, safetensors.torch.save({"images": images.half()}))


def load_calibration(directory: Path) -> Array:
    return safetensors.torch.load((directory / CALIBRATION_FILE).read_bytes())["images"].float().numpy()
