"""What docs/results.md publishes is what the committed CSVs give."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT
from scipy import stats

from experiments import load, play, publish


def test_the_published_page_is_drawn_from_the_committed_csvs():
    published = (ROOT / "docs/results.md").read_text("utf-8")
    Path("results").mkdir()
    Path("results.md").write_text(re.sub(r"(-->\n)(\|.*\n)*", r"\1", published), "utf-8")
    publish.publish(Path())
    assert Path("results.md").read_text("utf-8") == published
    # A PNG's bytes depend on matplotlib's version, so only the figures' names are compared.
    assert {x.name for x in Path("results").iterdir()} == {
        x.name for x in (ROOT / "docs/results").iterdir()
    }


@pytest.mark.parametrize("name", ["results", "results/gpu"])
def test_every_published_run_has_its_commit_and_cpu(name):
    folder = ROOT / "experiments" / name
    with (folder / "provenance.tsv").open() as file:
        listed = {
            (x["env_id"], x["agent"], x["settings"], int(x["seed"]))
            for x in csv.DictReader(file, delimiter="\t")
            if x["commit"] and x["cpu"]
        }
    ours = load(folder).query("source == ''")
    assert listed == set(ours[["env_id", "agent", "settings", "seed"]].itertuples(index=False))


@pytest.mark.parametrize("game", ["space_invaders", "seaquest"])
def test_a_published_model_plays_to_its_published_score(game):
    folder = ROOT / "experiments/results"
    path = folder / "models" / f"{game}.pt"
    runs = load(folder / "minatar.csv").query("agent == 'oni-2_T1' and seed == 1")
    env_id = torch.load(path, weights_only=True)["args"]["env_id"]
    published = runs.set_index(["env_id", "frames"]).value[env_id, 5_000_000]
    scores = play.play(play.Options(path), ["--eval-steps", "40k"])
    # These are other games than the run's own, so both means have a sampling error.
    assert abs(np.mean(scores) - published) < 3 * np.sqrt(2) * stats.sem(scores) < published


def test_drqv2s_curves_are_never_ours():
    folder = ROOT / "experiments/results"
    for table in (load(folder), load(folder / "minatar.csv", reference=folder)):
        theirs = table.query("published_by != ''")
        assert set(theirs.variant) == {"Plain, DrQ-v2"} and theirs.env_id.nunique() == 16
    first = theirs.query("env_id == 'hopper-hop' and seed == 1").value.iloc[0]
    assert first == 0.0574926 and "MIT License" in (folder / "drqv2.LICENSE").read_text()
