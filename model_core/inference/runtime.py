"""Run a bundle's graph on ONNX Runtime."""

import threading
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from model_core.errors.commands import CudaUnavailableError
from model_core.imaging.geometry import Array
from model_core.inference.bundle import GRAPH_FILES, REFINER_GRAPH_FILE, Bundle
from model_core.inference.refinement.refiner import Refiner
from model_core.inference.sessions import CPU, CUDA, create_session, onnxruntime
from model_core.inference.slice_detection import Detection
from model_core.result import Precision
from model_core.system.cores import Device, DeviceStatus, count_gpus
from model_core.system.cores import Precision as PrecisionSetting

BATCH_SIZES = {CPU: 3, CUDA: 32}  # a CPU is fastest when a batch fits in its cache
TEST_IMAGE_PIXELS = 256


class OnnxGraph:
    """A thread-safe ONNX Runtime session.

    A GPU has one stream, so a lock serializes the calls: one thread's batch runs while the others preprocess theirs.
    """

    def __init__(self, path: Path, on_cuda: bool = False) -> None:
        self._session = create_session(path, on_cuda)
        # Session creation falls back to the CPU silently, so ask the session which provider is active.
        self.provider: str = self._session.get_providers()[0]
        self.batch_size = BATCH_SIZES[self.provider]
        # cuDNN repeats its algorithm selection for every convolution whenever the input shape changes.
        self.requires_fixed_shape = self.provider == CUDA
        self._run_lock = threading.Lock() if self.provider == CUDA else nullcontext()

    def detect(self, images: Array, min_score: float, slice_indices: list[int] | None = None) -> list[Detection]:
        """Return the detections that reach `min_score` in `images`, of shape (batch, channels, rows, columns).

        `slice_indices` gives each image's `Detection.slice_index`, and defaults to its index in the batch.
        """
        indices = slice_indices or range(len(images))
        if self.requires_fixed_shape:
            images = np.pad(images, [(0, -len(images) % self.batch_size), (0, 0), (0, 0), (0, 0)])
        with self._run_lock:
            outputs = self._session.run(None, {"images": images, "min_score": np.array(min_score, np.float32)})
        return [
            Detection(indices[image], box, float(score), int(label), mask)
            for image, box, score, label, mask in zip(*outputs, strict=True)
            if score >= min_score and image < len(indices)
        ]


class Model:
    """A loaded bundle. With `precision="auto"` it uses float16 on a GPU and int8 on a CPU, if the bundle has them."""

    def __init__(self, directory: Path, device: Device = "auto", precision: PrecisionSetting = "auto") -> None:
        self.name = directory.resolve().name
        self.manifest = Bundle.open(directory).manifest
        self.refiner = Refiner(directory / REFINER_GRAPH_FILE) if self.manifest.refiner else None
        allowed_precisions = self.manifest.precisions if precision == "auto" else []
        self._cuda_error: str | None = None
        if device == "cuda" or (device == "auto" and count_gpus()):
            try:
                self.graph, self.precision = _load_fastest_cuda_graph(
                    directory, self.manifest.preprocessing.channels, allowed_precisions
                )
                return
            except CudaUnavailableError as error:
                if device == "cuda":
                    raise
                self._cuda_error = error.detail
        self.precision = "int8" if "int8" in allowed_precisions else "float32"
        self.graph = OnnxGraph(directory / GRAPH_FILES[self.precision])

    @property
    def device_status(self) -> DeviceStatus:
        return DeviceStatus(self.graph.provider, self._cuda_error)


def _load_fastest_cuda_graph(
    directory: Path, channels: int, allowed_precisions: list[Precision]
) -> tuple[OnnxGraph, Precision]:
    """Load the fastest graph that passes a test batch on the GPU, or raise CudaUnavailableError."""
    cause = "There is no GPU, or this build of ONNX Runtime has no CUDA."
    # The GPU wheel lists the CUDA provider even without a GPU, and prints errors when it then fails to load.
    if count_gpus() and CUDA in onnxruntime.get_available_providers():
        precisions: list[Precision] = ["float16", "float32"] if "float16" in allowed_precisions else ["float32"]
        for precision in precisions:
            try:
                return _load_and_test_cuda_graph(directory / GRAPH_FILES[precision], channels), precision
            except Exception as error:  # ONNX Runtime's exceptions have no more specific base class
                cause = str(error)
    raise CudaUnavailableError(
        "ONNX Runtime cannot run the model on CUDA. It needs an NVIDIA GPU with free memory, a driver for CUDA 13 and "
        f"the gpu extra. Set MCIF_DEVICE=cpu to run on the CPU. Cause: {cause}",
    )


def _load_and_test_cuda_graph(path: Path, channels: int) -> OnnxGraph:
    """Load a graph on the GPU and run a full batch, because cuDNN is loaded lazily and can fail on the first run."""
    if (graph := OnnxGraph(path, on_cuda=True)).provider != CUDA:
        raise RuntimeError("The CUDA libraries did not load.")
    noise = np.random.default_rng(0).uniform(-1.5, 1.5, (1, channels, TEST_IMAGE_PIXELS, TEST_IMAGE_PIXELS))
    if not graph.detect(noise.astype(np.float32), 0.0):
        raise RuntimeError("The graph returned NaN scores for a test batch.")
    return graph
