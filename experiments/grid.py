"""The experiments of the paper's Section 5, and two of ours: which variants play which games."""

import sys
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from experiments.runs import Run, group
from experiments.variants import ROOT, SCRIPTS, Variant


@dataclass(frozen=True)
class Experiment:
    script: Path
    games: list[str]
    variants: list[Variant]


PLAIN = Variant()
ONI = {T: Variant(f"oni-2_T{T}") for T in range(6)}
EACH_T = [ONI[T] for T in range(1, 6)]
PLACES = {T: [Variant(f"oni-3_T{T}"), Variant(f"oni-2-3_T{T}")] for T in (1, 2)}  # not -2 alone
RATES = [float(f"{1e-5 * 10 ** (i / 3):.5g}") for i in range(8)]  # up to 2.1544e-3
SWEEP = {x: [x.but(learning_rate=rate) for rate in RATES] for x in (PLAIN, ONI[1])}
RIVALS = [
    Variant(title=f"{norm.title()} normalization").but(script="rivals.py", norm=norm)
    for norm in ("spectral", "weight", "layer")
]

MINATAR = [f"MinAtar/{game}-v0" for game in ("Asterix", "SpaceInvaders", "Seaquest")]
ASTERIX, INVADERS, SEAQUEST = MINATAR
ATARI = [f"{x}NoFrameskip-v4" for x in ("Asterix", "BattleZone", "Boxing", "Breakout")]  # Figure 7
ATARI += [f"{x}NoFrameskip-v4" for x in ("Gopher", "NameThisGame", "Robotank", "Seaquest")]  # and 8
HUMANOID = ["humanoid-stand", "humanoid-walk", "humanoid-run"]
DMC = ["acrobot-swingup", "cartpole-swingup-sparse", "cheetah-run", "finger-turn-easy"]
DMC += ["finger-turn-hard", "hopper-hop", "quadruped-run", "quadruped-walk", "reach-duplo"]
DMC += ["reacher-easy", "reacher-hard", "walker-run"]

minatar, atari, dmc = SCRIPTS
EXPERIMENTS = {
    "minatar-ablation": Experiment(minatar, [ASTERIX], [PLAIN, *EACH_T, *PLACES[1], *PLACES[2]]),
    "atari-ablation": Experiment(atari, ATARI[:1], [PLAIN, *EACH_T, *PLACES[2]]),
    "minatar": Experiment(minatar, MINATAR, [PLAIN, ONI[1]]),
    "atari": Experiment(atari, ATARI, [PLAIN, ONI[2]]),
    "humanoid": Experiment(dmc, HUMANOID, [PLAIN, ONI[2]]),
    "dmc": Experiment(dmc, DMC, [PLAIN, ONI[2]]),
    "learning-rate": Experiment(minatar, [SEAQUEST], SWEEP[PLAIN] + SWEEP[ONI[1]]),
    "activations": Experiment(minatar, [SEAQUEST], [PLAIN, ONI[2]]),
    "control": Experiment(minatar, MINATAR, [ONI[0]]),  # ours: rescaling alone
    "rivals": Experiment(ROOT / "experiments/rivals.py", [ASTERIX], RIVALS),  # ours
}


def experiment_name(typed: str) -> str:
    name = "-".join(typed.lower().replace("_", " ").split())
    if name not in EXPERIMENTS:
        sys.exit(f"{typed!r} is no experiment or .py file; choose from {', '.join(EXPERIMENTS)}")
    return name


def setups(runs: list[Run], games: list[str], parts: list[Variant]) -> dict[Variant, list[Run]]:
    """The runs that can play these parts, each told its part, under their further settings."""
    found: dict[Variant, list[Run]] = {}
    for run, part in product((run for run in runs if run.game in games), parts):
        further = tuple(x for x in run.variant.settings if x not in part.settings)
        fits = part.agent == run.variant.agent and {*part.settings} <= {*run.variant.settings}
        if fits and "script" not in dict(further):
            found.setdefault(Variant("", further, run.variant.source), []).append(
                replace(run, part=part)
            )
    return found


def cast(runs: list[Run], games: list[str], parts: list[Variant]) -> dict[Variant, list[Run]]:
    """Of each source, one setup: the paper's if it has something to compare, else the fullest."""
    found = setups(runs, games, parts)

    def rank(setup: Variant) -> tuple[bool, int, Variant]:
        compares = len({run.part for run in found[setup]}) >= min(2, len(parts))
        cells = {(run.game, run.part) for run in found[setup]}
        return bool(setup.settings) or not compares, -len(cells), setup

    best = [min(x, key=rank) for x in group(sorted(found), lambda setup: setup.source).values()]
    return {setup: found[setup] for setup in best}
