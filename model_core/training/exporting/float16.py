"""Convert a graph's convolutions to float16, for GPUs. Scores, boxes and attention stay in float32."""

from copy import deepcopy
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from model_core.training.exporting.quantize import MIN_REDUCED_PRECISION_WIDTH

# Operators that stay in float16 after a float16 convolution, which avoids a pair of casts.
FLOAT16_FOLLOWER_OPS = {"BatchNormalization", "Relu", "MaxPool", "AveragePool"}


def write_float16_graph(graph_path: Path, output_path: Path) -> None:
    """Write a float16 graph that references the same weights file. ONNX Runtime casts the weights at load time."""
    model = onnx.load(graph_path, load_external_data=False)
    widths = {
        initializer.name.removesuffix(".half"): initializer.dims[0]
        for initializer in model.graph.initializer
        if initializer.dims
    }
    nodes: list[onnx.NodeProto] = []
    float16_values: set[str] = set()  # names of the graph values that have a float16 version
    for node in model.graph.node:
        is_wide = node.op_type == "Conv" and widths.get(node.input[1], 0) >= MIN_REDUCED_PRECISION_WIDTH
        follows_float16 = node.op_type in FLOAT16_FOLLOWER_OPS and node.input[0] in float16_values
        if not (is_wide or follows_float16 or (node.op_type == "Add" and float16_values.issuperset(node.input))):
            nodes.append(node)
            continue
        nodes += [
            _make_cast_node(name, _get_float16_name(name), TensorProto.FLOAT16)
            for name in node.input
            if name not in float16_values
        ]
        output = node.output[0]
        float16_values.update([*node.input, output])
        node.input[:], node.output[:] = map(_get_float16_name, list(node.input)), [_get_float16_name(output)]
        nodes += [node, _make_cast_node(_get_float16_name(output), output, TensorProto.FLOAT)]
    consumed_values = {name for node in nodes for name in node.input} | {output.name for output in model.graph.output}
    live_nodes = [deepcopy(node) for node in nodes if consumed_values.intersection(node.output)]
    model.graph.ClearField("node")
    model.graph.node.extend(live_nodes)
    output_path.write_bytes(model.SerializeToString())


def _get_float16_name(name: str) -> str:
    return f"{name}.float16"


def _make_cast_node(source: str, target: str, data_type: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [target], to=data_type)
