"""Figures: every variant of a game; and the paper's Figures 3 to 11, with some of ours."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scipy import stats

from experiments import compare, grid
from experiments.grid import ASTERIX, ATARI, EACH_T, MINATAR, ONI, PLACES, PLAIN, SEAQUEST, SWEEP
from experiments.runs import Run, group
from experiments.variants import Variant, describe, full_length, normalized, title

COLOURS = [f"C{i}" for i in (0, 3, 1, 2, 4, 5, 6, 9, 8, 7)]  # blue and red first, as in the paper
RANGE = "Lines are means over seeds, and bands span the lowest to the highest seed."
Line = tuple[list[Run], str, dict[str, Any]]  # its runs, label and style


@dataclass
class Panel:
    title: str
    games: list[str]
    variants: list[Variant]
    draw: Callable[[Axes, list[Line]], None]


def draw_seeds(axes: Axes, seeds: pd.DataFrame, label: str, style: dict[str, Any]) -> None:
    """A mean where every seed has a point, and a gap where none has. Elsewhere, each seed."""
    shared = seeds[seeds.isna().nunique(axis=1) == 1]
    style = {"marker": "." if len(shared) < 10 else "", **style}
    label = f"{label} ({seeds.shape[1]} seed{'s' * (seeds.shape[1] > 1)})"
    axes.plot(shared.index, shared.mean(axis=1), label=label, **style)
    band(axes, shared.index, shared.min(axis=1), shared.max(axis=1), style)
    if len(alone := seeds.index.difference(shared.index)):
        rest = seeds.loc[max(shared.index[shared.index < alone.min()], default=alone.min()) :]
        axes.plot(rest, **dict[str, Any](style, linewidth=0.6, marker=".", markersize=2))


def band(axes: Axes, x: Any, low: Any, high: Any, style: dict[str, Any]) -> None:
    axes.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)


def curves(axes: Axes, lines: list[Line], column: str = "eval_return", **more: Any) -> None:
    axes.set(**{"ylabel": "Episode return"} | more)
    for runs, label, style in lines:
        if seeds := {run.seed: run.points[column] for run in runs if run.points[column]}:
            draw_seeds(axes, pd.DataFrame(seeds).sort_index(), label, style)


def activations(axes: Axes, lines: list[Line]) -> None:
    for column, name, more in [("mean", "mean", {}), ("var", "variance", {"linestyle": ":"})]:
        named = [(runs, f"{label}: {name}", style | more) for runs, label, style in lines]
        curves(axes, named, f"activation_{column}_l1", ylabel="L1 norm")


def of_its_source(lines: list[Line], runs: list[Run]) -> list[Run]:
    return [x for line in lines for x in line[0] if x.variant.source == runs[0].variant.source]


def learning_rates(axes: Axes, lines: list[Line]) -> None:
    """Each run's mean over the frames that all the runs of the sweep have."""
    axes.set(xscale="log", xlabel="Learning rate", ylabel="Average episode return")
    for runs, label, style in lines:
        frames, seeds = (
            compare.comparable(of_its_source(lines, runs))[1],
            pd.DataFrame(index=grid.RATES),
        )
        for run in compare.comparable(runs)[0] if frames else []:
            rate = float(dict(run.part.settings)["learning_rate"])
            seeds.loc[rate, str(run.seed)] = np.mean([run.returns[x] for x in frames])
        if not seeds.empty:
            draw_seeds(axes, seeds, f"{label}, {frames[-1]:,} frames", style)


def mean(*games: np.ndarray, axis: int = -1) -> Any:
    return np.mean([seeds.mean(axis) for seeds in games], axis=0)


def interquartile_mean(*games: np.ndarray, axis: int = -1) -> Any:
    return stats.trim_mean(np.concatenate(games, axis), 0.25, axis)


def interval(games: list[np.ndarray], statistic: Callable[..., Any]) -> Any:
    """Stratified, as Agarwal et al. (2021) advise: each game's seeds are resampled on their own."""
    rng = np.random.default_rng(0)
    options: dict[str, Any] = {"n_resamples": 2_000, "method": "percentile", "axis": -1}
    return stats.bootstrap(games, statistic, rng=rng, **options).confidence_interval


def aggregate(axes: Axes, lines: list[Line], statistic: Callable[..., Any], of: int) -> None:
    """Over the games that all the agents have, while all of a line's runs last."""
    axes.set_ylabel("Normalized score, %")
    for runs, label, style in lines:
        agents = group(compare.comparable(of_its_source(lines, runs))[0], lambda run: run.part)
        runs = [x for x in runs if all(x.game in {y.game for y in own} for own in agents.values())]
        kept, frames, _ = compare.comparable(runs)
        if frames:
            games = [
                normalized(game, np.array([[run.returns[x] for run in seeds] for x in frames]))
                for game, seeds in group(kept, lambda run: run.game).items()
            ]
            counts = sorted({seeds.shape[1] for seeds in games})
            seeds = f"{' or '.join(map(str, counts))} seed{'s' * (counts[-1] > 1)}"
            label += f" ({len(games)} of {of} games, {seeds})"
            axes.plot(
                frames, statistic(*games), label=label, marker="." * (len(frames) < 10), **style
            )
            if counts[0] > 1:
                band(axes, frames, *interval(games, statistic), style)  # type: ignore[call-arg]


def per_game(games: Any, agents: list[Variant]) -> list[Panel]:
    return [Panel(title(game), [game], agents, curves) for game in games]


def ablation(game: str, placed_at: list[int]) -> list[Panel]:
    name = title(game)
    places = [
        Panel(f"{name}: position, at T={T}", [game], [PLAIN, ONI[T], *PLACES[T]], curves)
        for T in placed_at
    ]
    agents = [PLAIN, *sorted(EACH_T, key=lambda agent: agent is not ONI[placed_at[0]])]
    return [*places, Panel(f"{name}: T, at position -2", [game], agents, curves)]


def aggregates(suite: str, games: list[str], T: int) -> list[Panel]:
    return [
        Panel(
            f"{suite}: {name}",
            games,
            [PLAIN, ONI[T]],
            partial(aggregate, statistic=f, of=len(games)),
        )
        for name, f in [("mean", mean), ("interquartile mean", interquartile_mean)]
    ]


def spectra(variants: list[Variant]) -> list[Panel]:
    largest = partial(
        curves, column="singular_value_max", ylabel="Largest singular value", yscale="log"
    )
    rank = partial(curves, column="stable_rank", ylabel="Stable rank")
    return [Panel("Layer -2's forward weight", [ASTERIX], variants, x) for x in (largest, rank)]


SELECTED = ["cartpole-swingup-sparse", "hopper-hop", "quadruped-run", "reach-duplo"]
AGAINST = [PLAIN, ONI[1], ONI[0], *grid.RIVALS]
FIGURES = {  # by experiment, then by file name
    "minatar-ablation": {
        "figure-3": ablation(ASTERIX, [1, 2]),
        "spectra": spectra(grid.EXPERIMENTS["minatar-ablation"].variants),
    },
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
    "humanoid": {"figure-9": per_game(grid.HUMANOID, [PLAIN, ONI[2]])},
    "dmc": {
        "figure-10": per_game(SELECTED, [PLAIN, ONI[2]]),
        "dmc": per_game(grid.DMC, [PLAIN, ONI[2]]),
    },
    "learning-rate": {
        "figure-11-left": [
            Panel(title(SEAQUEST), [SEAQUEST], SWEEP[PLAIN] + SWEEP[ONI[1]], learning_rates)
        ]
    },
    "activations": {
        "figure-11-right": [Panel(title(SEAQUEST), [SEAQUEST], [PLAIN, ONI[2]], activations)]
    },
    "control": {"control": per_game(MINATAR, [PLAIN, ONI[1], ONI[0]])},
    "rivals": {"rivals": per_game([ASTERIX], AGAINST) + spectra([*AGAINST, ONI[2]])},
}


def of_the_paper(runs: list[Run], panels: list[Panel]) -> tuple[Figure | None, list[str]]:
    """The figure, unless it would be blank, and the notes that belong under it."""
    games = list(dict.fromkeys(game for panel in panels for game in panel.games))
    parts = list(dict.fromkeys(variant for panel in panels for variant in panel.variants))
    lines: list[list[Line]] = [[] for _ in panels]
    notes = []
    for setup, found in grid.cast(runs, games, parts).items():
        for panel, own in zip(panels, lines, strict=True):  # a colour for each agent
            for colour, like in zip(
                COLOURS, group(panel.variants, lambda x: x.label).values(), strict=False
            ):
                if mine := [x for x in found if x.game in panel.games and x.part in like]:
                    label = ", ".join(filter(None, [like[0].label, setup.source]))
                    own.append(
                        (mine, label, {"color": colour, "linestyle": "--" if setup.source else "-"})
                    )
        short = [x for x in found if 0 < x.end < full_length(x.game) and not x.planned]
        lengths = " and ".join(f"{end:,}" for end in sorted({x.end for x in short}))
        missing = len(games) * len(parts) * len({x.seed for x in found}) - len(found)
        said = [f"All runs: {describe(setup.settings)}"] * bool(setup.settings)
        said += [f"Short: {lengths} of {full_length(games[0]):,} frames"] * bool(short)
        said += [f"Missing: {missing} of {missing + len(found)} runs at these seeds"] * bool(
            missing
        )
        notes += [f"{x} (reference)" if setup.source else x for x in said] + compare.remarks(found)
    return draw(panels, lines, notes), notes


def of_a_game(runs: list[Run], named: dict[Variant, str], notes: list[str]) -> Figure | None:
    """Every variant in its own colour."""
    cells, game = group(runs, lambda run: run.variant), runs[0].game
    colours = (
        COLOURS if len(named) <= 10 else colormaps["turbo"].resampled(len(named))(range(len(named)))
    )
    lines: list[Line] = [
        (cells[x], name, {"color": colour, "linestyle": "--" if x.source else "-"})
        for (x, name), colour in zip(named.items(), colours, strict=False)
    ]
    return draw([Panel(title(game), [game], [], curves)], [lines], notes)


def draw(panels: list[Panel], lines: list[list[Line]], notes: list[str]) -> Figure | None:
    columns = 2 if len(panels) == 4 else min(3, len(panels))
    rows, width = len(panels) // columns, max(9, 4.4 * columns)
    spread = RANGE if len(panels[0].games) == 1 else "Bands are 95% stratified bootstrap intervals."
    caption = [x for note in [spread, *notes] for x in textwrap.wrap(note, int(16 * width))]
    caption = caption if len(caption) <= 8 else [*caption[:7], "More in report.md."]
    key_height = 0.2 * max(sum(1 + len(label) // 50 for _, label, _ in own) for own in lines)
    if len(panels) == 1:  # a legend stands beside or under its panel, where it covers no curve
        height, place = max(3.8, key_height), (1, 1.0)
    else:
        height, place = 3.8 * rows + key_height, (0, -0.17)
    figure = Figure((width, height + 0.15 * len(caption)), layout="constrained")
    figure.supxlabel("\n".join(caption), x=0.01, ha="left", size=8, color="0.3", parse_math=False)
    last_key = None
    for axes, panel, own in zip(
        figure.subplots(rows, columns, squeeze=False).flat, panels, lines, strict=True
    ):
        axes.set_title(panel.title, parse_math=False)
        axes.set_xlabel("Frames")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
        panel.draw(axes, own)
        handles, labels = axes.get_legend_handles_labels()
        if not handles:
            axes.text(0.5, 0.5, "not run", ha="center", transform=axes.transAxes)
            axes.set(yscale="linear", xticks=[], yticks=[])
            continue
        if (key := [(x.get_label(), x.get_color()) for x in handles]) == last_key:
            continue  # the legend before serves this panel too
        last_key = key
        labels = [textwrap.fill(x, 55) for x in labels]
        legend = axes.legend(handles, labels, fontsize=7.5, loc="upper left", bbox_to_anchor=place)
        for text in legend.get_texts():
            text.set_parse_math(False)  # a run's name may hold dollar signs
    return figure if any(axes.lines for axes in figure.axes) else None
