"""Export the refiner to ONNX and verify the graph against PyTorch."""

from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from model_core.errors.training import ExportMismatchError
from model_core.inference.bundle import REFINER_GRAPH_FILE, REFINER_WEIGHTS_FILE
from model_core.inference.refinement.crop import CROP_SIZE, Prompt, extract_crop
from model_core.inference.refinement.refiner import Refiner
from model_core.networks.refiner import RefinerNetwork
from model_core.phantom.chest import NODULES, phantom
from model_core.training.exporting.onnx_graph import (
    MASK_TOLERANCE,
    SCORE_TOLERANCE,
    cast_weights_for_storage,
    export_onnx,
)


class _PredictWrapper(nn.Module):
    def __init__(self, network: RefinerNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, hu: Tensor, seed_index: Tensor, voxel_mm: Tensor) -> tuple[Tensor, Tensor]:
        output = self.network(hu, seed_index, voxel_mm)
        return output.score_logits.sigmoid(), output.mask_logits.sigmoid()


def write_refiner(state: dict[str, Tensor], bundle_directory: Path) -> None:
    """Write the refiner's weights and graph. Raise ExportMismatchError unless the graph agrees with PyTorch."""
    weights, wrapper = cast_weights_for_storage(state), _PredictWrapper(RefinerNetwork()).eval()
    wrapper.network.load_state_dict(weights)
    graph_path, weights_path = bundle_directory / REFINER_GRAPH_FILE, bundle_directory / REFINER_WEIGHTS_FILE
    weights_path.write_bytes(safetensors.torch.save(weights))
    example = torch.zeros(1, CROP_SIZE, CROP_SIZE, CROP_SIZE), torch.zeros(1, 3), torch.ones(1)
    names = {"input_names": ["hu", "seed_index", "voxel_mm"], "output_names": ["score", "mask"]}
    export_onnx(wrapper, example, graph_path, weights_path, **names)

    centre = np.array(NODULES[0].centre_mm)
    crop = extract_crop(phantom()[0], Prompt(centre, centre, 2 * NODULES[0].radius_mm))
    inputs = crop.voxels, np.full(3, CROP_SIZE / 2), crop.grid.thickness
    score, mask = Refiner(graph_path).run_graph(*inputs)
    with torch.no_grad():
        expected_score, expected_mask = wrapper(*(torch.tensor(np.array([value], np.float32)) for value in inputs))
    score_error, mask_error = abs(score - expected_score.item()), np.abs(mask - expected_mask.numpy()).max()
    if not (score_error <= SCORE_TOLERANCE and mask_error <= MASK_TOLERANCE):
        raise ExportMismatchError(
            f"ONNX Runtime and PyTorch disagree on the refiner's score by {score_error:.3f} and on its mask by "
            f"{mask_error:.3f}. No bundle was written. Install the pinned versions of the train extra."
        )
