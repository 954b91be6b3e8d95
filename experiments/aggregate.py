"""Over several games: the mean and interquartile mean of normalized scores, with intervals."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from experiments import compare
from experiments.table import normalized

RULE = """\
Scores are normalized: by Eq. 11 on MinAtar, to a human's on Atari, and to 1,000 on DMC. The
interquartile mean is that of the middle half of all runs. Intervals and bands are 95% stratified
bootstrap intervals (Agarwal et al. 2021), which are too narrow with few seeds."""


def mean(*games: np.ndarray, axis: int = -1) -> Any:
    return np.mean([seeds.mean(axis) for seeds in games], axis=0)


def interquartile_mean(*games: np.ndarray, axis: int = -1) -> Any:
    return stats.trim_mean(np.concatenate(games, axis), 0.25, axis)


STATISTICS: dict[str, Callable[..., Any]] = {"Mean": mean, "Interquartile mean": interquartile_mean}


def estimate(games: list[np.ndarray], statistic: Callable[..., Any]) -> tuple[Any, Any, Any]:
    """Its value and interval. Each game's seeds, along the last axis, are resampled apart."""
    value = statistic(*games)
    if min(seeds.shape[-1] for seeds in games) < 2:
        return value, value * math.nan, value * math.nan
    options: dict[str, Any] = {"n_resamples": 2_000, "method": "percentile", "axis": -1}
    result = stats.bootstrap(games, statistic, rng=np.random.default_rng(0), **options)
    return value, *result.confidence_interval


def common(table: pd.DataFrame) -> pd.DataFrame:
    """The normalized scores of the variants that have several games, on the games that all have.

    They are at the frames that all have, too; if there are none, each is at those of its own runs.
    """
    rows = compare.counted(normalized(table))
    rows = rows[rows.groupby("variant").env_id.transform("nunique") > 1]
    rows = rows[rows.groupby("env_id").variant.transform("nunique") == rows.variant.nunique()]
    if rows.env_id.nunique() < 2:
        return rows[:0]
    if len(shared := compare.comparable(rows)):
        return shared
    return pd.concat(compare.comparable(own) for _, own in rows.groupby("variant", sort=False))


def curve(rows: pd.DataFrame, statistic: Callable[..., Any]) -> pd.DataFrame:
    """Of one variant: value, low and high, by frames."""
    games = [
        x.pivot(index="frames", columns="seed", values="value") for _, x in rows.groupby("env_id")
    ]
    value, low, high = estimate([seeds.to_numpy() for seeds in games], statistic)
    return pd.DataFrame({"value": value, "low": low, "high": high}, games[0].index)


def summary(rows: pd.DataFrame) -> pd.DataFrame:
    lines = []
    for variant, own in rows.groupby("variant", sort=False):
        line = {"Variant": variant, "Runs": f"runs: {compare.count_runs(own)}, {compare.span(own)}"}
        for part, share in [("over training", 1), ("last tenth", 0.1)]:
            games = [x.to_numpy() for _, x in compare.scores(own, share).groupby("env_id")]
            for name, statistic in STATISTICS.items():
                line[f"{name}, {part}"] = compare.with_interval(*estimate(games, statistic), "")
        lines.append(line)
    return pd.DataFrame(lines)
