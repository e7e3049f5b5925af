from dataclasses import replace

from model_core.comparison.pipeline import compare_timepoints
from model_core.comparison.timeline import build_timeline
from model_core.outputs.report.comparison import build_comparison_report
from model_core.outputs.report.formats import render_report
from model_core.outputs.report.timeline import build_timeline_report
from model_core.result import PEAK_METHOD
from tests.comparison.test_timeline import make_loaders, make_series
from tests.python_api.synthetic_results import Sphere, make_focus, make_timepoint
from tests.reports.pdf_files import extract_pages


def render_texts(report, images):
    """Return the text of the PDF, and the plain text."""
    pages = extract_pages(render_report(report, images, "pdf"))
    assert len(pages) <= 2
    return " ".join(pages), render_report(report, images, "txt").decode()


def render_comparison(baseline, follow_up):
    comparison = compare_timepoints(baseline, follow_up, allow_different_patients=True)
    return render_texts(*build_comparison_report(baseline, follow_up, comparison))


def test_comparison_lists_matched_new_and_resolved_lesions():
    pdf, text = render_comparison(*make_series([Sphere(0, 20), Sphere(80, 9)], [Sphere(-80, 6), Sphere(2, 10)]))
    for expected in ("progressive metabolic disease (PMD)", "2025-01-01", "Follow-up: Not reviewed.", "research use"):
        assert expected in pdf and expected in text
    assert "20.0 → 10.0 (-50%)" in pdf and "SULpeak 20.0 to 10.0 (-50%)." in text
    matched, new, gone = text.partition("LESIONS\n")[2].splitlines()[:3]
    assert matched.startswith("Lesion 2 (") and "lesion 1 of the baseline" in matched
    assert new.startswith("Lesion 1 (") and ", new)" in new
    assert gone.startswith("Baseline lesion 2 (") and ", gone)" in gone


def test_comparison_gives_no_change_of_sul_peak_between_peak_methods():
    after = make_timepoint(Sphere(0, 10), method={"peak_method": PEAK_METHOD})
    _, text = render_comparison(make_timepoint(Sphere(0, 20)), after)
    assert "SUVmax 20.0 to 10.0 (-50%); SULpeak 20.0 to 10.0." in text


def test_withheld_response_shows_the_new_focus_and_both_names():
    series = make_series([Sphere(0, 20)], [Sphere(0, 10), make_focus(80, 9)])
    baseline, follow_up = (
        replace(timepoint, overview=replace(timepoint.overview, patient_name=name))
        for timepoint, name in zip(series, ("Roe^Jo", "Doe^Jo"), strict=True)
    )
    for text in render_comparison(baseline, follow_up):
        assert "PERCIST proposal: not determined." in text and "Focus F1" in text
        assert "1 unexplained focus of uptake outside the lesions." in text and "searched over 6 cm." in text
        assert "Roe, Jo and Doe, Jo" in text


def test_timeline_gives_each_response_and_the_change_from_the_nadir():
    loaders = make_loaders(make_series([Sphere(0, 25.1), Sphere(80, 9)], [Sphere(0, 5.6)], [Sphere(0, 14.1)]))
    pdf, text = render_texts(*build_timeline_report(build_timeline(loaders), loaders))
    assert "2 2025-02-01 PMR 5.6 -78% -78% 3 2025-03-01 PMD 14.1 -44% +152%" in pdf
    assert "Study 3 (2025-03-01): PMD, SULpeak 14.1." in text
    assert "Lesion 2, study 2: absent." in text
