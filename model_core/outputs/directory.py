"""A command's output directory, which contains the files of only one study and only from successful runs."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, ValidationError

from model_core.errors.files import OutputExistsError
from model_core.outputs.artifact_names import ARTIFACTS, RESULT
from model_core.outputs.transaction import FileSignature, Transaction, compute_digest, open_transaction
from model_core.result import Result

OUTPUT_MANIFEST_FILE = ".mcif.json"


class OutputManifest(BaseModel):
    """The files that MCIF wrote to a directory, and the study that they belong to."""

    study: str | None = None  # a SHA-256 digest, so that the manifest contains no patient identifier
    files: dict[str, FileSignature | None] = {}


class OutputDirectory:
    """An open output directory. Call `set_study`, and write the files to `staging_path`."""

    def __init__(self, transaction: Transaction, names: Collection[str], inputs: Iterable[Path | None]) -> None:
        self.staging_path = transaction.staging_path
        self._transaction, self._path, self._names = transaction, transaction.path, set(names)
        self._input_names = {path.name for path in inputs if path and path.parent.resolve() == self._path.resolve()}
        self._previous_result = read_result(self._path)
        self._previous_manifest = read_manifest(self._path / OUTPUT_MANIFEST_FILE) or OutputManifest(
            files=dict.fromkeys(ARTIFACTS if self._previous_result else ())  # release 0.1.0 wrote no manifest
        )
        self._study_digest: str | None = None

    def set_study(self, study_uid: str, patient_id: str | None) -> None:
        self._study_digest = hashlib.sha256(f"{study_uid} {patient_id or ''}".encode(errors="replace")).hexdigest()

    def check_replaceable(self, names: Collection[str], overwrite: bool) -> None:
        """Raise OutputExistsError if one of `names` is an input, a foreign file, or a reader's result to be kept."""
        for name in self._list_existing(names):
            if name in self._input_names or name not in self._previous_manifest.files:
                reason = "is an input" if name in self._input_names else "is not recorded as written by MCIF"
                raise OutputExistsError(
                    f"{self._path / name} {reason}, and would be overwritten. Choose another output directory."
                )
        if RESULT in names and not overwrite and self._previous_result and has_user_edits(self._previous_result):
            raise OutputExistsError(
                f"{self._path} contains a reader's segmentation. Choose another output directory, or replace it by "
                "passing --overwrite to predict or submit, or overwrite=True to save."
            )

    def commit(self, overwrite: bool) -> None:
        files = {
            name: self._previous_manifest.files[name] for name in self._list_existing(self._previous_manifest.files)
        }
        is_same_study = self._study_digest == self._previous_manifest.study
        # If an input is one of the previous files, the new output is derived from them, so they stay.
        outgoing_names = self._names if is_same_study or self._input_names & files.keys() else self._names | set(files)
        self.check_replaceable(outgoing_names, overwrite)
        can_delete = is_same_study and (RESULT not in self._names or self._is_previous_result_reproducible())
        outgoing_files = {name: files[name] if can_delete else None for name in outgoing_names & files.keys()}
        kept_files = {name: files[name] for name in files.keys() - outgoing_names}
        stage_manifest(
            self.staging_path / OUTPUT_MANIFEST_FILE, OutputManifest(study=self._study_digest, files=kept_files)
        )
        self._transaction.commit(outgoing_files)

    def _is_previous_result_reproducible(self) -> bool:
        """Return whether the previous result is a model's, or is the same as the staged one."""
        previous, staged = self._previous_result, read_result(self.staging_path)
        if not previous or not staged:
            return False
        return not has_user_edits(previous) or previous.result_uid == staged.result_uid

    def _list_existing(self, names: Iterable[str]) -> list[str]:
        return sorted(
            name for name in names if name == Path(name).name and (self._path / name).exists(follow_symlinks=False)
        )


@contextmanager
def open_output_directory(
    path: Path,
    names: Collection[str],
    inputs: Iterable[Path | None] = (),
    notify: Callable[[str], None] = lambda message: None,
    overwrite: bool = False,
) -> Iterator[OutputDirectory]:
    """Replace the files `names` of the directory `path` when the block ends. If it raises, nothing changes.

    Replaced files move to `<path>.earlier`, unless they are unedited, of the same study and not a reader's. If the
    study is a different one, its other files move there too. A reader's result is replaced only with `overwrite`.
    `inputs`, and files that MCIF did not write, are never modified.
    """
    with open_transaction(path, notify) as transaction:
        output_directory = OutputDirectory(transaction, names, inputs)
        output_directory.check_replaceable(names, overwrite)
        yield output_directory
        output_directory.commit(overwrite)


def has_user_edits(result: Result) -> bool:
    """Return whether the model cannot reproduce `result`: it has supplied masks, or is a revision, signed or not."""
    return result.review is not None or result.model is None


def read_result(directory: Path) -> Result | None:
    """Return the result in `directory`, or None if it is missing or invalid."""
    try:
        return Result.model_validate_json((directory / RESULT).read_bytes())
    except FileNotFoundError, NotADirectoryError, ValidationError:
        return None


def read_manifest(path: Path) -> OutputManifest | None:
    try:
        return OutputManifest.model_validate_json(path.read_bytes())
    except FileNotFoundError, ValidationError:
        return None


def stage_manifest(path: Path, manifest: OutputManifest) -> None:
    """Write `manifest` to `path` in a staging directory, adding the digests of the files beside it."""
    manifest.files |= {file.name: compute_digest(file) for file in path.parent.iterdir()}
    path.write_text(manifest.model_dump_json(), encoding="utf-8")
