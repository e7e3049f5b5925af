import numpy as np
import pytest
import safetensors.torch
import torch

from model_core.errors import McifError
from model_core.inference.bundle import BUNDLED_MODEL_DIRECTORY, FLOAT32_GRAPH_FILE, WEIGHTS_FILE
from model_core.inference.preprocessing import NetworkInput
from model_core.inference.runtime import OnnxGraph
from model_core.io.nifti import read_nifti
from model_core.training.exporting.onnx_graph import cast_weights_for_storage, check_graph_agreement, write_graph
from model_core.training.presets import PRESETS, read_bundle_preset
from tests.training.datasets import make_targets

OPTIONAL_MODULES = [
    (name, module_name)
    for name, preset in PRESETS.items()
    if "compact" in name
    for module_name, value in preset.network
    if value is True
]


def run_training_step(preset):
    """Run forward and backward on a class-2 lesion and an empty slice, and check that all weights get a gradient."""
    torch.manual_seed(0)
    detector, targets = preset.build_network(class_count=2), make_targets([[(2, (18, 8, 42, 32))], []], 64, 96)
    loss = sum(detector(torch.randn(2, preset.preprocessing.channels, 64, 96), targets).values())
    loss.backward()
    assert loss.isfinite()
    assert [name for name, weight in detector.named_parameters() if weight.grad is None] == []
    return detector.eval()


@pytest.fixture(scope="module")
def real_slices(real_data):
    """Five network inputs from a real CT. Index 1 is lesion-free; the others are from a case with a tumour."""
    cases = [
        (read_nifti(path).volume, path.name[:-7])
        for path in sorted((real_data / "lung-ct" / "labelsTr").glob("lung01_*"))
    ]
    tumour, empty = (
        next(name for labels, name in cases if labels.voxels.any() == has_lesion) for has_lesion in (True, False)
    )
    tumour, empty = (
        NetworkInput.from_volumes(
            read_nifti(real_data / "lung-ct" / "imagesTr" / f"{name}_0000.nii.gz").volume,
            None,
            None,
            read_bundle_preset(BUNDLED_MODEL_DIRECTORY).preprocessing,
        )
        for name in (tumour, empty)
    )
    middle = len(tumour.has_pet) // 2
    return np.stack(
        [tumour.build_image(middle), empty.build_image(0), *map(tumour.build_image, (middle + 1, middle - 1, 0))]
    )


@pytest.fixture(scope="module")
def bundled_detector():
    detector = read_bundle_preset(BUNDLED_MODEL_DIRECTORY).build_network(class_count=1).eval()
    detector.load_state_dict(safetensors.torch.load_file(BUNDLED_MODEL_DIRECTORY / WEIGHTS_FILE))
    return detector


@pytest.mark.slow
@pytest.mark.parametrize(("name", "module_name"), OPTIONAL_MODULES)
def test_optional_module_can_be_disabled(name, module_name):
    parameter_counts = [
        sum(weight.numel() for weight in detector.parameters())
        for detector in (
            run_training_step(PRESETS[name].disable_modules([module_name])),
            PRESETS[name].build_network(2),
        )
    ]
    assert parameter_counts[0] != parameter_counts[1]


# test_train.py covers the export of mcif-compact and cst-compact.
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PRESETS if name not in ("mcif-compact", "cst-compact")])
def test_preset_trains_and_exports(name, real_slices, full_run, tmp_path):
    detector = run_training_step(PRESETS[name])
    if name.endswith("-paper") and not full_run:
        return  # each of these exports takes a minute
    weights = cast_weights_for_storage(detector.state_dict())
    detector.load_state_dict(weights)
    safetensors.torch.save_file(weights, tmp_path / WEIGHTS_FILE)
    channels = PRESETS[name].preprocessing.channels
    write_graph(detector, channels, tmp_path / FLOAT32_GRAPH_FILE, tmp_path / WEIGHTS_FILE)
    graph = OnnxGraph(tmp_path / FLOAT32_GRAPH_FILE)
    for count in (1, 3):
        check_graph_agreement(
            detector,
            graph,
            np.ascontiguousarray(real_slices[:count, np.arange(channels) % 5, 64:192, 48:208]),
            min_score=1,
        )


@pytest.mark.parametrize("batch", [slice(0, 1), slice(1, 2), slice(0, 3), slice(0, 5)])
def test_bundled_graph_matches_pytorch_on_real_slices(batch, bundled_detector, real_slices):
    check_graph_agreement(
        bundled_detector, OnnxGraph(BUNDLED_MODEL_DIRECTORY / FLOAT32_GRAPH_FILE), real_slices[batch], min_score=0.05
    )


def test_detections_keep_batch_index_across_empty_slice(real_slices):
    assert {
        detection.slice_index
        for detection in OnnxGraph(BUNDLED_MODEL_DIRECTORY / FLOAT32_GRAPH_FILE).detect(real_slices[:3], 0.5)
    } == {0, 2}


def test_mismatching_graph_is_rejected(real_slices):
    with pytest.raises(McifError, match="export_mismatch"):
        check_graph_agreement(
            read_bundle_preset(BUNDLED_MODEL_DIRECTORY).build_network(class_count=1).eval(),
            OnnxGraph(BUNDLED_MODEL_DIRECTORY / FLOAT32_GRAPH_FILE),
            real_slices[:1],
            0.3,
        )
