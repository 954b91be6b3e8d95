"""The paper's Figures 3 to 11, and some of ours: which rows go in which panel."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from experiments import aggregate, compare, figures, games, grid, remarks
from experiments.events import RETURN
from experiments.figures import Panel
from experiments.grid import ASTERIX, ATARI, EACH_T, MINATAR, ONI, PLACES, PLAIN, SEAQUEST, Part
from experiments.table import RUN

ACTIVATIONS = ["diagnostics/activation_mean_l1", "diagnostics/activation_var_l1"]
LARGEST, RANK = "diagnostics/singular_value_max", "diagnostics/stable_rank"
TAGS = [*ACTIVATIONS, LARGEST, RANK]  # what the figures need besides the return


def of(rows: pd.DataFrame, tag: str, parts: list[Part] | None = None) -> pd.DataFrame:
    rows = rows[rows.part.isin([part.name for part in parts])] if parts else rows
    return rows[rows.tag == tag]


def per_game(rows: pd.DataFrame, played: list[str]) -> list[Panel]:
    return [Panel(games.title(x), of(rows[rows.env_id == x], RETURN)) for x in played]


def ablation(rows: pd.DataFrame, played: list[str], placed_at: list[int]) -> list[Panel]:
    name, panels = games.title(played[0]), []
    for T in placed_at:
        parts = [PLAIN, ONI[T], *PLACES[T]]
        panels.append(Panel(f"{name}: position, at T={T}", of(rows, RETURN, parts)))
    return [*panels, Panel(f"{name}: T, at position -2", of(rows, RETURN, [PLAIN, *EACH_T]))]


def aggregates(rows: pd.DataFrame, played: list[str]) -> list[Panel]:
    scores = aggregate.common(rows)
    return figures.aggregate_panels(scores) if len(scores) else []


def spectra(rows: pd.DataFrame, played: list[str]) -> list[Panel]:
    title = "Layer -2's forward weight"
    return [Panel(title, of(rows, LARGEST), axis={"yscale": "log"}), Panel(title, of(rows, RANK))]


def rivals(rows: pd.DataFrame, played: list[str]) -> list[Panel]:
    return per_game(rows, played) + spectra(rows, played)


def activations(rows: pd.DataFrame, played: list[str]) -> list[Panel]:
    return [Panel(games.title(played[0]), of(rows, tag)) for tag in ACTIVATIONS]


def learning_rates(rows: pd.DataFrame, played: list[str]) -> list[Panel]:
    """Each run's mean over the frames that all the runs of its source's sweep have."""
    rows = of(rows, RETURN).assign(name=rows.variant, variant=rows.variant + rows.part)
    rows = pd.concat(compare.comparable(sweep) for _, sweep in rows.groupby("source"))
    rows = rows.assign(value=rows.groupby(RUN).value.transform("mean")).drop_duplicates(RUN)
    rates = rows.part.map(lambda part: float(part.split("=")[1]))
    rows = rows.assign(variant=rows.name, frames=rates)
    gaps = rows.drop_duplicates(["variant", "seed"]).drop(columns=["frames", "value"])
    gaps = gaps.merge(pd.Series(grid.RATES, name="frames"), how="cross")  # a line breaks at these
    rows = pd.concat([rows, gaps]).drop_duplicates([*RUN, "frames"])
    axis = {"xscale": "log", "xlabel": "Learning rate", "ylabel": "Mean evaluation return"}
    return [Panel(games.title(played[0]), rows, axis=axis)]


@dataclass
class Layout:
    experiment: str
    games: list[str]
    parts: list[Part]
    panels: Callable[[pd.DataFrame, list[str]], list[Panel]] = per_game


def layout(experiment: str, panels: Callable[..., list[Panel]] = per_game) -> Layout:
    own = grid.EXPERIMENTS[experiment]
    return Layout(experiment, own.games, own.parts, panels)


SELECTED = ["cartpole-swingup-sparse", "hopper-hop", "quadruped-run", "reach-duplo"]
FIGURES = {  # by the name of the file
    "figure-3": layout("minatar-ablation", partial(ablation, placed_at=[1, 2])),
    "spectra": layout("minatar-ablation", spectra),
    "figure-4": layout("atari-ablation", partial(ablation, placed_at=[2])),
    "figure-5a": layout("minatar", aggregates),
    "figure-6": layout("minatar"),
    "figure-5b": layout("atari", aggregates),
    "figure-7": Layout("atari", ATARI[:4], [PLAIN, ONI[2]]),
    "figure-8": Layout("atari", ATARI[4:], [PLAIN, ONI[2]]),
    "figure-9": layout("humanoid"),
    "figure-10": Layout("dmc", SELECTED, [PLAIN, ONI[2]]),
    "dmc": layout("dmc"),
    "figure-11-left": layout("learning-rate", learning_rates),
    "figure-11-right": Layout("activations", [SEAQUEST], [PLAIN, ONI[2]], activations),
    "control": Layout("control", MINATAR, [PLAIN, ONI[1], ONI[0]]),
    "rivals": Layout("rivals", [ASTERIX], [PLAIN, ONI[1], ONI[2], ONI[0], *grid.RIVALS], rivals),
    "tuning": Layout("tuning", [ASTERIX], [PLAIN, ONI[1], *grid.TUNED], rivals),
}


def draw(table: pd.DataFrame, own: Layout) -> tuple[Figure | None, list[str]]:
    """The figure, unless it would be blank, and the remarks that belong under it."""
    cast = grid.cast(table, own.games, own.parts)
    rows = cast[cast.value.notna()]
    if rows.empty:
        return None, []
    rows = to_equal_lengths(rows.assign(variant=labels(rows, own.parts)))
    panels = own.panels(rows, own.games)
    if all(panel.rows.empty for panel in panels):
        return None, []
    return figures.draw(panels, figures.styles_of(rows)), notes(cast, rows, own)


def labels(rows: pd.DataFrame, parts: list[Part]) -> pd.Series:
    """A part's own label, with the code where it has several, and the source."""
    several = rows.groupby(["source", "part"]).code.transform("nunique") > 1
    code = (", code " + rows.code.replace("", "unknown")).where(several, "")
    source = (", " + rows.source).where(rows.source != "", "")
    return rows.part.map({part.name: part.label for part in parts}) + code + source


def to_equal_lengths(rows: pd.DataFrame) -> pd.DataFrame:
    """On each game, as far as every line of yours goes, or with none of yours every line."""
    reach = rows.groupby(["env_id", "variant"]).length.transform("max")
    yours = reach.where(rows.source == "").groupby(rows.env_id).transform("min")
    return rows[rows.frames <= yours.fillna(reach.groupby(rows.env_id).transform("min"))]


def notes(cast: pd.DataFrame, drawn: pd.DataFrame, own: Layout) -> list[str]:
    found = []
    for (source, setup), rows in cast.groupby(["source", "setup"]):
        seeds = rows.groupby(["env_id", "part"]).seed.nunique()
        said = f"Seeds: {' or '.join(map(str, sorted(set(seeds))))}"
        if missing := len(own.games) * len(own.parts) - len(seeds):
            said += f". Missing: {missing} of {missing + len(seeds)} curves"
        if setup:
            said += f". All runs: {setup}"
        found.append(f"{said} ({source})" if source else said)
    for game, end in drawn.groupby("env_id").frames.max().items():
        if end < (full := games.full_length(str(game))):
            found.append(f"Short: {games.title(str(game))} to {end:,} of {full:,} frames")
    return found + remarks.on(of(cast, RETURN))
