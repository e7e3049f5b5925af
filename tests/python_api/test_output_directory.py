import os
from contextlib import suppress
from functools import cache, partial
from itertools import count

import pytest

from model_core.errors.files import OutputExistsError
from model_core.outputs.directory import open_output_directory
from model_core.outputs.transaction import recover_directory
from model_core.result import Review
from tests.python_api.faults import inject_fault, raise_disk_full, run_until_killed
from tests.python_api.synthetic_results import make_model_result, make_timepoint

RESULTS, IMAGES = ("result.json", "labels.nii.gz"), ("ct.nii.gz",)


@cache
def make_content(name, text):
    """Return `text`, or for result.json a result with that UID. It is a reader's if `text` starts with "reader"."""
    if name != "result.json":
        return text
    result = make_timepoint().result if text.startswith("reader") else make_model_result()
    return result.model_copy(update={"result_uid": text}).model_dump_json()


def make_contents(names, text):
    return {name: make_content(name, text) for name in names}


def write_outputs(output_path, patient_id, text=None, names=RESULTS, **options):
    with open_output_directory(output_path, names, **options) as directory:
        directory.set_study("1.2.3", patient_id)
        for name, content in make_contents(names, text or patient_id).items():
            (directory.staging_path / name).write_text(content)


def read_contents(directory, pattern="[!.]*"):
    return {path.name: path.read_text() for path in directory.glob(pattern) if path.is_file()}


def read_backups(directory):
    return read_contents(directory.with_suffix(".earlier"), "*/*")


@pytest.fixture
def output_path(tmp_path):
    write_outputs(tmp_path / "out", "A")
    (tmp_path / "out" / "notes.txt").write_text("mine")
    return tmp_path / "out"


def test_different_patient_moves_previous_outputs_to_backup(output_path):
    write_outputs(output_path, "A", names=IMAGES)
    write_outputs(output_path, "B")
    assert read_contents(output_path) == make_contents(RESULTS, "B") | {"notes.txt": "mine"}
    assert read_backups(output_path) == make_contents(RESULTS + IMAGES, "A")


def test_same_study_replaces_only_rewritten_files(output_path):
    write_outputs(output_path, "A", names=IMAGES)
    os.utime(output_path / "labels.nii.gz", (0, 0))
    write_outputs(output_path, "A", "new")
    assert read_contents(output_path) == make_contents(RESULTS, "new") | {"ct.nii.gz": "A", "notes.txt": "mine"}
    assert list(output_path.parent.glob("out*")) == [output_path]


def test_edit_that_keeps_size_and_time_is_backed_up(output_path):
    status = (labels := output_path / "labels.nii.gz").stat()
    labels.write_text("C")
    os.utime(labels, ns=(status.st_atime_ns, status.st_mtime_ns))
    write_outputs(output_path, "A")
    assert read_backups(output_path) == {"labels.nii.gz": "C"}


@pytest.mark.parametrize(("patient_id", "names"), [("A", RESULTS), ("B", RESULTS), ("B", IMAGES)])
def test_reader_result_is_replaced_only_on_request_and_is_backed_up(output_path, patient_id, names):
    write_outputs(output_path, "A", "reader")
    with pytest.raises(OutputExistsError, match="reader's segmentation"):
        write_outputs(output_path, patient_id, names=names)
    assert read_contents(output_path) == make_contents(RESULTS, "reader") | {"notes.txt": "mine"}
    write_outputs(output_path, patient_id, names=names, overwrite=True)
    assert read_backups(output_path) == make_contents(RESULTS, "reader")


def test_unsigned_revision_is_kept_like_reader_result(output_path):
    revision = make_model_result().model_copy(
        update={"review": Review(predecessor_uid="1", rejected=[], device="pacs")}
    )
    (output_path / "result.json").write_text(revision.model_dump_json())
    with pytest.raises(OutputExistsError, match="reader's segmentation"):
        write_outputs(output_path, "A")


def test_saving_same_reader_result_again_makes_no_backup(output_path):
    for _ in range(2):
        write_outputs(output_path, "A", "reader", overwrite=True)
    assert read_backups(output_path) == {}


def test_masks_beside_unreadable_result_are_backed_up(output_path):
    (output_path / "result.json").write_text("{")
    write_outputs(output_path, "A", "new")
    assert read_backups(output_path) == {"result.json": "{", "labels.nii.gz": "A"}


def test_failed_command_changes_nothing(output_path):
    before = set(output_path.parent.rglob("*")), read_contents(output_path, "*")
    for path in (output_path, output_path / "new" / "nested"):
        with suppress(ZeroDivisionError), open_output_directory(path, RESULTS) as directory:
            (directory.staging_path / "labels.nii.gz").write_text("half")
            raise ZeroDivisionError
    assert (set(output_path.parent.rglob("*")), read_contents(output_path, "*")) == before


@pytest.mark.parametrize("is_killed", [False, True])
def test_write_is_all_or_nothing_at_every_interruption(is_killed, tmp_path):
    old, new = make_contents(RESULTS, "reader 1"), make_contents(RESULTS, "reader 2")
    for call_index in count():
        write_outputs(output_path := tmp_path / str(call_index), "A", "reader 1")
        replace_outputs = partial(write_outputs, output_path, "A", "reader 2", overwrite=True)
        if is_killed:
            was_interrupted = run_until_killed(replace_outputs, call_index)
        else:
            was_interrupted = True
            with suppress(OSError), inject_fault(call_index, raise_disk_full):
                replace_outputs()
                was_interrupted = call_index < 20  # mkdir ignores an error if the directory exists
        assert (contents := read_contents(output_path)) in (old, new) or "result.json" not in contents
        recover_directory(output_path, print)
        assert (read_contents(output_path), read_backups(output_path)) in [(old, {}), (new, old)]
        assert {path.name for path in output_path.glob(".*")} == {".mcif.json"}
        if not was_interrupted:
            break
    assert call_index > 10


def test_concurrent_command_is_rejected(output_path):
    with pytest.raises(OutputExistsError, match="Another mcif command"), open_output_directory(output_path, RESULTS):
        write_outputs(output_path, "A")


@pytest.mark.parametrize(("names", "inputs"), [(("notes.txt",), ()), (RESULTS, ("labels.nii.gz",))])
def test_unmanaged_file_or_input_is_never_overwritten(output_path, names, inputs):
    before = read_contents(output_path)
    with pytest.raises(OutputExistsError):
        write_outputs(output_path, "A", "new", names, inputs=[output_path / name for name in inputs])
    assert read_contents(output_path) == before


def test_converted_images_used_as_inputs_are_kept(tmp_path):
    write_outputs(tmp_path / "out", "A", names=IMAGES)
    write_outputs(tmp_path / "out", "no ID", inputs=[tmp_path / "out" / "ct.nii.gz"])
    assert read_contents(tmp_path / "out").keys() == {*RESULTS, *IMAGES}
