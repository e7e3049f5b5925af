"""Match search words against the text that the worklist displays for a job."""

import re
from collections.abc import Iterator

from workers.jobs.record import Job

# The worklist's labels for the codes that it does not display verbatim. See service/page/formatting.js.
WARNING_LABELS = {"pet_partial_coverage": "PET misses part of the lungs", "lungs_cut_off": "Lungs partly unsearched"}


def split_words(text: str) -> list[str]:
    """Return the casefolded words of `text`, without enclosing punctuation."""
    return [stripped for word in text.casefold().split() if (stripped := word.strip(",.:;()·"))]


def is_search_match(job: Job, words: list[str]) -> bool:
    """Return whether each of `words` is part of an identifier of `job`, or begins a word of one of its labels."""
    identifiers = "\n".join(_iter_identifiers(job)).casefold() if words else ""
    # Ids and UIDs must match completely: a substring could match by chance and list the wrong patient.
    unmatched_words = [
        word for word in words if word not in identifiers and word not in (job.id, job.short_id, job.study_instance_uid)
    ]
    label_words = split_words(" ".join(_iter_labels(job))) if unmatched_words else []
    return all(
        any(label == word or (word.isalpha() and label.startswith(word)) for label in label_words)
        for word in unmatched_words
    )


def _iter_identifiers(job: Job) -> Iterator[str]:
    yield job.name
    if study := job.study:
        yield from study.model_dump(exclude_none=True).values()
        yield re.sub(r"^(\d{4})(\d\d)", r"\1-\2-", study.date)


def _iter_labels(job: Job) -> Iterator[str]:
    if job.is_signed:
        yield f"signed by {job.revisions[-1].reviewer or ''}"
    else:
        yield "to review" if job.status == "succeeded" else job.stage if job.stage == "receiving" else job.status
    yield job.error.detail if job.error else ""
    yield from (WARNING_LABELS.get(code, code.replace("_", " ")) for code in job.warnings)
    for delivery in {delivery.destination: delivery for delivery in job.deliveries}.values():
        is_outdated = delivery.state == "delivered" and delivery.revision < len(job.revisions)
        yield f"{delivery.destination} {'out of date has' if is_outdated else delivery.state} revision"
    yield from _iter_option_labels(job)


def _iter_option_labels(job: Job) -> Iterator[str]:
    options = job.options
    yield "rerun" if job.rerun_of else ""
    yield "" if options.use_pet else "CT alone"
    yield "beyond the lungs" if options.region == "all" else ""
    for template, value in (
        ("{:g} kg", options.patient_weight_kg),
        ("{:g} m", options.patient_height_m),
        ("sex {}", options.patient_sex),
        ("threshold {:g}", options.score_threshold),
        ("{}", options.model),
    ):
        yield "" if value is None else template.format(value)
    for series in job.series:
        if series.series_instance_uid in (options.ct_series_uid, options.pet_series_uid):
            yield series.description
