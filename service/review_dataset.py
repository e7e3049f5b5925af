"""Export reviewed jobs as a dataset in nnU-Net layout, for `mcif train`."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from mcif.client import Client, JobJson
from model_core.errors.commands import NothingReviewedError
from model_core.errors.files import OutputExistsError
from model_core.imaging.geometry import Volume
from model_core.io.nifti import read_nifti, write_labels
from model_core.outputs.artifact_names import CT_IMAGE, LESION_IMAGE, SUV_IMAGE
from model_core.progress import ProgressCallback

TUMOUR_CLASS = "tumor"  # the class name in the bundled model


def export_reviewed_jobs(client: Client, output_directory: Path, progress: ProgressCallback) -> int:
    """Export the latest signed revision of each study, and return the number of cases.

    Patient IDs are replaced by sequential numbers, in the order of each patient's first job.
    """
    if output_directory.exists() and any(output_directory.iterdir()):
        raise OutputExistsError(f"{output_directory} is not empty. Choose another --out.")
    reviewed_jobs = sorted(filter(_list_signed_revisions, client.jobs(status="succeeded")), key=lambda job: job["id"])
    jobs_by_review_time = sorted(reviewed_jobs, key=lambda job: _list_signed_revisions(job)[-1]["created_at"])
    latest_job_by_study = {job["study_instance_uid"]: job for job in jobs_by_review_time}
    if not latest_job_by_study:
        raise NothingReviewedError("No signed review is visible to this API key. A sender's edits do not count.")
    patient_numbers = {
        patient: number for number, patient in enumerate(dict.fromkeys(map(_get_patient_key, reviewed_jobs)), start=1)
    }
    for subdirectory in ("imagesTr", "labelsTr"):
        (output_directory / subdirectory).mkdir(parents=True)
    classes: dict[str, int] = {}
    study_counts: Counter[str] = Counter()
    for index, job in enumerate(latest_job_by_study.values()):
        progress("download", index / len(latest_job_by_study))
        study_counts[_get_patient_key(job)] += 1
        _save_case(
            client,
            job,
            output_directory,
            f"patient{patient_numbers[_get_patient_key(job)]:04}_z{study_counts[_get_patient_key(job)]}",
            classes,
        )
    description = {
        "description": "Model-labelled lesions as a reader accepted or edited them, and those that the reader added.",
        "channel_names": {"0": "CT", "1": "SUV"},
        "labels": {"background": 0} | classes,
        "numTraining": len(latest_job_by_study),
        "file_ending": ".nii.gz",
    }
    (output_directory / "dataset.json").write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")
    return len(latest_job_by_study)


def _list_signed_revisions(job: JobJson) -> list[dict[str, Any]]:
    return [revision for revision in job["revisions"][1:] if not revision.get("device")]


def _get_patient_key(job: JobJson) -> str:
    return str(job["study"]["patient_id"] or job["study_instance_uid"])


def _get_class_name(lesion: dict[str, Any]) -> str:
    """Return the lesion's class. Nodes and metastases have their own, so they are not trained as tumours by default."""
    if lesion["kind"] in ("node", "metastasis"):
        return str(lesion["kind"])
    return TUMOUR_CLASS if lesion["origin"] == "reader" else str(lesion["label"])


def _save_case(client: Client, job: JobJson, output_directory: Path, name: str, classes: dict[str, int]) -> None:
    ct_path, suv_path = (output_directory / "imagesTr" / f"{name}_{channel:04}.nii.gz" for channel in range(2))
    labels_path = output_directory / "labelsTr" / f"{name}.nii.gz"
    revision_query = {"revision": _list_signed_revisions(job)[-1]["number"]}
    for image, path in {CT_IMAGE: ct_path, SUV_IMAGE: suv_path, LESION_IMAGE: labels_path}.items():
        if image in job["links"]:
            path.write_bytes(client.request("GET", job["links"][image], params=revision_query).content)
    lesions = client.request("GET", job["links"]["result"], params=revision_query).json()["lesions"]
    class_by_lesion_id = [0, *(classes.setdefault(_get_class_name(lesion), len(classes) + 1) for lesion in lesions)]
    lesion_labels = read_nifti(labels_path).volume
    write_labels(Volume(np.array(class_by_lesion_id, np.uint8)[lesion_labels.voxels], lesion_labels.grid), labels_path)
    if not suv_path.exists():
        # The dataset reader treats an all-zero SUV channel as a study without PET.
        write_labels(Volume(np.zeros(lesion_labels.grid.shape, np.uint8), lesion_labels.grid), suv_path)
