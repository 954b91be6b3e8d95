"""What docs/results.md publishes is what the committed CSVs give."""

import csv
from pathlib import Path

from helpers import ROOT

from experiments import publish, report
from experiments.variants import describe


def test_the_published_page_is_drawn_from_the_committed_csvs():
    published = (ROOT / "docs/results.md").read_text("utf-8")
    Path("results").mkdir()
    prose = [line for line in published.splitlines(True) if not line.startswith("|")]
    Path("results.md").write_text("".join(prose), "utf-8")
    publish.publish(Path())
    assert Path("results.md").read_text("utf-8") == published
    # A PNG's bytes depend on matplotlib's version, so only the figures' names are compared.
    assert {x.name for x in Path("results").iterdir()} == {
        x.name for x in (ROOT / "docs/results").iterdir()
    }


def test_every_published_run_has_its_commit_and_cpu():
    folder = ROOT / "experiments/results"
    with (folder / "provenance.tsv").open() as file:
        listed = {
            (x["env_id"], x["agent"], x["settings"], int(x["seed"]))
            for x in csv.DictReader(file, delimiter="\t")
            if x["commit"] and x["cpu"]
        }
    found = report.read((folder,), "", [])
    assert listed == {
        (x.game, x.variant.agent, describe(x.variant.settings), x.seed) for x in found
    }
