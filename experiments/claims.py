"""The claims of the paper's Section 5, and the rule by which runs bear them out."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from experiments import curves, grid
from experiments.grid import ASTERIX, ATARI, EACH_T, MINATAR, ONI, PLACES, PLAIN, SEAQUEST, SWEEP

RULE = """\
A difference is the first agent's score minus the second's. "Ends" scores a run by its evaluations
in the last tenth of training, and "averages" by all of them. Training is cut to the frames that all
the compared runs have reached. The interval is Welch's 95% t interval over seeds. A claim is
**supported** if the interval lies above zero, **contradicted** if it lies below, and otherwise
**inconclusive**, as it is with one seed, with no spread, or with some of its runs absent. Against
several agents it must hold against each; the row shows the least favourable. No interval is
corrected for the number of claims.

"At most rates" takes each seed's median difference over the rates, with a one-sample t interval.

A run fails if its return, averaged over a sliding tenth of training, never rises 100 above its
first evaluation. Only runs of the paper's length are judged, and only all twelve tasks at three
seeds or more can support a claim; one failure contradicts "never". A failure rate has Wilson's 95%
interval, and a difference of two has Newcombe's."""


@dataclass
class Result:
    verdict: str = "inconclusive"
    difference: float = math.nan
    low: float = math.nan
    high: float = math.nan
    basis: str = ""


@dataclass
class Claim:
    figure: str
    text: str
    games: list[str]
    agents: list[grid.Agent]  # the first is said to be ahead of the others
    judge: Callable[["Claim", pd.DataFrame], Result]
    column: str = "eval_return"


def verdict(low: float, high: float) -> str:
    return "supported" if low > 0 else "contradicted" if high < 0 else "inconclusive"


def scores(claim: Claim, rows: pd.DataFrame, share: float) -> tuple[pd.DataFrame, str]:
    """Seeds x agents: the mean over the last share of training, and over normalized games."""
    end = rows.groupby(curves.RUN)["frames"].max().min()
    window = rows[rows["frames"].between((1 - share) * end + 1, end)]
    by_run = window.groupby(["seed", "agent", "env_id"])[claim.column].mean().unstack()
    by_run = by_run.reindex(columns=claim.games)
    if len(claim.games) > 1:
        by_run = by_run.apply(lambda scores: curves.normalized(str(scores.name), scores))
    table = by_run.mean(axis=1, skipna=False).unstack()
    full = grid.full_length(claim.games[0])
    length = f"short: {end:,} of {full:,} frames" if end < full else f"{end:,} frames"
    return table.reindex(columns=[agent.name for agent in claim.agents]), length


def compare(claim: Claim, rows: pd.DataFrame, share: float) -> Result:
    results, (first, *rivals) = [], claim.agents
    for rival in rivals:
        pair = curves.select(rows, claim.games, [first, rival])
        table, length = scores(claim, rows if pair.empty else pair, share)
        ours, theirs = table[first.name].dropna(), table[rival.name].dropna()
        against = f", against {rival.label}" if len(rivals) > 1 else ""
        result = Result(difference=ours.mean() - theirs.mean())
        result.basis = f"{len(ours)} and {len(theirs)} seeds{against}, {length}"
        if min(len(ours), len(theirs)) > 1 and ours.var() + theirs.var() > 0:
            test = stats.ttest_ind(ours, theirs, equal_var=False)
            result.low, result.high = test.confidence_interval()
            result.verdict = verdict(result.low, result.high)
        results.append(result)
    order = ["contradicted", "inconclusive", "supported"]
    return min(
        results, key=lambda r: (order.index(r.verdict), np.nan_to_num(r.difference, nan=1e30))
    )


def ends(claim: Claim, rows: pd.DataFrame) -> Result:
    return compare(claim, rows, share=0.1)


def averages(claim: Claim, rows: pd.DataFrame) -> Result:
    return compare(claim, rows, share=1)


def at_most_rates(claim: Claim, rows: pd.DataFrame) -> Result:
    table, length = scores(claim, rows, share=1)
    ours, theirs = np.split(table.dropna().to_numpy(), 2, axis=1)
    medians = pd.Series(np.median(ours - theirs, axis=1))
    result = Result(difference=medians.mean(), basis=f"{len(medians)} seeds at all rates, {length}")
    if medians.var() > 0:
        result.low, result.high = stats.ttest_1samp(medians, 0).confidence_interval()
        result.verdict = verdict(result.low, result.high)
    return result


def has_failed(run: pd.DataFrame) -> bool:
    window = max(1, round(len(run) / 10))
    return bool(run["eval_return"].rolling(window).mean().max() < run["eval_return"].iloc[0] + 100)


def failure_rate(rows: pd.DataFrame, agent: grid.Agent) -> tuple[Result, bool]:
    """Among an agent's runs of full length; and whether they are all that the paper has."""
    failed: dict[Any, bool] = {
        key: has_failed(run)
        for key, run in rows[rows["agent"] == agent.name].groupby(["env_id", "seed"])
        if run["frames"].max() >= grid.full_length(str(key[0]))
    }
    names = ", ".join(f"{game} seed {seed}" for (game, seed), x in failed.items() if x)
    basis = f"{agent.label}: {sum(failed.values())} of {len(failed)} full runs failed"
    result = Result(basis=f"{basis} ({names})" if names else basis)
    if failed:
        test = stats.binomtest(sum(failed.values()), len(failed))
        result.difference = test.statistic
        result.low, result.high = test.proportion_ci(method="wilson")
    games = [game for game, _ in failed]
    return result, all(games.count(game) >= 3 for game in grid.dmc.MEDIUM)


def never_fails(claim: Claim, rows: pd.DataFrame) -> Result:
    result, whole = failure_rate(rows, claim.agents[0])
    if result.difference > 0 or whole:
        result.verdict = "contradicted" if result.difference > 0 else "supported"
    return result


def fails_more(claim: Claim, rows: pd.DataFrame) -> Result:
    (a, whole_a), (b, whole_b) = (failure_rate(rows, agent) for agent in claim.agents)
    difference = a.difference - b.difference
    low = difference - math.hypot(a.difference - a.low, b.high - b.difference)
    high = difference + math.hypot(a.high - a.difference, b.difference - b.low)
    found = verdict(low, high) if whole_a and whole_b else "inconclusive"
    return Result(found, difference, low, high, f"{a.basis}; {b.basis}")


def above(figure: str, game: str, agent: grid.Agent, rival: grid.Agent, judge: Any = ends) -> Claim:
    text = f"{grid.title(game)}: {agent.label} {judge.__name__} above {rival.label}"
    return Claim(figure, text, [game], [agent, rival], judge)


def best_T(figure: str, game: str, T: int) -> Claim:
    agents = sorted(EACH_T, key=lambda agent: agent.T != T)
    return Claim(
        figure, f"{grid.title(game)}: T={T} ends above T=1 to 5's others", [game], agents, ends
    )


NORMALIZED = "ONI's mean normalized score averages above Plain's"
CLAIMS = [
    *(above("3", ASTERIX, agent, PLAIN) for T in (1, 2) for agent in (ONI[T], PLACES[T][1])),
    best_T("3", ASTERIX, 1),
    *(above("4", ATARI[0], ONI[2], rival) for rival in PLACES[2]),
    best_T("4", ATARI[0], 2),
    Claim("5a", f"MinAtar: {NORMALIZED}", MINATAR, [ONI[1], PLAIN], averages),
    Claim("5b", f"Atari: {NORMALIZED}", ATARI, [ONI[2], PLAIN], averages),
    *(above("6", game, ONI[1], PLAIN) for game in MINATAR),
    *(above("7", game, ONI[2], PLAIN) for game in ATARI[:4]),
    *(above("8", game, ONI[2], PLAIN) for game in ATARI[4:]),
    *(above("9", game, ONI[2], PLAIN, averages) for game in grid.dmc.HARD),  # "learns earlier"
    above("9", "humanoid-walk", ONI[2], PLAIN),
    *(above("10", game, ONI[2], PLAIN) for game in ("cartpole-swingup-sparse", "hopper-hop")),
    *(above("10", game, ONI[2], PLAIN, averages) for game in ("quadruped-run", "reach-duplo")),
    Claim("10", "ONI never fails to learn", list(grid.dmc.MEDIUM), [ONI[2]], never_fails),
    Claim("10", "Plain fails more often", list(grid.dmc.MEDIUM), [PLAIN, ONI[2]], fails_more),
    Claim(
        "11",
        "ONI averages above Plain at most rates",
        [SEAQUEST],
        SWEEP[ONI[1]] + SWEEP[PLAIN],
        at_most_rates,
    ),
    Claim(
        "11",
        "ONI averages above Plain at the largest rate",
        [SEAQUEST],
        [SWEEP[ONI[1]][-1], SWEEP[PLAIN][-1]],
        averages,
    ),
    *(
        Claim("11", f"Plain's {column} ends above ONI's", [SEAQUEST], [PLAIN, ONI[2]], ends, column)
        for column in ("activation_mean_l1", "activation_var_l1")
    ),
    *(above("ours", game, ONI[0], PLAIN) for game in MINATAR),
    *(above("ours", game, ONI[1], ONI[0]) for game in MINATAR),
]


def judge_all(table: pd.DataFrame) -> Iterator[tuple[Claim, str, Result]]:
    """Each claim, once for every setup in which it has something to compare."""
    for claim in CLAIMS:
        rows = curves.select(table, claim.games, claim.agents).dropna(subset=claim.column)
        setups = [
            (curves.name_setup(setup), runs)
            for setup, runs in rows.groupby(curves.SETUP)
            if runs["agent"].nunique() >= min(2, len(claim.agents))
        ]
        for setup, runs in setups:
            result = claim.judge(claim, runs)
            if unfinished := runs.dropna(subset="planned_frames").groupby(curves.RUN).ngroups:
                result.basis += f", {unfinished} unfinished"
            yield claim, setup, result
        if not setups:
            yield claim, "", Result("not run")
