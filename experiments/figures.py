"""Draw rows of the table as panels of curves, and save them as PNG and PDF."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from experiments import aggregate, games
from experiments.events import RETURN
from experiments.table import NORMALIZED

BLUE, ORANGE, GREEN, RED, PURPLE, _, _, GREY, _, SKY = sns.color_palette("colorblind").as_hex()
COLOURS = [PURPLE, "black", SKY, "#882255", GREY, "#332288", ORANGE, GREEN, RED, BLUE]
USUAL = {"Plain": BLUE, "ONI[-2], T=1": RED, "ONI[-2], T=2": GREEN}  # the same in every figure
MARKERS = ["", "o", "s", "^", "D", "v", "x", "*"]  # for when the colours run out
Y_LABELS = {
    RETURN: "Evaluation return",
    NORMALIZED: "Normalized score, %",
    "diagnostics/activation_mean_l1": "Activation means, L1 norm",
    "diagnostics/activation_var_l1": "Activation variances, L1 norm",
    "diagnostics/singular_value_max": "Largest singular value",
    "diagnostics/stable_rank": "Stable rank",
}
Styles = dict[str, dict[str, Any]]  # by variant


def band(axes: Axes, curve: pd.DataFrame, style: dict[str, Any]) -> None:
    """A line of `value` and a band from `low` to `high`, against the index."""
    marker = style["marker"] or ("." if len(curve) < 10 else "")
    axes.plot(curve.value, markevery=len(curve) // 10 or 1, **dict[str, Any](style, marker=marker))
    axes.fill_between(curve.index, curve.low, curve.high, color=style["color"], alpha=0.15, lw=0)


def seeds(axes: Axes, rows: pd.DataFrame, style: dict[str, Any]) -> None:
    """The mean where every seed has a point, and a gap where none has. Elsewhere, each seed."""
    wide = rows.pivot(index="frames", columns="seed", values="value")
    shared = wide[wide.notna().all(axis=1) | wide.isna().all(axis=1)]
    curve = {"value": shared.mean(axis=1), "low": shared.min(axis=1), "high": shared.max(axis=1)}
    band(axes, pd.DataFrame(curve), style)
    if len(alone := wide.index.difference(shared.index)):
        start = max(shared.index[shared.index < alone.min()], default=alone.min())
        for _, seed in wide.loc[start:].items():
            axes.plot(seed.dropna(), lw=0.6, **dict[str, Any](style, marker=".", markersize=2))


def over_games(statistic: Any, axes: Axes, rows: pd.DataFrame, style: dict[str, Any]) -> None:
    band(axes, aggregate.curve(rows, statistic), style)


@dataclass
class Panel:
    title: str
    rows: pd.DataFrame  # of one tag; each variant is a line
    line: Callable[[Axes, pd.DataFrame, dict[str, Any]], None] = seeds
    axis: dict[str, Any] = field(default_factory=dict)  # for `Axes.set`


def styles_of(table: pd.DataFrame) -> Styles:
    """A reference is dashed, in the colour that a variant of yours by the same name has."""
    sources = dict(table[["variant", "source"]].drop_duplicates().to_numpy())
    agents = {variant: variant.removesuffix(f", {x}") for variant, x in sources.items()}
    looks = {agent: (USUAL[agent], "") for agent in agents.values() if agent in USUAL}
    free = [(colour, marker) for marker in MARKERS for colour in COLOURS]
    free = [look for look in free if look not in looks.values()]
    for agent in agents.values():
        if agent not in looks:
            looks[agent] = free[0]
            free = [*free[1:], free[0]]
    dashes = {"": "-", "reference": "--"}
    styles = {}
    for variant, source in sources.items():
        colour, marker = looks[agents[variant]]
        styles[variant] = {"color": colour, "marker": marker, "linestyle": dashes.get(source, ":")}
    return styles


def of_a_game(rows: pd.DataFrame, styles: Styles) -> Figure:
    rows = rows[rows.value.notna()]
    return draw([Panel(games.title(rows.env_id.iloc[0]), rows)], styles)


def aggregate_panels(rows: pd.DataFrame) -> list[Panel]:
    """Of what `aggregate.common` gives."""
    suite = games.SUITES[games.script_of(rows.env_id.iloc[0])]
    title = f"over {rows.env_id.nunique()} {suite} games"
    statistics = aggregate.STATISTICS.items()
    return [Panel(f"{name} {title}", rows, partial(over_games, f)) for name, f in statistics]


def as_text(label: str) -> str:
    return label.replace("$", r"\$")  # or matplotlib reads it as mathematics


def draw(panels: list[Panel], styles: Styles) -> Figure:
    """All panels share the x-axis, and those of the same games and tag the y-axis."""
    columns = 2 if len(panels) == 4 else min(3, len(panels))
    rows = math.ceil(len(panels) / columns)
    drawn = [x for x in styles if any(x in set(panel.rows.variant) for panel in panels)]
    width = max(5.5, 3.6 * columns)
    key_columns = max(1, int(width / (0.6 + 0.07 * max(map(len, drawn)))))
    key_rows = math.ceil(len(drawn) / key_columns)
    width = max(width, 0.8 + 0.08 * max(map(len, drawn)))
    height = (3.4 if len(panels) == 1 else 2.9) * rows + 0.22 * key_rows
    figure = Figure((width, height), layout="constrained")
    first_of_kind: dict[Any, Axes] = {}
    for i, panel in enumerate(panels, 1):
        tag = next(iter(panel.rows.tag), RETURN)
        kind = tag, frozenset(panel.rows.env_id)
        shared = {"sharex": next(iter(figure.axes), None), "sharey": first_of_kind.get(kind)}
        axes = figure.add_subplot(rows, columns, i, **shared)
        first_of_kind.setdefault(kind, axes)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_title(as_text(panel.title), size="medium")
        axes.set(**{"xlabel": "Frames", "ylabel": as_text(Y_LABELS.get(tag, tag))} | panel.axis)
        axes.grid(alpha=0.25)
        for variant, own in panel.rows.groupby("variant", sort=False):
            panel.line(axes, own, styles[str(variant)] | {"markersize": 4})
        if panel.rows.empty:
            axes.text(0.5, 0.5, "not run", ha="center", transform=axes.transAxes)
            axes.set_yticks([])
    sns.despine(figure)
    handles = [Line2D([], [], **styles[x]) for x in drawn]
    options: dict[str, Any] = {"loc": "outside lower center", "frameon": False, "fontsize": 9}
    figure.legend(handles, map(as_text, drawn), ncols=math.ceil(len(drawn) / key_rows), **options)
    return figure


def save(figure: Figure, path: Path) -> None:
    """As `path`, a PNG, and beside it as a PDF, with the TrueType fonts that publishers ask for."""
    figure.savefig(path, dpi=150)
    with rc_context({"pdf.fonttype": 42}):
        figure.savefig(path.with_suffix(".pdf"), metadata={"CreationDate": None})
