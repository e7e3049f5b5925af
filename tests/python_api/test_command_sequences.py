"""Random sequences of predict, measure and batch on one directory, with errors and kills, never lose a reader's mask.

The commands are the real ones. Only the image processing is replaced: labels.nii.gz contains the result's UID.
"""

import random
from contextlib import suppress
from functools import partial
from itertools import count

from mcif import analysis, models
from mcif.batch import runner
from mcif.batch.studies import StudyIdentity
from model_core.errors.study import NoLungsError
from model_core.outputs import artifacts
from model_core.outputs.directory import read_result
from model_core.outputs.transaction import recover_directory
from tests import studies
from tests.processes import run_cli
from tests.python_api.cohorts import SEED_OPTION, Cohort, make_study
from tests.python_api.faults import inject_fault, raise_disk_full, run_until_killed
from tests.python_api.synthetic_results import make_model_result, make_timepoint

STEP_COUNT = 30


class Workspace:
    """A batch of one study, and the reader's masks that must survive."""

    def __init__(self, root, generator):
        (header,) = make_study("a")[:1]
        self.input_directory = studies.save_files([header], root / "in")
        self.root, self.generator, self.cohort = root, generator, Cohort(root)
        self.directory = root / "out" / StudyIdentity.from_header(header).directory_name
        self.reader_result = make_timepoint(study_instance_uid=header.StudyInstanceUID).result
        self.model_result = self.reader_result.model_copy(update={"model": make_model_result().model})
        self.saved_masks, self.step_numbers = set(), count()
        self.result_uid, self.is_study_invalid = "", False

    def make_analysis(self, result, *paths, **options):
        if self.is_study_invalid:
            raise NoLungsError("There are no lungs.")
        return analysis.Analysis(None, None, result.model_copy(update={"result_uid": self.result_uid}), [])

    def run_command(self, name):
        if name == "batch":
            with suppress(OSError):
                (row,) = self.cohort.run(score_threshold=self.generator.choice([0.4, 0.6]))
                result = read_result(self.directory)
                assert row["status"] != "succeeded" or row["result_uid"] == result.result_uid
        else:
            command, *options = name.split()
            run_cli(command, self.input_directory, "--out", self.directory, *options)

    def run_step(self):
        name = self.generator.choice(["predict", "predict --overwrite", f"measure {SEED_OPTION}", "batch", "batch"])
        fault = self.generator.choice([None, None, "invalid study", "disk full", "kill", "kill"])
        call_index = self.generator.randrange(70 if name == "batch" else 18)
        self.result_uid, self.is_study_invalid = f"{name} {next(self.step_numbers)}", fault == "invalid study"
        before, was_reviewed = self.read_files(), (result := read_result(self.directory)) and result.is_reviewed
        was_clean = not (self.directory / ".mcif-staging").exists()
        if fault == "kill":
            run_until_killed(partial(self.run_command, name), call_index)
        else:
            with inject_fault(call_index if fault == "disk full" else -1, raise_disk_full):
                self.run_command(name)
        is_request = name not in ("predict", "batch")
        if was_clean and ((was_reviewed and not is_request) or (self.is_study_invalid and name != "batch")):
            assert self.read_files() == before
        if name.startswith("measure") and not fault:
            assert read_result(self.directory).result_uid == self.result_uid

    def edit_mask(self):
        if (labels := self.directory / "labels.nii.gz").exists() and (result := read_result(self.directory)):
            self.saved_masks.discard(labels.read_text())  # the reader overwrites it
            labels.write_text(content := f"{result.result_uid}, edit {next(self.step_numbers)}")
            self.saved_masks.add(content)

    def check_invariants(self):
        if result := read_result(self.directory):
            mask = (self.directory / "labels.nii.gz").read_text()
            assert mask.partition(", edit")[0] == result.result_uid
            self.saved_masks |= {mask} if result.is_reviewed else set()
        assert self.saved_masks <= {path.read_text() for path in self.root.rglob("labels.nii.gz")}

    def read_files(self):
        return {path.name: path.read_bytes() for path in self.directory.glob("*") if path.is_file()}


def write_artifacts(analysis_output, directory, timer):
    (directory / "labels.nii.gz").write_text(analysis_output.result.result_uid)
    (directory / "result.json").write_text(analysis_output.result.model_dump_json())
    return analysis_output.result


def test_no_sequence_of_commands_loses_reader_mask(full_run, monkeypatch, tmp_path):
    for seed in range(40 if full_run else 3):
        check_sequence(seed, monkeypatch, tmp_path / f"seed-{seed}")


def check_sequence(seed, monkeypatch, root):
    workspace = Workspace(root, generator := random.Random(seed))
    monkeypatch.setattr(analysis, "analyse", partial(workspace.make_analysis, workspace.model_result))
    monkeypatch.setattr(analysis, "measure", partial(workspace.make_analysis, workspace.reader_result))
    monkeypatch.setattr(artifacts, "write_artifacts", write_artifacts)
    monkeypatch.setattr(models, "load_model", lambda name: None)
    monkeypatch.setattr(runner, "MAX_TABLE_TIME_FRACTION", 1e-9)  # so that the writes do not depend on timing
    for _ in range(STEP_COUNT):
        workspace.run_step() if generator.random() < 0.9 else workspace.edit_mask()
        workspace.check_invariants()
    recover_directory(workspace.directory, print)
    workspace.check_invariants()
    workspace.is_study_invalid = False
    assert [row["status"] for row in workspace.cohort.run()] == ["succeeded"]
    workspace.check_invariants()
