"""The verdicts on the paper's claims."""

import math
from unittest.mock import patch

import numpy as np
import pytest
from made_up import run, seeds, table

from experiments import claims, grid
from experiments.grid import ASTERIX, MINATAR, ONI, PLAIN, SEAQUEST, Part

ENDS = "Asterix: ONI[-2], T=1 ends above Plain"


def results(lines, text, reference=()):
    with patch.object(claims, "CLAIMS", [x for x in claims.CLAIMS if text in x.text]):
        return [result for _, result in claims.judge_all(table(lines, reference))]


@pytest.mark.parametrize(
    "ours, verdict",
    [
        ([11, 12, 13], "supported"),
        ([-9, -8, -7], "contradicted"),
        ([2, 3, 4], "inconclusive"),
        ([50], "inconclusive"),
    ],
)
def test_a_verdict_follows_welchs_interval(ours, verdict):
    result = results(seeds(ASTERIX, PLAIN, [1, 2, 3]) + seeds(ASTERIX, ONI[1], ours), ENDS)[0]
    assert (result.verdict, result.difference) == (verdict, np.mean(ours) - 2)
    half = 2.7764 * math.sqrt(2 / 3) if len(ours) > 1 else math.nan  # t at 4 degrees of freedom
    assert result.high - result.difference == pytest.approx(half, rel=1e-4, nan_ok=True)


def test_one_evaluation_gives_no_verdict():
    lines = []
    for seed in (1, 2, 3):
        lines += run(ASTERIX, PLAIN, seed, [seed] * 10) + run(
            ASTERIX, ONI[1], seed, [50 + seed] * 10
        )
    assert results(lines, ENDS)[0].verdict == "none: one evaluation"
    assert results(lines, "T=1 averages above Plain")[0].verdict == "supported"


def test_a_claim_takes_no_run_with_other_settings_another_script_or_another_source():
    lines = seeds(ASTERIX, PLAIN, [1, 2]) + seeds(ASTERIX, Part("oni-2_T1", "gamma=0.9"), [8, 9])
    for agent in ("plain", "oni-2_T1"):
        lines += seeds(ASTERIX, Part(agent, "script=mine.py"), [5, 6])
    assert not results(lines, ENDS, seeds(ASTERIX, ONI[1], [7]))
    result = results(lines + seeds(ASTERIX, Part("plain", "gamma=0.9"), [3, 4]), ENDS)[0]
    assert result.difference == 5 and result.basis.endswith("gamma=0.9")


def test_a_claim_says_that_its_agents_had_different_code_and_pools_no_two_codes():
    lines = seeds(ASTERIX, PLAIN, [1, 2], script_digest="a")
    lines += seeds(ASTERIX, ONI[1], [8, 9], script_digest="b")
    assert results(lines, ENDS)[0].basis.endswith("different code")
    result = results(lines + seeds(ASTERIX, PLAIN, [3], script_digest="b"), ENDS)[0]
    assert math.isnan(result.difference) and "several codes" in result.basis


def test_a_claim_is_judged_at_equal_lengths_and_on_all_its_runs():
    lines = seeds(ASTERIX, ONI[1], [11, 12, 13]) + seeds(ASTERIX, ONI[2], [1, 2, 3])
    [result] = results(lines, "T=1 ends above every other")
    assert result.verdict == "inconclusive"  # T=3 to 5 are absent
    [result] = results(lines + seeds(ASTERIX, ONI[5], [21, 22, 23]), "T=1 ends above every other")
    assert result.verdict == "contradicted" and "against ONI[-2], T=5" in result.basis

    lines += run(ASTERIX, PLAIN, 1, [0, 0], 500_000)
    result = results(lines, ENDS)[0]
    assert result.difference == 0 and result.short and "500,000 of" in result.basis
    [result] = results(lines, "MinAtar: ONI's mean normalized")  # two games are absent
    assert result.verdict == "inconclusive" and math.isnan(result.difference)
    assert result.basis.endswith("no run of MinAtar SpaceInvaders or MinAtar Seaquest")


@pytest.mark.parametrize("planned", [0, 5_000_000])
def test_one_short_run_does_not_cut_the_others(planned):
    lines = run(ASTERIX, PLAIN, 4, [50], 250_000, planned_frames=planned)
    lines += seeds(ASTERIX, PLAIN, [1, 2, 3]) + seeds(ASTERIX, ONI[1], [11, 12, 13])
    result = results(lines, ENDS)[0]
    assert (result.verdict, result.difference) == ("supported", 10)
    assert result.basis == "seeds: 3 and 3, 5,000,000 frames, 1 left out"


def test_an_agent_with_no_finished_run_is_compared_as_far_as_it_got():
    lines = run(ASTERIX, PLAIN, 1, [1, 2, 3, 400], 400)
    result = results(lines + run(ASTERIX, ONI[1], 1, [5, 9], 200, planned_frames=400), ENDS)[0]
    assert result.difference == 9 - 2 and result.short
    assert result.basis == "seeds: 1 and 1, 200 of 5,000,000 frames, unfinished"


@pytest.mark.parametrize("wins, verdict", [(6, "supported"), (5, "contradicted")])
def test_most_of_training_is_more_than_half_of_the_evaluations(wins, verdict):
    lines = []
    for game in MINATAR:
        for seed in (1, 2, 3):
            lines += run(game, PLAIN, seed, [20 + seed / 10] * 10)
            lines += run(game, ONI[1], seed, [10 - seed] * (10 - wins) + [500 + seed] * wins)
    assert [x.verdict for x in results(lines, "MinAtar: ONI's mean normalized")] == [verdict]


def test_a_run_of_the_sweep_joins_other_games_at_its_rate():
    lines = [x for part in grid.PLAIN_SWEEP for x in run(SEAQUEST, part, 1, [1])]
    lines += run(ASTERIX, Part("plain", "learning_rate=0.001"), 1, [1])
    assert list(grid.cast(table(lines), MINATAR, [PLAIN]).setup) == ["learning_rate=0.001"] * 2


def test_failures_follow_the_rule():
    flat, spike = [200.0] * 30, [200.0] * 15 + [490.0] + [200.0] * 14
    recovered = [200.0] * 10 + [310.0] * 3 + [0.0] * 17
    lines = []
    for game in grid.DMC:
        for seed in (1, 2, 3):
            plain = {"hopper-hop": flat, "reach-duplo": spike}.get(game, recovered)
            for part, returns in [(PLAIN, plain), (ONI[2], recovered)]:
                lines += run(game, part, seed, returns, 3_100_020)
    [never], [more] = results(lines, "never fails"), results(lines, "fails more")
    assert never.verdict == more.verdict == "supported" and "6 of 36" in more.basis
    assert (never.low, never.high) == pytest.approx((0, 1.96**2 / (36 + 1.96**2)), abs=1e-4)
    assert more.difference == pytest.approx(6 / 36) and 0 < more.low < 0.05
    assert [x.verdict for x in results(lines, ": Plain fails")] == ["not seen", "supported"]
    stopped = run("hopper-hop", ONI[2], 4, flat, 30_000, planned_frames=3_100_000)
    assert results(lines + stopped, "never fails")[0].verdict == "inconclusive"
    [result] = results(run("hopper-hop", ONI[2], 1, flat, 3_100_020), "never fails")
    assert result.verdict == "contradicted" and "hopper-hop seed 1" in result.basis
    [result] = results(run("hopper-hop", ONI[2], 1, flat, 30_000), "never fails")
    assert result.verdict == "inconclusive"


def test_the_sweep_counts_rates_not_returns():
    lines = []
    for seed in (1, 2, 3):
        for i, (plain, oni) in enumerate(zip(grid.PLAIN_SWEEP, grid.ONI_SWEEP, strict=True)):
            lines += run(SEAQUEST, plain, seed, [2 - seed, 2000 if i < 3 else 20])
            lines += run(SEAQUEST, oni, seed, [20 + seed, 20 + seed])
    [result] = results(lines, "at most rates")
    assert (result.verdict, result.difference) == ("supported", 12)
