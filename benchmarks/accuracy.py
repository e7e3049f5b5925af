"""Print a bundle's accuracy on the held-out cases of each validation dataset, as a Markdown table.

Usage: python -m benchmarks.accuracy DATA_DIRECTORY [BUNDLE] [--record]
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage, stats

from model_core.imaging.geometry import Volume
from model_core.imaging.mask_geometry import compute_volume_ml
from model_core.inference.bundle import BUNDLED_MODEL_DIRECTORY, record_validation
from model_core.inference.refinement.crop import Prompt
from model_core.inference.refinement.refiner import Refiner
from model_core.inference.refinement.seed_points import segment_at_point
from model_core.inference.runtime import Model
from model_core.options import Options
from model_core.training.datasets.cases import Dataset, DatasetOptions
from model_core.training.datasets.layouts import read_dataset
from model_core.training.evaluation.evaluate import evaluate_model
from model_core.training.evaluation.froc import compute_froc, find_threshold
from model_core.training.evaluation.matching import CaseComparison, GroundTruth, compute_dice_by_patient

HELD_OUT_FOLDS = {"lidc-chests": [0, 1], "whole-chests": [0, 1], "lung-ct": [0], "lung-nodules": [0]}
WHOLE_CHEST_DATASETS = ("lidc-chests", "whole-chests")
FALSE_POSITIVE_RATES = (0.125, 0.25, 0.5, 1)
COLUMNS = ("Dataset", "Cases", "Detected", "False positives", *(f"At {rate}" for rate in FALSE_POSITIVE_RATES))
MASK_COLUMNS = ("Patient Dice", "Lesion Dice", "Volume ratio")


def read_held_out_cases(directory: Path) -> Dataset:
    dataset = read_dataset(directory, DatasetOptions())
    cases = (case for fold in HELD_OUT_FOLDS[directory.name] for case in dataset.select_validation_cases(fold))
    return replace(dataset, cases=tuple(cases))


def format_estimate(values: list[float], statistic=np.mean) -> str:
    """Format `statistic` of `values` with its 95% bootstrap interval."""
    if len(values) < 2:
        return ""
    interval = stats.bootstrap([values], statistic, method="percentile", rng=0).confidence_interval
    return f"{statistic(values):.2f} ({interval.low:.2f} to {interval.high:.2f})"


def format_row(name: str, comparisons: list[CaseComparison], threshold: float, has_reference_masks: bool) -> str:
    thresholds = [find_threshold(comparisons, rate) for rate in FALSE_POSITIVE_RATES]
    own, *points = compute_froc(comparisons, [threshold, *thresholds])
    lesion_count = sum(len(comparison.lesion_ml) for comparison in comparisons)
    cells = [name, len(comparisons), f"{own.lesions_found} of {lesion_count}", own.false_findings]
    cells += ["{:.2f} ({:.2f} to {:.2f})".format(point.sensitivity, *point.sensitivity_interval) for point in points]
    agreements = [entry for comparison in comparisons for entry in comparison.agreements if entry.score >= threshold]
    mask_cells = [
        format_estimate(list(compute_dice_by_patient(comparisons, threshold).values())),
        format_estimate([entry.dice for entry in agreements]),
        format_estimate([entry.volume_ratio for entry in agreements], np.median),
    ]
    return join_cells(cells + [cell if has_reference_masks else "" for cell in mask_cells])


def join_cells(cells) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def measure_seed_points(dataset: Dataset, refiner: Refiner) -> str:
    """Segment each labelled lesion from a point at its centre, and summarize the Dice and the time."""
    dice_scores, seconds = [], []
    for case in dataset.cases:
        scan = case.read()
        truth = GroundTruth(case.name, case.name, scan.labels)
        components = Volume(truth.components, scan.labels.grid)
        for label, box in enumerate(ndimage.find_objects(truth.components), start=1):
            seed = Prompt.from_mask(Volume(truth.components[box] == label, components.grid.crop(box))).seed
            start = time.process_time()
            prediction = segment_at_point(scan.ct, seed, refiner)
            seconds.append(time.process_time() - start)
            if prediction is None or not (mask := prediction.mask).voxels.any():
                dice_scores.append(0.0)
                continue
            is_shared = components.sample_nearest(mask.grid.to_points(np.argwhere(mask.voxels))) == label
            volume_ml = compute_volume_ml(mask)
            dice_scores.append(2 * is_shared.mean() * volume_ml / (volume_ml + truth.lesion_ml[label - 1]))
    return (
        f"A seed point in each of the {len(dice_scores)} lesions of {dataset.name}: Dice "
        f"{format_estimate(dice_scores)}, in a median of {1000 * np.median(seconds):.0f} ms of CPU time."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("bundle", type=Path, nargs="?", default=BUNDLED_MODEL_DIRECTORY)
    parser.add_argument("--record", action="store_true", help="also write the metrics into the bundle's manifest")
    arguments = parser.parse_args()
    model, whole_chests = Model(arguments.bundle), []
    threshold = model.manifest.thresholds.lesion
    print(f"{model.name} {model.manifest.version}, {model.precision}, score threshold {threshold:g}\n")
    print(join_cells(COLUMNS + MASK_COLUMNS), join_cells(["---"] * len(COLUMNS + MASK_COLUMNS)), sep="\n")
    datasets = {name: read_held_out_cases(arguments.data_directory / name) for name in HELD_OUT_FOLDS}
    for name, dataset in datasets.items():
        evaluation = evaluate_model(dataset, None, model, Options(), FALSE_POSITIVE_RATES[1])
        print(format_row(f"`{name}`", evaluation.comparisons, threshold, name != "whole-chests"), flush=True)
        whole_chests += evaluation.comparisons if name in WHOLE_CHEST_DATASETS else []
        if arguments.record:
            validation = evaluation.metrics.to_validation()
            record_validation(arguments.bundle, validation.model_copy(update={"folds": HELD_OUT_FOLDS[name]}))
    print(format_row("Both sets of whole chests", whole_chests, threshold, has_reference_masks=False))
    if model.refiner:
        print(f"\n{measure_seed_points(datasets['lidc-chests'], model.refiner)}")


if __name__ == "__main__":
    main()
