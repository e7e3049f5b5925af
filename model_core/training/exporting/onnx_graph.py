"""Export a detector to ONNX and verify the graph against PyTorch."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxscript.optimizer
import torch
from torch import Tensor, nn

from model_core.errors.training import ExportMismatchError
from model_core.imaging.geometry import Array
from model_core.inference.preprocessing import SIZE_MULTIPLE
from model_core.inference.runtime import OnnxGraph
from model_core.networks.detector import Detections, Detector

MIN_FLOAT16_ELEMENTS = 4096  # smaller tensors, such as normalization statistics, are stored in float32
SCORE_TOLERANCE, BOX_TOLERANCE_PIXELS, MASK_TOLERANCE = 2e-3, 0.05, 0.01


class _DetectWrapper(nn.Module):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor, min_score: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.detector.detect(images, min_score))


def cast_weights_for_storage(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.half() if tensor.numel() >= MIN_FLOAT16_ELEMENTS else tensor for name, tensor in state.items()}


def write_graph(detector: Detector, channels: int, path: Path, weights_path: Path) -> None:
    """Write a graph for any batch size and any image size that is a multiple of 32.

    The graph references `weights_path` as external data, so the two files must be in the same directory.
    """
    rows, columns = (SIZE_MULTIPLE * torch.export.Dim(name, min=1, max=256) for name in ("rows", "columns"))
    example = torch.zeros(3, channels, 5 * SIZE_MULTIPLE, 7 * SIZE_MULTIPLE), torch.tensor(0.5)
    export_onnx(
        _DetectWrapper(detector),
        example,
        path,
        weights_path,
        input_names=["images", "min_score"],
        output_names=[f"instance_{name}" for name in Detections._fields],
        dynamic_shapes=({0: torch.export.Dim.DYNAMIC, 2: rows, 3: columns}, None),
    )


def export_onnx(
    wrapper: nn.Module, example: tuple[Tensor, ...], path: Path, weights_path: Path, **export_options: Any
) -> None:
    """Export `wrapper`, whose only child is the network with the weights in `weights_path`."""
    for logger_name in ("torch.onnx", "onnxscript"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            wrapper.eval(),
            example,
            # Folded batch norms would make the weights inexact in float16. ONNX Runtime folds them at load time.
            optimize=False,
            verbose=False,
            **export_options,
        )
    assert program is not None
    onnxscript.optimizer.fold_constants(program.model, input_size_limit=MIN_FLOAT16_ELEMENTS)
    onnxscript.optimizer.remove_unused_nodes(program.model)
    model = program.model_proto
    _drop_source_locations(model.graph)
    _link_external_weights(model.graph, weights_path)
    onnx.save(model, path)


def check_graph_agreement(detector: Detector, graph: OnnxGraph, images: Array, min_score: float) -> None:
    """Raise ExportMismatchError unless PyTorch and `graph` give the same detections, from `min_score` up."""
    with torch.no_grad():
        expected = [tensor.numpy() for tensor in detector.detect(torch.from_numpy(images), torch.tensor(0.0))]
    detections = graph.detect(images, 0.0)
    actual = [
        np.array([getattr(detection, name) for detection in detections])
        for name in ("slice_index", "box", "score", "label", "mask")
    ]
    for reference, candidates in ((expected, actual), (actual, expected)):
        # The top detection is always compared, so a network with only low scores is checked too.
        for row in np.flatnonzero(reference[2] >= min(min_score, reference[2].max())):
            errors = [
                np.abs(candidate_field - reference_field[row]).reshape(len(candidate_field), -1).max(axis=1)
                for reference_field, candidate_field in zip(reference, candidates, strict=True)
            ]
            tolerances = [0, BOX_TOLERANCE_PIXELS, SCORE_TOLERANCE, 0, MASK_TOLERANCE]
            if not (np.transpose(errors) <= tolerances).all(axis=1).any():
                raise ExportMismatchError(
                    f"ONNX Runtime and PyTorch disagree on a detection with score {reference[2][row]:.3f}, in a batch "
                    f"of {len(images)}. No bundle was written. Install the pinned versions of the train extra.",
                )


def _drop_source_locations(graph: onnx.GraphProto) -> None:
    """Remove the exporter's metadata, which contains local file paths."""
    for proto in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        proto.ClearField("metadata_props")
    graph.ClearField("value_info")


def _link_external_weights(graph: onnx.GraphProto, weights_path: Path) -> None:
    """Replace large initializers with references to the float16 tensors in `weights_path`, and casts to float32.

    A bundle then stores each large tensor only once.
    """
    with weights_path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    for initializer in graph.initializer:
        name = initializer.name
        entry = header.get(name.partition(".")[2])
        if entry and entry["dtype"] == "F16":
            begin, end = entry["data_offsets"]
            initializer.name, initializer.data_type = f"{name}.half", onnx.TensorProto.FLOAT16
            onnx.external_data_helper.set_external_data(initializer, weights_path.name, data_start + begin, end - begin)
            initializer.ClearField("raw_data")
            graph.node.insert(0, onnx.helper.make_node("Cast", [initializer.name], [name], to=onnx.TensorProto.FLOAT))
