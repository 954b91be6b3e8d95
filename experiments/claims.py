"""The claims of the paper's Section 5, and the rule by which runs bear them out."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import stats

from experiments import compare, grid
from experiments.grid import ASTERIX, ATARI, EACH_T, MINATAR, ONI, PLACES, PLAIN, SEAQUEST, SWEEP
from experiments.runs import Run, group
from experiments.variants import Variant, describe, full_length, normalized, title

RULE = """\
A claim's difference is the first agent's score minus the second's: "ends" over the last tenth of
training, and "averages" over all of it. A claim is **supported** if the interval lies above
zero, **contradicted** if it lies below, and otherwise **inconclusive**. Against several agents
it must hold against each; the row shows the least favourable. "Averages above" stands in for the
paper's "learns earlier" (Figures 9 and 10) and "retains effective learning" (Figure 11).

A claim about "most" rates or evaluations takes each seed's lower median of the differences,
which is positive only if more than half are, with a one-sample t interval. A seed needs all of
its runs.

A run fails if its return, averaged over a sliding tenth of training, never rises 100 above its
first evaluation. Only runs of the default length are judged, and only all twelve tasks at three
seeds or more, with no run left out, can support "never" or "more often". One failure contradicts
"never", and supports "fails"; three runs without one contradict "fails". A failure rate has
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
    agents: list[Variant]  # the first is said to be ahead of the others
    judge: Callable[["Claim", list[Run]], Result]
    column: str = "eval_return"


def verdict(low: float, high: float) -> str:
    return "supported" if low > 0 else "contradicted" if high < 0 else "inconclusive"


def scores(claim: Claim, runs: list[Run]) -> tuple[dict[Variant, Any], list[int], Result]:
    """Each agent's curve by seed, as the mean normalized score if there are several games; their
    frames; and a result that says which runs those are."""
    kept, frames, remark = compare.comparable(runs, claim.column)
    curves: dict[Variant, Any] = {agent: {} for agent in claim.agents}
    for (agent, seed), games in group(kept, lambda run: (run.part, run.seed)).items():
        each = {x.game: np.array([x.points[claim.column][f] for f in frames]) for x in games}
        if frames and len(each) == len(claim.games):
            scaled = [normalized(game, y) if len(each) > 1 else y for game, y in each.items()]
            curves[agent][seed] = np.mean(scaled, axis=0)
    end, full = max(frames, default=0), full_length(claim.games[0])
    basis = (f"{end:,} of {full:,} frames" if end < full else f"{end:,} frames") + remark
    if absent := [title(game) for game in claim.games if game not in {x.game for x in runs}]:
        basis += f", no run of {' or '.join(absent)}"
    return curves, frames, Result(basis=basis, short=end < full)


def ends(claim: Claim, runs: list[Run], share: float = 0.1) -> Result:
    """By each run's mean over that last share of training."""
    results, (first, *rivals) = [], claim.agents
    for rival in rivals:
        curves, frames, result = scores(claim, [x for x in runs if x.part in (first, rival)])
        ours, theirs = (compare.means([*curves[x].values()], frames, share) for x in (first, rival))
        against = f", against {rival.label}" if len(rivals) > 1 else ""
        result.basis = f"seeds: {len(ours)} and {len(theirs)}{against}, {result.basis}"
        result.difference, result.low, result.high = compare.welch(ours, theirs)
        results.append(replace(result, verdict=verdict(result.low, result.high)))
    order = ["contradicted", "inconclusive", "supported"]
    return min(
        results, key=lambda r: (order.index(r.verdict), np.nan_to_num(r.difference, nan=1e30))
    )


def averages(claim: Claim, runs: list[Run]) -> Result:
    return ends(claim, runs, share=1)


def mostly(claim: Claim, runs: list[Run]) -> Result:
    """Two agents at most evaluations; or the first half of them and the second, at most rates."""
    curves, _, result = scores(claim, runs)
    medians, half = [], len(claim.agents) // 2
    for seed in set.intersection(*map(set, curves.values())):
        table = np.array([curves[agent][seed] for agent in claim.agents])
        differences = table[:half] - table[half:]
        differences = differences.mean(axis=1) if half > 1 else differences
        medians.append(np.quantile(differences, 0.5, method="lower"))
    result.basis = f"seeds: {len(medians)} paired, {result.basis}"
    result.difference = float(np.mean(medians or [math.nan]))
    if len(set(medians)) > 1:
        result.low, result.high = stats.ttest_1samp(medians, 0).confidence_interval()
    return replace(result, verdict=verdict(result.low, result.high))


def has_failed(run: Run) -> bool:
    returns = [run.returns[frames] for frames in sorted(run.returns)]
    window = max(1, round(len(returns) / 10))
    return bool(np.convolve(returns, np.ones(window), "valid").max() / window < returns[0] + 100)


def failure_rate(claim: Claim, runs: list[Run], agent: Variant) -> tuple[Result, bool]:
    """Among an agent's runs of full length; and whether those are all, and three a game or more."""
    runs = [run for run in runs if run.part == agent]
    full = [run for run in runs if run.end >= full_length(run.game) and not run.hole]
    failed = [f"{run.game} seed {run.seed}" for run in full if has_failed(run)]
    result = Result(basis=f"{agent.label}: {len(failed)} of {len(full)} full runs failed")
    result.basis += f" ({', '.join(failed)})" if failed else ""
    result.basis += f", {len(runs) - len(full)} left out" if len(runs) > len(full) else ""
    if full:
        test = stats.binomtest(len(failed), len(full))
        result.difference = test.statistic
        result.low, result.high = test.proportion_ci(method="wilson")
    games = [run.game for run in full]
    return result, len(full) == len(runs) and all(games.count(g) >= 3 for g in claim.games)


def never_fails(claim: Claim, runs: list[Run]) -> Result:
    result, whole = failure_rate(claim, runs, claim.agents[0])
    if result.difference > 0 or whole:
        result.verdict = "contradicted" if result.difference > 0 else "supported"
    return result


def fails(claim: Claim, runs: list[Run]) -> Result:
    result = never_fails(claim, runs)
    opposite = {"supported": "contradicted", "contradicted": "supported"}
    return replace(result, verdict=opposite.get(result.verdict, result.verdict))


def fails_more(claim: Claim, runs: list[Run]) -> Result:
    (a, whole_a), (b, whole_b) = (failure_rate(claim, runs, agent) for agent in claim.agents)
    difference = a.difference - b.difference
    low = difference - math.hypot(a.difference - a.low, b.high - b.difference)
    high = difference + math.hypot(a.high - a.difference, b.difference - b.low)
    found = verdict(low, high) if whole_a and whole_b else "inconclusive"
    return Result(found, difference, low, high, f"{a.basis}; {b.basis}")


def above(figure: str, game: str, agent: Variant, rival: Variant, judge: Any = ends) -> Claim:
    verb = "ends" if judge is ends else "averages"
    text = f"{title(game)}: {agent.label} {verb} above {rival.label}"
    return Claim(figure, text, [game], [agent, rival], judge)


def best_T(figure: str, game: str, T: int) -> Claim:
    agents = sorted(EACH_T, key=lambda agent: agent != ONI[T])
    return Claim(
        figure, f"{title(game)}: T={T} ends above every other T up to 5", [game], agents, ends
    )


FAILING = ["cartpole-swingup-sparse", "hopper-hop"]
NORMALIZED = "ONI's mean normalized score is above Plain's at most evaluations"
AHEAD, GROW = "ONI averages above Plain at", "Plain's activation {} end larger than ONI's"
LARGEST = [SWEEP[ONI[1]][-1], SWEEP[PLAIN][-1]]
CLAIMS = [
    *(above("3", ASTERIX, agent, PLAIN) for T in (1, 2) for agent in (ONI[T], PLACES[T][1])),
    *(above("3", ASTERIX, ONI[T], PLACES[T][0]) for T in (1, 2)),
    best_T("3", ASTERIX, 1),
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
    Claim("10", "Plain fails more often", grid.DMC, [PLAIN, ONI[2]], fails_more),
    Claim("11", f"{AHEAD} most rates", [SEAQUEST], SWEEP[ONI[1]] + SWEEP[PLAIN], mostly),
    Claim("11", f"{AHEAD} the largest rate", [SEAQUEST], LARGEST, averages),
    Claim("11", GROW.format("means"), [SEAQUEST], [PLAIN, ONI[2]], ends, "activation_mean_l1"),
    Claim("11", GROW.format("variances"), [SEAQUEST], [PLAIN, ONI[2]], ends, "activation_var_l1"),
    *(above("ours", game, ONI[0], PLAIN) for game in MINATAR),
    *(above("ours", game, ONI[1], ONI[0]) for game in MINATAR),
]


def judge_all(runs: list[Run]) -> Iterator[tuple[Claim, Result]]:
    """Each claim that has something to compare, in your runs and in the reference."""
    for claim in CLAIMS:
        for setup, found in grid.cast(runs, claim.games, claim.agents).items():
            if len({x.part for x in found if x.points[claim.column]}) >= min(2, len(claim.agents)):
                result = claim.judge(claim, found)
                words = filter(None, [result.basis, setup.source, describe(setup.settings)])
                yield claim, replace(result, basis="; ".join(words))


def table(runs: list[Run]) -> list[list[str]]:
    return [["Figure", "Claim", "Verdict", "Difference", "Runs"]] + [
        [claim.figure, claim.text, x.verdict + " (short)" * x.short]
        + [compare.with_interval(x.difference, x.low, x.high), x.basis]
        for claim, x in judge_all(runs)
    ]
