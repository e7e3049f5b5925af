"""The sample outputs in docs/ must match real output for the phantom.

All field names are compared. Values are compared unless they vary between runs or depend on the model's weights.
"""

import csv
import json
import re
from unittest.mock import ANY

import pytest

from tests.processes import ROOT

RUN_DEPENDENT_FIELD = re.compile(r"id|job_id|.*_uid|.*_at|timings_ms|links")
MODEL_DEPENDENT_FIELD = re.compile(
    r"model|label|score|lesion_count|.*slices|candidates|other_uptake|box_mm|centroid_.*|mean_hu"
    r"|.*volume_ml|.*_diameter_mm|short_axis_mm|suv_peak|.*mtv_ml.*|.*tlg.*"
)


@pytest.fixture(scope="module")
def job(service):
    return service.analyse(service.http.get("/v1/phantom").content)


def read_sample(page_name, sample_name):
    """Return the code block that follows `<!-- sample: sample_name -->` in docs/`page_name`."""
    pattern = rf"<!-- sample: {re.escape(sample_name)} -->\n```\w+\n(.*?)```"
    (sample,) = re.findall(pattern, (ROOT / "docs" / page_name).read_text(), re.DOTALL)
    return sample


def mask_variable_values(value):
    """Return a copy of the JSON `value` in which run-dependent and model-dependent fields equal anything."""
    if isinstance(value, list):
        return [mask_variable_values(item) for item in value]
    if isinstance(value, dict):
        return {
            name: ANY
            if RUN_DEPENDENT_FIELD.fullmatch(name) or MODEL_DEPENDENT_FIELD.fullmatch(name)
            else mask_variable_values(item)
            for name, item in value.items()
        }
    return pytest.approx(value, rel=1e-3) if isinstance(value, float) else value


def test_sample_job_matches_api(job):
    sample = json.loads(read_sample("integration.md", "job"))
    assert job == mask_variable_values(sample)
    sample_links = {name: path.replace(sample["id"], job["id"]) for name, path in sample["links"].items()}
    assert sample_links.items() <= job["links"].items()


def test_sample_result_matches_api(service, job):
    sample, result = json.loads(read_sample("results.md", "result.json")), service.fetch(job, "result").json()
    (sample_lesion,) = sample["lesions"]
    (lesion,) = (lesion for lesion in result["lesions"] if lesion["suv_max_mm"] == sample_lesion["suv_max_mm"])
    # A lesion's suv_mean depends on its mask, but a reference region's does not.
    expected_lesion = mask_variable_values(sample_lesion) | {"suv_mean": ANY}
    assert result | {"lesions": [lesion]} == mask_variable_values(sample) | {"lesions": [expected_lesion]}
    for name in ("model", "timings_ms"):
        assert result[name].keys() == sample[name].keys()
    mask_slice, sample_slice = lesion["slices"][0], sample_lesion["slices"][0]
    assert mask_slice.keys() == sample_slice.keys()
    assert mask_slice["mask"] == sample_slice["mask"] | {"counts": ANY}


def test_sample_table_row_matches_api(service, job):
    (sample_row,) = csv.DictReader(read_sample("research.md", "lesions.csv").splitlines())
    table = service.http.get("/v1/tables/lesions.csv", params={"job": job["id"]}).raise_for_status()
    (row,) = (row for row in csv.DictReader(table.text.splitlines()) if row["side"] == sample_row["side"])
    assert list(row) == list(sample_row)
    expected_row = mask_variable_values(sample_row | {"suv_max": float(sample_row["suv_max"])}) | {"suv_mean": ANY}
    assert row | {"suv_max": float(row["suv_max"])} == expected_row
