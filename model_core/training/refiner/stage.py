"""The second stage of `mcif train`: train the refiner on the run's datasets and its detector's candidates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from model_core.imaging.geometry import Array
from model_core.imaging.lungs import segment_lungs
from model_core.inference.bundle import REFINER_WEIGHTS_FILE, Manifest, RefinerRecord
from model_core.inference.detection import StudyDetections
from model_core.inference.postprocessing.linking import Thresholds
from model_core.inference.refinement.settings import RefinerSettings
from model_core.inference.slice_detection import Detection
from model_core.networks.detector import Detector
from model_core.networks.refiner import RefinerNetwork
from model_core.progress import ProgressCallback
from model_core.system.files import write_atomically
from model_core.training.datasets.cases import read_cases
from model_core.training.datasets.layouts import read_dataset
from model_core.training.prepare import select_training_cases
from model_core.training.refiner.cases import build_refiner_case
from model_core.training.refiner.corpus import Corpus, RefinerCase
from model_core.training.refiner.optimization import BATCH_SIZES, fit_refiner
from model_core.training.runs import TrainingRun

# Lower than in service, to give more false positives to learn from.
CANDIDATE_THRESHOLDS = Thresholds(instance=0.1, score_span_slices=1.1, smallest_mm=3)
MAX_CORPUS_VOXELS = 2e9  # about 130 whole chests, in 4 GB


@dataclass
class TorchGraph:
    """Gives a PyTorch detector the interface of an exported graph."""

    detector: Detector
    batch_size: int = 4
    requires_fixed_shape: bool = False

    @torch.no_grad()
    def detect(self, images: Array, min_score: float, slice_indices: list[int]) -> list[Detection]:
        device = next(self.detector.parameters()).device
        outputs = self.detector.detect(torch.tensor(images, device=device), torch.tensor(min_score, device=device))
        return [
            Detection(slice_indices[image], box, float(score), int(label), mask)
            for image, box, score, label, mask in zip(*(output.cpu().numpy() for output in outputs), strict=True)
            if score >= min_score
        ]


@dataclass(frozen=True)
class TorchModel:
    manifest: Manifest
    graph: TorchGraph


def train_refiner(
    run: TrainingRun,
    detector: Detector,
    run_directory: Path,
    progress: ProgressCallback,
    log_note: Callable[[str], None],
) -> None:
    """Write the refiner's weights to `run_directory`, and update `run`. An inherited refiner is fine-tuned."""
    config, device = run.plan, next(detector.parameters()).device
    model = TorchModel(run.to_manifest(CANDIDATE_THRESHOLDS, "", {}), TorchGraph(detector))
    cases = list(_build_cases(run, model, progress, log_note))
    corpus = Corpus(cases, config.shares, device)
    torch.manual_seed(config.seed)
    network, parent = RefinerNetwork(), run.refiner
    if parent:
        network.load_state_dict(safetensors.torch.load_file(run_directory / REFINER_WEIGHTS_FILE))
    steps = fit_refiner(network, corpus, config.refiner_steps, parent is not None, config.seed)
    for step, losses in enumerate(steps, start=1):
        progress(f"refiner step {step}, loss {float(sum(losses.values())):.3f}", step / config.refiner_steps)
    weights = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    write_atomically(run_directory / REFINER_WEIGHTS_FILE, safetensors.torch.save(weights))
    training = config.to_training_record(
        patients=len({case.patient for case in cases}),
        steps=config.refiner_steps,
        samples=config.refiner_steps * BATCH_SIZES[device.type],
        started_from=config.init.name if config.init and parent else "random weights",
        real_pet=False,
        previous=parent.training if parent else None,
    )
    settings = parent.settings if parent else RefinerSettings()
    run.refiner, run.has_trained_refiner = (
        RefinerRecord(classes=run.classes, settings=settings, training=training),
        True,
    )


def _build_cases(
    run: TrainingRun, model: TorchModel, progress: ProgressCallback, log_note: Callable[[str], None]
) -> Iterator[RefinerCase]:
    """Yield the training cases that show lungs, in random order, up to MAX_CORPUS_VOXELS."""
    datasets = [read_dataset(directory, run.plan.reading) for directory in run.plan.datasets]
    dataset_by_case, voxel_count = select_training_cases(run.plan, datasets), 0
    cases = list(dataset_by_case)
    order = np.random.default_rng(run.plan.seed).permutation(len(cases))
    for done_count, (case, scan) in enumerate(read_cases(cases[index] for index in order)):
        progress("find candidates", done_count / len(cases))
        if voxel_count > MAX_CORPUS_VOXELS:
            log_note(f"To limit memory use, the refiner trains on {done_count} random cases of {len(cases)}.")
            return
        if (lungs := segment_lungs(scan.ct)) is None:
            continue
        candidates = []
        if len(scan.ct.voxels) > 1:  # a single slice often has only one of its lesions labelled
            detections = StudyDetections.run(scan.ct, None, lungs.region, None, model, min_score=0.0)
            candidates = detections.list_candidates(CANDIDATE_THRESHOLDS)
        dataset = dataset_by_case[case]
        patient = f"{dataset.name}/{case.patient or case.name}"
        refiner_case = build_refiner_case(scan, lungs, candidates, datasets.index(dataset), patient)
        voxel_count += refiner_case.ct.size
        yield refiner_case
