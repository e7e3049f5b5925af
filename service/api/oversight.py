"""Model oversight, as a table and as Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator

from fastapi import APIRouter, Response
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from model_core.outputs.tables import Cell, encode_csv
from service.api.dependencies import BackendDependency
from service.api.job_routes import BINARY_SCHEMA
from service.api.problems import describe_problems
from workers.backend import Backend
from workers.jobs.oversight import DECISIONS, WARNING_PREFIX, read_counts

CSV, TABLE_NAME = "text/csv", "models.csv"
COUNTERS = {
    "studies": "Analyses that ran the model.",
    "findings": "Lesions that the model reported.",
    "signed_studies": "Analyses whose result a reader signed.",
}

router = APIRouter(prefix="/v1/tables", tags=["cohorts"], responses=describe_problems(401, 403, 503))


@router.get(f"/{TABLE_NAME}", response_class=Response, responses={200: {"content": {CSV: {"schema": BINARY_SCHEMA}}}})
def get_model_table(backend: BackendDependency) -> Response:
    """Export one row per model version: its findings per study, its warnings, and what readers did with them."""
    counts_by_model = read_counts(backend.jobs.redis)
    warnings = sorted(
        {name for counts in counts_by_model.values() for name in counts if name.startswith(WARNING_PREFIX)}
    )
    header: list[Cell] = ["model", "version", *_summarize_counts(Counter()), *warnings]
    rows: list[list[Cell]] = [
        [*model, *_summarize_counts(counts).values(), *(counts[name] for name in warnings)]
        for model, counts in counts_by_model.items()
    ]
    return Response(
        encode_csv([header, *rows]), 200, {"Content-Disposition": f'attachment; filename="{TABLE_NAME}"'}, CSV
    )


def collect_model_metrics(backend: Backend) -> Iterator[Metric]:
    labels = ["model", "version"]
    totals = {name: CounterMetricFamily(f"mcif_model_{name}", text, labels=labels) for name, text in COUNTERS.items()}
    warnings = CounterMetricFamily("mcif_model_warnings", "Analyses with each warning.", labels=[*labels, "code"])
    # A gauge, because a later signature can withdraw a decision.
    decisions = GaugeMetricFamily("mcif_model_decisions", "Lesions by readers' decision.", labels=[*labels, "decision"])
    for model, counts in read_counts(backend.jobs.redis).items():
        for name, total in totals.items():
            total.add_metric(model, counts[name])
        for decision in DECISIONS:
            decisions.add_metric([*model, decision], counts[decision])
        for name in (name for name in counts if name.startswith(WARNING_PREFIX)):
            warnings.add_metric([*model, name.removeprefix(WARNING_PREFIX)], counts[name])
    yield from (*totals.values(), warnings, decisions)


def _summarize_counts(counts: Counter[str]) -> dict[str, Cell]:
    def divide(name: str, total: int) -> float | None:
        return round(counts[name] / total, 4) if total else None

    judged_count = counts["accepted"] + counts["edited"] + counts["rejected"]
    return {
        **{
            name: counts[name]
            for name in ("studies", "findings", "studies_with_warnings", "signed_studies", *DECISIONS)
        },
        "findings_per_study": divide("findings", counts["studies"]),
        **{f"{name}_fraction": divide(name, judged_count) for name in ("accepted", "edited", "rejected")},
        "added_per_signed_study": divide("added", counts["signed_studies"]),
    }
