"""The training loop, for one process or several under torchrun."""

import copy
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import torch
from torch import Tensor, distributed, nn
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

from model_core.errors.commands import InvalidOptionError
from model_core.errors.training import InvalidRunError, TrainingDivergedError
from model_core.networks.detector import Detector
from model_core.networks.targets import Targets
from model_core.progress import ProgressCallback
from model_core.system.cores import count_usable_cores
from model_core.system.memory import configure_allocator
from model_core.training.initialization import InitialCheckpoint, build_initial_network, inherit_from_parent
from model_core.training.prepare import prepare_cases
from model_core.training.presets import Recipe
from model_core.training.refiner.stage import train_refiner
from model_core.training.runs import CHECKPOINT_FILE, Checkpoint, RunConfig, TrainingRun, save_calibration
from model_core.training.samples.batches import BatchDataset
from model_core.training.samples.generator import SampleGenerator
from model_core.training.samples.hard_negative_mining import mine_hard_negatives

CHECKPOINT_INTERVAL_SECONDS = 60
WARMUP_STEPS = 150
EMA_INTERVAL_STEPS = 4
EMA_DECAY = 0.99
MAX_GRADIENT_NORM = 5.0
MAX_MINED_SLICES = 3000


def train_network(
    config: RunConfig, run_directory: Path, progress: ProgressCallback, log_note: Callable[[str], None]
) -> TrainingRun:
    """Train until the step, time or epoch limit, resuming from the checkpoint in `run_directory` if there is one."""
    checkpoint = Checkpoint.load(run_directory) if (run_directory / CHECKPOINT_FILE).exists() else None
    if checkpoint and not config.is_equivalent_to(checkpoint.run.plan):
        raise InvalidRunError(
            f"{run_directory} contains a run with different options. "
            "Repeat its options to resume it, or choose another --out."
        )
    run_directory.mkdir(parents=True, exist_ok=True)
    configure_allocator()
    cv2.setNumThreads(1)  # OpenCV's thread pool would compete with PyTorch's for CPU cores
    with _join_process_group() as device:
        config = checkpoint.run.plan if checkpoint else config
        parent = InitialCheckpoint.open(config.init) if config.init and not checkpoint else None
        known_classes = checkpoint.run.classes if checkpoint else parent.classes if parent else ()
        cases, run = prepare_cases(config, known_classes, run_directory, progress, log_note)
        if config.refiner_steps and not run.has_lungs:
            raise InvalidOptionError("--refiner-steps requires lung lesions on CT. Omit it for these datasets.")
        generator = SampleGenerator(cases, config.shares, config.preset.preprocessing, run.anatomy)
        recipe = config.preset.recipe
        batches = BatchDataset(generator, recipe.crops, config.batch_size or recipe.batch_size, config.seed)
        torch.manual_seed(config.seed)
        if checkpoint:
            trainer = Trainer(checkpoint.run, config.preset.build_network(len(run.classes)), batches, device)
            checkpoint.restore(trainer.network, trainer.averaged, trainer.optimizer)
            generator.hard_negatives = checkpoint.hard_negatives
        else:
            trainer = Trainer(run, build_initial_network(run, parent), batches, device)
            if parent:
                inherit_from_parent(run, parent, run_directory)
                generator.hard_negatives = mine_hard_negatives(
                    trainer.averaged.eval(), batches, _count_slices_to_mine(config), progress
                )
        trainer.fit(run_directory, progress)
    if config.refiner_steps and not trainer.run.has_trained_refiner and trainer.rank == 0:
        train_refiner(trainer.run, trainer.averaged.eval(), run_directory, progress, log_note)
        trainer.save_checkpoint(run_directory)
    return trainer.run


def _count_slices_to_mine(config: RunConfig) -> int:
    """Return the slice count for hard negative mining: one per training step or second, up to MAX_MINED_SLICES."""
    seconds = config.minutes and math.ceil(config.minutes * 60)
    return min(MAX_MINED_SLICES, (seconds or MAX_MINED_SLICES) if config.steps is None else config.steps)


class Trainer:
    def __init__(self, run: TrainingRun, network: Detector, batches: BatchDataset, device: torch.device) -> None:
        self.run, self.batches, self.device = run, batches, device
        self.recipe = run.plan.preset.recipe
        self.rank, self.world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.network = network.to(device).to(memory_format=torch.channels_last)
        if run.plan.init and run.patients < self.recipe.min_fine_tuning_patients:
            _freeze_batch_norm_statistics(self.network)
        self.averaged = copy.deepcopy(self.network)
        self.optimizer = _create_optimizer(self.network, self.recipe)

    def fit(self, run_directory: Path, progress: ProgressCallback) -> None:
        parallel_network = nn.parallel.DistributedDataParallel(self.network) if self.world_size > 1 else self.network
        summary_writer = (
            SummaryWriter(run_directory / "curves", purge_step=self.run.steps + 1) if self.rank == 0 else None
        )
        if self.rank == 0:
            save_calibration(run_directory, self.batches.generate_calibration_images())
        start_time, last_save_seconds = time.monotonic() - self.run.seconds, self.run.seconds
        for images, targets in self._create_loader():
            fraction_done = self._compute_fraction_done()
            if fraction_done >= 1:
                break
            losses = self._run_step(parallel_network, images, targets, fraction_done)
            self.run.seconds = time.monotonic() - start_time
            if summary_writer:
                for name, loss in losses.items():
                    summary_writer.add_scalar(f"loss/{name}", loss, self.run.steps)
                progress(f"step {self.run.steps}, loss {losses['total']:.3f}", fraction_done)
            if self.run.seconds - last_save_seconds > CHECKPOINT_INTERVAL_SECONDS:
                self.save_checkpoint(run_directory)
                last_save_seconds = self.run.seconds
        self.save_checkpoint(run_directory)
        if summary_writer:
            summary_writer.close()

    def _create_loader(self) -> DataLoader[tuple[Tensor, Targets]]:
        batch_keys = ((step, self.rank, self.world_size) for step in itertools.count(self.run.steps))
        if self.device.type == "cpu":  # no loader workers: the network needs all cores
            return DataLoader(self.batches, batch_size=None, sampler=batch_keys)
        return DataLoader(
            self.batches,
            batch_size=None,
            sampler=batch_keys,
            num_workers=max(1, count_usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1),
            pin_memory=True,
            multiprocessing_context="fork",  # other start methods would copy every case into each worker
        )

    def _compute_fraction_done(self) -> float:
        config = self.run.plan
        if config.steps == 0:
            return 1.0
        fractions = [self.run.steps / config.steps] if config.steps else []
        fractions += [self.run.seconds / 60 / config.minutes] if config.minutes else []
        slice_count = sum(len(case.ct.voxels) for case in self.batches.generator.cases)
        fraction_done = max(fractions, default=self.run.samples / (self.recipe.epochs * slice_count))
        if self.world_size == 1:
            return fraction_done
        # Use rank 0's value: timers differ between processes, and all must stop at the same step.
        broadcast_fraction = torch.tensor(fraction_done, dtype=torch.float64, device=self.device)
        distributed.broadcast(broadcast_fraction, 0)
        return broadcast_fraction.item()

    def _run_step(
        self, parallel_network: nn.Module, images: Tensor, targets: Targets, fraction_done: float
    ) -> dict[str, float]:
        torch.manual_seed(hash((self.run.plan.seed, self.run.steps, self.rank)))
        for group in self.optimizer.param_groups:
            group["lr"] = _compute_learning_rate(self.run, fraction_done)
        images = images.to(self.device, non_blocking=True).contiguous(memory_format=torch.channels_last)
        losses = parallel_network(images, targets.to(self.device))
        losses["total"] = sum(losses.values())
        if not losses["total"].isfinite():
            raise TrainingDivergedError(f"The loss at step {self.run.steps + 1} is NaN or infinite.")
        self.optimizer.zero_grad()
        losses["total"].backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), MAX_GRADIENT_NORM, foreach=True)
        self.optimizer.step()
        self.run.steps += 1
        self.run.samples += len(images) * self.world_size
        self._update_moving_average()
        return {name: loss.item() for name, loss in losses.items()}

    def _update_moving_average(self) -> None:
        """Update the exponential moving average (EMA) of the weights. The averaged weights are the exported ones."""
        updates, remainder = divmod(self.run.steps - 1, EMA_INTERVAL_STEPS)
        if remainder:
            return
        decay = min(EMA_DECAY, updates / (updates + 10))
        for mean, latest in zip(self.averaged.state_dict().values(), self.network.state_dict().values(), strict=True):
            if mean.is_floating_point():
                mean.lerp_(latest, 1 - decay)

    def save_checkpoint(self, run_directory: Path) -> None:
        if self.rank == 0:
            Checkpoint.from_state(
                self.run, self.network, self.averaged, self.optimizer, self.batches.generator.hard_negatives
            ).save(run_directory)


def _freeze_batch_norm_statistics(network: nn.Module) -> None:
    """Keep the running statistics, which a few patients' would otherwise replace within 20 steps."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval()


def _create_optimizer(network: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(network.parameters(), momentum=0.9, weight_decay=recipe.weight_decay)
    kernels = [parameter for name, parameter in network.named_parameters() if _is_kernel(name, parameter)]
    other_parameters = [parameter for name, parameter in network.named_parameters() if not _is_kernel(name, parameter)]
    groups = [
        {"params": kernels, "weight_decay": recipe.weight_decay},
        {"params": other_parameters, "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, fused=True)


def _is_kernel(name: str, parameter: Tensor) -> bool:
    return name.endswith("weight") and parameter.ndim > 1


def _compute_learning_rate(run: TrainingRun, fraction_done: float) -> float:
    config, recipe = run.plan, run.plan.preset.recipe
    fine_tuning_factor = recipe.fine_tuning_share * min(1, run.patients / recipe.min_fine_tuning_patients)
    peak = config.learning_rate or recipe.learning_rate * (fine_tuning_factor if config.init else 1)
    if not recipe.cosine_decay:
        return peak
    warmup_factor = min(1.0, max((run.steps + 1) / WARMUP_STEPS, fraction_done / 0.1))
    return peak * warmup_factor * (1 + math.cos(math.pi * fraction_done)) / 2


@contextmanager
def _join_process_group() -> Iterator[torch.device]:
    has_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if has_gpu else torch.device("cpu")
    if has_gpu:
        torch.cuda.set_device(device)
    if distributed.is_torchelastic_launched():
        distributed.init_process_group("nccl" if has_gpu else "gloo")
    try:
        yield device
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()
