"""Contract tests between the review page and the API."""

import ast
import re

from playwright.sync_api import expect

from service.api.app import PAGE_DIRECTORY
from tests.processes import ROOT

OPTION_NAME_PATTERN = re.compile(
    r"\b(use_pet|region=|patient_(weight_kg|height_m|sex)|(ct|pet)_series_uid|Authorization: Bearer)"
)
MESSAGE_SOURCES = "scan.py", "imaging/plausibility.py", "comparison/percist.py"
# The page replaces option names with imperative phrases, which are ungrammatical in the middle of a sentence.
UNGRAMMATICAL_PATTERN = re.compile(r"(with|and) give|weight replaces")


def test_every_field_read_by_page_is_in_openapi_schema(service):
    schemas = service.http.get("/openapi.json").json()["components"]["schemas"]
    interfaces = re.findall(
        r"export interface (\w+).*?\{\n(.*?)\n\}", (PAGE_DIRECTORY / "api" / "schemas.d.ts").read_text(), re.DOTALL
    )
    page_fields = {(name, field) for name, body in interfaces for field in re.findall(r"^  (\w+):", body, re.MULTILINE)}
    api_fields = {(schema["title"], field) for schema in schemas.values() for field in schema.get("properties", ())}
    assert len(page_fields) > 100
    assert page_fields - api_fields == set()


def test_displayed_messages_contain_no_option_names(page, service):
    messages = [
        node.value
        for path in [
            *(ROOT / "model_core").glob("dicom/**/*.py"),
            *(ROOT / "model_core" / name for name in MESSAGE_SOURCES),
        ]
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and " " in node.value
        if OPTION_NAME_PATTERN.search(node.value)
    ]
    page.goto(service.url)
    displayed_messages = page.evaluate(
        "async (texts) => texts.map((await import('/page/formatting.js')).formatApiMessage)", messages
    )
    assert len(displayed_messages) > 10
    assert [
        text for text in displayed_messages if OPTION_NAME_PATTERN.search(text) or UNGRAMMATICAL_PATTERN.search(text)
    ] == []


def test_api_docs_load_offline(page, service):
    page.goto(f"{service.url}/docs")
    expect(page.get_by_text("Create Job", exact=True)).to_be_visible()
