"""Create ONNX Runtime sessions."""

import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads this on import, and enables telemetry by default
import onnxruntime

__all__ = ["CPU", "CUDA", "CUDA_OPTIONS", "create_session", "onnxruntime"]

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# TF32 is on by default, and keeps only 10 bits of a float32.
CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": "0"}


def create_session(path: Path, on_cuda: bool = False) -> onnxruntime.InferenceSession:
    """Return a session whose calls each use one CPU core, which is more efficient than intra-op parallelism."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    if on_cuda:
        onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(path, options, providers=[(CUDA, CUDA_OPTIONS), CPU] if on_cuda else [CPU])
    session.disable_fallback()
    return session
