"""Write an evaluation as metrics.json and a self-contained HTML report."""

import base64
import io
import json
from html import escape
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

from model_core.imaging.geometry import Array
from model_core.training.datasets.json_files import read_json
from model_core.training.evaluation.baseline import BaselineComparison
from model_core.training.evaluation.evaluate import Evaluation
from model_core.training.evaluation.metrics import CaseScore, Metrics

HTML_TEMPLATE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>{title}</title>
<style>
body {{ font: 15px system-ui, sans-serif; max-width: 1360px; margin: 2em auto; padding: 0 1em }}
section {{ display: flex; flex-wrap: wrap; gap: 16px; align-items: start }}
figure {{ margin: 0; width: 320px; overflow-wrap: anywhere }}
th {{ text-align: left; padding-right: 2em; font-weight: 400 }}
</style>
<h1>{title}</h1>
{scope}
<section><table>{rows}</table><img alt="FROC curve" src="{froc}"></section>
<h2>Worst cases</h2>
<p>Each image shows the slice with the most errors. Green is the ground truth and violet is the prediction.</p>
<section>{worst}</section>
</html>
"""


METRICS_FILE, REPORT_FILE = "metrics.json", "report.html"


def clear_report(directory: Path) -> None:
    """Delete the previous report, so that a failed evaluation does not leave stale results."""
    for name in (METRICS_FILE, REPORT_FILE):
        (directory / name).unlink(missing_ok=True)


def read_proposed_thresholds(path: Path) -> dict[str, float]:
    """Return the proposed thresholds, keyed by `Thresholds` field. `path` is a metrics.json or its directory."""
    proposal = read_json(path / METRICS_FILE if path.is_dir() else path, Metrics).proposal
    return {"lesion": proposal.score_threshold, "mask": proposal.mask_threshold}


def write_report(evaluation: Evaluation, directory: Path, baseline: BaselineComparison | None = None) -> None:
    metrics = evaluation.metrics
    directory.mkdir(parents=True, exist_ok=True)
    fields = metrics.model_dump(mode="json") | {"baseline": baseline and baseline.model_dump(mode="json")}
    (directory / METRICS_FILE).write_text(json.dumps(fields, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    sentences = metrics.format_summary() + (baseline.format_summary(metrics.model) if baseline else [])
    page = HTML_TEMPLATE.format(
        title=escape(f"{metrics.model} on {metrics.dataset}"),
        scope="".join(f"<p>{escape(sentence)}</p>" for sentence in sentences),
        rows="".join(
            f"<tr><th>{name}</th><td>{value:.3f}</td></tr>" for name, value in metrics.get_summary_metrics().items()
        ),
        froc=_plot_froc(metrics),
        worst="".join(_render_case_figure(*worst_case) for worst_case in evaluation.worst_cases),
    )
    (directory / REPORT_FILE).write_text(page, encoding="utf-8")


def _plot_froc(metrics: Metrics) -> str:
    figure, png = Figure(figsize=(6, 4), layout="tight"), io.BytesIO()
    axes = figure.subplots()
    points = [(0.0, 0.0), *((point.false_findings_per_study, point.sensitivity or 0) for point in metrics.froc)]
    axes.step(*zip(*points, strict=True), where="post")
    if bands := [
        (point.false_findings_per_study, *point.sensitivity_interval)
        for point in metrics.froc
        if point.sensitivity_interval
    ]:
        rates, lower_bounds, upper_bounds = zip(*bands, strict=True)
        axes.fill_between(rates, lower_bounds, upper_bounds, step="post", alpha=0.15, label="95% interval")
    rate = metrics.false_findings_per_study
    error_bars = [[abs(end - rate)] for end in metrics.false_findings_interval]
    axes.errorbar(
        rate, metrics.lesion_sensitivity or 0, xerr=error_bars, fmt="o", label=f"score {metrics.score_threshold:g}"
    )
    axes.set(title="FROC", xlabel="False positives per study", ylabel="Lesion sensitivity", ylim=(0, 1.02))
    axes.legend(loc="lower right")
    figure.savefig(png, format="png")
    return _encode_data_url(png)


def _render_case_figure(case: CaseScore, rgb: Array) -> str:
    Image.fromarray(rgb).save(png := io.BytesIO(), "png")
    dice_text = "no lesion" if case.dice is None else f"Dice {case.dice:.2f}"
    caption = escape(f"{case.case}: {dice_text}, {case.lesions_missed} missed, {case.false_findings} false positives")
    return f'<figure><img alt="" src="{_encode_data_url(png)}"><figcaption>{caption}</figcaption></figure>'


def _encode_data_url(png: io.BytesIO) -> str:
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
