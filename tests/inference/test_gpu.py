"""The tests of `make test-gpu`. They also print the GPU's speed and memory use."""

import json
import subprocess
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from model_core.imaging.lungs import segment_lungs
from model_core.inference.bundle import BUNDLED_MODEL_DIRECTORY, GRAPH_FILES
from model_core.inference.detection import find_lesions
from model_core.inference.runtime import Model
from model_core.inference.sessions import CPU, CUDA, CUDA_OPTIONS, onnxruntime
from model_core.phantom.chest import phantom
from model_core.system.cores import count_gpus
from tests.processes import run_cli_checked

pytestmark = pytest.mark.skipif(not count_gpus(), reason="this machine has no GPU")


def read_gpu_megabytes():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query, text=True).split()))


@pytest.mark.parametrize(("requested_precision", "precision"), [("float32", "float32"), ("auto", "float16")])
def test_gpu_matches_cpu_without_memory_growth(requested_precision, precision):
    ct, suv = phantom()
    region, model = segment_lungs(ct).region, Model(BUNDLED_MODEL_DIRECTORY, "cuda", requested_precision)
    reference = Model(BUNDLED_MODEL_DIRECTORY, "cpu", "float32")
    reference.graph.requires_fixed_shape = True  # disables striding and cropping, so both get the same input
    cpu, gpu = (find_lesions(ct, suv, region, item) for item in (reference, model))
    assert (model.graph.provider, model.precision) == (CUDA, precision)
    assert [item.score for item in gpu.lesions] == pytest.approx([item.score for item in cpu.lesions], abs=0.005)
    assert np.count_nonzero(gpu.labels.voxels != cpu.labels.voxels) <= 0.01 * np.count_nonzero(cpu.labels.voxels)
    before, started = read_gpu_megabytes(), time.perf_counter()
    for _ in range(10):
        find_lesions(ct, suv, region, model)
    print(
        f"{precision}: {(time.perf_counter() - started) / 10:.3f} s a study. The GPUs hold {read_gpu_megabytes()} MB."
    )
    assert read_gpu_megabytes() <= 1.1 * before


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_no_expensive_node_falls_back_to_cpu(precision, tmp_path):
    channels = Model(BUNDLED_MODEL_DIRECTORY, "cuda").manifest.preprocessing.channels
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(
        BUNDLED_MODEL_DIRECTORY / GRAPH_FILES[precision], options, providers=[(CUDA, CUDA_OPTIONS), CPU]
    )
    session.run(None, {"images": np.zeros((4, channels, 192, 224), np.float32), "min_score": np.array(0, np.float32)})
    nodes = [event["args"] for event in json.loads(Path(session.end_profiling()).read_text()) if event["cat"] == "Node"]
    on_cpu = Counter(node["op_name"] for node in nodes if node.get("provider") == CPU)
    print(f"Of {len(nodes)} nodes, these run on the CPU: {dict(on_cpu)}")
    assert not {"Conv", "ConvTranspose", "Gemm", "MatMul", "RoiAlign"} & set(on_cpu)


def test_gpu_training_converges_and_exports(tmp_path):
    import torch

    from tests.training.datasets import write_nnunet_dataset

    dataset = write_nnunet_dataset(tmp_path / "set")
    run_cli_checked("train", dataset, "--init", "mcif-compact", "--steps", 100, "--out", tmp_path / "run")
    run, peak = json.loads((tmp_path / "run" / "run.json").read_text()), torch.cuda.max_memory_allocated()
    print(f"Training: {run['samples'] / run['seconds']:.0f} samples a second, in {peak / 1e6:.0f} MB")
    run_cli_checked("export", tmp_path / "run", "--out", tmp_path / "bundle")
    run_cli_checked("evaluate", dataset, "--model", tmp_path / "bundle", "--out", tmp_path)
    assert peak > 0
    assert json.loads((tmp_path / "metrics.json").read_text())["dice"] > 0.8
