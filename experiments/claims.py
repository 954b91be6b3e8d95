"""The claims of the paper's Section 5, and the rule by which runs bear them out."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from experiments import compare, games, grid
from experiments.events import RETURN
from experiments.games import title
from experiments.grid import ASTERIX, ATARI, EACH_T, MINATAR, ONI, PLACES, PLAIN, SEAQUEST, Part
from experiments.table import RUN, normalized

RULE = """\
A claim's difference is the first agent's score minus the second's: "ends" over the last tenth of
training, and "averages" over all of it. A claim is **supported** if Welch's interval lies above
zero, **contradicted** if it lies below, and otherwise **inconclusive**. There is no verdict where
the last tenth is a single evaluation. Against several agents a claim must hold against each; the
row shows the least favourable. "Averages above" stands in for the
paper's "learns earlier" (Figures 9 and 10) and "retains effective learning" (Figure 11).

A claim about "most" rates or evaluations takes each seed's lower median of the differences,
which is positive only if more than half are, with a one-sample t interval. A seed needs all of
its runs, which share nothing but its number.

A run fails if its return, averaged over a sliding tenth of training, never rises 100 above its
first evaluation. Only runs of the default length, or published by others, are judged, and
only all twelve tasks at three seeds or more, with no run left out, can support "never" or
"more often". One failure contradicts "never", and supports "fails". After three runs of each task
without one, "fails" is **not seen**: it may be rare. A failure rate has
Wilson's 95% interval, and a difference of two has Newcombe's."""


@dataclass
class Result:
    verdict: str = "inconclusive"
    difference: float = math.nan
    low: float = math.nan
    high: float = math.nan
    basis: str = ""
    short: bool = False


@dataclass
class Claim:
    figure: str
    text: str
    games: list[str]
    parts: list[Part]  # the first is said to be ahead of the others
    judge: Callable[["Claim", pd.DataFrame], Result]
    tag: str = RETURN


def verdict(low: float, high: float) -> str:
    return "supported" if low > 0 else "contradicted" if high < 0 else "inconclusive"


def on_what(claim: Claim, rows: pd.DataFrame, seeds: str) -> Result:
    """A result that so far says only which runs it rests on."""
    end, full = max(compare.comparable(rows).frames, default=0), games.full_length(claim.games[0])
    frames = f"{end:,} of {full:,} frames" if end < full else f"{end:,} frames"
    basis = f"seeds: {seeds}, {frames}{compare.left_out(rows)}"
    if rows.code.nunique() > 1:
        basis += ", different code"
    if absent := [title(game) for game in claim.games if game not in set(rows.env_id)]:
        basis += f", no run of {' or '.join(absent)}"
    return Result(basis=basis, short=end < full)


def ends(claim: Claim, rows: pd.DataFrame, share: float = 0.1) -> Result:
    """By each run's mean over that last share of training."""
    results, (first, *rivals) = [], claim.parts
    for rival in rivals:
        pair = rows[rows.part.isin([first.name, rival.name])]
        kept = compare.last(compare.comparable(pair), share)
        ours, theirs = (compare.scores(kept[kept.part == x.name]) for x in (first, rival))
        against = f", against {rival.label}" if len(rivals) > 1 else ""
        result = on_what(claim, pair, f"{len(ours)} and {len(theirs)}{against}")
        result.difference, result.low, result.high = compare.welch(ours, theirs)
        result.verdict = verdict(result.low, result.high)
        if kept.frames.nunique() == 1 and len(ours) and len(theirs):
            result.verdict = "none: one evaluation"
        results.append(result)
    order = ["contradicted", "none: one evaluation", "inconclusive", "supported"]
    return min(
        results, key=lambda x: (order.index(x.verdict), np.nan_to_num(x.difference, nan=1e30))
    )


def averages(claim: Claim, rows: pd.DataFrame) -> Result:
    return ends(claim, rows, share=1)


def mostly(claim: Claim, rows: pd.DataFrame) -> Result:
    """Two parts at most evaluations; or the first half of them and the second, at most rates."""
    kept, names, medians = compare.comparable(rows), [x.name for x in claim.parts], []
    if len(claim.games) > 1:
        kept = normalized(kept)
    for _, seed in kept.groupby("seed"):
        if compare.count_runs(seed) == len(claim.games) * len(names):
            curves = seed.pivot_table("value", "part", "frames").loc[names].to_numpy()
            ours, theirs = np.split(curves, 2)
            differences = (ours - theirs).mean(axis=1) if len(ours) > 1 else ours - theirs
            medians.append(np.quantile(differences, 0.5, method="lower"))
    result = on_what(claim, rows, f"{len(medians)} paired")
    result.difference = float(np.mean(medians or [math.nan]))
    if len(set(medians)) > 1:
        result.low, result.high = stats.ttest_1samp(medians, 0).confidence_interval()
    return replace(result, verdict=verdict(result.low, result.high))


def has_failed(returns: pd.Series) -> bool:
    window = max(1, round(len(returns) / 10))
    return bool(returns.rolling(window).mean().max() < returns.iloc[0] + 100)


def failure_rate(claim: Claim, rows: pd.DataFrame, part: Part) -> tuple[Result, bool]:
    """Among a part's runs of full length; and whether those are all, and three a game or more."""
    rows = rows[rows.part == part.name]
    lengths = {game: games.full_length(game) for game in claim.games}
    is_long = (rows.length >= rows.env_id.map(lengths)) | (rows.published_by != "")
    full = rows[is_long & (rows.hole == "") & rows.value.notna()]
    runs = full.groupby(RUN).value.agg(has_failed).astype(bool).reset_index()
    failed = [f"{x.env_id} seed {x.seed}" for x in runs[runs.value].itertuples()]
    result = Result(basis=f"{part.label}: {len(failed)} of {len(runs)} full runs failed")
    if failed:
        result.basis += f" ({', '.join(failed)})"
    if lacking := compare.count_runs(rows) - len(runs):
        result.basis += f", {lacking} left out"
    if len(runs):
        test = stats.binomtest(len(failed), len(runs))
        result.difference = test.statistic
        result.low, result.high = test.proportion_ci(method="wilson")
    return result, not lacking and all((runs.env_id == game).sum() >= 3 for game in claim.games)


def never_fails(claim: Claim, rows: pd.DataFrame) -> Result:
    result, whole = failure_rate(claim, rows, claim.parts[0])
    if result.difference > 0 or whole:
        result.verdict = "contradicted" if result.difference > 0 else "supported"
    return result


def fails(claim: Claim, rows: pd.DataFrame) -> Result:
    result = never_fails(claim, rows)
    opposite = {"supported": "not seen", "contradicted": "supported"}
    return replace(result, verdict=opposite.get(result.verdict, result.verdict))


def fails_more(claim: Claim, rows: pd.DataFrame) -> Result:
    (a, whole_a), (b, whole_b) = (failure_rate(claim, rows, part) for part in claim.parts)
    difference = a.difference - b.difference
    low = difference - math.hypot(a.difference - a.low, b.high - b.difference)
    high = difference + math.hypot(a.high - a.difference, b.difference - b.low)
    found = verdict(low, high) if whole_a and whole_b else "inconclusive"
    return Result(found, difference, low, high, f"{a.basis}; {b.basis}")


def above(figure: str, game: str, part: Part, rival: Part, judge: Any = ends) -> Claim:
    verb = "ends" if judge is ends else "averages"
    text = f"{title(game)}: {part.label} {verb} above {rival.label}"
    return Claim(figure, text, [game], [part, rival], judge)


def best_T(figure: str, game: str, T: int, judge: Any = ends) -> Claim:
    verb = "ends" if judge is ends else "averages"
    text = f"{title(game)}: T={T} {verb} above every other T up to 5"
    return Claim(figure, text, [game], sorted(EACH_T, key=lambda part: part != ONI[T]), judge)


def figure_3(judge: Any) -> Iterator[Claim]:
    for T in (1, 2):
        yield above("3", ASTERIX, ONI[T], PLAIN, judge)
        yield above("3", ASTERIX, PLACES[T][1], PLAIN, judge)
    for T in (1, 2):
        yield above("3", ASTERIX, ONI[T], PLACES[T][0], judge)
    yield best_T("3", ASTERIX, 1, judge)


FAILING = ["cartpole-swingup-sparse", "hopper-hop"]
NORMALIZED = "ONI's mean normalized score is above Plain's at most evaluations"
AHEAD, GROW = "ONI averages above Plain at", "Plain's activation {} end larger than ONI's"
LARGEST = [grid.ONI_SWEEP[-1], grid.PLAIN_SWEEP[-1]]
MEANS, VARIANCES = "diagnostics/activation_mean_l1", "diagnostics/activation_var_l1"
CLAIMS = [
    *figure_3(averages),
    *figure_3(ends),
    *(above("4", ATARI[0], ONI[2], rival) for rival in PLACES[2]),
    best_T("4", ATARI[0], 2),
    Claim("5a", f"MinAtar: {NORMALIZED}", MINATAR, [ONI[1], PLAIN], mostly),
    Claim("5b", f"Atari: {NORMALIZED}", ATARI, [ONI[2], PLAIN], mostly),
    *(above("6", game, ONI[1], PLAIN) for game in MINATAR),
    *(above("7", game, ONI[2], PLAIN) for game in ATARI[:4]),
    *(above("8", game, ONI[2], PLAIN) for game in ATARI[4:]),
    *(above("9", game, ONI[2], PLAIN, averages) for game in grid.HUMANOID),
    above("9", "humanoid-walk", ONI[2], PLAIN),
    *(above("10", game, ONI[2], PLAIN) for game in FAILING),
    *(above("10", game, ONI[2], PLAIN, averages) for game in ("quadruped-run", "reach-duplo")),
    Claim("10", "ONI never fails to learn", grid.DMC, [ONI[2]], never_fails),
    *(Claim("10", f"{game}: Plain fails", [game], [PLAIN], fails) for game in FAILING),
    Claim("10", "Plain fails on some of the twelve tasks", grid.DMC, [PLAIN], fails),
    Claim("10", "Plain fails more often", grid.DMC, [PLAIN, ONI[2]], fails_more),
    Claim("11", f"{AHEAD} most rates", [SEAQUEST], grid.ONI_SWEEP + grid.PLAIN_SWEEP, mostly),
    Claim("11", f"{AHEAD} the largest rate", [SEAQUEST], LARGEST, averages),
    Claim("11", GROW.format("means"), [SEAQUEST], [PLAIN, ONI[2]], ends, MEANS),
    Claim("11", GROW.format("variances"), [SEAQUEST], [PLAIN, ONI[2]], ends, VARIANCES),
    *(above("ours", game, ONI[0], PLAIN) for game in MINATAR),
    *(above("ours", game, ONI[1], ONI[0]) for game in MINATAR),
]


def judge_all(table: pd.DataFrame) -> Iterator[tuple[Claim, Result]]:
    """Each claim that has something to compare, in your runs and in each reference."""
    by_tag = {tag: table[table.tag == tag] for tag in {claim.tag for claim in CLAIMS}}
    for claim in CLAIMS:
        found = grid.cast(by_tag[claim.tag], claim.games, claim.parts)
        for (source, setup), rows in found.groupby(["source", "setup"]):
            if rows.part[rows.value.notna()].nunique() < min(2, len(claim.parts)):
                continue
            if rows.variant.nunique() > rows.part.nunique():
                result = Result("none", basis="an agent has several codes: see --same-code, --only")
            else:
                result = claim.judge(claim, rows)
            basis = "; ".join(str(x) for x in (result.basis, source, setup) if x)
            yield claim, replace(result, basis=basis)


def summary(rows: pd.DataFrame) -> pd.DataFrame:
    lines = []
    for claim, result in judge_all(rows):
        found = f"{result.verdict} (short)" if result.short else result.verdict
        difference = compare.with_interval(result.difference, result.low, result.high)
        lines.append([claim.figure, claim.text, found, difference, result.basis])
    return pd.DataFrame(lines, columns=["Figure", "Claim", "Verdict", "Difference", "Runs"])
