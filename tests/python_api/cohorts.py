"""Run batches in the test's process, and read their tables."""

import csv
from dataclasses import dataclass, field

import mcif.analysis
from mcif.batch.runner import run_batch
from mcif.batch.study_options import StudyOptions
from model_core.options import Options
from model_core.progress import ignore_progress
from tests import studies

SEED_OPTION = f"--at={','.join(map(str, studies.RIGHT_NODULE.centre_mm))}"


@dataclass
class InProcessExecutor:
    """Analyses like LocalExecutor, without the cost of starting a subprocess."""

    concurrency = 1
    model_fingerprint = ""
    analysed_files: list = field(default_factory=list)

    def analyse(self, files, options, output_directory, scratch_directory):
        self.analysed_files.append(files)
        analysis = mcif.analysis.analyse(files.dicom, ct=files.ct, pet=files.pet, **options.model_dump())
        analysis.save(output_directory)

    def find_analysis(self, job_id):
        return None

    def stop(self):
        pass


@dataclass
class Cohort:
    """The directories `root`/in and `root`/out, and what the last batch on them did."""

    root: object
    messages: list = field(default_factory=list)
    analysis_count: int = 0

    def run(self, options_text=None, executor=None, **defaults):
        """Run a batch, and return the rows of studies.csv."""
        options, executor = StudyOptions(Options(**defaults)), executor or InProcessExecutor()
        if options_text:
            (self.root / "options.csv").write_text(options_text)
            options = StudyOptions.read_csv(self.root / "options.csv", options.defaults)
        self.messages = []
        run_batch(self.root / "in", self.root / "out", options, executor, ignore_progress, self.messages.append)
        self.analysis_count = len(executor.analysed_files)
        return read_table(self.root / "out")

    def add_study(self, patient_id, **attributes):
        return studies.save_files(make_study(patient_id, **attributes), self.root / "in" / patient_id)


def make_study(patient_id, **attributes):
    return studies.set_attributes(studies.make_slab_study(), PatientID=patient_id, **attributes)


def read_table(output_directory, name="studies.csv"):
    with (output_directory / name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
