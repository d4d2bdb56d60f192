"""Publishing benchmark results."""

import shutil

import pytest

from benchmarks import report
from benchmarks.names import case_title


def test_the_page_shows_the_published_figures():
    text = report.PAGE.read_text()
    assert text == report.with_results(text, report.published()), "run: python -m benchmarks.report"


def test_a_partial_run_replaces_only_its_own_cases(tmp_path, monkeypatch):
    for name in ("PAGE", "PUBLISHED"):
        monkeypatch.setattr(report, name, tmp_path / shutil.copy(getattr(report, name), tmp_path))
    monkeypatch.setattr(report, "plot", lambda rows, path: None)
    first, *others = report.published()
    peer = {"name": "cuFFT", "value": 2.0, "ratio": 0.5, "goal": 0.9}
    changed = first | {"ours": {"value": 12345.0}}
    namesake = first | {"topic": "signal_processing", "peers": [peer], "series": None}
    report.save([changed, namesake], tmp_path / "run.json")
    report.publish(report.read([tmp_path / "run.json"]))

    assert report.published() == [changed, *others, report.shown_part(namesake)]
    text = report.PAGE.read_text()
    assert "12345.0" in text and "### Signal processing" in text and "cuFFT 2.0 (**0.500**)" in text
    assert "misses" not in text


@pytest.mark.parametrize(
    ("name", "title"),
    [
        ("batched_fft[f32-4096]", "Batched FFT, float32, 4096"),
        ("launch[torch-subscript]", "A launch by `kernel[grid]`, with PyTorch arrays"),
        ("n-body, 4096", "N-body, 4096"),
    ],
)
def test_cases_have_plain_names(name, title):
    assert case_title(name) == title
