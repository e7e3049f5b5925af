"""docs/errors.md must match the error classes and the API's responses."""

import json
import os
import re

import pytest

from model_core.errors import McifError
from model_core.errors.commands import InvalidOptionError
from model_core.errors.jobs import DiskLowError, QueueFullError, StoreUnavailableError
from model_core.errors.study import NoCtError
from service.api.error_statuses import HTTP_STATUSES
from service.api.problems import build_problem_response
from tests.processes import ROOT, require_executable, run_command

ERRORS_PAGE = (ROOT / "docs" / "errors.md").read_text()


def extract_code_block(language):
    (block,) = re.findall(rf"```{language}\n(.*?)```", ERRORS_PAGE, re.DOTALL)
    return block


def test_documented_codes_causes_and_statuses_match_error_classes():
    rows = re.findall(r"^\| `(\w+)` \| (.+) \| .+ \| (\d*) ?\|$", ERRORS_PAGE, re.MULTILINE)
    assert sorted(rows) == sorted(
        (error_class.code, error_class.__doc__, str(HTTP_STATUSES.get(error_class, "")))
        for error_class in McifError.list_subclasses()
    )


def test_documented_error_response_matches_service(service):
    require_executable("curl")
    environment = os.environ | {"URL": service.url, "KEY": "any"}
    head, body = run_command("bash", "-ec", extract_code_block("bash"), env=environment).split("\n\n")
    expected_head, expected_body = extract_code_block("http").split("\n\n")
    assert set(expected_head.splitlines()) <= set(head.splitlines())
    assert json.loads(body) == json.loads(expected_body)


def test_exactly_the_documented_statuses_have_retry_after():
    for error_class, status in HTTP_STATUSES.items():
        headers = build_problem_response(error_class("")).headers
        assert ("Retry-After" in headers) == (status in (429, 503, 507)), error_class.code


@pytest.mark.parametrize(
    ("error_class", "status", "retry_after"),
    [
        (InvalidOptionError, 422, None),
        (NoCtError, 422, None),  # not in HTTP_STATUSES
        (QueueFullError, 429, "30"),
        (StoreUnavailableError, 503, "5"),
        (DiskLowError, 507, "300"),
    ],
)
def test_problem_response_has_status_and_retry_after(error_class, status, retry_after):
    response = build_problem_response(error_class(""))
    assert (response.status_code, response.headers.get("Retry-After")) == (status, retry_after)
