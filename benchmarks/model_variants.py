"""Train and evaluate network variants under the same budget.

Usage: python -m benchmarks.model_variants modules|networks DATASET OUT --steps N
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import safetensors.numpy

from benchmarks.inputs import measure_median_seconds
from model_core.inference.bundle import WEIGHTS_FILE
from model_core.inference.runtime import Model
from model_core.system.cores import count_usable_cores
from model_core.training.evaluation.froc import compute_ratio_interval, sample_bootstrap_weights
from service.supervisor import MCIF_COMMAND
from workers.settings import load_settings

VARIANTS = {
    "modules": {
        "plain": "--without cifem --without bot --without cif_fpn",
        "cifem": "--without bot --without cif_fpn",
        "cifem-bot": "--without cif_fpn",
        "cifem-bot-cif_fpn": "",
    },
    "networks": {
        "mcif-compact": "--without dense_loss",  # the other networks have no auxiliary loss
        "msp-yolact-compact": "--preset msp-yolact-compact",
        "cst-compact": "--preset cst-compact",
    },
}
TIMED_SLICE_COUNT, TIMED_SIZE = 2, (192, 224)


def train_and_score(dataset: str, directory: Path, options: list[str]) -> dict:
    """Train, export and evaluate one variant on one core, so that several can run in parallel. Return its metrics."""
    single_core_environment = os.environ | {"OMP_NUM_THREADS": "1", "MCIF_THREADS": "1"}
    for command in (
        ["train", dataset, "--out", directory / "run", *options],
        ["export", directory / "run", "--out", directory / directory.name],
        ["evaluate", dataset, "--model", directory / directory.name, "--out", directory],
    ):
        if not (directory / "metrics.json").exists():
            subprocess.run(
                [*MCIF_COMMAND, *command], check=True, env=single_core_environment, stdout=subprocess.DEVNULL
            )
    return json.loads((directory / "metrics.json").read_text())


def format_row(bundle: Path, metrics: dict, baseline_metrics: dict) -> str:
    model = Model(bundle, "cpu", load_settings().precision)
    images = np.zeros((TIMED_SLICE_COUNT, model.manifest.preprocessing.channels, *TIMED_SIZE), np.float32)
    milliseconds = 1000 * measure_median_seconds(lambda: model.graph.detect(images, 0.3), 15) / len(images)
    parameter_count = sum(tensor.size for tensor in safetensors.numpy.load_file(bundle / WEIGHTS_FILE).values())
    gains = [
        dice - baseline_metrics["dice_by_patient"][patient] for patient, dice in metrics["dice_by_patient"].items()
    ]
    gain_interval = compute_ratio_interval(sample_bootstrap_weights(len(gains)), np.array(gains), np.ones(len(gains)))
    cells = (
        bundle.name,
        model.manifest.training.samples,
        "{:.2f} ({:.2f} to {:.2f})".format(metrics["dice"], *metrics["dice_interval"]),
        "{:+.2f} ({:+.2f} to {:+.2f})".format(np.mean(gains), *gain_interval),
        f"{metrics['box']['ap50']:.2f}",
        f"{metrics['mask']['ap50']:.2f}",
        f"{parameter_count / 1e6:.1f} M",
        f"{milliseconds:.0f} ms, {model.precision}",
    )
    return f"| {' | '.join(map(str, cells))} |"


def main(kind: str, dataset: str, output_directory: str, *budget: str) -> None:
    variants = VARIANTS[kind]
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        scores = list(
            pool.map(
                lambda name: train_and_score(
                    dataset, Path(output_directory) / name, [*variants[name].split(), *budget]
                ),
                variants,
            )
        )
    print(
        "| Variant | Samples | Dice | Difference from first row | Box AP50 | Mask AP50 | Parameters | Time per slice |"
    )
    for name, metrics in zip(variants, scores, strict=True):
        print(format_row(Path(output_directory) / name / name, metrics, scores[0]))


if __name__ == "__main__":
    main(*sys.argv[1:])
