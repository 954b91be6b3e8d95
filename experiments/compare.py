"""Variants against a baseline on one game: the runs that count, their scores and the table."""

import math
import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from experiments.table import RUN

RULE = """\
A run's score is its mean value, over all of training or over the last tenth. A difference has
Welch's 95% t interval over seeds, which needs two seeds on each side and some spread. No interval
is corrected for the number of comparisons, so one in twenty will exclude zero by chance.

A row is scored at the frames that all its runs and the baseline's have, so rows may differ in
length. A run is left out, and counted, if it has no evaluation, has a hole, or ends before its
variant's longest finished run (with none finished, its longest). Leaving out a diverged run
flatters its variant.

In a figure, a line is the mean over seeds, and its band spans the lowest to the highest seed. Where
only some seeds have a point, each is a thin line. A reference is dashed or dotted, and is drawn
and scored only as far as your runs go."""
BINS = 40


def summary(game: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """The report's table, from the rows of one game and one tag. Each key below is a column."""
    lines = []
    for variant in dict.fromkeys([baseline, *game.variant]):
        own = game[game.variant == variant]
        both = comparable(game[game.variant.isin([variant, baseline])])
        ours, theirs = both[both.variant == variant], both[both.variant != variant]
        if ours.empty:  # no frame in common with the baseline
            ours = comparable(own)
        runs = f"seeds: {ours.seed.nunique()}, {span(ours)}{left_out(own)}"
        if variant != baseline and len(ours) and theirs.empty:
            runs += ", no frame in common"
        line = {
            "Variant": variant,
            "Runs": runs,
            "Over training": number(scores(ours).mean()),
            "Difference": difference(scores(ours), scores(theirs)),
            "Last tenth": number(scores(ours, 0.1).mean()),
            "Difference there": difference(scores(ours, 0.1), scores(theirs, 0.1)),
        }
        lines.append(line)
    return pd.DataFrame(lines)


def counted(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows of the runs that count, by RULE."""
    whole = rows[rows.value.notna() & (rows.hole == "")]
    cell = [whole.env_id, whole.variant]
    longest = whole.length.groupby(cell).transform("max")
    finished = whole.length.where(whole.planned_frames == 0).groupby(cell).transform("max")
    return whole[whole.length >= finished.fillna(longest)]


def comparable(rows: pd.DataFrame) -> pd.DataFrame:
    """Of one tag, the rows of the runs that count, at the frames that they all have."""
    rows = counted(rows)
    return rows[rows.groupby("frames").value.transform("count") == count_runs(rows)]


def count_runs(rows: pd.DataFrame) -> int:
    return len(rows[RUN].drop_duplicates())


def last(rows: pd.DataFrame, share: float) -> pd.DataFrame:
    return rows[rows.frames > (1 - share) * rows.frames.max()] if share < 1 else rows


def scores(rows: pd.DataFrame, share: float = 1) -> pd.Series:
    """Each run's mean over that last share of the frames."""
    return last(rows, share).groupby(RUN).value.mean()


def as_far_as_yours(rows: pd.DataFrame) -> pd.DataFrame:
    """The reference goes only as far as your runs, or to its first point beyond."""
    yours, theirs = rows.frames[rows.source == ""], rows.frames[rows.source != ""]
    beyond = theirs[theirs >= yours.max()]
    return rows[rows.frames <= beyond.min()] if len(beyond) else rows


def binned(rows: pd.DataFrame) -> pd.DataFrame:
    """For a tag that runs log at different frames: its means over equal spans, by their ends."""
    yours = rows[rows.source == ""] if (rows.source == "").any() else rows
    widest_gap = rows.groupby(RUN).frames.diff().fillna(1).max()
    width = int(max(math.ceil(max(yours.frames.max(), yours.length.max()) / BINS), widest_gap))
    ends = np.ceil(rows.frames / width).astype(int) * width
    rows = rows.assign(frames=np.minimum(ends, max(rows.frames.max(), rows.length.max())))
    means = rows.groupby([*RUN, "frames"]).value.transform("mean")
    return rows.assign(value=means).drop_duplicates([*RUN, "frames"])


def welch(ours: Any, theirs: Any) -> tuple[float, float, float]:
    """The difference of the means of two Series, and its interval."""
    gap = ours.mean() - theirs.mean()
    if min(len(ours), len(theirs)) < 2 or ours.var() + theirs.var() == 0:
        return gap, math.nan, math.nan
    with warnings.catch_warnings(action="ignore"):  # that one side's seeds are all equal
        low, high = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
    return gap, low, high


def number(x: float, sign: str = "") -> str:
    """Two decimals, or three digits for something as small as a loss."""
    if math.isnan(x):
        return ""
    return f"{x:{sign}.3g}" if 0 < abs(x) < 0.005 else f"{x:{sign},.2f}"


def with_interval(x: float, low: float, high: float, sign: str = "+") -> str:
    interval = "" if math.isnan(low) else f" ({number(low, sign)} to {number(high, sign)})"
    return number(x, sign) + interval


def difference(ours: pd.Series, theirs: pd.Series) -> str:
    return with_interval(*welch(ours, theirs))


def span(rows: pd.DataFrame) -> str:
    return f"{rows.frames.nunique()} points to {max(rows.frames, default=0):,} frames"


def left_out(rows: pd.DataFrame) -> str:
    """What a score of these rows must own up to, as the end of a list."""
    kept, remark = counted(rows), ""
    if lacking := count_runs(rows) - count_runs(kept):
        remark += f", {lacking} left out"
    if kept.planned_frames.any():
        remark += ", unfinished"
    return remark
