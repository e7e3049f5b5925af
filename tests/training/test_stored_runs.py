"""Compatibility with first-release runs. run-1.json has one's run record and checkpoint tensor shapes."""

import json

import pytest
import torch

from model_core.inference.bundle import BUNDLED_MODEL_DIRECTORY
from model_core.training.initialization import InitialCheckpoint
from model_core.training.runs import Checkpoint, TrainingRun
from tests.processes import ROOT, run_cli_checked
from tests.test_stored_formats import contains_subset
from tests.training.datasets import write_nnunet_dataset

STORED = json.loads((ROOT / "tests" / "stored" / "run-1.json").read_bytes())


@pytest.fixture
def stored_run(tmp_path):
    """A run directory with random tensors of the stored shapes. The real tensors would take 60 MB."""
    torch.manual_seed(0)
    tensors = {}
    for name, shape in STORED["shapes"].items():
        section, _, key = name.partition("/")
        tensors[name] = torch.rand(shape) / 100
        if section == "network":
            tensors[f"averaged/{key}"] = tensors[name].clone()
        else:
            tensors |= {f"{section}/exp_avg_sq": torch.ones(shape), f"{section}/step": torch.tensor(1.0)}
    run = TrainingRun.model_validate(STORED["run"])
    assert contains_subset(run.model_dump(mode="json"), STORED["run"])
    run.plan.datasets, run.plan.init = [write_nnunet_dataset(tmp_path / "set")], BUNDLED_MODEL_DIRECTORY.resolve()
    Checkpoint(run, tensors).save(tmp_path)
    return tmp_path


def test_stored_weights_load_into_current_network(stored_run):
    initial_checkpoint = InitialCheckpoint.open(stored_run)
    assert initial_checkpoint.preset.preprocessing.channels == 5
    assert initial_checkpoint.preset.build_network(class_count=1).load_state_dict(initial_checkpoint.weights) == (
        [],
        [],
    )


def test_stored_run_resumes_with_stored_recipe(stored_run):
    run_cli_checked("train", stored_run / "set", "--init", "mcif-compact", "--steps", 3, "--out", stored_run)
    run = Checkpoint.load(stored_run).run
    assert run.steps == 3
    stored_recipe = STORED["run"]["plan"]["preset"]["recipe"]
    assert run.plan.preset.recipe.model_dump(mode="json") == stored_recipe | {
        "fine_tuning_share": 1,
        "min_fine_tuning_patients": 1,
    }
