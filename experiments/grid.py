"""The experiments of the paper's Section 5, and three of ours: which variants play which games."""

import sys
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from experiments import games, variants
from experiments.scripts import ROOT


@dataclass(frozen=True)
class Part:
    """A variant, as an experiment asks for it."""

    agent: str
    settings: str = ""
    title: str = ""

    @property
    def name(self) -> str:
        return f"{self.agent} {self.settings}".strip()

    @property
    def label(self) -> str:
        return self.title or variants.label(self.agent)


@dataclass(frozen=True)
class Experiment:
    script: Path
    games: list[str]
    parts: list[Part]


PLAIN = Part("plain")
ONI = {T: Part(f"oni-2_T{T}") for T in range(6)}
EACH_T = [ONI[T] for T in range(1, 6)]
PLACES = {T: [Part(f"oni-3_T{T}"), Part(f"oni-2-3_T{T}")] for T in (1, 2)}  # not -2 alone
RATES = [float(f"{1e-5 * 10 ** (i / 3):.5g}") for i in range(8)]  # up to 2.1544e-3
PLAIN_SWEEP = [Part(PLAIN.agent, f"learning_rate={rate}") for rate in RATES]
ONI_SWEEP = [Part(ONI[1].agent, f"learning_rate={rate}") for rate in RATES]
RIVALS = [
    Part("plain", f"norm={norm} script=rivals.py", f"{norm.title()} normalization")
    for norm in ("spectral", "weight", "layer")
]
TUNED = [
    Part("plain", "learning_rate=0.0001 script=rivals.py", "Plain, learning rate 1e-4"),
    Part("plain", "adam_eps=0.003 script=rivals.py", "Plain, Adam's epsilon 3e-3"),
    Part("plain", "norm=scale script=rivals.py", "Plain, layer -2 times 0.22"),
]

MINATAR = [f"MinAtar/{game}-v0" for game in ("Asterix", "SpaceInvaders", "Seaquest")]
ASTERIX, INVADERS, SEAQUEST = MINATAR
ATARI = [f"{x}NoFrameskip-v4" for x in ("Asterix", "BattleZone", "Boxing", "Breakout")]  # Figure 7
ATARI += [f"{x}NoFrameskip-v4" for x in ("Gopher", "NameThisGame", "Robotank", "Seaquest")]  # and 8
HUMANOID = ["humanoid-stand", "humanoid-walk", "humanoid-run"]
DMC = ["acrobot-swingup", "cartpole-swingup-sparse", "cheetah-run", "finger-turn-easy"]
DMC += ["finger-turn-hard", "hopper-hop", "quadruped-run", "quadruped-walk", "reach-duplo"]
DMC += ["reacher-easy", "reacher-hard", "walker-run"]

minatar, atari, dmc = (ROOT / name for name in games.SUITES)
EXPERIMENTS = {
    "minatar-ablation": Experiment(minatar, [ASTERIX], [PLAIN, *EACH_T, *PLACES[1], *PLACES[2]]),
    "atari-ablation": Experiment(atari, ATARI[:1], [PLAIN, *EACH_T, *PLACES[2]]),
    "minatar": Experiment(minatar, MINATAR, [PLAIN, ONI[1]]),
    "atari": Experiment(atari, ATARI, [PLAIN, ONI[2]]),
    "humanoid": Experiment(dmc, HUMANOID, [PLAIN, ONI[2]]),
    "dmc": Experiment(dmc, DMC, [PLAIN, ONI[2]]),
    "learning-rate": Experiment(minatar, [SEAQUEST], PLAIN_SWEEP + ONI_SWEEP),
    "activations": Experiment(minatar, [SEAQUEST], [PLAIN, ONI[2]]),
    "control": Experiment(minatar, MINATAR, [ONI[0]]),  # ours: rescaling alone
    "rivals": Experiment(ROOT / "experiments/rivals.py", [ASTERIX], RIVALS),  # ours
    "tuning": Experiment(ROOT / "experiments/rivals.py", [ASTERIX], TUNED),  # ours
}


def experiment_name(typed: str) -> str:
    name = "-".join(typed.lower().replace("_", " ").split())
    if name not in EXPERIMENTS:
        sys.exit(f"{typed!r} is no experiment or .py file; choose from {', '.join(EXPERIMENTS)}")
    return name


def playing(table: pd.DataFrame, played: list[str], parts: list[Part]) -> pd.DataFrame:
    """The rows that can play these parts, each with its `part`, and its other settings: `setup`."""
    table = table[table.env_id.isin(played)]
    found = [table[:0].assign(part="", setup="")]
    for part in parts:
        needed = variants.parse(part.settings)
        for settings, rows in table[table.agent == part.agent].groupby("settings"):
            words = variants.parse(str(settings))
            further = {name: x for name, x in words.items() if name not in needed}
            if needed.items() <= words.items() and "script" not in further:
                found.append(rows.assign(part=part.name, setup=variants.describe(further)))
    return pd.concat(found, ignore_index=True)


def cast(table: pd.DataFrame, played: list[str], parts: list[Part]) -> pd.DataFrame:
    """Of each source, one setup: the paper's if it has something to compare, else the fullest."""
    rows = playing(table, played, parts)
    cells = rows.drop_duplicates(["source", "setup", "env_id", "part"])
    setups = cells.groupby(["source", "setup"], as_index=False).part.agg(["size", "nunique"])
    setups["papers"] = (setups.setup == "") & (setups["nunique"] >= min(2, len(parts)))
    best = setups.sort_values(["papers", "size"], ascending=False).drop_duplicates("source")
    return rows.merge(best[["source", "setup"]])
