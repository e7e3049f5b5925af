"""Write a batch's tables, keeping a copy of any that the user has edited."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from xlsxwriter.exceptions import FileCreateError

from model_core.outputs import tables
from model_core.outputs.directory import OutputManifest, read_manifest, stage_manifest
from model_core.outputs.tables import LESIONS, STUDIES, WORKBOOK, TableEntry
from model_core.outputs.transaction import open_transaction

TABLE_NAMES = STUDIES, LESIONS, WORKBOOK
TABLES_MANIFEST_FILE = ".mcif-tables.json"


def write_tables(
    directory: Path, entries: Iterable[TableEntry], scratch_directory: Path, notify: Callable[[str], None]
) -> Counter[str]:
    """Replace the tables in one pass over `entries`, and return the row count of studies.csv by status."""
    status_counts: Counter[str] = Counter()
    with open_transaction(directory, notify) as transaction:
        studies_path, lesions_path, workbook_path = (transaction.staging_path / name for name in TABLE_NAMES)
        with (
            studies_path.open("wb") as studies,
            lesions_path.open("wb") as lesions,
            workbook_path.open("wb") as workbook,
        ):
            csv_files = {STUDIES: studies, LESIONS: lesions}

            def write_csv_rows() -> Iterator[TableEntry]:
                for entry in entries:
                    status_counts[entry.status] += 1
                    for table, file in csv_files.items():
                        file.write(tables.encode_csv_rows(table, entry))
                    yield entry

            for table, file in csv_files.items():
                file.writelines(tables.iter_csv_chunks(table, []))
            try:
                tables.write_workbook(write_csv_rows(), workbook, scratch_directory)
            except FileCreateError as error:  # XlsxWriter's wrapper of an OSError
                raise OSError(f"{WORKBOOK} cannot be written: {error}") from error
        stage_manifest(transaction.staging_path / TABLES_MANIFEST_FILE, OutputManifest())
        previous_manifest = read_manifest(directory / TABLES_MANIFEST_FILE) or OutputManifest()
        transaction.commit({name: previous_manifest.files.get(name) for name in TABLE_NAMES})
    return status_counts
