"""Baseline networks and runtimes, timed on the same lung slices. Some have random weights, so only speed is comparable.

Each function builds a network and returns a timer, which runs inference once and returns the elapsed seconds.
"""

import math
import subprocess
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torchvision.models.detection import maskrcnn_resnet50_fpn
from uv import find_uv_bin

from benchmarks.inputs import time_call
from model_core.inference.bundle import BUNDLED_MODEL_DIRECTORY, FLOAT32_GRAPH_FILE, WEIGHTS_FILE
from model_core.inference.runtime import CPU, onnxruntime
from model_core.system.cores import count_usable_cores
from model_core.training.presets import read_bundle_preset

PAPER_PIXELS = 356
NNUNET_PATCH, NNUNET_SPACING_MM, NNUNET_OVERLAP = 128, (3, 2, 2), 0.5
MIN_SCORE = 0.3


def build_mask_rcnn_timer(images: np.ndarray) -> Callable[[], float]:
    """Time Mask R-CNN with no detections, its fastest case. Random weights would otherwise give 100 masks per slice."""
    sizes = {"min_size": PAPER_PIXELS, "max_size": PAPER_PIXELS}
    network = maskrcnn_resnet50_fpn(weights_backbone=None, num_classes=2, box_score_thresh=1.0, **sizes).eval()
    slices = torch.nn.functional.interpolate(torch.from_numpy(images[:, :3]), (PAPER_PIXELS, PAPER_PIXELS))
    return _build_slice_timer(lambda image: network([image]), slices)


def build_nnunet_timer(box_mm: np.ndarray) -> Callable[[], float]:
    """Time nnU-Net's sliding-window inference over a volume whose (z, y, x) extent is `box_mm`."""
    excess_voxels = (box_mm / NNUNET_SPACING_MM - NNUNET_PATCH).clip(0)
    patch_count = math.prod(math.ceil(extent / (NNUNET_PATCH * NNUNET_OVERLAP)) + 1 for extent in excess_voxels)
    script = [find_uv_bin(), "run", "--quiet", "--script", str(Path(__file__).with_name("nnunet.py"))]
    return lambda: float(subprocess.check_output([*script, str(patch_count), str(NNUNET_PATCH)]))


def build_eager_timer(images: np.ndarray) -> Callable[[], float]:
    network = read_bundle_preset(BUNDLED_MODEL_DIRECTORY).build_network(class_count=1).eval()
    network.load_state_dict(safetensors.torch.load_file(BUNDLED_MODEL_DIRECTORY / WEIGHTS_FILE))
    return _build_slice_timer(
        lambda image: network.detect(image[None], torch.tensor(MIN_SCORE)), torch.from_numpy(images)
    )


def build_plain_onnx_timer(images: np.ndarray) -> Callable[[], float]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = count_usable_cores()
    session = onnxruntime.InferenceSession(BUNDLED_MODEL_DIRECTORY / FLOAT32_GRAPH_FILE, options, providers=[CPU])
    threshold = np.array(MIN_SCORE, np.float32)
    return _build_slice_timer(lambda image: session.run(None, {"images": image[None], "min_score": threshold}), images)


def _build_slice_timer(detect: Callable, slices: Sequence) -> Callable[[], float]:
    detect = torch.no_grad()(detect)
    detect(slices[0])  # warm-up
    return partial(time_call, lambda: [detect(image) for image in slices])
