"""The wording and rounding that the structured report, the printed report and the summary image share."""

from model_core.result import Focus, Lesion, ReferenceRegion, Result

MAX_LISTED_FOCI = 100
KIND_NAMES: dict[str | None, str] = {"tumour": "tumour", "node": "lymph node", "metastasis": "metastasis"}
AVIDITY_NAMES: dict[bool | None, str] = {True: "avid", False: "not avid"}
PHYSIOLOGICAL_NAMES: dict[str, str] = {"urinary": "urinary tract", "brown_fat": "brown fat"}


def format_suv(suv: float) -> str:
    """Round an SUV or SUL to one decimal. A positive value never reads as zero."""
    return "<0.1" if 0 < suv < 0.05 else f"{suv:z.1f}"


def format_amount(amount: float) -> str:
    """Round a volume or a TLG to one decimal below 10, and to a whole number from there."""
    return format_suv(amount) if amount < 9.95 else f"{amount:.0f}"


def format_length(length_mm: float) -> str:
    return "<1" if length_mm <= 0.5 else f"{length_mm:.0f}"


def format_count(count: int, singular: str, plural: str) -> str:
    return f"{count} {singular if count == 1 else plural}"


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 3]}..."


def format_review_line(result: Result) -> str:
    review = result.review
    if review is None:
        return "Not reviewed."
    action = f"Reviewed by {review.reviewer}" if review.reviewer else "Reviewed"
    if review.device:
        action = f"Not reviewed. Edited by the device {review.device}"
    totals = f"{len(review.added)} added, {len(review.edited)} edited, {len(review.rejected)} rejected"
    own_changes = f": {review.changes.format_counts()}" if review.changes else ""
    history = f" In all revisions: {totals}." if result.revision > 2 or not review.changes else ""
    return f"{action} on {result.created_at:%Y-%m-%d at %H:%M %Z}{own_changes}.{history}"


def format_lesion_location(lesion: Lesion) -> str:
    """Return the side and, if it was determined, whether the lesion is in a lung. A lymph node has only a side."""
    if lesion.site is None or lesion.kind == "node":
        return lesion.side
    return f"{lesion.side} lung" if lesion.site == "lung" else f"{lesion.side}, outside the lungs"


def format_focus_location(focus: Focus) -> str:
    """Return the side and region, or the LPS coordinates of a focus that has no region."""
    position = focus.region or "LPS {:z.0f}/{:z.0f}/{:z.0f} mm".format(*focus.suv_max_mm)
    return " ".join(filter(None, (focus.side, position)))


def get_unexplained_foci(result: Result) -> dict[str, Focus]:
    """Return the foci that are not physiological by their labels, which number them by index in `other_uptake`."""
    return {f"F{number}": focus for number, focus in enumerate(result.other_uptake, 1) if not focus.physiological}


def format_image_number(image_number: int | None) -> str | None:
    return None if image_number is None else f"image {image_number}"


def format_omitted_foci(focus_count: int) -> list[str]:
    note = f"Only the {MAX_LISTED_FOCI} most intense of {focus_count} foci are listed."
    return [note] if focus_count > MAX_LISTED_FOCI else []


def format_omitted_images(max_count: int, finding_count: int) -> list[str]:
    return [f"The images show the first {max_count} of {finding_count} findings."] if finding_count > max_count else []


def format_focus_sentence(label: str, focus: Focus, image_reference: str | None) -> str:
    location = ", ".join(filter(None, (format_focus_location(focus), image_reference)))
    decision = " A reader marked it as not physiological." if focus.labelled_by == "reader" else ""
    return f"Focus {label} ({location}): SUVmax {format_suv(focus.suv_max)}.{decision}"


def format_focus_count(result: Result) -> str:
    count = len(get_unexplained_foci(result))
    foci = format_count(count, "unexplained focus", "unexplained foci") if count else "No unexplained focus"
    scope = "" if result.other_uptake_z_range_mm else " The search did not cover the whole PET."
    return f"{foci} of uptake{' outside the lesions' * bool(result.lesions)}.{scope}"


def format_physiological_lines(result: Result) -> list[str]:
    """Return one line that names the physiological sources, or no line if there are none."""
    names = dict.fromkeys(
        PHYSIOLOGICAL_NAMES.get(focus.physiological, focus.physiological)
        + " (labelled by a reader)" * (focus.labelled_by == "reader")
        for focus in result.other_uptake
        if focus.physiological
    )
    return [f"Physiological uptake: {', '.join(names)}."] if names else []


def format_totals(result: Result) -> str:
    summary = result.summary
    if summary.total_tlg is None or summary.total_mtv_ml is None:  # release 0.1.0 stored no total MTV
        return "Total MTV and TLG are unknown."
    return (
        f"Total MTV {format_amount(summary.total_mtv_ml)} mL and total TLG {format_amount(summary.total_tlg)} g, "
        "at 41% of each lesion's SUVmax."
    )


def format_reference_lines(result: Result) -> list[str]:
    regions = {"Liver": result.reference.liver, "Blood pool": result.reference.blood_pool}
    return [f"{name}: {_format_reference_region(region)}." for name, region in regions.items()]


def format_uptake_time(result: Result) -> list[str]:
    method = result.study.suv
    return [f"Uptake time {method.uptake_minutes:.0f} minutes."] if method and method.uptake_minutes else []


def format_context_lines(result: Result) -> list[str]:
    """Return lines for total MTV and TLG, uptake time, reference regions and other uptake. Empty without PET."""
    if not result.has_pet:
        return []
    foci = [
        format_focus_sentence(label, focus, format_image_number(focus.image_number))
        for label, focus in list(get_unexplained_foci(result).items())[:MAX_LISTED_FOCI]
    ]
    return [
        " ".join([format_totals(result), *format_uptake_time(result)]),
        " ".join(format_reference_lines(result)),
        " ".join([format_focus_count(result), *foci, *format_physiological_lines(result)]),
    ]


def _format_reference_region(region: ReferenceRegion | None) -> str:
    if region is None:
        return "not placed"
    statistics = {"SUV": (region.suv_mean, region.suv_sd), "SUL": (region.sul_mean, region.sul_sd)}
    return "mean " + ", ".join(
        f"{name} {format_suv(mean)} (SD {format_suv(sd)})"
        for name, (mean, sd) in statistics.items()
        if mean is not None and sd is not None
    )
