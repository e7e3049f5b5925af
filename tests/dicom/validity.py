"""Validate written objects with dciodvfy, and read the SR with dcmqi."""

import json
import subprocess

from tests.processes import require_executable, run_command

DICOM_ARTIFACTS = ("seg.dcm", "sr.dcm", "rtstruct.dcm", "summary.dcm", "report.dcm")
SR_MEASUREMENT_FIELDS = {
    ("Volume", None): "volume_ml",
    ("Long axis", None): "longest_diameter_mm",
    ("Short axis", None): "short_axis_mm",
    ("Model's ranking score", None): "score",
    ("Attenuation Coefficient", "Mean"): "mean_hu",
    ("SUVbw", "Maximum"): "suv_max",
    ("SUVbw", "Mean"): "suv_mean",
    ("SUVbw", "Peak Value Within ROI"): "suv_peak",
    ("SUVlbm(Janma)", "Peak Value Within ROI"): "sul_peak",
    ("Metabolic Volume", None): "mtv_ml",
    ("Total Lesion Glycolysis", None): "tlg",
}


def validate_file(path):
    report = subprocess.run(
        [require_executable("dciodvfy"), path], capture_output=True, text=True, errors="replace", check=False
    )
    return [line for line in report.stderr.splitlines() if line.startswith(("Error", "Abort"))]


def validate_artifacts(directory):
    assert all((directory / name).exists() for name in DICOM_ARTIFACTS)
    return [f"{name}: {line}" for name in DICOM_ARTIFACTS for line in validate_file(directory / name)]


def read_report(path, scratch):
    """Return (group, measurements) for each measurement group, with measurements keyed by result.json field name."""
    run_command(require_executable("tid1500reader"), "--inputDICOM", path, "--outputMetadata", scratch / "sr.json")

    def get_field_name(item):
        return SR_MEASUREMENT_FIELDS[
            item["quantity"]["CodeMeaning"], item.get("derivationModifier", {}).get("CodeMeaning")
        ]

    return [
        (group, {get_field_name(item): float(item["value"]) for item in group["measurementItems"]})
        for group in json.loads((scratch / "sr.json").read_text())["Measurements"]
    ]
