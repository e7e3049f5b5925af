import os

import pytest

from model_core.errors import McifError
from workers.backend import make_private_directory
from workers.storage.scratch import PREFIX, ScratchSpace
from workers.storage.store import FilesystemStore


def test_only_abandoned_scratch_directories_are_removed(tmp_path):
    live, abandoned, unrelated = ScratchSpace(tmp_path).path, tmp_path / f"{PREFIX}dead", tmp_path / "thesis"
    for directory in (live, abandoned, unrelated):
        directory.mkdir(exist_ok=True)
        os.utime(directory, (0, 0))
    ScratchSpace(tmp_path)
    assert [directory.exists() for directory in (live, abandoned, unrelated)] == [True, False, True]


def test_world_writable_data_directory_is_rejected(tmp_path):
    tmp_path.chmod(0o1777)
    with pytest.raises(McifError, match="shared with other users"):
        make_private_directory(tmp_path)


@pytest.mark.parametrize("operation", [FilesystemStore.list_files, FilesystemStore.erase])
def test_unreadable_directory_raises(operation, tmp_path):
    (tmp_path / "jobs").symlink_to("jobs")  # fails even for root
    with pytest.raises(OSError):
        operation(FilesystemStore(tmp_path), "jobs/1/")
