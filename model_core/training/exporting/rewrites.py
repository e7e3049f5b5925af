"""Equivalent graph rewrites that let ONNX Runtime use its fast int8 kernels."""

from collections import Counter

import numpy as np
import onnx
from onnx import helper, numpy_helper

CHANNELS_MULTIPLE = 4  # other input channel counts use a generic int8 kernel that is four times slower


def pad_input_channels(graph: onnx.GraphProto) -> None:
    """Zero-pad the input images and the first convolutions' kernels to a multiple of CHANNELS_MULTIPLE channels."""
    images, weights = graph.input[0], {initializer.name: initializer for initializer in graph.initializer}
    padding_channels = -images.type.tensor_type.shape.dim[1].dim_value % CHANNELS_MULTIPLE
    input_convolutions = [node for node in graph.node if node.op_type == "Conv" and node.input[0] == images.name]
    if not (padding_channels and input_convolutions):
        return
    for node in input_convolutions:
        kernel = weights[node.input[1]]
        padded = np.pad(numpy_helper.to_array(kernel), [(0, 0), (0, padding_channels), (0, 0), (0, 0)])
        kernel.CopyFrom(numpy_helper.from_array(padded, kernel.name))
        node.input[0] = "padded_images"
    graph.initializer.append(
        numpy_helper.from_array(np.array([0, 0, 0, 0, 0, padding_channels, 0, 0]), "image_padding")
    )
    graph.node.insert(0, helper.make_node("Pad", [images.name, "image_padding"], ["padded_images"]))


def fuse_average_pools(graph: onnx.GraphProto) -> None:
    """Fuse each 2 × 2 average pool whose only consumer is a 1 × 1 convolution into one 2 × 2 convolution."""
    weights, use_counts = (
        {initializer.name: initializer for initializer in graph.initializer},
        Counter(name for node in graph.node for name in node.input),
    )
    pools = {
        node.output[0]: node for node in graph.node if _is_2x2_average_pool(node) and use_counts[node.output[0]] == 1
    }
    for node in [node for node in graph.node if node.op_type == "Conv" and node.input[0] in pools]:
        kernel, pool = weights[node.input[1]], pools[node.input[0]]
        if kernel.dims[2:] == [1, 1] and _get_int_attribute(node, "strides") == [1, 1]:
            tiled_kernel = np.tile(numpy_helper.to_array(kernel) / 4, (2, 2))
            kernel.CopyFrom(numpy_helper.from_array(tiled_kernel, kernel.name))
            node.CopyFrom(
                helper.make_node("Conv", [pool.input[0], *node.input[1:]], node.output, node.name, strides=[2, 2])
            )
            graph.node.remove(pool)


def _is_2x2_average_pool(node: onnx.NodeProto) -> bool:
    if node.op_type != "AveragePool":
        return False
    return _get_int_attribute(node, "kernel_shape") == _get_int_attribute(node, "strides") == [2, 2]


def _get_int_attribute(node: onnx.NodeProto, attribute: str) -> list[int]:
    return list(helper.get_node_attr_value(node, attribute))
