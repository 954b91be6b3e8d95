"""The claims of the paper's Section 5, and the rule by which runs bear them out."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from experiments import curves, grid
from experiments.grid import ASTERIX, ATARI, EACH_T, MINATAR, ONI, PLACES, PLAIN, SEAQUEST, SWEEP

RULE = """\
A difference is the first agent's score minus the second's. "Ends" scores a run by its
evaluations in the last tenth of training, and "averages" by all of them. The interval is Welch's
95% t interval over seeds. A claim is **supported** if the interval lies above zero,
**contradicted** if it lies below, and otherwise **inconclusive**, as it is with one seed or no
spread. Against several agents it must hold against each; the row shows the least favourable. No
interval is corrected for the number of claims.

A claim about "most" rates or evaluations takes each seed's lower median of the differences,
which is positive only if more than half are, with a one-sample t interval. A seed needs all of
its runs.

Of an agent's runs on a game, unfinished ones are left out if any has finished, and so are
those shorter than the longest. The row counts them: leaving out a diverged run flatters its
agent. The rest are compared at the frames that they all have.

"Averages above" stands in for the paper's "learns earlier" (Figures 9 and 10) and "retains
effective learning" (Figure 11). The shapes of curves, such as crossovers, are left to the
figures.

A run fails if its return, averaged over a sliding tenth of training, never rises 100 above its
first evaluation. Only runs of the paper's length are judged, and only all twelve tasks at three
seeds or more, with no run cut short, can support "never" or "more often". One failure
contradicts "never", and supports "fails"; three runs without one contradict "fails". A failure
rate has Wilson's 95% interval, and a difference of two has Newcombe's."""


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
    agents: list[grid.Agent]  # the first is said to be ahead of the others
    judge: Callable[["Claim", pd.DataFrame], Result]
    column: str = "eval_return"


def verdict(low: float, high: float) -> str:
    return "supported" if low > 0 else "contradicted" if high < 0 else "inconclusive"


def scores(claim: Claim, rows: pd.DataFrame) -> tuple[pd.DataFrame, Result]:
    """Seeds and frames x agents, as the mean normalized score if there are several games; and a
    result that says which runs those are."""
    # A claim needs each of its agents on each of its games, even if one has no finished run there.
    cells = [curves.comparable(runs) for _, runs in rows.groupby(["env_id", "agent"])]
    kept = curves.at_shared_frames(pd.concat(cells or [rows]))
    table = kept.pivot(index=["seed", "frames", "agent"], columns="env_id", values=claim.column)
    table = table.reindex(columns=claim.games)
    if len(claim.games) > 1:
        table = table.apply(lambda scores: curves.normalized(str(scores.name), scores))
    by_agent = table.mean(axis=1, skipna=False).unstack()

    end, full = max(kept["frames"], default=0), grid.full_length(claim.games[0])
    basis = f"{end:,} of {full:,} frames" if end < full else f"{end:,} frames"
    if left_out := rows.groupby(curves.RUN).ngroups - kept.groupby(curves.RUN).ngroups:
        basis += f", {left_out} shorter left out"
    if kept["planned_frames"].notna().any():
        basis += ", unfinished"
    if absent := [grid.title(game) for game in claim.games if game not in set(rows["env_id"])]:
        basis += f", no run of {' or '.join(absent)}"
    names = [agent.name for agent in claim.agents]
    return by_agent.reindex(columns=names), Result(basis=basis, short=end < full)


def compare(claim: Claim, rows: pd.DataFrame, share: float) -> Result:
    """By each run's mean over that last share of training."""
    results, (first, *rivals) = [], claim.agents
    for rival in rivals:
        table, result = scores(claim, curves.select(rows, claim.games, [first, rival]))
        frames = table.index.get_level_values("frames")
        by_seed = table[frames > (1 - share) * max(frames, default=0)].groupby("seed").mean()
        ours, theirs = by_seed[first.name].dropna(), by_seed[rival.name].dropna()
        against = f", against {rival.label}" if len(rivals) > 1 else ""
        result.difference = ours.mean() - theirs.mean()
        result.basis = f"seeds: {len(ours)} and {len(theirs)}{against}, {result.basis}"
        if min(len(ours), len(theirs)) > 1 and ours.var() + theirs.var() > 0:
            with warnings.catch_warnings(action="ignore"):  # that one side's seeds are all equal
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


def mostly(differences: pd.Series, result: Result) -> Result:
    medians = differences.groupby("seed").quantile(0.5, interpolation="lower")
    result.difference, result.basis = (
        medians.mean(),
        f"seeds: {len(medians)} paired, {result.basis}",
    )
    if medians.var() > 0:
        result.low, result.high = stats.ttest_1samp(medians, 0).confidence_interval()
        result.verdict = verdict(result.low, result.high)
    return result


def at_most_evaluations(claim: Claim, rows: pd.DataFrame) -> Result:
    table, result = scores(claim, rows)
    return mostly((table.iloc[:, 0] - table.iloc[:, 1]).dropna(), result)


def at_most_rates(claim: Claim, rows: pd.DataFrame) -> Result:
    table, result = scores(claim, rows)
    by_seed, n = table.groupby("seed").mean().dropna(), len(grid.RATES)
    differences: Any = (by_seed.iloc[:, :n] - by_seed.iloc[:, n:].to_numpy()).stack()
    return mostly(differences, result)


def has_failed(run: pd.DataFrame) -> bool:
    window = max(1, round(len(run) / 10))
    return bool(run["eval_return"].rolling(window).mean().max() < run["eval_return"].iloc[0] + 100)


def failure_rate(claim: Claim, rows: pd.DataFrame, agent: grid.Agent) -> tuple[Result, bool]:
    """Among an agent's runs of full length; and whether those are all, and three a game or more."""
    runs = rows[rows["agent"] == agent.name].groupby(["env_id", "seed"])
    failed: dict[Any, bool] = {
        key: has_failed(run)
        for key, run in runs
        if run["frames"].max() >= grid.full_length(str(key[0]))
    }
    names = ", ".join(f"{game} seed {seed}" for (game, seed), x in failed.items() if x)
    basis = f"{agent.label}: {sum(failed.values())} of {len(failed)} full runs failed"
    basis += f" ({names})" if names else ""
    basis += f", {len(runs) - len(failed)} shorter left out" if len(runs) > len(failed) else ""
    result = Result(basis=basis)
    if failed:
        test = stats.binomtest(sum(failed.values()), len(failed))
        result.difference = test.statistic
        result.low, result.high = test.proportion_ci(method="wilson")
    games = [game for game, _ in failed]
    return result, len(failed) == len(runs) and all(games.count(g) >= 3 for g in claim.games)


def never_fails(claim: Claim, rows: pd.DataFrame) -> Result:
    result, whole = failure_rate(claim, rows, claim.agents[0])
    if result.difference > 0 or whole:
        result.verdict = "contradicted" if result.difference > 0 else "supported"
    return result


def fails(claim: Claim, rows: pd.DataFrame) -> Result:
    result = never_fails(claim, rows)
    opposite = {"supported": "contradicted", "contradicted": "supported"}
    return replace(result, verdict=opposite.get(result.verdict, result.verdict))


def fails_more(claim: Claim, rows: pd.DataFrame) -> Result:
    (a, whole_a), (b, whole_b) = (failure_rate(claim, rows, agent) for agent in claim.agents)
    difference = a.difference - b.difference
    low = difference - math.hypot(a.difference - a.low, b.high - b.difference)
    high = difference + math.hypot(a.high - a.difference, b.difference - b.low)
    found = verdict(low, high) if whole_a and whole_b else "inconclusive"
    return Result(found, difference, low, high, f"{a.basis}; {b.basis}")


def above(figure: str, game: str, agent: grid.Agent, rival: grid.Agent, judge: Any = ends) -> Claim:
    verb = "ends" if judge is ends else "averages"
    text = f"{grid.title(game)}: {agent.label} {verb} above {rival.label}"
    return Claim(figure, text, [game], [agent, rival], judge)


def best_T(figure: str, game: str, T: int) -> Claim:
    agents = sorted(EACH_T, key=lambda agent: agent.T != T)
    return Claim(
        figure, f"{grid.title(game)}: T={T} ends above every other T up to 5", [game], agents, ends
    )


FAILING = ["cartpole-swingup-sparse", "hopper-hop"]
NORMALIZED = "ONI's mean normalized score is above Plain's at most evaluations"
CLAIMS = [
    *(above("3", ASTERIX, agent, PLAIN) for T in (1, 2) for agent in (ONI[T], PLACES[T][1])),
    *(above("3", ASTERIX, ONI[T], PLACES[T][0]) for T in (1, 2)),
    best_T("3", ASTERIX, 1),
    *(above("4", ATARI[0], ONI[2], rival) for rival in PLACES[2]),
    best_T("4", ATARI[0], 2),
    Claim("5a", f"MinAtar: {NORMALIZED}", MINATAR, [ONI[1], PLAIN], at_most_evaluations),
    Claim("5b", f"Atari: {NORMALIZED}", ATARI, [ONI[2], PLAIN], at_most_evaluations),
    *(above("6", game, ONI[1], PLAIN) for game in MINATAR),
    *(above("7", game, ONI[2], PLAIN) for game in ATARI[:4]),
    *(above("8", game, ONI[2], PLAIN) for game in ATARI[4:]),
    *(above("9", game, ONI[2], PLAIN, averages) for game in grid.dmc.HARD),
    above("9", "humanoid-walk", ONI[2], PLAIN),
    *(above("10", game, ONI[2], PLAIN) for game in FAILING),
    *(above("10", game, ONI[2], PLAIN, averages) for game in ("quadruped-run", "reach-duplo")),
    Claim("10", "ONI never fails to learn", list(grid.dmc.MEDIUM), [ONI[2]], never_fails),
    *(Claim("10", f"{game}: Plain fails", [game], [PLAIN], fails) for game in FAILING),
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
        Claim(
            "11",
            f"Plain's activation {name} end larger than ONI's",
            [SEAQUEST],
            [PLAIN, ONI[2]],
            ends,
            column,
        )
        for name, column in [("means", "activation_mean_l1"), ("variances", "activation_var_l1")]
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
            yield claim, setup, claim.judge(claim, runs)
        if not setups:
            yield claim, "", Result("not run")
