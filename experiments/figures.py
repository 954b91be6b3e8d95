"""The paper's Figures 3 to 11, and two of ours, from a table of curves."""

import shlex
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scipy import stats

from experiments import curves, grid
from experiments.grid import ASTERIX, ATARI, EACH_T, MINATAR, ONI, PLACES, PLAIN, SEAQUEST, SWEEP

COLOURS = ["tab:red", "tab:orange", "tab:green", "tab:purple", "tab:brown"]  # of the ONI agents
MARKS = [("-", ""), ("--", "o"), (":", "s"), ("-.", "^"), ("--", "x"), (":", "D"), ("-.", "v")]
RANGE = "Lines are means over seeds, and bands span the lowest to the highest seed."
Lines = Iterator[tuple[pd.DataFrame, str, dict[str, Any]]]  # a line's rows, label and style


@dataclass
class Panel:
    title: str
    games: list[str]
    agents: list[grid.Agent]
    draw: Callable[[Axes, "Panel", Lines], None]


def draw_seeds(axes: Axes, seeds: pd.DataFrame, label: str, style: dict[str, Any]) -> None:
    """A mean only where every seed has a point. Elsewhere each seed is a thin line of its own."""
    shared = seeds.dropna()
    label = f"{label} ({seeds.shape[1]} seed{'s' * (seeds.shape[1] > 1)})"
    if len(shared) < 10:  # mark them all: marks spaced along a line would skip a lone point
        style = style | {"marker": style["marker"] or ".", "markevery": None}
    axes.plot(shared.index, shared.mean(axis=1), label=label, **style)
    band(axes, shared.index, shared.min(axis=1), shared.max(axis=1), style)
    alone = seeds.index.difference(shared.index)
    if len(alone):
        rest = seeds.loc[max(shared.index[shared.index < alone.min()], default=alone.min()) :]
        thin: dict[str, Any] = {"linewidth": 0.6, "marker": ".", "markersize": 2}
        for _, seed in rest.items():
            axes.plot(seed.dropna(), **style | thin)


def band(axes: Axes, x: Any, low: Any, high: Any, style: dict[str, Any]) -> None:
    axes.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)


def returns(axes: Axes, panel: Panel, lines: Lines) -> None:
    axes.set_ylabel("Episode return")
    for rows, label, style in lines:
        seeds = rows.pivot(index="frames", columns="seed", values="eval_return")
        draw_seeds(axes, seeds, label, style)


def activations(axes: Axes, panel: Panel, lines: Lines) -> None:
    axes.set_ylabel("L1 norm")
    for rows, label, style in lines:
        for column, name, dashes in [("mean", "mean", "-"), ("var", "variance", "--")]:
            seeds = rows.pivot(index="frames", columns="seed", values=f"activation_{column}_l1")
            if not (seeds := seeds.dropna(how="all").dropna(axis=1, how="all")).empty:
                draw_seeds(axes, seeds, f"{label}: {name}", style | {"linestyle": dashes})


def comparable(lines: Lines) -> Iterator[tuple[pd.DataFrame, pd.DataFrame, str, dict[str, Any]]]:
    """Each line's share of its setup's comparable runs, and all of those."""
    drawn = list(lines)
    for rows, label, style in drawn:
        setup = pd.concat([other for other, _, _ in drawn]).merge(rows[curves.SETUP][:1])
        setup = curves.comparable(setup)
        if not (own := setup[setup["agent"].isin(rows["agent"])]).empty:
            yield own, setup, label, style


def learning_rates(axes: Axes, panel: Panel, lines: Lines) -> None:
    """Each run's mean over the frames that all the runs of its setup have."""
    rates = {agent.name: agent.learning_rate for agent in panel.agents}
    axes.set(xscale="log", xlabel="Learning rate", ylabel="Average episode return")
    for rows, setup, label, style in comparable(lines):
        rows = rows[rows["frames"].isin(curves.at_shared_frames(setup)["frames"])]
        rows = rows.assign(rate=rows["agent"].map(rates).astype(float))
        seeds = rows.pivot_table(index="rate", columns="seed", values="eval_return")
        draw_seeds(axes, seeds, f"{label}, {max(rows['frames'], default=0):,} frames", style)


def mean(*games: np.ndarray, axis: int = -1) -> Any:
    return np.mean([seeds.mean(axis) for seeds in games], axis=0)


def interquartile_mean(*games: np.ndarray, axis: int = -1) -> Any:
    return stats.trim_mean(np.concatenate(games, axis), 0.25, axis)


def interval(games: list[np.ndarray], statistic: Callable[..., Any]) -> Any:
    """Stratified, as Agarwal et al. (2021) advise: each game's seeds are resampled on their own."""
    rng = np.random.default_rng(0)
    options: dict[str, Any] = {"n_resamples": 2_000, "method": "percentile", "axis": -1}
    return stats.bootstrap(games, statistic, rng=rng, **options).confidence_interval


def aggregate(statistic: Callable[..., Any]) -> Callable[[Axes, Panel, Lines], None]:
    def draw(axes: Axes, panel: Panel, lines: Lines) -> None:
        """Over the games that all the agents of a setup have, while all of a line's runs last."""
        axes.set_ylabel("Normalized score, %")
        for rows, setup, label, style in comparable(lines):
            agents = setup.groupby("env_id")["agent"].nunique()
            shared = [game for game in panel.games if agents.get(game) == setup["agent"].nunique()]
            rows = rows[rows["env_id"].isin(shared)]
            runs = rows.pivot(index="frames", columns=["env_id", "seed"], values="eval_return")
            if (runs := runs.dropna()).empty:
                axes.plot([], [], label=f"{label} (no game or frame in common)", **style)
                continue
            games = [curves.normalized(game, runs[game].to_numpy()) for game in shared]
            counts = sorted({seeds.shape[1] for seeds in games})
            seeds = f"{' or '.join(map(str, counts))} seed{'s' * (counts[-1] > 1)}"
            label += f" ({len(shared)} of {len(panel.games)} games, {seeds})"
            style = style | ({"marker": style["marker"] or "."} if len(runs) < 10 else {})
            axes.plot(runs.index, statistic(*games), label=label, **style)
            if counts[0] > 1:
                band(axes, runs.index, *interval(games, statistic), style)  # type: ignore[call-arg]

    return draw


def per_game(games: Any, agents: list[grid.Agent]) -> list[Panel]:
    return [Panel(grid.title(game), [game], agents, returns) for game in games]


def ablation(game: str, placed_at: list[int]) -> list[Panel]:
    name = grid.title(game)
    places = [
        Panel(f"{name}: position, at T={T}", [game], [PLAIN, ONI[T], *PLACES[T]], returns)
        for T in placed_at
    ]
    agents = [PLAIN, *sorted(EACH_T, key=lambda agent: agent is not ONI[placed_at[0]])]
    return [*places, Panel(f"{name}: T, at position -2", [game], agents, returns)]


def aggregates(suite: str, games: list[str], T: int) -> list[Panel]:
    return [
        Panel(f"{suite}: mean", games, [PLAIN, ONI[T]], aggregate(mean)),
        Panel(
            f"{suite}: interquartile mean", games, [PLAIN, ONI[T]], aggregate(interquartile_mean)
        ),
    ]


SELECTED = ["cartpole-swingup-sparse", "hopper-hop", "quadruped-run", "reach-duplo"]
FIGURES = {  # by experiment, then by file name
    "minatar-ablation": {"figure-3": ablation(ASTERIX, [1, 2])},
    "atari-ablation": {"figure-4": ablation(ATARI[0], [2])},
    "minatar": {
        "figure-5a": aggregates("MinAtar", MINATAR, 1),
        "figure-6": per_game(MINATAR, [PLAIN, ONI[1]]),
    },
    "atari": {
        "figure-5b": aggregates("Atari", ATARI, 2),
        "figure-7": per_game(ATARI[:4], [PLAIN, ONI[2]]),
        "figure-8": per_game(ATARI[4:], [PLAIN, ONI[2]]),
    },
    "humanoid": {"figure-9": per_game(grid.dmc.HARD, [PLAIN, ONI[2]])},
    "dmc": {
        "figure-10": per_game(SELECTED, [PLAIN, ONI[2]]),
        "dmc": per_game(grid.dmc.MEDIUM, [PLAIN, ONI[2]]),
    },
    "learning-rate": {
        "figure-11-left": [
            Panel(grid.title(SEAQUEST), [SEAQUEST], SWEEP[PLAIN] + SWEEP[ONI[1]], learning_rates)
        ]
    },
    "activations": {
        "figure-11-right": [Panel(grid.title(SEAQUEST), [SEAQUEST], [PLAIN, ONI[2]], activations)]
    },
    "control": {"control": per_game(MINATAR, [PLAIN, ONI[1], ONI[0]])},
}


def lines_of(table: pd.DataFrame, panel: Panel, setups: dict[Any, tuple[str, Any]]) -> Lines:
    """The agent gives a line its colour, and the setup its dashes."""
    colours = cycle(COLOURS)
    for label in dict.fromkeys(agent.label for agent in panel.agents):
        colour = "tab:blue" if label == PLAIN.label else next(colours)
        rows = curves.select(table, panel.games, [a for a in panel.agents if a.label == label])
        for setup, runs in rows.groupby(curves.SETUP):
            name, (dashes, marker) = setups[setup]
            style = {"color": colour, "linestyle": dashes, "marker": marker, "markersize": 4}
            yield runs, f"{label}, {name}" if name else label, style | {"markevery": 0.1}


def draw(table: pd.DataFrame, panels: list[Panel]) -> tuple[Figure, list[str]]:
    """The figure, and the notes that belong under it."""
    games = list(dict.fromkeys(game for panel in panels for game in panel.games))
    agents = list(dict.fromkeys(agent for panel in panels for agent in panel.agents))
    table = curves.select(table, games, agents)
    words = {
        setup: shlex.split(curves.name_setup(setup)) for setup, _ in table.groupby(curves.SETUP)
    }
    every = list(words.values())
    common = [word for word in every[0] if all(word in other for other in every)]
    setups = {
        setup: (" ".join(word for word in own if word not in common), mark)
        for (setup, own), mark in zip(words.items(), cycle(MARKS))
    }
    notes = [f"All runs: {' '.join(common)}"] if common else []
    notes += curves.irregularities(table, games, agents)

    if panels[0].draw not in (returns, activations):
        kept = sum(len(curves.comparable(rows)) for _, rows in table.groupby(curves.SETUP))
        notes += ["Runs that end before their like are left out"] if kept < len(table) else []

    columns = 2 if len(panels) == 4 else min(3, len(panels))
    rows, width = len(panels) // columns, max(6.5, 4.4 * columns)
    spread = RANGE if len(panels[0].games) == 1 else "Bands are 95% stratified bootstrap intervals."
    caption = [x for note in [spread, *notes] for x in textwrap.wrap(note, int(16 * width))]
    caption = caption if len(caption) <= 8 else [*caption[:7], "More in report.md."]
    figure = Figure((width, 3.5 * rows + 0.15 * len(caption)), layout="constrained")
    figure.supxlabel("\n".join(caption), x=0.01, ha="left", size=8, color="0.3", parse_math=False)
    for axes, panel in zip(figure.subplots(rows, columns, squeeze=False).flat, panels, strict=True):
        axes.set(title=panel.title, xlabel="Frames")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
        panel.draw(axes, panel, lines_of(table, panel, setups))
        handles, labels = axes.get_legend_handles_labels()
        if not handles:
            axes.text(0.5, 0.5, "not run", ha="center", transform=axes.transAxes)
            axes.set(xticks=[], yticks=[])
            continue
        legend = axes.legend(handles, [textwrap.fill(x, 55) for x in labels], fontsize=7.5)
        for text in legend.get_texts():
            text.set_parse_math(False)  # a run's name may hold dollar signs
    return figure, notes
