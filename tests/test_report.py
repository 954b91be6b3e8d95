"""From run folders and CSVs to figures and verdicts. Curves with known answers are made up."""

import json
import math
import re
import shlex
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import tyro
from helpers import curves as logged
from matplotlib.colors import same_color
from matplotlib.image import imread
from pandas.testing import assert_frame_equal
from torch.utils.tensorboard import SummaryWriter

from experiments import claims, curves, figures, grid, launch, report
from experiments.grid import ASTERIX, INVADERS, MINATAR, ONI, PLAIN, SEAQUEST


def run(game, agent, seed, returns, length=None, **more):
    """Evenly spaced evaluations, by default over the paper's length."""
    step = (length or grid.full_length(game)) // len(returns)
    key = {"env_id": game, "agent": agent.name, "seed": seed, "source": "", "settings": ""}
    return [
        key | {"frames": step * i, "eval_return": x, "file": "made up"} | more
        for i, x in enumerate(returns, 1)
    ]


def seeds(game, agent, finals, **more):
    return [r for s, x in enumerate(finals, 1) for r in run(game, agent, s, [0] * 9 + [x], **more)]


def results(rows, text):
    return [r for claim, _, r in claims.judge_all(curves.tabulate(rows)) if text in claim.text]


def load(*paths):
    return curves.tabulate(curves.read(map(Path, paths), "", []))


def panel(rows, experiment, name, index=0):
    figure, notes = figures.draw(curves.tabulate(rows), figures.FIGURES[experiment][name])
    axes = figure.axes[index]
    return axes.lines, [text.get_text() for text in axes.get_legend().get_texts()], notes


def test_a_real_run_is_exported_and_its_csv_gives_the_same_report(finished):
    report.report((finished,), out=Path("a"), export=Path("csv"), experiments=("MinAtar",))
    report.report((Path("csv"),), out=Path("b"), experiments=("minatar",))
    for name in ("report.md", "figure-5a.png", "figure-6.png"):
        assert Path("a", name).read_bytes() == Path("b", name).read_bytes()
    frames, returns = zip(*logged(finished)["eval/episodic_return"], strict=True)
    table = load("csv/minatar.csv")
    assert tuple(table["frames"]) == frames == (500, 1000, 1230)
    assert list(table["eval_return"]) == pytest.approx(returns, rel=1e-5)
    page = Path("a/report.md").read_text()
    assert "Short: 1,230 of 5,000,000 frames" in page and "hidden_dim=16" in page


def test_a_run_folder_gives_diagnostics_and_says_that_it_is_unfinished():
    args = grid.minatar.Args(SEAQUEST, oni_iterations=2, device="cuda")
    with SummaryWriter("runs/a") as writer:
        for value, tag in enumerate(curves.TAGS.values(), 1):
            writer.add_scalar(tag, value, 125_000)
    Path("runs/a/args.json").write_text(json.dumps({"args": asdict(args)}))
    for name, text in [("b", json.dumps({"args": asdict(args)})), ("c", "{")]:
        Path("runs", name).mkdir()
        Path("runs", name, "args.json").write_text(text)
    notes = []
    table = curves.tabulate(curves.read([Path("runs")], "", notes))
    assert "no evaluation yet" in notes[0] and "damaged" in notes[1]
    assert curves.export(table, "activations", Path()).read_text().splitlines() == [
        "env_id,agent,seed,frames,eval_return,activation_mean_l1,activation_var_l1,planned_frames",
        "MinAtar/Seaquest-v0,oni-2_T2,1,125000,1,2,3,5000000",
    ]


def test_an_export_adds_to_its_file_and_loses_nothing():
    def export(returns):
        curves.export(curves.tabulate(run(ASTERIX, PLAIN, 1, returns, 200)), "minatar", Path())

    header, other = "env_id,agent,seed,frames,eval_return\n", "Other-v0,mine,1,100,7\n"
    path, first = Path("minatar.csv"), f"{ASTERIX},plain,1,100,1.5\n"
    path.write_text(header + first + f"{ASTERIX},plain,1,130,3\n" + other)  # before its extension
    export([1.5, 2])
    wanted = header + first + f"{ASTERIX},plain,1,200,2\n" + other
    assert path.read_text() == wanted
    with pytest.raises(SystemExit, match="different results for MinAtar Asterix plain seed 1"):
        export([9, 9])
    assert path.read_text() == wanted
    path.write_text("My notes\n" + wanted)
    with pytest.raises(SystemExit, match="would lose"):
        export([1.5, 2])
    assert path.read_text() == "My notes\n" + wanted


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
    assert_frame_equal(load("saved.csv"), load("clean.csv"))


@pytest.mark.parametrize(
    "content, message",
    [
        (CLEAN.replace("1125000", "1.13E+06").encode(), "line 2: frames is '1.13E"),
        (CLEAN.replace("1234.5", '"1,234"').encode(), "line 2: eval_return is '1,234'"),
        (CLEAN.replace(",", ";").replace("1234.5", "2.194").encode(), "eval_return is '2.194'"),
        (CLEAN.replace("1234.5", "").encode(), "line 2: eval_return is ''"),
        (CLEAN.replace("1234.5", "1234,5").encode(), "fields in line 2"),
        (CLEAN.replace("seed", "run").encode(), "0 columns named seed"),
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
    settings = grid.describe({"exp_name": name})
    rows = seeds(ASTERIX, PLAIN, [1], settings=settings) + seeds(
        ASTERIX, ONI[1], [1], settings=settings
    )
    path = curves.export(curves.tabulate(rows + seeds(ASTERIX, PLAIN, [2])), "minatar", Path())
    assert set(load(path)["settings"]) == {"", settings}
    figure, _ = figures.draw(load(path), figures.FIGURES["minatar"]["figure-6"][:1])
    figure.savefig("figure.png")
    assert (
        figure.axes[0].get_legend().get_texts()[1].get_text() == f"Plain, exp_name={name} (1 seed)"
    )
    for line in report.claims_table(load(path)):
        assert line.replace(r"\|", "").count("|") == 7 and "<" not in line.replace(r"\<", "")


def test_a_mean_stops_where_a_seed_does_and_the_rest_is_named():
    rows = run(ASTERIX, PLAIN, 1, [1, 2, 3], 300) + run(ASTERIX, ONI[1], 1, [5, 5], 200)
    rows += run(ASTERIX, PLAIN, 2, [3, 6], 200, planned_frames=300)
    lines, legend, notes = panel(rows, "minatar", "figure-6")
    assert legend == ["Plain (2 seeds)", "ONI[-2], T=1 (1 seed)"]
    assert lines[0].get_xydata().tolist() == [[100, 2], [200, 4]]
    assert lines[1].get_xydata().tolist() == [[200, 2], [300, 3]]
    assert same_color(lines[0].get_color(), "tab:blue")
    assert same_color(lines[-1].get_color(), "tab:red")
    assert notes == [
        "Short: 300 of 5,000,000 frames",
        "Shorter: MinAtar Asterix oni-2_T1 seed 1 ends at 200 frames, others at 300",
        "Unfinished: MinAtar Asterix plain seed 2, at 200 of 300 frames",
        "Missing: MinAtar Asterix oni-2_T1 seed 2; MinAtar SpaceInvaders; MinAtar Seaquest",
    ]


def test_other_settings_and_the_reference_are_neither_averaged_nor_compared():
    rows = seeds(ASTERIX, PLAIN, [1, 2]) + seeds(ASTERIX, PLAIN, [7], source="reference")
    rows += seeds(ASTERIX, ONI[1], [8, 9], settings="gamma=0.9")
    lines, legend, _ = panel(rows, "minatar", "figure-6")
    assert legend[:2] == ["Plain (2 seeds)", "Plain, reference (1 seed)"] and "gamma" in legend[2]
    assert [line.get_ydata()[-1] for line in lines] == [1.5, 7, 8.5]
    assert {r.verdict for r in results(rows, "")} == {"not run"}


def test_a_claim_that_is_not_run_gives_the_commands_that_run_it():
    table = curves.tabulate(run(ASTERIX, PLAIN, 1, [1]))
    for claim, line in zip(claims.CLAIMS, report.claims_table(table)[2:], strict=True):
        trained = set()
        for words in re.findall("`python experiments/launch.py (.*?)`", line):
            options = tyro.cli(launch.Options, args=shlex.split(words))
            experiment = grid.EXPERIMENTS[options.name]
            assert launch.choose_games(experiment, options.games) == claim.games
            trained.update(experiment.agents)
        assert trained >= set(claim.agents), line
    assert grid.launches(MINATAR, [ONI[1], PLAIN]) == ["minatar"]


def test_figure_5_is_eq_11_and_its_interquartile_mean():
    percent = {ASTERIX: [0, 10, 20, 30], INVADERS: [40, 50, 60, 70], SEAQUEST: [80, 90, 100, 650]}
    references = {ASTERIX: (0.49, 78.90), INVADERS: (2.86, 360.92), SEAQUEST: (0.09, 93.91)}
    rows = []
    for game, (random, best) in references.items():
        rows += seeds(game, PLAIN, [random + p / 100 * (best - random) for p in percent[game]])
    for index, wanted in enumerate([100, 55]):
        lines, legend, _ = panel(rows, "minatar", "figure-5a", index)
        assert lines[0].get_ydata()[-1] == pytest.approx(wanted)
        assert legend == ["Plain (3 of 3 games, 4 seeds)"]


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
    rows = seeds(SEAQUEST, PLAIN, [1, 2, 3]) + seeds(SEAQUEST, ONI[1], ours)
    [result] = results(rows, "MinAtar Seaquest: ONI[-2], T=1 ends above Plain")
    assert (result.verdict, result.difference) == (verdict, np.mean(ours) - 2)
    half = 2.7764 * math.sqrt(2 / 3) if len(ours) > 1 else math.nan  # t at 4 degrees of freedom
    assert result.high - result.difference == pytest.approx(half, rel=1e-4, nan_ok=True)


def test_a_claim_is_judged_at_equal_lengths_and_on_all_its_runs():
    rows = seeds(ASTERIX, ONI[1], [11, 12, 13])
    rows += seeds(ASTERIX, ONI[2], [1, 2, 3])
    [result] = results(rows, "T=1 ends above every other")
    assert result.verdict == "inconclusive"  # T=3 to 5 are absent
    [result] = results(rows + seeds(ASTERIX, ONI[5], [21, 22, 23]), "T=1 ends above every other")
    assert result.verdict == "contradicted" and "against ONI[-2], T=5" in result.basis

    rows += run(ASTERIX, PLAIN, 1, [0], 500_000)
    result = results(rows, "Asterix: ONI[-2], T=1 ends above Plain")[0]
    assert result.difference == 0 and result.short and "500,000 of" in result.basis
    [result] = results(rows, "MinAtar: ONI's mean normalized")  # two games are absent
    assert result.verdict == "inconclusive" and math.isnan(result.difference)
    assert result.basis.endswith("no run of MinAtar SpaceInvaders or MinAtar Seaquest")


@pytest.mark.parametrize("planned", [math.nan, 5e6])
def test_one_short_run_does_not_cut_the_others(planned):
    rows = run(ASTERIX, PLAIN, 4, [50], 300_000, planned_frames=planned)
    for game in MINATAR:
        rows += seeds(game, PLAIN, [1, 2, 3]) + seeds(game, ONI[1], [11, 12, 13])
    result = results(rows, "Asterix: ONI[-2], T=1 ends above Plain")[0]
    assert (result.verdict, result.difference) == ("supported", 10)
    assert result.basis == "seeds: 3 and 3, 5,000,000 frames, 1 shorter left out"
    lines, _, notes = panel(rows, "minatar", "figure-5a")
    assert len(lines[0].get_xdata()) == 10 and "left out" in notes[-1]


def test_an_agent_with_no_finished_run_is_compared_as_far_as_it_got():
    rows = run(ASTERIX, PLAIN, 1, [1, 2, 3, 400], 400)
    rows += run(ASTERIX, ONI[1], 1, [5, 9], 200, planned_frames=400)
    result = results(rows, "Asterix: ONI[-2], T=1 ends above Plain")[0]
    assert result.difference == 9 - 2 and result.short
    assert result.basis == "seeds: 1 and 1, 200 of 5,000,000 frames, unfinished"


@pytest.mark.parametrize("wins, verdict", [(6, "supported"), (5, "contradicted")])
def test_most_of_training_is_more_than_half_of_the_evaluations(wins, verdict):
    rows = []
    for game in MINATAR:
        for seed in (1, 2, 3):
            rows += run(game, PLAIN, seed, [20 + seed / 10] * 10)
            rows += run(game, ONI[1], seed, [10 - seed] * (10 - wins) + [500 + seed] * wins)
    assert [r.verdict for r in results(rows, "MinAtar: ONI's mean normalized")] == [verdict]


def test_a_run_of_the_sweep_joins_other_games_at_its_rate():
    swept = grid.SWEEP[PLAIN]
    rows = [f"{SEAQUEST},{agent.name},1,5,1,tau=1" for agent in swept]
    rows += [f"{ASTERIX},plain,1,5,1,learning_rate=0.001 tau=1"]
    Path("a.csv").write_text("\n".join(["env_id,agent,seed,frames,eval_return,settings", *rows]))
    plain = curves.select(load("a.csv"), MINATAR, [PLAIN])
    assert list(plain["env_id"]) == [ASTERIX, SEAQUEST] and plain["settings"].nunique() == 1


def test_failures_follow_the_rule():
    flat, spike = [200.0] * 30, [200.0] * 15 + [490.0] + [200.0] * 14
    recovered = [200.0] * 10 + [310.0] * 3 + [0.0] * 17
    rows = []
    for game in grid.dmc.MEDIUM:
        for seed in (1, 2, 3):
            plain = {"hopper-hop": flat, "reach-duplo": spike}.get(game, recovered)
            for agent, returns in [(PLAIN, plain), (ONI[2], recovered)]:
                rows += run(game, agent, seed, returns, 3_100_020)
    [never], [more] = results(rows, "never fails"), results(rows, "fails more")
    assert never.verdict == more.verdict == "supported" and "6 of 36" in more.basis
    assert (never.low, never.high) == pytest.approx((0, 1.96**2 / (36 + 1.96**2)), abs=1e-4)
    assert more.difference == pytest.approx(6 / 36) and 0 < more.low < 0.05
    assert [r.verdict for r in results(rows, ": Plain fails")] == ["contradicted", "supported"]
    stopped = run("hopper-hop", ONI[2], 4, flat, 30_000, planned_frames=3.1e6)
    assert results(rows + stopped, "never fails")[0].verdict == "inconclusive"
    [result] = results(run("hopper-hop", ONI[2], 1, flat, 3_100_020), "never fails")
    assert result.verdict == "contradicted" and "hopper-hop seed 1" in result.basis
    [result] = results(run("hopper-hop", ONI[2], 1, flat, 30_000), "never fails")
    assert result.verdict == "inconclusive"


def test_the_sweep_averages_each_run_and_counts_rates_not_returns():
    rows = []
    for seed in (1, 2, 3):
        for i, (plain, oni) in enumerate(zip(*grid.SWEEP.values(), strict=True)):
            rows += run(SEAQUEST, plain, seed, [2 - seed, 2000 if i < 3 else 20])
            rows += run(SEAQUEST, oni, seed, [20 + seed, 20 + seed])
    lines, _, _ = panel(rows, "learning-rate", "figure-11-left")
    assert list(lines[0].get_xdata()) == grid.RATES
    assert list(lines[0].get_ydata()) == [1000] * 3 + [10] * 5
    [result] = results(rows, "at most rates")
    assert (result.verdict, result.difference) == ("supported", 12)


def test_an_agent_with_one_rate_shows_as_a_dot():
    rows = run(SEAQUEST, grid.SWEEP[ONI[1]][-1], 1, [5])
    [line], _, _ = panel(rows, "learning-rate", "figure-11-left")
    line.axes.get_legend().remove()
    line.figure.savefig("dot.png")
    red, green, *_ = imread("dot.png").T
    assert (red - green).max() > 0.5


def test_any_part_of_the_grid_can_be_judged_and_drawn():
    rng = np.random.default_rng(0)
    for share in (0.1, 0.5):
        rows = []
        for game, name in sorted(curves.CELLS):
            for seed in np.flatnonzero(rng.random(2) < share):
                steps, planned = rng.integers(1, 4), rng.choice([math.nan, 1000])
                more = {"planned_frames": planned, "source": rng.choice(["", "reference"])}
                length = steps * rng.choice([100, 130])
                made = run(game, PLAIN, seed, rng.random(steps), length, **more)
                rows += [row | {"agent": name} for row in made]
        table = curves.tabulate(rows)
        assert len(report.claims_table(table)) >= 2 + len(claims.CLAIMS)
        for name in ("minatar", "learning-rate"):
            for panels in figures.FIGURES[name].values():
                assert figures.draw(table, panels)[1]


def test_every_figure_shows_its_experiments_runs():
    for name, experiment in grid.EXPERIMENTS.items():
        panels = [panel for figure in figures.FIGURES[name].values() for panel in figure]
        shown = {(g, a) for panel in panels for g in panel.games for a in panel.agents}
        assert {(g, a) for g in experiment.games for a in experiment.agents} <= shown


def test_the_reference_goes_to_tensorboard_under_the_scripts_tags(finished):
    shutil.copytree(finished, "runs/mine")
    curves.export(
        curves.tabulate(run(MINATAR[0], PLAIN, 1, [0.49, 78.9])), "minatar", Path("theirs")
    )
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
