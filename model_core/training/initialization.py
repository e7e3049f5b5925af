"""Weight initialization of a new run: from ImageNet, at random, from a bundle or from an earlier run."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import safetensors.torch
from torch import Tensor

from model_core.errors.training import PretrainedUnavailableError
from model_core.inference.bundle import REFINER_WEIGHTS_FILE, WEIGHTS_FILE, Bundle, RefinerRecord, TrainingRecord
from model_core.inference.postprocessing.linking import Thresholds
from model_core.networks.detector import Detector
from model_core.training.classes import match_parent_classes, remap_class_weights
from model_core.training.presets import Preset, find_preset, read_bundle_preset
from model_core.training.runs import CHECKPOINT_FILE, Checkpoint, TrainingRun


@dataclass(frozen=True)
class InitialCheckpoint:
    """A bundle or run to fine-tune. `preset` has its stored architecture and the current recipe of that preset name."""

    preset: Preset
    weights: dict[str, Tensor]
    training: TrainingRecord
    classes: tuple[str, ...]
    thresholds: Thresholds | None
    refiner: RefinerRecord | None

    @classmethod
    def open(cls, directory: Path) -> Self:
        if not (directory / CHECKPOINT_FILE).exists():
            manifest, preset = Bundle.open(directory).manifest, read_bundle_preset(directory)
            weights = safetensors.torch.load_file(directory / WEIGHTS_FILE)
            return cls(preset, weights, manifest.training, manifest.classes, manifest.thresholds, manifest.refiner)
        checkpoint = Checkpoint.load(directory)
        run, weights = checkpoint.run, checkpoint.get_state_dict("averaged")
        preset = run.plan.preset.model_copy(update={"recipe": find_preset(run.plan.preset.name).recipe})
        return cls(preset, weights, run.to_training_record(), run.classes, run.thresholds, run.refiner)


def build_initial_network(run: TrainingRun, parent: InitialCheckpoint | None) -> Detector:
    config = run.plan
    try:
        network = config.preset.build_network(len(run.classes), pretrained=config.pretrained and not config.init)
    except OSError as error:
        raise PretrainedUnavailableError(
            f"The ImageNet weights for {config.preset.name} could not be downloaded from huggingface.co. "
            "Start from a bundle with --init, or from random weights with --no-pretrained.",
        ) from error
    if parent:
        network_state, parent_labels = network.state_dict(), match_parent_classes(run.classes, parent.classes)
        weights = remap_class_weights(parent.weights, len(parent.classes), parent_labels)
        # A module that --without disables can change the shape of the next layer, which keeps its random weights.
        compatible_weights = {
            name: tensor
            for name, tensor in weights.items()
            if name in network_state and tensor.shape == network_state[name].shape
        }
        network.load_state_dict(compatible_weights, strict=False)
    return network


def inherit_from_parent(run: TrainingRun, parent: InitialCheckpoint, run_directory: Path) -> None:
    """Give `run` the parent's lineage, thresholds and refiner. Steps that assume lungs on CT need such a run."""
    assert run.plan.init
    run.previous, run.thresholds = parent.training, parent.thresholds
    if run.thresholds and not run.has_lungs:
        run.thresholds = run.thresholds.model_copy(update={"trimmed_mm": 0.0})
    if parent.refiner and run.has_lungs:
        refined_classes = tuple(
            name
            for name, label in zip(run.classes, match_parent_classes(run.classes, parent.classes), strict=True)
            if label and parent.classes[label - 1] in parent.refiner.classes
        )
        run.refiner = parent.refiner.model_copy(update={"classes": refined_classes})
        shutil.copyfile(run.plan.init / REFINER_WEIGHTS_FILE, run_directory / REFINER_WEIGHTS_FILE)
