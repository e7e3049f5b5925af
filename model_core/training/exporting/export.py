"""Export a training run as a model bundle."""

import hashlib
import shutil
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch

from model_core.errors.commands import InvalidOptionError
from model_core.errors.files import OutputExistsError
from model_core.imaging.geometry import Array
from model_core.inference.bundle import (
    FLOAT32_GRAPH_FILE,
    GRAPH_FILES,
    MANIFEST_FILE,
    REFINER_GRAPH_FILE,
    REFINER_WEIGHTS_FILE,
    WEIGHTS_FILE,
    Manifest,
    compute_checksums,
    write_manifest,
)
from model_core.inference.postprocessing.linking import Thresholds
from model_core.inference.preprocessing import NetworkInput, Preprocessing
from model_core.inference.runtime import OnnxGraph
from model_core.networks.detector import Detector
from model_core.phantom.chest import NODULES, phantom
from model_core.progress import ProgressCallback, ignore_progress
from model_core.training.exporting.float16 import write_float16_graph
from model_core.training.exporting.onnx_graph import cast_weights_for_storage, check_graph_agreement, write_graph
from model_core.training.exporting.quantize import compute_max_scores, is_score_drift_acceptable, write_quantized_graph
from model_core.training.exporting.refiner_graph import write_refiner
from model_core.training.runs import Checkpoint, load_calibration

MIN_CHECKED_SCORE = 0.3
BUNDLE_FILES = {MANIFEST_FILE, WEIGHTS_FILE, REFINER_GRAPH_FILE, REFINER_WEIGHTS_FILE, *GRAPH_FILES.values()}


def export_bundle(
    run_directory: Path, output_directory: Path, thresholds: Thresholds, progress: ProgressCallback = ignore_progress
) -> Manifest:
    """Export the run's averaged weights. `output_directory` is written only if the ONNX graph agrees with PyTorch."""
    if output_directory.exists() and not (
        output_directory.is_dir() and {path.name for path in output_directory.iterdir()} <= BUNDLE_FILES
    ):
        raise OutputExistsError(f"{output_directory} exists and is not a model bundle. Choose another --out.")
    checkpoint = Checkpoint.load(run_directory)
    run, weights = checkpoint.run, cast_weights_for_storage(checkpoint.get_state_dict("averaged"))
    if thresholds.trimmed_mm and not run.has_lungs:
        raise InvalidOptionError("--trimmed-mm requires a run trained on lung lesions in CT. Omit it for this run.")
    detector = run.plan.preset.build_network(len(run.classes)).eval()
    detector.load_state_dict(weights)
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_directory.parent, prefix=".") as temporary_directory:
        staging_directory = Path(temporary_directory) / "bundle"
        staging_directory.mkdir()
        progress("export", 0.0)
        (staging_directory / WEIGHTS_FILE).write_bytes(safetensors.torch.save(weights))
        write_graph(
            detector,
            run.plan.preset.preprocessing.channels,
            staging_directory / FLOAT32_GRAPH_FILE,
            staging_directory / WEIGHTS_FILE,
        )
        progress("check", 0.6)
        float32_graph = OnnxGraph(staging_directory / FLOAT32_GRAPH_FILE)
        _check_graph_on_phantom(detector, float32_graph, run.plan.preset.preprocessing)
        progress("quantize", 0.7)
        _add_reduced_precision_graphs(staging_directory, float32_graph, load_calibration(run_directory))
        if run.refiner:
            write_refiner(safetensors.torch.load_file(run_directory / REFINER_WEIGHTS_FILE), staging_directory)
        checksums = compute_checksums(staging_directory, (path.name for path in staging_directory.iterdir()))
        manifest = run.to_manifest(thresholds, compute_version(checksums), checksums)
        write_manifest(staging_directory, manifest)
        if output_directory.exists():
            shutil.rmtree(output_directory)
        staging_directory.rename(output_directory)
    return manifest


def compute_version(checksums: dict[str, str]) -> str:
    """Return a short digest that changes with the weights of either network."""
    digest = checksums[WEIGHTS_FILE]
    if REFINER_WEIGHTS_FILE in checksums:
        digest = hashlib.sha256((digest + checksums[REFINER_WEIGHTS_FILE]).encode()).hexdigest()
    return digest[:12]


def _add_reduced_precision_graphs(bundle_directory: Path, float32_graph: OnnxGraph, images: Array) -> None:
    """Write the int8 and float16 graphs, and delete any whose scores on `images` drift too far from float32."""
    int8, float16 = bundle_directory / GRAPH_FILES["int8"], bundle_directory / GRAPH_FILES["float16"]
    write_quantized_graph(bundle_directory / FLOAT32_GRAPH_FILE, int8, images)
    write_float16_graph(bundle_directory / FLOAT32_GRAPH_FILE, float16)
    expected_scores = compute_max_scores(float32_graph, images)
    for path in (int8, float16):
        if not is_score_drift_acceptable(expected_scores, compute_max_scores(OnnxGraph(path), images)):
            path.unlink()


def _check_graph_on_phantom(detector: Detector, graph: OnnxGraph, preprocessing: Preprocessing) -> None:
    """Compare with PyTorch on phantom slices with and without lesions, at shapes other than the traced one."""
    network_input = NetworkInput.from_volumes(*phantom(), region=None, preprocessing=preprocessing)
    first, second = network_input.grid.to_indices(np.array([nodule.centre_mm for nodule in NODULES]))[:, 0]
    images = np.stack([network_input.build_image(index) for index in (first, 0, second, first + 1)])
    for batch in (images, images[1:2], images[:2, :, 32:-32]):
        check_graph_agreement(detector, graph, batch, MIN_CHECKED_SCORE)
