"""From run folders and CSVs to figures and verdicts. Curves with known answers are made up."""

import json
import math
import re
import shutil
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT
from helpers import curves as logged
from matplotlib.colors import same_color, to_hex
from matplotlib.image import imread
from torch.utils.tensorboard import SummaryWriter

import dqn_oni_minatar as dqn
from experiments import claims, compare, exchange, figures, grid, report, runs, variants
from experiments.grid import ASTERIX, INVADERS, MINATAR, ONI, PLAIN, SEAQUEST

BREAKOUT = "MinAtar/Breakout-v0"


def run(game, variant, seed, returns, length=None, **more):
    """Evenly spaced evaluations, by default over the full length."""
    step = (length or variants.full_length(game)) // len(returns)
    points = {x: {} for x in runs.TAGS} | {
        "eval_return": {step * i: x for i, x in enumerate(returns, 1)}
    }
    return [runs.Run(game, variant, int(seed), points, **more)]


def seeds(game, variant, finals, **more):
    return [
        r for s, x in enumerate(finals, 1) for r in run(game, variant, s, [0] * 9 + [x], **more)
    ]


def store(name, returns, about=None, first=1, **settings):
    """A run's folder, with an evaluation at each 100 frames."""
    args = asdict(dqn.Args(total_timesteps=100 * (first - 1 + len(returns)) or 100)) | settings
    with SummaryWriter(f"runs/{name}") as writer:
        for i, value in enumerate(returns, first):
            writer.add_scalar("eval/episodic_return", value, 100 * i)
    Path("runs", name, "args.json").write_text(json.dumps({"args": args} | (about or {})))


def results(found, text):
    return [result for claim, result in claims.judge_all(found) if text in claim.text]


def load(*paths):
    found = runs.merge(report.read(tuple(map(Path, paths)), "", []))
    return [replace(run, file="") for run in found]


def page(*paths, **options):
    report.report(tuple(map(Path, paths or ["runs"])), **options)
    return Path("report/report.md").read_text("utf-8").replace("\\", "")


def rows(text):
    """Of the first game's table, by name."""
    lines = text.split("| --- |\n")[1].split("\n\n")[0].splitlines()
    return {cells[0]: cells[1:] for cells in (line[2:-2].split(" | ") for line in lines)}


def panel(found, experiment, name, index=0):
    figure, notes = figures.of_the_paper(found, figures.FIGURES[experiment][name])
    *_, legend = filter(None, (axes.get_legend() for axes in figure.axes[: index + 1]))
    return figure.axes[index].lines, [text.get_text() for text in legend.get_texts()], notes


# Reading and exporting


def test_a_real_run_is_read_as_tensorboard_reads_it_and_its_csv_gives_the_same_report(finished):
    report.report((finished,), out=Path("a"), export=Path("csv"), experiments=("MinAtar",))
    report.report((Path("csv"),), out=Path("b"), experiments=("minatar",))
    for name in ("report.md", "figure-5a.png", "figure-6.png", "game-minatar-asterix-v0.png"):
        assert Path("a", name).read_bytes() == Path("b", name).read_bytes()
    [found] = load("csv/minatar.csv")
    for column, tag in runs.TAGS.items():
        assert found.points[column] == pytest.approx(dict(logged(finished)[tag]), rel=1e-5)
    text = Path("a/report.md").read_text()
    assert "Short: 1,230 of 5,000,000 frames" in text and "hidden_dim=16" in text


def test_a_torn_or_damaged_record_is_passed_over():
    store("a", [1, 2, 3, 4])
    [path] = Path("runs/a").glob("events*")
    path.write_bytes(
        path.read_bytes().replace(np.float32(2).tobytes(), np.float32(9).tobytes())[:-3]
    )
    assert load("runs")[0].returns == {100: 1, 300: 3}


def test_a_run_is_unfinished_until_its_model_says_otherwise(finished):
    stored = finished / "args.json"  # as an extension leaves it that was stopped at once
    stored.write_text(stored.read_text().replace("1230", "30000"))
    assert load(finished)[0].planned == 0
    (finished / "model.pt").unlink()
    assert "Unfinished: MinAtar Asterix" in page(finished) and load(finished)[0].planned == 30_000


def test_linked_folders_are_read_once_and_what_cannot_be_read_is_named():
    for seed in (1, 2, 3):
        store(f"s{seed}", [seed], seed=seed)
    Path("runs/s3").rename("elsewhere")
    for name, target in {
        "s3": "elsewhere",
        "loop": "runs",
        "again": "runs/s1",
        "gone": "no",
    }.items():
        Path("runs", name).symlink_to(Path(target).absolute())
    store("bad", [1])
    Path("runs/bad/args.json").write_text("{")
    text = page()
    assert rows(text)["ONI[-2], T=1"][0].startswith("seeds: 3,")
    assert "runs/gone is a broken link" in text and "runs/bad: its args.json is damaged" in text


def test_any_variant_is_exported_and_read_back_whole():
    store(
        "a", [1, 2], {"script": "my dqn.py", "digest": "123456789012"}, env_id=BREAKOUT, new="a,b"
    )
    store("nan", [1, math.nan, 3, math.inf], env_id=SEAQUEST, oni_iterations=3)
    store("dead", [], seed=2)
    store("ported", [5], env_id="CartPole-v1")
    before = page(export=Path("csv"))
    assert load("csv") == load("runs") and len(load("csv")) == 4 and page("csv") == before
    assert all(
        f"## {game}" in before for game in ("MinAtar Breakout", "MinAtar Seaquest", "CartPole")
    )


def test_an_export_adds_to_its_file_and_loses_nothing():
    def export(returns):
        exchange.export(run(ASTERIX, PLAIN, 1, returns, 200), path)

    header, other = "env_id,agent,seed,frames,eval_return\n", "Other-v0,mine,1,100,7\n"
    path, first = Path("minatar.csv"), f"{ASTERIX},plain,1,100,1.5\n"
    first_end = f"{ASTERIX},plain,1,130,3\n"  # before its extension
    path.write_text(header + first + first_end + other)
    export([1.5, 2])
    wanted = header + first + first_end + f"{ASTERIX},plain,1,200,2\n" + other
    assert path.read_text() == wanted
    with pytest.raises(SystemExit, match="different results for MinAtar Asterix plain seed 1"):
        export([9, 9])
    assert path.read_text() == wanted
    path.write_text("My notes\n" + wanted)
    with pytest.raises(SystemExit, match="would lose"):
        export([1.5, 2])
    assert path.read_text() == "My notes\n" + wanted


def test_format_1s_sweep_names_its_rate_in_the_agent():
    Path("a.csv").write_text(
        f"env_id,agent,seed,frames,eval_return\n{SEAQUEST},oni-2_T1_lr1e-05,1,5,1"
    )
    assert load("a.csv")[0].variant == grid.SWEEP[ONI[1]][0]


CLEAN = f"env_id,agent,seed,frames,eval_return\n{ASTERIX},plain,1,1125000,1234.5\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        "My runs,,,,\n\n" + CLEAN.upper().replace(",", ", ") + ",,,,\n\n",
        CLEAN.replace("1125000", '"1,125,000"').replace(",1,", ",1.0,"),
        "".join(f"{i},{line}\n" for i, line in zip(["", 0], CLEAN.splitlines(), strict=True)),
    ],
)
def test_a_csv_saved_by_a_spreadsheet_reads_the_same(text):
    Path("clean.csv").write_text(CLEAN)
    Path("saved.csv").write_bytes(text.encode())
    assert load("saved.csv") == load("clean.csv")


@pytest.mark.parametrize(
    "content, message",
    [
        (CLEAN.replace("1125000", "1.13E+06").encode(), "line 2: frames is '1.13E"),
        (CLEAN.replace("1234.5", '"1,234"').encode(), "line 2: eval_return is '1,234'"),
        (CLEAN.replace(",", ";").replace("1234.5", "2.194").encode(), "eval_return is '2.194'"),
        (CLEAN.replace("1234.5", "").encode(), "line 2: eval_return is ''"),
        (CLEAN.replace("1234.5", "1234,5").encode(), "fields in line 2"),
        (CLEAN.replace("seed", "run").encode(), "0 columns named seed"),
        ((CLEAN + f"{ASTERIX},plain,1,1125000,7").encode(), "line 3: an earlier line"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (b"", "no line names the columns"),
    ],
)
def test_an_ambiguous_csv_is_refused_with_the_cause(content, message):
    Path("saved.csv").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        load("saved.csv")


@pytest.mark.parametrize("name", ["=1+1", r"$\oops$ a,b", "007", "_x <b>|'y'"])
def test_a_runs_name_stays_text(name):
    found = seeds(BREAKOUT, PLAIN.but(exp_name=name), [1]) + seeds(BREAKOUT, ONI[1], [2])
    exchange.export(found, Path("a.csv"))
    assert {x.variant for x in load("a.csv")} == {x.variant for x in found}
    report.report((Path("a.csv"),))
    for line in Path("report/report.md").read_text().splitlines():
        assert line.replace(r"\|", "").count("|") in (0, 7) and "<" not in line.replace(r"\<", "")


# Comparing variants


def test_each_variant_is_named_by_what_differs_and_set_against_plain():
    for seed in (1, 2, 3):
        shared = {"seed": seed, "env_id": BREAKOUT, "batch_size": 8}
        store(f"a{seed}", [0] * 9 + [10 * seed], oni=False, **shared)
        store(f"b{seed}", [10] * 9 + [10 * seed + 5], gamma=0.9, **shared)
        store(f"c{seed}", [1] * 10, {"script": "mine.py"}, oni=False, **shared)
    found = rows(text := page())
    assert list(found) == ["Plain", "ONI[-2], T=1, gamma=0.9", "Plain, script=mine.py"]
    assert "All runs: batch_size=8" in text and found["Plain"][1::2] == ["2.00", "20.00"]
    half = 2.7764 * math.sqrt(2 / 3)  # t at 4 degrees of freedom
    assert found["ONI[-2], T=1, gamma=0.9"][1:] == [
        *("11.50", f"+9.50 ({9.5 - half:+.2f} to {9.5 + half:+.2f})"),
        *("25.00", f"+5.00 ({5 - 10 * half:+.2f} to {5 + 10 * half:+.2f})"),
    ]
    assert next(iter(rows(page(baseline="mine.py")))) == "Plain, script=mine.py"
    with pytest.raises(SystemExit, match="no variant; choose from .*gamma=0.9"):
        page(baseline="gamma=0.5")


@pytest.mark.parametrize(
    "typed, wanted",
    [
        (None, PLAIN),
        ("oni", ONI[1]),
        ("oni_iterations=1 buffer_size=1M", ONI[1]),
        ("--no-oni gamma=0.9", PLAIN.but(gamma=0.9)),
        ("oni-2_T1 --gamma=.90", ONI[1].but(gamma=0.9)),
        ("oni[-2], t=1, gamma=0.9", ONI[1].but(gamma=0.9)),
        ("gamma=0.9", PLAIN.but(gamma=0.9)),
        ("oni=true gamma=0.99", ONI[1]),
        ("Reference", replace(PLAIN, source="reference")),
    ],
)
def test_a_baseline_as_people_type_it(typed, wanted):
    every = [
        PLAIN,
        ONI[1],
        PLAIN.but(gamma=0.9),
        ONI[1].but(gamma=0.9),
        replace(PLAIN, source="reference"),
    ]
    assert compare.choose_baseline(ASTERIX, compare.names(ASTERIX, every)[0], typed) == wanted
    with pytest.raises(SystemExit, match="could be .*T=1.* or .*T=2"):
        compare.choose_baseline(ASTERIX, compare.names(ASTERIX, [ONI[1], ONI[2]])[0], "oni")


@pytest.mark.parametrize("count", [10, 25])
def test_every_variant_has_its_own_colour(count):
    found = [x for i in range(count) for x in seeds(BREAKOUT, PLAIN.but(batch_size=i + 1), [i])]
    named, _ = compare.names(BREAKOUT, [x.variant for x in found])
    assert list(named.values()) == [f"batch_size={i + 1}" for i in range(count)]
    [axes] = figures.of_a_game(found, named, []).axes
    assert len({to_hex(line.get_color()) for line in axes.lines}) == count


def test_the_published_curves_stand_among_the_variants():
    store("mine", [1], {"script": "mine.py"})
    found = rows(
        page(reference=(ROOT / "experiments/results/minatar.csv",), experiments=("atari",))
    )
    assert list(found)[:2] == ["Plain, reference", "ONI[-2], T=1, script=mine.py"]
    assert found["ONI[-2], T=1, script=mine.py"][1:3] == ["1.00", ""]  # no frame in common
    assert found["ONI[-2], T=1, reference"][4] == "+8.40 (+2.52 to +14.27)"


def test_the_readmes_baseline_is_the_published_oni():
    [typed] = re.findall('--baseline "(.*)"', (ROOT / "README.md").read_text("utf-8"))
    store("mine", [1], {"script": "my_dqn.py"})
    text = page(reference=(ROOT / "experiments/results",), baseline=typed, experiments=("atari",))
    assert (
        next(iter(rows(text))) == "ONI[-2], T=1, reference"
        and "Seaquest" not in text.split("## The")[0]
    )


def test_a_new_flag_parts_runs_only_when_it_is_used():
    def about(default, text):
        return {"script": "mine.py", "digest": text, "defaults": {"double": default}}

    store("a", [1], {"script": "mine.py", "digest": "a"}, seed=1)
    store("b", [2], about(False, "b"), seed=2, double=False)
    store("c", [3], about(False, "b"), seed=3, double=True)
    text = page()
    assert {name: row[1] for name, row in rows(text).items()} == {
        "double=default": "1.50",
        "double=True": "3.00",
    }
    assert "Different texts of the script" in text
    store("d", [5], about(True, "c"), seed=4, double=True)  # the default has changed
    assert rows(page())["double=True"][1] == "4.00"


def test_two_texts_that_disagree_on_a_seed_are_two_variants():
    for name, value in ("a", 1), ("b", 2):
        store(name, [value], {"script": "mine.py", "digest": name})
    assert {name: row[1] for name, row in rows(page()).items()} == {
        "script_digest=a": "1.00",
        "script_digest=b": "2.00",
    }


def test_exports_before_and_after_a_second_text_count_no_seed_twice():
    for text, value in ("a", 1), ("b", 5):
        for seed in (1, 2):
            store(f"{text}{seed}", [value + seed], {"digest": text}, seed=seed)
        page(export=Path("csv"))
    assert load("runs", "csv") == load("csv") == load("runs") and len(load("csv")) == 4


@pytest.mark.parametrize("texts", [("a", "b"), ("a+b", "a+b")])
def test_a_claim_says_that_its_agents_had_different_texts(texts):
    found = seeds(ASTERIX, PLAIN, [1, 2], text=texts[0]) + seeds(
        ASTERIX, ONI[1], [8, 9], text=texts[1]
    )
    assert results(found, "above Plain")[0].basis.endswith("different texts")
    assert "Different texts" in compare.remarks(found)[0]


def test_a_reference_within_your_folder_is_not_also_yours():
    store("old/a", [1], seed=1)
    store("b", [5], seed=2)
    found = rows(page(reference=(Path("runs/old"),)))
    assert [row[1] for row in found.values()] == ["5.00", "1.00"]


def test_trial_runs_neither_displace_the_papers_nor_keep_them_from_an_export():
    for i, (game, with_oni) in enumerate(product(MINATAR, (True, False))):
        store(f"trial{i}", [1], env_id=game, oni=with_oni, hidden_dim=16)
        store(f"real{i % 2}", [2], oni=with_oni)
    text = page(export=Path("csv"), experiments=("minatar",))
    assert (
        len(load("csv/minatar.csv")) == 8
        and "hidden_dim" not in text.split("## figure-6")[1].split("##")[0]
    )


def test_a_run_with_a_hole_or_no_evaluation_is_named_left_out_and_counted():
    for seed in (1, 2, 3):
        store(f"plain{seed}", [50 + seed] * 8 + [0, 0], seed=seed, oni=False)
        store(
            f"oni{seed}", [0] * 8 * (seed < 3) + [seed] * 2, first=1 if seed < 3 else 9, seed=seed
        )
    store("dead4", [], seed=4)
    store("dead5", [], seed=5)
    text = page()
    basis, mean, difference, *_ = rows(text)["ONI[-2], T=1"]
    assert basis == "seeds: 2, 10 evaluations to 1,000 frames, 3 left out"
    assert mean == "0.30" and difference.startswith("-41.30")
    assert "seed 3 lacks 8 evaluations from 100 to 800 frames" in text
    assert "No evaluation: MinAtar Asterix oni-2_T1 seed 5" in text
    assert "| seeds: 2 and 3, 1,000 of 5,000,000 frames, 3 left out |" in text


def test_an_extended_runs_earlier_end_is_no_hole_in_the_others():
    found = run(ASTERIX, PLAIN, 1, [1, 2, 3], 300) + run(
        ASTERIX, PLAIN, 2, [1, 2, 3, 4], 400, planned=900
    )
    found[0].returns[130] = 7
    runs.mark_holes(found)
    assert compare.comparable(found)[:2] == (found, [100, 200, 300])


# The paper's figures and claims


def test_a_mean_stops_where_a_seed_does_and_the_rest_is_named():
    found = run(ASTERIX, PLAIN, 1, [1, 2, 3], 300) + run(ASTERIX, ONI[1], 1, [5, 5], 200)
    found += run(ASTERIX, PLAIN, 2, [3, 6], 200, planned=300)
    lines, legend, notes = panel(found, "minatar", "figure-6")
    assert legend == ["Plain (2 seeds)", "ONI[-2], T=1 (1 seed)"]
    assert lines[0].get_xydata().tolist() == [[100, 2], [200, 4]]
    assert lines[1].get_xydata().tolist() == [[200, 2], [300, 3]]
    assert same_color(lines[0].get_color(), "tab:blue")
    assert same_color(lines[-1].get_color(), "tab:red")
    assert notes == [
        "Short: 200 and 300 of 5,000,000 frames",
        "Missing: 9 of 12 runs at these seeds",
        "Unfinished: MinAtar Asterix plain seed 2, at 200 of 300 frames",
    ]


def test_a_claim_takes_no_run_with_other_settings_another_script_or_another_source():
    found = seeds(ASTERIX, PLAIN, [1, 2]) + seeds(ASTERIX, replace(ONI[1], source="reference"), [7])
    found += seeds(ASTERIX, ONI[1].but(gamma=0.9), [8, 9])
    for agent in (PLAIN, ONI[1]):
        found += seeds(ASTERIX, agent.but(script="mine.py"), [5, 6])
    assert panel(found, "minatar", "figure-6")[1] == [
        "Plain (2 seeds)",
        "ONI[-2], T=1, reference (1 seed)",
    ]
    assert not results(found, "")
    found += seeds(ASTERIX, PLAIN.but(gamma=0.9), [3, 4])
    result = results(found, "ends above Plain")[0]
    assert result.difference == 5 and result.basis.endswith("gamma=0.9")


def test_what_has_no_run_is_one_line_and_no_figure_is_blank():
    text = page(ROOT / "experiments/results/minatar.csv")
    assert "not run |" not in text and text.count("launch.py dmc`") == 1
    assert "launch.py minatar`" not in text
    drawn = {path.stem for path in Path("report").glob("*.png") if "game" not in path.stem}
    assert drawn == {"figure-3", "figure-5a", "figure-6"}


def test_figure_5_is_eq_11_and_its_interquartile_mean():
    percent = {ASTERIX: [0, 10, 20, 30], INVADERS: [40, 50, 60, 70], SEAQUEST: [80, 90, 100, 650]}
    references = {ASTERIX: (0.49, 78.90), INVADERS: (2.86, 360.92), SEAQUEST: (0.09, 93.91)}
    found = []
    for game, (random, best) in references.items():
        found += seeds(game, PLAIN, [random + p / 100 * (best - random) for p in percent[game]])
    for index, wanted in enumerate([100, 55]):
        lines, legend, _ = panel(found, "minatar", "figure-5a", index)
        assert lines[0].get_ydata()[-1] == pytest.approx(wanted)
        assert legend == ["Plain (3 of 3 games, 4 seeds)"]


def test_a_panel_has_a_legend_where_its_lines_differ_from_the_last():
    def legends(found, experiment, name):
        figure, _ = figures.of_the_paper(found, figures.FIGURES[experiment][name])
        return [bool(axes.get_legend()) for axes in figure.axes]

    found = seeds(ASTERIX, PLAIN, [1]) + seeds(INVADERS, PLAIN, [1])
    found += seeds(SEAQUEST, PLAIN, [1, 2])
    assert legends(found, "minatar", "figure-6") == [True, False, True]
    found += seeds(ASTERIX, ONI[2], [1])  # its name is the same in two panels, and its colour not
    assert legends(found, "minatar-ablation", "figure-3") == [True, True, True]


@pytest.mark.parametrize(
    ("experiment", "name"),
    [("rivals", "rivals"), ("atari", "figure-7"), ("activations", "figure-11-right")],
)
def test_a_legend_covers_no_panel_or_label_and_is_whole(experiment, name):
    panels = figures.FIGURES[experiment][name]
    cells = dict.fromkeys((x.games[0], variant) for x in panels for variant in x.variants)
    found = [x for game, variant in cells for x in run(game, variant, 1, [1, 2])]
    for x in found:
        x.points.update(dict.fromkeys(runs.TAGS, x.returns))
    figure, _ = figures.of_the_paper(found, panels)
    figure.draw_without_rendering()
    keys = [x.get_legend().get_window_extent() for x in figure.axes if x.get_legend()]
    parts = [x for axes in figure.axes for x in (axes, axes.xaxis.label)] + figure.texts
    assert keys
    for key in keys:
        assert not any(key.overlaps(x.get_window_extent()) for x in parts)
        assert all(figure.bbox.contains(*corner) for corner in key.corners())


def test_the_bootstrap_resamples_within_games():
    low, high = figures.interval([np.zeros((1, 3)), np.full((1, 3), 100.0)], figures.mean)
    assert low == high == 50
    low, high = figures.interval([np.zeros((1, 2)), np.array([[0.0, 100]])], figures.mean)
    assert (low, high) == (0, 50)


@pytest.mark.parametrize(
    "ours, verdict",
    [
        ([11, 12, 13], "supported"),
        ([-9, -8, -7], "contradicted"),
        ([2, 3, 4], "inconclusive"),
        ([50], "inconclusive"),
    ],
)
def test_a_verdict_follows_welchs_interval(ours, verdict):
    found = seeds(SEAQUEST, PLAIN, [1, 2, 3]) + seeds(SEAQUEST, ONI[1], ours)
    [result] = results(found, "MinAtar Seaquest: ONI[-2], T=1 ends above Plain")
    assert (result.verdict, result.difference) == (verdict, np.mean(ours) - 2)
    half = 2.7764 * math.sqrt(2 / 3) if len(ours) > 1 else math.nan  # t at 4 degrees of freedom
    assert result.high - result.difference == pytest.approx(half, rel=1e-4, nan_ok=True)


def test_a_claim_is_judged_at_equal_lengths_and_on_all_its_runs():
    found = seeds(ASTERIX, ONI[1], [11, 12, 13])
    found += seeds(ASTERIX, ONI[2], [1, 2, 3])
    [result] = results(found, "T=1 ends above every other")
    assert result.verdict == "inconclusive"  # T=3 to 5 are absent
    [result] = results(found + seeds(ASTERIX, ONI[5], [21, 22, 23]), "T=1 ends above every other")
    assert result.verdict == "contradicted" and "against ONI[-2], T=5" in result.basis

    found += run(ASTERIX, PLAIN, 1, [0], 500_000)
    result = results(found, "Asterix: ONI[-2], T=1 ends above Plain")[0]
    assert result.difference == 0 and result.short and "500,000 of" in result.basis
    [result] = results(found, "MinAtar: ONI's mean normalized")  # two games are absent
    assert result.verdict == "inconclusive" and math.isnan(result.difference)
    assert result.basis.endswith("no run of MinAtar SpaceInvaders or MinAtar Seaquest")


@pytest.mark.parametrize("planned", [0, 5_000_000])
def test_one_short_run_does_not_cut_the_others(planned):
    found = run(ASTERIX, PLAIN, 4, [50], 300_000, planned=planned)
    for game in MINATAR:
        found += seeds(game, PLAIN, [1, 2, 3]) + seeds(game, ONI[1], [11, 12, 13])
    result = results(found, "Asterix: ONI[-2], T=1 ends above Plain")[0]
    assert (result.verdict, result.difference) == ("supported", 10)
    assert result.basis == "seeds: 3 and 3, 5,000,000 frames, 1 left out"
    lines, _, notes = panel(found, "minatar", "figure-5a")
    assert len(lines[0].get_xdata()) == 10 and "seed 4" in notes[-1]


def test_an_agent_with_no_finished_run_is_compared_as_far_as_it_got():
    found = run(ASTERIX, PLAIN, 1, [1, 2, 3, 400], 400)
    found += run(ASTERIX, ONI[1], 1, [5, 9], 200, planned=400)
    result = results(found, "Asterix: ONI[-2], T=1 ends above Plain")[0]
    assert result.difference == 9 - 2 and result.short
    assert result.basis == "seeds: 1 and 1, 200 of 5,000,000 frames, unfinished"


@pytest.mark.parametrize("wins, verdict", [(6, "supported"), (5, "contradicted")])
def test_most_of_training_is_more_than_half_of_the_evaluations(wins, verdict):
    found = []
    for game in MINATAR:
        for seed in (1, 2, 3):
            found += run(game, PLAIN, seed, [20 + seed / 10] * 10)
            found += run(game, ONI[1], seed, [10 - seed] * (10 - wins) + [500 + seed] * wins)
    assert [r.verdict for r in results(found, "MinAtar: ONI's mean normalized")] == [verdict]


def test_a_run_of_the_sweep_joins_other_games_at_its_rate():
    found = [x for variant in grid.SWEEP[PLAIN] for x in seeds(SEAQUEST, variant, [1])]
    found += seeds(ASTERIX, PLAIN.but(learning_rate=0.001), [1])
    [(setup, cast)] = grid.cast(found, MINATAR, [PLAIN]).items()
    assert len(cast) == 2 and setup.settings == (("learning_rate", "0.001"),)


def test_failures_follow_the_rule():
    flat, spike = [200.0] * 30, [200.0] * 15 + [490.0] + [200.0] * 14
    recovered = [200.0] * 10 + [310.0] * 3 + [0.0] * 17
    found = []
    for game in grid.DMC:
        for seed in (1, 2, 3):
            plain = {"hopper-hop": flat, "reach-duplo": spike}.get(game, recovered)
            for agent, returns in [(PLAIN, plain), (ONI[2], recovered)]:
                found += run(game, agent, seed, returns, 3_100_020)
    [never], [more] = results(found, "never fails"), results(found, "fails more")
    assert never.verdict == more.verdict == "supported" and "6 of 36" in more.basis
    assert (never.low, never.high) == pytest.approx((0, 1.96**2 / (36 + 1.96**2)), abs=1e-4)
    assert more.difference == pytest.approx(6 / 36) and 0 < more.low < 0.05
    assert [r.verdict for r in results(found, ": Plain fails")] == ["contradicted", "supported"]
    stopped = run("hopper-hop", ONI[2], 4, flat, 30_000, planned=3_100_000)
    assert results(found + stopped, "never fails")[0].verdict == "inconclusive"
    [result] = results(run("hopper-hop", ONI[2], 1, flat, 3_100_020), "never fails")
    assert result.verdict == "contradicted" and "hopper-hop seed 1" in result.basis
    [result] = results(run("hopper-hop", ONI[2], 1, flat, 30_000), "never fails")
    assert result.verdict == "inconclusive"


def test_the_sweep_averages_each_run_and_counts_rates_not_returns():
    found = []
    for seed in (1, 2, 3):
        for i, (plain, oni) in enumerate(zip(*grid.SWEEP.values(), strict=True)):
            found += run(SEAQUEST, plain, seed, [2 - seed, 2000 if i < 3 else 20])
            found += run(SEAQUEST, oni, seed, [20 + seed, 20 + seed])
    lines, _, _ = panel(found, "learning-rate", "figure-11-left")
    assert list(lines[0].get_xdata()) == grid.RATES
    assert list(lines[0].get_ydata()) == [1000] * 3 + [10] * 5
    [result] = results(found, "at most rates")
    assert (result.verdict, result.difference) == ("supported", 12)


def test_an_agent_with_one_rate_shows_as_a_dot():
    found = run(SEAQUEST, grid.SWEEP[ONI[1]][-1], 1, [5])
    [line], _, _ = panel(found, "learning-rate", "figure-11-left")
    line.axes.get_legend().remove()
    line.figure.savefig("dot.png")
    red, green, *_ = imread("dot.png").T
    assert (red - green).max() > 0.5


def test_the_sweeps_line_breaks_at_a_missing_rate():
    found = [x for i in (0, 1, 3) for x in run(SEAQUEST, grid.SWEEP[PLAIN][i], 1, [i])]
    [line], _, _ = panel(found, "learning-rate", "figure-11-left")
    assert list(line.get_ydata()[:4]) == pytest.approx([0, 1, math.nan, 3], nan_ok=True)


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_any_part_of_the_grid_can_be_judged_and_drawn(share):
    rng, found = np.random.default_rng(0), []
    for game, variant in sorted(
        {(g, v) for x in grid.EXPERIMENTS.values() for g in x.games for v in x.variants}
    ):
        for seed in np.flatnonzero(rng.random(2) < share):
            steps, own = (
                int(rng.integers(1, 4)),
                replace(variant, source=rng.choice(["", "reference"])),
            )
            length, planned = steps * int(rng.choice([100, 130])), int(rng.choice([0, 1000]))
            found += run(game, own, seed, rng.random(steps), length, planned=planned)
            if rng.random() < 0.2:
                found[-1].returns.clear()
    runs.mark_holes(found)
    assert len(claims.table(found)) > 1
    for game, own in runs.group(found, lambda x: x.game).items():
        named, _ = compare.names(game, sorted({x.variant for x in own}))
        assert len(
            compare.table(own, named, compare.choose_baseline(game, named, None))
        ) == 1 + len(named)
    for name in ("minatar", "learning-rate", "rivals"):
        for panels in figures.FIGURES[name].values():
            assert figures.of_the_paper(found, panels)[1]


def test_every_figure_shows_its_experiments_runs():
    for name, experiment in grid.EXPERIMENTS.items():
        panels = [panel for figure in figures.FIGURES[name].values() for panel in figure]
        shown = {(g, a) for panel in panels for g in panel.games for a in panel.variants}
        assert {(g, a) for g in experiment.games for a in experiment.variants} <= shown


def test_the_reference_goes_to_tensorboard_under_the_scripts_tags(finished):
    shutil.copytree(finished, "runs/mine")
    exchange.export(run(ASTERIX, PLAIN, 1, [0.49, 78.9]), Path("theirs/minatar.csv"))
    options = {"reference": (Path("theirs"),), "tensorboard": Path("runs/reference")}
    for _ in range(2):
        report.report(experiments=("control",), **options)
    assert logged("runs/reference/Asterix-v0__plain__seed1") == {
        "eval/episodic_return": [
            (2_500_000, pytest.approx(0.49)),
            (5_000_000, pytest.approx(78.9)),
        ],
        "eval/normalized_score": [(2_500_000, 0), (5_000_000, 100)],
    }
