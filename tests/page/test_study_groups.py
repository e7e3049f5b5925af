"""The page groups dropped files by study. Node.js runs the page's module on files that pydicom wrote."""

import gzip
import json
import zipfile

import pytest
from pydicom import Dataset
from pydicom.uid import ImplicitVRLittleEndian

from tests import studies
from tests.processes import ROOT, require_executable, run_command

MODULE_URI = (ROOT / "service/page/worklist/study-groups.js").as_uri()
GROUPING_SCRIPT = """
import { readFileSync } from "node:fs";
const { groupFilesByStudy } = await import(process.argv[1]);
const paths = JSON.parse(process.argv[2]);
const groups = await groupFilesByStudy(paths.map((path) => ({ path, file: new File([readFileSync(path)], path) })));
console.log(JSON.stringify(groups.map(({ name, files }) => [name, files.map((file) => file.name)])));
"""


@pytest.fixture
def group_files(tmp_path):
    def group(files):
        for path, content in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_bytes(content if isinstance(content, bytes) else studies.encode_instance(content))
        arguments = "--input-type=module", "--eval", GROUPING_SCRIPT, MODULE_URI, json.dumps(list(files))
        return dict(json.loads(run_command(require_executable("node"), *arguments, cwd=tmp_path)))

    return group


def make_ct_and_pet():
    study = studies.make_slab_study()
    return [studies.filter_modality(study, modality)[0] for modality in ("CT", "PT")]


def test_each_archive_is_grouped_by_its_study(group_files):
    (ct, pet), second, third = (make_ct_and_pet() for _ in range(3))
    files = {
        "ct.zip": studies.build_zip([ct], zipfile.ZIP_DEFLATED),
        "second.zip": studies.build_zip(second),
        "third.tar.gz": gzip.compress(studies.build_tar(third)),
        "pet.zip": studies.build_zip([pet], zipfile.ZIP_DEFLATED),
        "broken.zip": b"PK\x03\x04 truncated",
        "notes.txt": b"not a study",
    }
    expected_groups = {name: [name] for name in ("second.zip", "third.tar.gz", "broken.zip")}
    assert group_files(files) == expected_groups | {"ct.zip and 1 more": ["ct.zip", "pet.zip"]}


@pytest.mark.parametrize("is_implicit", [False, True])
def test_directories_are_grouped_by_top_level_study_uid(group_files, is_implicit):
    (ct, pet), (other_ct, report) = make_ct_and_pet(), make_ct_and_pet()
    reference = Dataset()
    reference.StudyInstanceUID = other_ct.StudyInstanceUID
    reference.is_undefined_length_sequence_item = True
    pet.RelatedSeriesSequence = [reference]
    pet["RelatedSeriesSequence"].is_undefined_length = True
    report.Modality, report.StudyInstanceUID = "SR", "1.2.3"
    if is_implicit:
        pet.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    files = {"all/a/CT/1": ct, "all/a/PET/1": pet, "all/a/pet.7z": b"7z", "all/b/1": other_ct, "all/b/2": report}
    assert group_files(files | {"all/README": b"text"}) == {"all/a": list(files)[:3], "all/b": list(files)[3:]}


def test_files_without_images_are_one_group(group_files):
    assert group_files({"a.txt": b"text", "b.nii": b""}) == {"a.txt and 1 more": ["a.txt", "b.nii"]}
