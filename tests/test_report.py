"""The report's tables: which variants it shows, their scores, and its remarks."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT
from made_up import BREAKOUT, means, page, rows, run, saved, seeds, store, table

from experiments import aggregate, choose
from experiments.grid import ASTERIX, INVADERS, ONI, PLAIN, SEAQUEST, Part

RESULTS = (ROOT / "experiments/results",)


def test_each_variant_is_named_by_what_differs_and_set_against_plain():
    for seed in (1, 2, 3):
        shared = {"seed": seed, "env_id": BREAKOUT, "batch_size": 8}
        store(f"a{seed}", [0] * 9 + [10 * seed], oni=False, **shared)
        store(f"b{seed}", [10] * 9 + [10 * seed + 5], gamma=0.9, **shared)
        store(f"c{seed}", [1] * 10, {"script": "mine.py"}, oni=False, **shared)
    found = rows(text := page())
    assert list(found) == ["Plain", "Plain, mine.py", "ONI[-2], T=1, gamma=0.9"]
    assert "runs: batch_size=8" in text and found["Plain"][1::2] == ["2.00", "20.00"]
    half = 2.7764 * math.sqrt(2 / 3)  # t at 4 degrees of freedom
    assert found["ONI[-2], T=1, gamma=0.9"][1:] == [
        *("11.50", f"+9.50 ({9.5 - half:+.2f} to {9.5 + half:+.2f})"),
        *("25.00", f"+5.00 ({5 - 10 * half:+.2f} to {5 + 10 * half:+.2f})"),
    ]
    assert next(iter(rows(page(baseline="mine.py")))) == "Plain, mine.py"
    assert list(rows(page(only=["oni", "mine"]))) == ["Plain, mine.py", "ONI[-2], T=1, gamma=0.9"]
    for options in ({"baseline": "gamma=0.5"}, {"only": ["oni", "gamma=0.5"]}):
        with pytest.raises(SystemExit, match="no variant; choose from .*gamma=0.9"):
            page(**options)


@pytest.fixture(scope="module")
def five():
    parts = [PLAIN, ONI[1], Part("plain", "gamma=0.9"), Part("oni-2_T1", "gamma=0.9")]
    return table(
        [x for part in parts for x in run(ASTERIX, part, 1, [1])], run(ASTERIX, PLAIN, 1, [1])
    )


@pytest.mark.parametrize(
    "typed, wanted",
    [
        (None, "Plain"),
        ("oni", "ONI[-2], T=1"),
        ("oni_iterations=1 buffer_size=1M", "ONI[-2], T=1"),
        ("--no-oni gamma=0.9", "Plain, gamma=0.9"),
        ("oni-2_T1 --gamma=.90", "ONI[-2], T=1, gamma=0.9"),
        ("oni[-2], t=1, gamma=0.9", "ONI[-2], T=1, gamma=0.9"),
        ("gamma=0.9", "Plain, gamma=0.9"),
        ("oni=true gamma=0.99", "ONI[-2], T=1"),
        ("Reference", "Plain, reference"),
    ],
)
def test_a_baseline_as_people_type_it(typed, wanted, five):
    assert choose.baseline(five, typed) == wanted


def test_a_baseline_that_could_be_two_variants_names_both():
    with pytest.raises(SystemExit, match="could be .*T=1.* or .*T=2"):
        choose.baseline(table(run(ASTERIX, ONI[1], 1, [1]) + run(ASTERIX, ONI[2], 1, [1])), "oni")


def test_the_readmes_command_shows_two_of_our_variants_and_more_when_asked():
    [typed] = re.findall('--baseline "(.*)"', (ROOT / "README.md").read_text("utf-8"))
    store("mine", [1], {"script": "my_dqn.py"})
    found = rows(text := page(reference=RESULTS, baseline=typed))
    assert list(found) == ["ONI[-2], T=1, reference", "ONI[-2], T=1, my_dqn.py", "Plain, reference"]
    assert found["ONI[-2], T=1, my_dqn.py"][1:3] == ["1.00", ""]  # no frame in common
    assert found["Plain, reference"][0] == "seeds: 3, 1 points to 125,000 frames"
    assert sorted(x.name for x in Path("report").glob("*.p*")) == [
        "game-minatar-asterix-v0.pdf",
        "game-minatar-asterix-v0.png",
    ]
    assert "not shown" in text
    assert len(rows(page(reference=RESULTS, baseline="T=0"))) == 4
    assert len(rows(page(reference=RESULTS, only=["yours", "reference"]))) >= 15
    whole = saved(seeds(ASTERIX, Part("plain", "script=mine.py"), [1]), "mine.csv")
    found = rows(page(whole, reference=RESULTS, baseline=typed))
    assert found["Plain, reference"][4] == "-8.40 (-14.27 to -2.52)"


def test_an_added_flag_is_named_and_chosen_at_its_default_too_and_short_runs_keep_their_baseline():
    about = {"script": "mine.py", "defaults": {"double": False, "unused": 1, "gamma": 0.99}}
    for double in (True, False):
        store(str(double), [1 + double], about, double=double, unused=1)
    names = [f"ONI[-2], T=1, mine.py double={x}" for x in (False, True)]
    found = rows(page(reference=RESULTS, export=Path("csv")))
    assert list(found)[:2] == names and found[names[1]][2] == "+1.00"
    for path in ("runs", "csv"):
        assert list(rows(page(path, only=["double=false"]))) == names[:1]


def test_a_dmc_run_stands_beside_drqv2s():
    mine = saved(run("cartpole-balance-sparse", ONI[2], 1, [400, 900], 40_000), "mine.csv")
    found = rows(page(mine, reference=RESULTS))
    assert list(found)[0] == "Plain, DrQ-v2" and found["ONI[-2], T=2"][4] == "-100.00"


def test_any_tag_is_drawn_and_compared_although_seeds_log_it_at_other_frames():
    for seed in (1, 2):
        for with_oni in (False, True):
            games = {x: seed + 10 * with_oni for x in range(seed, 1000, 7)}
            tags = {"my/score": games, "losses/tiny": {500: 1e-5 * seed}}
            store(f"{seed}{with_oni}", [0] * 10, seed=seed, oni=with_oni, tags=tags)
    text = page(tag=["my/score", "losses/tiny"])
    assert means(text) == {"Plain": "1.50", "ONI[-2], T=1": "11.50"}
    assert rows(text, 2)["Plain"][1] == "1.5e-05"
    assert Path("report/game-minatar-asterix-v0-my-score.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(SystemExit, match="my/scor; there is .*my/score"):
        page(tag=["my/scor"])


def test_a_run_with_a_hole_or_no_evaluation_is_named_left_out_and_counted():
    for seed in (1, 2, 3):
        store(f"plain{seed}", [50 + seed] * 8 + [0, 0], seed=seed, oni=False)
        late = seed == 3
        store(f"oni{seed}", [0] * 8 * (not late) + [seed] * 2, first=9 if late else 1, seed=seed)
    store("dead4", [], seed=4)
    store("dead5", [], seed=5)
    text = page()
    basis, mean, difference, *_ = rows(text)["ONI[-2], T=1"]
    assert basis == "seeds: 2, 10 points to 1,000 frames, 3 left out"
    assert mean == "0.30" and difference.startswith("-41.30")
    assert "seed 3 lacks 8 evaluations from 100 to 800 frames" in text
    assert "No evaluation: MinAtar Asterix, ONI[-2], T=1, seed 5" in text
    assert "| seeds: 2 and 3, 1,000 of 5,000,000 frames, 3 left out |" in text


def test_any_variant_gets_eq_11s_mean_and_interquartile_mean_over_its_games():
    percent = {ASTERIX: [0, 10, 20, 30], INVADERS: [40, 50, 60, 70], SEAQUEST: [80, 90, 100, 650]}
    references = {ASTERIX: (0.49, 78.90), INVADERS: (2.86, 360.92), SEAQUEST: (0.09, 93.91)}
    mine = Part("plain", "script=mine.py")
    lines = seeds(BREAKOUT, mine, [1]) + seeds(ASTERIX, ONI[3], [1])
    for game, (random, best) in references.items():
        lines += seeds(game, mine, [random + p / 100 * (best - random) for p in percent[game]])
    text = page(saved(lines, "a.csv")).split("## Over the games")[1]
    [(*_, mean, interquartile)] = rows(text).values()
    assert mean.startswith("100.00 (") and interquartile.startswith("55.00 (")
    assert f"lacks: {BREAKOUT}" in text and "second game: ONI[-2], T=3" in text
    assert Path("report/all-minatar.pdf").exists()


def test_the_bootstrap_resamples_within_games():
    assert aggregate.estimate([np.zeros(3), np.full(3, 100.0)], aggregate.mean) == (50, 50, 50)
    assert aggregate.estimate([np.zeros(2), np.array([0.0, 100])], aggregate.mean) == (25, 0, 50)


def test_trial_runs_do_not_displace_the_papers():
    for i, game in enumerate([ASTERIX, INVADERS, SEAQUEST] * 2):
        store(f"trial{i}", [1], env_id=game, oni=i < 3, hidden_dim=16)
    store("plain", [2], oni=False)
    store("oni", [2])
    text = page(experiments=("minatar",))
    assert "hidden_dim" not in text.split("## figure-6")[1].split("##")[0]


def test_what_has_no_run_is_one_line_and_no_figure_is_blank():
    text = page(ROOT / "experiments/results/minatar.csv")
    assert text.count("launch.py dmc`") == 1 and "launch.py minatar`" not in text
    drawn = {path.stem for path in Path("report").glob("*.png") if "game" not in path.stem}
    assert drawn == {"all-minatar", "figure-3", "figure-5a", "figure-6", "figure-11-right"}
