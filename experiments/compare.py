"""Variants against a baseline: their names, the runs that count, and the differences."""

import math
import shlex
import sys
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import stats

from experiments.runs import Run, group
from experiments.variants import Variant, defaults, describe

RULE = """\
A run's score is its mean evaluation return, over all of training or over the last tenth. A
difference has Welch's 95% t interval over seeds, which needs two seeds on each side and some
spread. No interval is corrected for the number of comparisons, so one in twenty will exclude
zero by chance.

A row is scored at the frames that all its runs and the baseline's have, so rows may differ in
length. A run is left out, and counted, if it has no evaluation, has a hole, or ends before its
variant's longest finished run (with none finished, its longest).
Leaving out a diverged run flatters its variant."""


def by_value(setting: tuple[str, str]) -> tuple[str, float, str]:
    with suppress(ValueError):
        return setting[0], float(setting[1].replace("k", "e3").replace("m", "e6")), ""
    return setting[0], math.inf, setting[1]


def names(game: str, variants: list[Variant]) -> tuple[dict[Variant, str], str]:
    """Each by just what differs; and what they all have in common."""
    common = [x for x in variants[0].settings if all(x in other.settings for other in variants)]
    varied = sorted({name for x in variants for name, _ in set(x.settings) - set(common)})
    usual = [(name, str(defaults(game).get(name, "default"))) for name in varied]
    one_agent, named = len({x.agent for x in variants}) == 1 and bool(varied), {}
    for variant in sorted(
        variants, key=lambda x: (x.source, x.agent, [*map(by_value, x.settings)])
    ):
        own = describe(x for x in variant.settings if x not in common)
        words = [own or describe(usual)] if one_agent else [variant.label, own]
        named[variant] = ", ".join(filter(None, [*words, variant.source]))
    return named, " ".join(filter(None, [variants[0].label * one_agent, describe(common)]))


def matches(game: str, named: dict[Variant, str], typed: str) -> list[Variant]:
    """The variants of that name, or else those that have each of its words."""

    def clean(word: str) -> Any:
        name, _, value = word.lower().strip(",").removeprefix("--").rpartition("=")
        name = name.replace("-", "_").replace("script", "")
        return by_value((name, value.strip().removesuffix(".py")))

    def words(x: Variant) -> set[Any]:
        usual = {name: y for name, y in defaults(game).items() if not name.startswith("oni")}
        settings = usual | dict(x.settings) | x.flags
        own = [
            "no-oni" * (x.agent == "plain"),
            x.agent,
            x.agent.split("-")[0],
            x.source,
            *x.label.split(),
        ]
        return set(map(clean, [*own, *(f"{name}={value}" for name, value in settings.items())]))

    exact = [x for x, name in named.items() if name.lower() == typed.strip().lower()]
    return exact or [x for x in named if set(map(clean, typed.split())) <= words(x)]


def choose_baseline(game: str, named: dict[Variant, str], typed: str | None) -> Variant:
    """Plain before ONI, yours before the reference, and then the nearest to the paper."""
    asked = matches(game, named, typed) if typed else []
    ranks = {x: (x.agent != "plain", x.source, len(x.settings)) for x in asked or named}
    best = [x for x in ranks if ranks[x] == min(ranks.values())]
    if asked and len(best) > 1:
        choices = " or ".join(shlex.quote(named[x]) for x in best)
        sys.exit(f"On {game}, --baseline {typed!r} could be {choices}")
    return best[0]


def comparable(runs: list[Run], column: str = "eval_return") -> tuple[list[Run], list[int], str]:
    """The runs that count, the frames that they all have, and a remark on the rest."""
    kept = []
    for cell in group(runs, lambda run: (run.game, run.variant)).values():
        whole = [run for run in cell if run.points[column] and not run.hole]
        ends = [run.end for run in whole if not run.planned] or [run.end for run in whole]
        kept += [run for run in whole if run.end >= max(ends)]
    frames = sorted(set.intersection(*[set(run.points[column]) for run in kept] or [set()]))
    remark = f", {len(runs) - len(kept)} left out" if len(runs) > len(kept) else ""
    remark += ", unfinished" * any(run.planned for run in kept)
    return kept, frames, remark + ", different texts" * bool(texts(kept))


def texts(runs: list[Run]) -> list[str]:
    """Where one script had several texts, a run for each; a run that had several itself counts."""
    found: list[str] = []
    for like in group(
        runs, lambda x: (x.variant.source, dict(x.variant.settings).get("script"))
    ).values():
        examples = {run.text: f"{run} ({run.text})" for run in like if run.text}
        found += examples.values() if len(examples) > 1 or "+" in "".join(examples) else []
    return found


def means(curves: list[Any], frames: list[int], share: float) -> list[float]:
    """Of each curve, which has a value for each of the frames, over that last share of them."""
    last = np.array(frames) > (1 - share) * max(frames, default=0) - (share == 1)
    return [float(np.mean(np.array(curve)[last])) for curve in curves if last.any()]


def welch(ours: list[float], theirs: list[float]) -> tuple[float, float, float]:
    """The difference of the means, and its interval."""
    difference = float(np.mean(ours) - np.mean(theirs)) if ours and theirs else math.nan
    if min(len(ours), len(theirs)) < 2 or np.var(ours) + np.var(theirs) == 0:
        return difference, math.nan, math.nan
    with warnings.catch_warnings(action="ignore"):  # that one side's seeds are all equal
        low, high = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
    return difference, low, high


def with_interval(difference: float, low: float, high: float) -> str:
    interval = "" if math.isnan(low) else f" ({low:+,.2f} to {high:+,.2f})"
    return "" if math.isnan(difference) else f"{difference:+,.2f}{interval}"


def table(runs: list[Run], named: dict[Variant, str], baseline: Variant) -> list[list[str]]:
    """For one game. A row's means are over the frames that it shares with the baseline."""
    cells, against = group(runs, lambda run: run.variant), f"Against {named[baseline]}"
    rows = [["Variant", "Runs", "Over training", against, "Last tenth", against]]
    for variant, name in named.items():
        (own, frames, remark), theirs = comparable(cells[variant]), []
        if variant != baseline and (shared := comparable(cells[variant] + cells[baseline])[1]):
            frames, theirs = shared, comparable(cells[baseline])[0]
        basis = f"seeds: {len(own)}, {len(frames)} evaluations to {max(frames, default=0):,} frames"
        apart = variant != baseline and bool(own) and not theirs
        rows.append([name, basis + remark + ", no frame in common" * apart])
        for share in (1, 0.1):
            a, b = (
                means([[x.returns[f] for f in frames] for x in y], frames, share)
                for y in (own, theirs)
            )
            rows[-1] += [f"{np.mean(a):,.2f}" if a else "", with_interval(*welch(a, b))]
    return rows


def remarks(runs: list[Run]) -> list[str]:
    """Whatever keeps a variant's seeds from being equal runs."""
    found = []
    for cell in group(runs, lambda run: (run.game, run.variant)).values():
        longest = max(run.end for run in cell)
        for run in cell:
            if not run.returns:
                found.append(f"No evaluation: {run}")
            elif run.planned:
                found.append(f"Unfinished: {run}, at {run.end:,} of {run.planned:,} frames")
            elif run.end < longest:
                found.append(f"Shorter: {run} ends at {run.end:,} frames, others at {longest:,}")
            found += [f"Hole: {run} lacks {run.hole}"] if run.hole else []
    if examples := texts(runs):
        found.append(f"Different texts of the script or oni.py: {'; '.join(examples)}")
    return found
