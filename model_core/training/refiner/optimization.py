"""The refiner's losses and training loop."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from model_core.networks.refiner import RefinerNetwork, RefinerOutput
from model_core.training.refiner.batches import Batch, generate_batch
from model_core.training.refiner.corpus import Corpus

BATCH_SIZES = {"cpu": 8, "cuda": 64}
LEARNING_RATE, FINE_TUNING_LEARNING_RATE = 3e-3, 1e-4
WEIGHT_DECAY = 0.1
WARMUP_FRACTION = 0.03
MAX_GRADIENT_NORM = 2.0
LABEL_SMOOTHING = 0.02
SCORE_LOSS_WEIGHT, CROSS_ENTROPY_WEIGHT = 0.5, 5.0


def fit_refiner(
    network: RefinerNetwork, corpus: Corpus, step_count: int, is_fine_tuning: bool, seed: int
) -> Iterator[dict[str, Tensor]]:
    """Train `network` in place, and yield each step's losses."""
    device, rng = corpus.device, np.random.default_rng(seed)
    torch.manual_seed(seed)
    # Fine-tuning keeps the batch normalization statistics, which a few small batches would only make noisier.
    network.to(device).to(memory_format=torch.channels_last_3d).train(not is_fine_tuning)
    groups = [
        {"params": [parameter for parameter in network.parameters() if (parameter.ndim > 1) == is_kernel]}
        | {"weight_decay": WEIGHT_DECAY * is_kernel}
        for is_kernel in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, FINE_TUNING_LEARNING_RATE if is_fine_tuning else LEARNING_RATE, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _compute_rate_factor(step, step_count))
    for _ in range(step_count):
        batch = generate_batch(corpus, BATCH_SIZES[device.type], rng)
        with torch.autocast("cuda", torch.bfloat16, enabled=device.type == "cuda"):
            output = network(batch.hu, batch.seed_index, batch.voxel_mm)
        losses = compute_losses(RefinerOutput(*(logits.float() for logits in output)), batch)
        optimizer.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        scheduler.step()
        yield {name: loss.detach() for name, loss in losses.items()}


def compute_losses(output: RefinerOutput, batch: Batch) -> dict[str, Tensor]:
    targets = batch.is_lesion * (1 - 2 * LABEL_SMOOTHING) + LABEL_SMOOTHING
    score_losses = functional.binary_cross_entropy_with_logits(output.score_logits, targets, reduction="none")
    probabilities, fraction = output.mask_logits.sigmoid() * batch.is_labelled, batch.fraction * batch.is_labelled
    overlap, total = (probabilities * fraction).sum((1, 2, 3)), (probabilities**2 + fraction**2).sum((1, 2, 3))
    mask_losses = 1 - (2 * overlap + 1) / (total + 1) + _compute_cross_entropy(output.mask_logits, batch)
    return {
        "score": SCORE_LOSS_WEIGHT * _compute_masked_mean(score_losses, batch.has_score_loss),
        "mask": _compute_masked_mean(mask_losses, batch.has_mask_loss),
        "lesion": _compute_cross_entropy(output.lesion_logits, batch).mean(),
    }


def _compute_cross_entropy(logits: Tensor, batch: Batch) -> Tensor:
    losses = functional.binary_cross_entropy_with_logits(logits, batch.fraction, reduction="none")
    return CROSS_ENTROPY_WEIGHT * (losses * batch.is_labelled).mean((1, 2, 3))


def _compute_masked_mean(values: Tensor, is_included: Tensor) -> Tensor:
    return (values * is_included).sum() / is_included.sum().clamp(min=1)


def _compute_rate_factor(step: int, step_count: int) -> float:
    """Return the learning rate multiplier: a linear warmup, then a cosine decay."""
    return min(1, (step + 1) / (WARMUP_FRACTION * step_count)) * (1 + math.cos(math.pi * step / step_count)) / 2
