"""Redraw docs/results/ and the tables of docs/results.md from the CSVs in experiments/results/.

python -m experiments.publish
"""

import re
from pathlib import Path
from typing import Any

import pandas as pd
from scipy import stats

from experiments import (
    claims,
    compare,
    grid,
    load,
    paper,
    report,
    sheets,
    training_returns,
    variants,
)
from experiments.events import RETURN
from experiments.scripts import ROOT

SHORT = 1_250_000  # frames at which the variants on Asterix are compared
SETUPS = {  # of Breakout, by the game's id and the settings of training
    "BreakoutNoFrameskip-v4": "at the paper's settings",
    "ALE/Breakout-v5 adam_eps=0.00015 exploration_steps=270000 learning_rate=6.25e-05 "
    "script=dopamine.py": "set up as Dopamine",
}


def asterix(table: pd.DataFrame) -> pd.DataFrame:
    """Every agent against plain DQN and T=1. The last tenth of ten evaluations is the last one."""
    places = [*grid.PLACES[1], *grid.PLACES[2]]
    parts = [grid.PLAIN, *grid.ONI.values(), *places, *grid.RIVALS, *grid.TUNED]
    rows = on_asterix(table, parts)
    plain, oni = (
        compare.summary(rows, x.label).set_index("Variant") for x in (grid.PLAIN, grid.ONI[1])
    )
    columns = {
        "Seeds": rows.groupby("variant").seed.nunique(),
        "Mean": plain["Over training"],
        "Against plain": plain["Difference"],
        "Against T=1": oni["Difference"],
        "Final": plain["Last tenth"],
        "Final, against plain": plain["Difference there"],
        "Final, against T=1": oni["Difference there"],
    }
    return pd.DataFrame(columns).loc[plain.index].reset_index(names="Agent")


def on_asterix(table: pd.DataFrame, parts: list[grid.Part]) -> pd.DataFrame:
    return labelled(table[(table.tag == RETURN) & (table.frames <= SHORT)], grid.ASTERIX, parts)


def labelled(table: pd.DataFrame, game: str, parts: list[grid.Part]) -> pd.DataFrame:
    rows = grid.cast(table, [game], parts)
    return rows.assign(variant=paper.labels(rows, parts))


def trend(table: pd.DataFrame) -> pd.DataFrame:
    """The least-squares line of each run's mean return against its T."""
    rows = on_asterix(table, [*grid.ONI.values()])
    runs = rows.groupby(["agent", "seed"], as_index=False).value.mean()
    line = stats.linregress(runs.agent.str[-1].astype(int), runs.value)
    half = stats.t.ppf(0.975, len(runs) - 2) * line.stderr
    slope = compare.with_interval(line.slope, line.slope - half, line.slope + half)
    return pd.DataFrame(
        {"Runs": [len(runs)], "Change in the mean return with each step of T": slope}
    )


def activations(table: pd.DataFrame) -> pd.DataFrame:
    parts = [*grid.EXPERIMENTS["minatar-ablation"].parts, *grid.RIVALS, *grid.TUNED]
    return growth(table, grid.ASTERIX, parts, [125_000, SHORT])


def at_length(table: pd.DataFrame) -> pd.DataFrame:
    """The activations of the full-length runs that kept them."""
    games = {"Space Invaders": grid.INVADERS, "Seaquest": grid.SEAQUEST}
    parts, at = [grid.PLAIN, grid.ONI[1]], [125_000, SHORT, 5_000_000]
    lines = {name: growth(table, game, parts, at) for name, game in games.items()}
    return pd.concat(lines, names=["Game"]).reset_index("Game")


def growth(table: pd.DataFrame, game: str, parts: list[grid.Part], at: list[int]) -> pd.DataFrame:
    """The activation statistics, as means over seeds, at each of these frames."""
    columns = {}
    for name, tag in zip(["Means", "Variances"], paper.ACTIVATIONS, strict=True):
        rows = labelled(table[table.tag == tag], game, parts)
        for frames in at:
            means = rows[rows.frames == frames].groupby("variant", sort=False).value.mean()
            columns[f"{name} at {frames:,} frames"] = means.map(compare.number)
    return pd.DataFrame(columns).reset_index(names="Agent")


def breakout(table: pd.DataFrame) -> pd.DataFrame:
    """Seed 1 of each agent, evaluation by evaluation."""
    parts = [grid.PLAIN, grid.ONI[2]]
    rows, columns = grid.cast(table[table.seed == 1], [grid.ATARI[3]], parts), {}
    for name, tag in [("return", RETURN), ("mean Q", "losses/q_values")]:
        for part in parts:
            own = rows[(rows.tag == tag) & (rows.part == part.name)]
            columns[f"{part.label}: {name}"] = own.set_index("frames").value
    lines = pd.DataFrame(columns).map(compare.number).rename("{:,}".format)
    return lines.reset_index(names="Frames")


def dmc(_: pd.DataFrame) -> pd.DataFrame:
    """Our runs of DrQ-v2, beside the median and the range of its authors' seeds."""
    parts, at = [grid.PLAIN, grid.ONI[2]], ["env_id", "frames"]
    table = load(ROOT / "experiments/results/gpu")  # apart, as too short to be a reference
    rows = grid.cast(table, ["cartpole-balance-sparse", "hopper-hop"], parts)
    ours = rows.pivot_table("value", at, "part").map("{:,.0f}".format)
    seeds = load(ROOT / "experiments/results/drqv2.csv").groupby(at).value
    theirs = seeds.agg(lambda x: f"{x.median():,.0f} ({x.min():,.0f} to {x.max():,.0f})")
    columns = {x.label: ours[x.name] for x in parts} | {"Published, plain": theirs}
    lines = pd.DataFrame(columns, ours.index).fillna("").rename("{:,}".format, level="frames")
    return lines.reset_index(names=["Task", "Frames"])


def training(_: pd.DataFrame) -> pd.DataFrame:
    """On Breakout: the mean over seeds, and from the lowest to the highest."""

    def cell(seeds: pd.Series) -> str:
        spread = f" ({seeds.min():.1f} to {seeds.max():.1f})" if len(seeds) > 1 else ""
        return f"{seeds.mean():.1f}{spread}"

    def name(run: Any) -> str:
        own = variants.parse(run.settings)
        setup = variants.describe({x: own[x] for x in own if not x.startswith("eval_")})
        setup = f"{run.env_id} {setup}".strip()
        return run.published_by or f"{variants.label(run.agent)}, {SETUPS.get(setup, setup)}"

    rows = training_returns.read().query("frames <= 3_000_000")
    rows["Agent"] = list(map(name, rows.itertuples()))
    cells = rows.pivot_table("train_return", "Agent", "frames", aggfunc=cell, sort=False).fillna("")
    cells.columns = pd.Index(
        [f"{x // 10**6 - 1} to {x // 10**6}M" for x in map(int, cells.columns)]
    )
    cells.insert(0, "Seeds", rows.groupby("Agent").seed.nunique())
    return cells.reset_index()


TABLES = {x.__name__: x for x in (asterix, trend, at_length, activations, breakout, dmc, training)}


def publish(docs: Path = ROOT / "docs") -> None:
    table = load(ROOT / "experiments/results", at_evaluations=[*sheets.TAGS.values()])
    ours, verdicts = table[table.source == ""], claims.summary(table)
    page = (docs / "results.md").read_text("utf-8")
    for file in re.findall(r"\]\(results/([\w-]+)\.png\)", page):
        figure, _ = paper.draw(ours, paper.FIGURES[file])
        assert figure, f"{file} would be blank"
        figure.savefig(docs / "results" / f"{file}.png", dpi=130)

    def fill(match: re.Match[str]) -> str:
        """Under <!-- trend -->, that table; under <!-- claims PATTERN -->, those that fit."""
        name, _, pattern = match[1].partition(" ")
        if name == "claims":
            lines = verdicts[verdicts.Claim.str.contains(pattern)].drop(columns="Figure")
            lines = lines.drop_duplicates()  # Figures 3 and 6 share one
            if "fails" in pattern:
                lines = lines.rename(columns={"Difference": "Share of runs that failed"})
        else:
            lines = TABLES[name](ours)
        return f"<!-- {match[1]} -->\n{report.markdown(lines)}\n"

    (docs / "results.md").write_text(re.sub(r"<!-- (.*) -->\n(\|.*\n)*", fill, page), "utf-8")


if __name__ == "__main__":
    publish()
