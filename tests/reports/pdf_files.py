"""Read PDF files with Poppler."""

import subprocess

from tests.processes import require_executable


def extract_pages(pdf):
    """Return the text of each page of the bytes `pdf`, with whitespace collapsed."""
    command = [require_executable("pdftotext"), "-layout", "-", "-"]
    process = subprocess.run(command, input=pdf, capture_output=True, check=True)
    assert process.stderr == b""
    return [" ".join(page.split()) for page in process.stdout.decode().split("\f")[:-1]]
