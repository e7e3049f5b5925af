import numpy as np
import pytest
import safetensors.torch
import torch

from model_core.imaging.geometry import Volume
from model_core.imaging.lungs import segment_lungs
from model_core.inference.bundle import BUNDLED_MODEL_DIRECTORY, REFINER_WEIGHTS_FILE, Bundle
from model_core.inference.refinement.crop import CROP_SIZE, Prompt, extract_crop
from model_core.training.datasets.cases import LabelledScan
from model_core.training.refiner.batches import generate_batch
from model_core.training.refiner.cases import build_refiner_case
from model_core.training.refiner.corpus import Anchors, Corpus
from model_core.training.runs import Checkpoint
from tests.processes import run_cli_checked
from tests.training.datasets import make_labelled_slab, write_nnunet_dataset


@pytest.fixture(scope="module")
def scan():
    return LabelledScan(*make_labelled_slab())


@pytest.fixture(scope="module")
def case(scan):
    return build_refiner_case(scan, segment_lungs(scan.ct), [], 0, "patient")


def test_training_crop_matches_served_crop(scan, case):
    (anchor,) = case.anchors["lesion"]
    served = extract_crop(scan.ct, Prompt.from_mask(Volume(scan.lesions, scan.labels.grid)))
    offsets_mm = (np.indices(served.grid.shape) - (CROP_SIZE - 1) / 2) * served.grid.thickness
    corpus = Corpus([case], [], torch.device("cpu"))
    crops = corpus.resample(Anchors(np.array([0]), anchor[None, :3], anchor[3:4]), corpus.to_tensor(offsets_mm[None]))
    assert np.abs(crops.hu[0].numpy() - served.voxels).mean() < 20
    assert crops.fraction.sum() * served.grid.voxel_ml[0] == pytest.approx(4 / 3 * np.pi * 1.5**3, rel=0.05)


def test_seed_is_inside_lesion_only_in_positive_samples(case):
    torch.manual_seed(0)
    batch = generate_batch(Corpus([case], [], torch.device("cpu")), 12, np.random.default_rng(0))
    fraction_at_seed = batch.fraction[range(12), *batch.seed_index.round().long().T]
    assert torch.equal((fraction_at_seed > 0.5)[batch.has_score_loss], batch.is_lesion[batch.has_score_loss])
    assert 0 < batch.is_lesion.sum() < 12
    assert batch.hu.isfinite().all()


def test_refiner_is_fine_tuned_without_changing_detector(tmp_path):
    dataset, parent = write_nnunet_dataset(tmp_path / "set"), Bundle.open(BUNDLED_MODEL_DIRECTORY).manifest
    run_cli_checked("train", dataset, "--init", "mcif-compact", "--steps", 0, "--refiner-steps", 1, "--out", tmp_path)
    run = Checkpoint.load(tmp_path).run
    assert (run.to_training_record(), run.refiner.training.previous) == (parent.training, parent.refiner.training)
    before, after = (
        safetensors.torch.load_file(directory / REFINER_WEIGHTS_FILE)["score_head.1.weight"]
        for directory in (BUNDLED_MODEL_DIRECTORY, tmp_path)
    )
    assert 0 < (after - before).abs().max() < 0.001
