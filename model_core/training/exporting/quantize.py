"""Quantize a graph's convolutions to int8, which is more than twice as fast on a CPU."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx

from model_core.imaging.geometry import Array
from model_core.inference.runtime import OnnxGraph
from model_core.inference.sessions import CPU, onnxruntime
from model_core.training.exporting.rewrites import fuse_average_pools, pad_input_channels

# Layers with fewer output channels predict scores, boxes and masks, and stay in float32.
MIN_REDUCED_PRECISION_WIDTH = 17
MAX_SCORE_DRIFT = 0.05  # limit on the mean absolute score difference, over calibration slices with a detection
MIN_DETECTION_SCORE = 0.3
CALIBRATION_BATCH_SIZE = 4


def write_quantized_graph(graph_path: Path, output_path: Path, images: Array) -> None:
    """Write a statically quantized graph. `images` calibrate the activation range of each layer."""
    from onnxruntime import quantization  # imported after the sessions module, which disables telemetry

    class CalibrationReader(quantization.CalibrationDataReader):
        batches = (
            images[start : start + CALIBRATION_BATCH_SIZE] for start in range(0, len(images), CALIBRATION_BATCH_SIZE)
        )

        def get_next(self) -> dict[str, Array] | None:
            batch = next(self.batches, None)
            return None if batch is None else {"images": batch, "min_score": np.array(MIN_DETECTION_SCORE, np.float32)}

    with tempfile.TemporaryDirectory() as temporary_directory:
        folded = _fuse_batch_norms(graph_path, Path(temporary_directory) / "folded.onnx")
        pad_input_channels(folded.graph)
        fuse_average_pools(folded.graph)
        logging.disable(logging.WARNING)  # suppress the quantizer's preprocessing advice
        try:
            quantization.quantize_static(
                folded,
                output_path,
                CalibrationReader(),
                op_types_to_quantize=["Conv", "Relu", "MaxPool"],
                nodes_to_exclude=_find_narrow_layers(folded.graph),
                per_channel=True,
                reduce_range=True,  # without VNNI, products of full-range weights saturate
                activation_type=quantization.QuantType.QUInt8,
            )
        finally:
            logging.disable(logging.NOTSET)


def compute_max_scores(graph: OnnxGraph, images: Array) -> Array:
    return np.array(
        [max((detection.score for detection in graph.detect(image[None], 0.0)), default=0) for image in images]
    )


def is_score_drift_acceptable(float32_scores: Array, reduced_precision_scores: Array) -> bool:
    """Return whether the mean drift of the per-slice top scores is within MAX_SCORE_DRIFT.

    Only slices with a detection count. If there are none, the result is False.
    """
    drifts = np.abs(float32_scores - reduced_precision_scores)[
        np.maximum(float32_scores, reduced_precision_scores) >= MIN_DETECTION_SCORE
    ]
    return bool(len(drifts) and drifts.mean() <= MAX_SCORE_DRIFT)


def _fuse_batch_norms(graph_path: Path, output_path: Path) -> onnx.ModelProto:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(output_path), 3
    onnxruntime.InferenceSession(onnx.load(graph_path).SerializeToString(), options, providers=[CPU])
    return onnx.load(output_path)


def _find_narrow_layers(graph: onnx.GraphProto) -> list[str]:
    widths = {initializer.name: initializer.dims[0] for initializer in graph.initializer if initializer.dims}
    return [
        node.name
        for node in graph.node
        if node.op_type == "Conv" and widths.get(node.input[1], 0) < MIN_REDUCED_PRECISION_WIDTH
    ]
