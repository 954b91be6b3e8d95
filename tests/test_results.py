"""What docs/results publishes is what the committed CSVs give."""

from pathlib import Path

from helpers import ROOT

from experiments import report


def test_the_published_report_is_drawn_from_the_committed_csvs():
    published, fresh = ROOT / "docs/results", Path("fresh")
    report.report((ROOT / "experiments/results",), out=fresh)
    # A PNG's bytes depend on matplotlib's version, so only the figures' names are compared.
    assert {x.name for x in fresh.iterdir()} == {x.name for x in published.iterdir()}
    assert (fresh / "report.md").read_text("utf-8") == (published / "report.md").read_text("utf-8")
