"""--export and --tensorboard."""

import math
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, contents, curves
from made_up import BREAKOUT, page, run, same, saved, seeds, store

from experiments import load, sheets
from experiments.grid import ASTERIX, ONI, PLAIN, SEAQUEST, Part
from experiments.variants import describe

CSV, MINATAR = Path("csv"), ("minatar",)


def test_a_real_runs_csv_has_its_losses_and_gives_the_same_report(finished):
    page(finished, export=CSV, experiments=("MinAtar",))
    Path("report").rename("first")
    page(CSV, experiments=MINATAR)
    assert contents("report") == contents("first") and "figure-6.pdf" in contents("first")
    found = load(CSV, [*sheets.TAGS.values()])
    assert found.tag.nunique() == 7
    for tag, points in found.groupby("tag"):
        assert list(points.value) == pytest.approx([y for _, y in curves(finished)[tag]], rel=1e-5)


def test_any_variant_is_exported_and_read_back_whole():
    about = {"script": "my dqn.py", "digest": "123456789012"}
    store("a", [1, 2], about, env_id=BREAKOUT, new="a,b", tags={"charts/resume_differs": {5: 1}})
    store("nan", [1, math.nan, 3, math.inf], env_id=SEAQUEST, oni_iterations=3)
    store("dead", [], seed=2)
    store("ported", [5], env_id="CartPole-v1")
    before = page(export=CSV)
    same(load(CSV), load("runs"))
    assert page(CSV) == before and "Not exact: MinAtar Breakout" in before
    assert all(f"## {x}" in before for x in ("MinAtar Breakout", "MinAtar Seaquest", "CartPole"))
    files = contents(CSV)
    page(export=CSV)
    assert contents(CSV) == files


def test_an_export_adds_to_its_file_and_loses_nothing():
    def export(returns, length=200):
        mine = saved(run(ASTERIX, PLAIN, 1, returns, length), "mine.csv")
        page(mine, export=CSV, experiments=MINATAR)

    header, other = "env_id,agent,seed,frames,eval_return\n", "Other-v0,mine,1,100,7\n"
    first = f"{ASTERIX},plain,1,100,1.5\n{ASTERIX},plain,1,130,3\n"  # before its extension
    CSV.mkdir()
    (path := CSV / "minatar.csv").write_text(header + first + other)
    export([1.5, 2])
    wanted = header + first + f"{ASTERIX},plain,1,200,2\n" + other
    assert path.read_text() == wanted
    for returns, length, why in [([9, 9], 200, "different results"), ([9], 900, "no evaluation")]:
        with pytest.raises(SystemExit, match=why):
            export(returns, length)
        assert path.read_text() == wanted
    path.write_text("My notes\n" + wanted)
    with pytest.raises(SystemExit, match="would lose"):
        export([1.5, 2])
    assert path.read_text() == "My notes\n" + wanted


@pytest.mark.parametrize("seed, experiments", [(1, ()), (1, ("activations", "minatar")), (4, ())])
def test_a_rerun_does_not_displace_published_runs(seed, experiments):
    CSV.mkdir()
    for path in (ROOT / "experiments/results").glob("*.csv"):
        shutil.copy(path, CSV)
    before = contents(CSV)
    mine = saved(run(ASTERIX, PLAIN, seed, [1], 125_000, script_digest="new"), "mine.csv")
    with pytest.raises(SystemExit, match="other code"):
        page(mine, export=CSV, experiments=experiments)
    assert contents(CSV) == before


def test_an_export_remembers_that_it_was_the_same_code_and_each_runs_own():
    for seed, code in enumerate("ab"):
        store(code, [seed], {"digest": code}, seed=seed)
        page(f"runs/{code}", export=CSV, same_code=True)
    found = load(CSV)
    assert found.variant.nunique() == 1 and list(found.digest) == ["a", "b"]


def test_a_second_code_is_exported_only_to_another_folder():
    for code, value in ("a", 1), ("b", 5):
        for seed in (1, 2):
            store(f"{code}{seed}", [value + seed], {"digest": code}, seed=seed)
        page(export=Path(code), experiments=MINATAR)
    with pytest.raises(SystemExit, match="other code"):
        page(export=Path("a"))
    page(export=Path("b"), experiments=MINATAR)
    same(load(["runs", "a", "b"]), load("runs"))
    assert (len(load("a")), len(load("b"))) == (2, 4)


def test_others_curves_are_not_exported_as_yours():
    lines = run("hopper-hop", PLAIN, 1, [1], published_by="DrQ-v2") + run(
        "hopper-hop", ONI[2], 1, [2]
    )
    page(saved(lines, "a.csv"), export=CSV)
    assert list(load(CSV).value) == [2]


@pytest.mark.parametrize("name", ["=1+1", r"$\oops$ a,b", "007", "_x <b>|'y'"])
def test_a_runs_name_stays_text(name):
    lines = seeds(BREAKOUT, Part("plain", describe({"exp_name": name})), [1])
    page(saved(lines + seeds(BREAKOUT, ONI[1], [2]), "a.csv"), export=CSV)
    same(load(CSV), load("a.csv"))
    for line in Path("report/report.md").read_text().splitlines():
        assert line.replace(r"\|", "").count("|") in (0, 7) and "<" not in line.replace(r"\<", "")


def test_the_reference_goes_to_tensorboard_under_the_scripts_tags():
    store("mine", [1])
    store("hopper", [1], env_id="hopper-hop")
    theirs = saved(run(ASTERIX, PLAIN, 1, [0.49, 78.9]), "theirs/minatar.csv")
    reference = theirs, ROOT / "experiments/results/drqv2.csv"
    for _ in range(2):
        page(reference=reference, tensorboard=Path("runs/reference"), experiments=("control",))
    assert curves("runs/reference/Asterix-v0__plain__seed1") == {
        "eval/episodic_return": [
            (2_500_000, pytest.approx(0.49)),
            (5_000_000, pytest.approx(78.9)),
        ],
        "eval/normalized_score": [(2_500_000, 0), (5_000_000, 100)],
    }
    assert (
        len(curves("runs/reference/DrQ-v2__hopper-hop__plain__seed1")["eval/episodic_return"])
        == 150
    )
    assert len(list(Path("runs/reference").iterdir())) == 1 + 9
