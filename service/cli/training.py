"""The commands that build and score models: train, export and evaluate."""

import math
import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from model_core.errors.commands import InvalidOptionError
from model_core.errors.training import TrainExtraMissingError
from service.cli import console
from service.cli.options import ModelOption, RegionOption, ThresholdOption, UsePetOption, build_job_options, load_model

if TYPE_CHECKING:
    from model_core.training.datasets.cases import DatasetOptions

commands = typer.Typer()


FoldOption = Annotated[str, Option(help="The validation fold to hold out, or 'all' to train on every case.")]
StructureOption = Annotated[
    list[str] | None,
    Option(help="The lesions' structure or label, such as 'GTV*' or 'GTV|Tumor'. Repeat it for more classes."),
]
PatientOption = Annotated[
    str | None, Option(help="A regular expression that extracts the patient ID from a case name.")
]
WindowOption = Annotated[tuple[float, float], Option(help="For 2D slice images: the HU values of black and white.")]
WidthOption = Annotated[float, Option(help="For 2D slice images: the width of the field of view in mm.")]


@commands.command()
def train(
    datasets: Annotated[list[Path], Argument(help="nnU-Net, Decathlon, DICOM, Labelme or COCO directories.")],
    out: Annotated[Path, Option(help="The run directory. Repeat the command to resume the run.")],
    preset: Annotated[
        str | None,
        Option(
            help="mcif, msp-yolact or cst, with -compact or -paper.", show_default="that of --init, or mcif-compact"
        ),
    ] = None,
    steps: Annotated[
        int | None, Option(min=0, help="Stop after this many steps. 0 keeps the detector of --init.")
    ] = None,
    minutes: Annotated[float | None, Option(min=0.001, help="Stop after this much training time.")] = None,
    refiner_steps: Annotated[
        int, Option(min=0, help="Then train the 3D refiner for this many steps. 0 keeps that of --init, if any.")
    ] = 0,
    init: Annotated[str | None, Option(help="Fine-tune from this bundle (name or path) or run directory.")] = None,
    share: Annotated[
        list[float] | None,
        Option(min=0, help="A dataset's sampling weight. Give one per dataset, in order.", show_default="by size"),
    ] = None,
    learning_rate: Annotated[
        float | None, Option(min=1e-7, max=1, show_default="the preset's; lower for a compact preset with --init")
    ] = None,
    batch_size: Annotated[
        int | None,
        Option(min=1, max=1024, help="Slices per step. Below 64 a GPU is underused.", show_default="the preset's"),
    ] = None,
    fold: FoldOption = "0",
    hold_out: Annotated[
        list[str] | None, Option(help="Also hold out this fold of one dataset, given as NAME:FOLD. Repeatable.")
    ] = None,
    seed: Annotated[int, Option(min=0)] = 0,
    without: Annotated[list[str] | None, Option(help="Disable a network module, such as bot. Repeatable.")] = None,
    pretrained: Annotated[bool, Option(help="Start from ImageNet weights, fetched from huggingface.co.")] = True,
    structure: StructureOption = None,
    patient_pattern: PatientOption = None,
    window_hu: WindowOption = (-1000, 400),
    image_width_mm: WidthOption = 356,
) -> None:
    """Train a network on labelled data."""
    _require_train_extra()
    from model_core.training.initialization import InitialCheckpoint
    from model_core.training.presets import find_preset
    from model_core.training.runs import CHECKPOINT_FILE, RunConfig
    from model_core.training.train import train_network
    from service.cli.options import find_bundle

    if share and (len(share) != len(datasets) or not all(0 < weight < math.inf for weight in share)):
        raise InvalidOptionError(f"Give --share {len(datasets)} times, once per dataset, with numbers above 0.")
    if steps == 0 and not init:
        raise InvalidOptionError("--steps 0 requires --init, because the detector would stay untrained.")
    initial_path = (
        (Path(init) if Path(init, CHECKPOINT_FILE).exists() else find_bundle(init)).resolve() if init else None
    )
    selected_preset = (
        InitialCheckpoint.open(initial_path).preset if initial_path else find_preset(preset or "mcif-compact")
    )
    if preset not in (None, selected_preset.name):
        raise InvalidOptionError(f"--init uses the preset {selected_preset.name}, but --preset is {preset}.")
    config = RunConfig(
        preset=selected_preset.disable_modules(list(without or [])),
        datasets=[directory.resolve() for directory in datasets],
        reading=_build_dataset_options(structure, patient_pattern, window_hu, image_width_mm),
        fold=_parse_fold(fold),
        extra_folds=_parse_extra_folds(hold_out or []),
        steps=steps,
        refiner_steps=refiner_steps,
        minutes=minutes,
        seed=seed,
        init=initial_path,
        shares=[weight / sum(share) for weight in share] if share else [],
        learning_rate=learning_rate,
        batch_size=batch_size,
        pretrained=pretrained,
    )
    # Under torchrun, only rank 0 prints.
    console.stdout.quiet = console.stderr.quiet = os.environ.get("RANK", "0") != "0"
    with console.show_progress(log_line_count=20) as progress:
        run = train_network(config, out, progress, console.print_diagnostic)
    console.print_output(f"Trained {run.steps} steps on {run.samples} slices of {run.patients} patients, into {out}.")


@commands.command()
def export(
    run: Annotated[Path, Argument(help="A run directory written by mcif train.")],
    out: Annotated[
        Path | None,
        Option(
            help="The bundle directory. Its name becomes the model's name.",
            show_default="PRESET-RUN in the models directory",
        ),
    ] = None,
    score_threshold: Annotated[
        float | None, Option(help="The minimum score of a reported lesion.", show_default="inherited, or 0.7")
    ] = None,
    mask_threshold: Annotated[
        float | None, Option(help="The minimum probability of a voxel inside a mask.", show_default="inherited, or 0.4")
    ] = None,
    smallest_mm: Annotated[
        float | None,
        Option(
            min=0,
            max=100,
            help="Drop lesions whose area in every slice is below a disc of this diameter.",
            show_default="inherited, or 0",
        ),
    ] = None,
    trimmed_mm: Annotated[
        float | None,
        Option(
            min=0,
            max=100,
            help="Without a refiner, trim solid lung lesions narrower than this by their HU values.",
            show_default="inherited, or 0",
        ),
    ] = None,
    thresholds_from: Annotated[
        Path | None,
        Option(help="Use the score and mask thresholds proposed in this metrics.json from mcif evaluate."),
    ] = None,
) -> None:
    """Export a run as a model bundle, after verifying that its ONNX graph matches PyTorch."""
    _require_train_extra()
    from model_core.errors.validation import validate_model
    from model_core.inference.bundle import GRAPH_FILES
    from model_core.inference.postprocessing.linking import Thresholds
    from model_core.inference.settings import InferenceSettings
    from model_core.training.evaluation.report import read_proposed_thresholds
    from model_core.training.exporting.export import export_bundle
    from model_core.training.runs import Checkpoint

    training_run = Checkpoint.load(run).run
    fields = (
        training_run.thresholds or Thresholds.create_export_defaults(training_run.refiner is not None)
    ).model_dump()
    fields |= read_proposed_thresholds(thresholds_from) if thresholds_from else {}
    given = {"lesion": score_threshold, "mask": mask_threshold, "smallest_mm": smallest_mm, "trimmed_mm": trimmed_mm}
    thresholds = validate_model(
        Thresholds, **fields | {name: value for name, value in given.items() if value is not None}
    )
    default_name = f"{training_run.plan.preset.name}-{run.resolve().name}"
    out = out or InferenceSettings.from_environment().catalog.models_dir / default_name
    with console.show_progress() as progress:
        manifest = export_bundle(run, out, thresholds, progress)
    console.print_output(f"Wrote {out}, version {manifest.version}. Its graph agrees with PyTorch.")
    refiner_text = f"refines {', '.join(manifest.refiner.classes)}" if manifest.refiner else "has no refiner"
    console.print_output(f"Its score threshold is {thresholds.lesion:g}, and it {refiner_text}.")
    for precision in sorted(GRAPH_FILES.keys() - manifest.precisions):
        console.print_output(
            f"The {precision} graph was omitted, so float32 will run instead: "
            "its scores differed from the float32 scores, or there were no detections to compare."
        )


@commands.command()
def evaluate(
    dataset: Annotated[Path, Argument(help="A dataset directory in any layout that mcif train reads.")],
    model: ModelOption = None,
    baseline: Annotated[
        str | None, Option(help="Also score this model (name or path) on the same cases, and compare the two.")
    ] = None,
    out: Annotated[Path, Option(help="The output directory for metrics.json and report.html.")] = Path("evaluation"),
    fold: Annotated[
        str | None,
        Option(help="The fold to score, or 'all'.", show_default="the held-out fold; all for a new dataset"),
    ] = None,
    score_threshold: ThresholdOption = None,
    false_findings: Annotated[
        float, Option(min=0, max=1000, help="Propose thresholds for at most this many false positives per study.")
    ] = 0.25,
    region: RegionOption = None,
    use_pet: UsePetOption = "true",
    record: Annotated[bool, Option(help="Also write the summary metrics into the bundle's manifest.")] = False,
    structure: StructureOption = None,
    patient_pattern: PatientOption = None,
    window_hu: WindowOption = (-1000, 400),
    image_width_mm: WidthOption = 356,
) -> None:
    """Evaluate a bundle on labelled data, using the same pipeline as the service."""
    _require_train_extra()
    from model_core.inference.bundle import record_validation
    from model_core.training.datasets.layouts import read_dataset
    from model_core.training.evaluation.baseline import BaselineComparison
    from model_core.training.evaluation.evaluate import evaluate_model, select_default_fold
    from model_core.training.evaluation.report import METRICS_FILE, REPORT_FILE, clear_report, write_report
    from service.cli.options import find_bundle

    clear_report(out)
    options = build_job_options(score_threshold=score_threshold, region=region, use_pet=use_pet)
    dataset_options = _build_dataset_options(structure, patient_pattern, window_hu, image_width_mm)
    labelled_dataset = read_dataset(dataset, dataset_options.model_copy(update={"use_pet": options.use_pet}))
    loaded_model, baseline_model = load_model(model), load_model(baseline) if baseline else None
    selected_fold = select_default_fold(labelled_dataset, loaded_model.manifest) if fold is None else _parse_fold(fold)
    with console.show_progress() as progress:
        evaluation = evaluate_model(labelled_dataset, selected_fold, loaded_model, options, false_findings, progress)
        comparison = None
        if baseline_model:
            # Thresholds are specific to a model, so --score-threshold does not apply to the baseline.
            baseline_options = options.model_copy(update={"score_threshold": None})
            baseline_evaluation = evaluate_model(
                labelled_dataset, selected_fold, baseline_model, baseline_options, false_findings, progress
            )
            comparison = BaselineComparison.from_metrics(evaluation.metrics, baseline_evaluation.metrics)
    write_report(evaluation, out, comparison)
    summary_metrics = evaluation.metrics.get_summary_metrics()
    if record:
        record_validation(find_bundle(model), evaluation.metrics.to_validation())
    for name, value in summary_metrics.items():
        console.print_output(f"{name:32}{value:.3f}")
    for line in evaluation.metrics.format_summary() + (
        comparison.format_summary(loaded_model.name) if comparison else []
    ):
        console.print_output(line)
    console.print_output(f"Wrote {out / METRICS_FILE} and {out / REPORT_FILE}.")


def _require_train_extra() -> None:
    if missing := next(
        (name for name in ("torch", "torchvision", "timm", "onnxscript", "matplotlib") if not find_spec(name)), None
    ):
        raise TrainExtraMissingError(f"{missing} is not installed. Install the train extra: pip install '.[train]'.")


def _parse_fold(text: str) -> int | None:
    if text != "all" and not text.isdecimal():
        raise InvalidOptionError(f"--fold must be a number or 'all', not {text!r}.")
    return None if text == "all" else int(text)


def _parse_extra_folds(entries: list[str]) -> dict[str, list[int]]:
    folds: dict[str, list[int]] = {}
    for entry in entries:
        name, _, fold = entry.rpartition(":")
        if not (name and fold.isdecimal()):
            raise InvalidOptionError(
                f"--hold-out must be a dataset's name and a fold, such as chests:1, not {entry!r}."
            )
        folds.setdefault(name, []).append(int(fold))
    return folds


def _build_dataset_options(
    structures: list[str] | None, pattern: str | None, window_hu: tuple[float, float], width_mm: float
) -> DatasetOptions:
    from model_core.errors.validation import validate_model
    from model_core.training.datasets.cases import DatasetOptions

    return validate_model(
        DatasetOptions,
        structures=structures or (),
        patient_pattern=pattern,
        window_hu=window_hu,
        image_width_mm=width_mm,
    )
