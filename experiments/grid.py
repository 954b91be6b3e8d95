"""The experiments of the paper's Section 5: which agents play which games."""

import hashlib
import shlex
import sys
from dataclasses import asdict, dataclass, replace
from types import ModuleType
from typing import Any

import dqn_oni_atari as atari
import dqn_oni_minatar as minatar
import drqv2_oni_dmc as dmc


@dataclass(frozen=True)
class Agent:
    """ONI at these positions with T steps; with no position, the plain agent."""

    layers: tuple[int, ...] = ()
    T: int = 0
    learning_rate: float | None = None  # set in Figure 11's sweep only

    @property
    def name(self) -> str:
        """In folders and CSVs."""
        name = f"oni{''.join(map(str, self.layers))}_T{self.T}" if self.layers else "plain"
        return f"{name}_lr{self.learning_rate}" if self.learning_rate else name

    @property
    def label(self) -> str:
        """In figures."""
        return f"ONI[{'&'.join(map(str, self.layers))}], T={self.T}" if self.layers else "Plain"

    @property
    def flags(self) -> list[str]:
        oni = ["--oni-layers", *self.layers, "--oni-iterations", self.T]
        rate = ["--learning-rate", self.learning_rate] if self.learning_rate else []
        return list(map(str, [*(oni if self.layers else ["--no-oni"]), *rate]))


@dataclass(frozen=True)
class Experiment:
    script: ModuleType
    games: list[str]
    agents: list[Agent]


PLAIN = Agent()
ONI = {T: Agent((-2,), T) for T in range(6)}
EACH_T = [ONI[T] for T in range(1, 6)]
PLACES = {T: [Agent((-3,), T), Agent((-2, -3), T)] for T in (1, 2)}  # other than -2 alone
RATES = [float(f"{1e-5 * 10 ** (i / 3):.5g}") for i in range(8)]  # up to 2.1544e-3
SWEEP = {agent: [replace(agent, learning_rate=r) for r in RATES] for agent in (PLAIN, ONI[1])}

MINATAR = ASTERIX, INVADERS, SEAQUEST = [
    minatar.resolve_env_id(game) for game in ("asterix", "invaders", "seaquest")
]
ATARI = [
    atari.resolve_env_id(game)
    for game in (
        *("asterix", "battle zone", "boxing", "breakout"),  # Figure 7
        *("gopher", "name this game", "robotank", "seaquest"),  # Figure 8
    )
]

EXPERIMENTS = {
    "minatar-ablation": Experiment(minatar, [ASTERIX], [PLAIN, *EACH_T, *PLACES[1], *PLACES[2]]),
    "atari-ablation": Experiment(atari, ATARI[:1], [PLAIN, *EACH_T, *PLACES[2]]),
    "minatar": Experiment(minatar, MINATAR, [PLAIN, ONI[1]]),
    "atari": Experiment(atari, ATARI, [PLAIN, ONI[2]]),
    "humanoid": Experiment(dmc, list(dmc.HARD), [PLAIN, ONI[2]]),
    "dmc": Experiment(dmc, list(dmc.MEDIUM), [PLAIN, ONI[2]]),
    "learning-rate": Experiment(minatar, [SEAQUEST], SWEEP[PLAIN] + SWEEP[ONI[1]]),
    "activations": Experiment(minatar, [SEAQUEST], [PLAIN, ONI[2]]),
    "control": Experiment(minatar, MINATAR, [ONI[0]]),  # ours: rescaling alone
}
SCRIPTS = {game: e.script for e in EXPERIMENTS.values() for game in e.games}


def experiment_name(typed: str) -> str:
    name = "-".join(typed.lower().replace("_", " ").split())
    if name not in EXPERIMENTS:
        sys.exit(f"{typed!r} is no experiment; choose from {', '.join(EXPERIMENTS)}")
    return name


def launches(games: list[str], agents: list[Agent]) -> list[str]:
    """The arguments of launch.py that train these agents on these games, with few other runs."""
    left, found = set(agents), []
    fitting = {name: e for name, e in EXPERIMENTS.items() if set(games) <= set(e.games)}
    while left:
        name = min(
            fitting, key=lambda n: (len(left - {*fitting[n].agents}), len(fitting[n].agents))
        )
        left -= set(fitting[name].agents)
        only = [] if games == fitting[name].games else ["--games", *games]
        found.append(shlex.join([name, *only]))
    return found


def defaults(game: str) -> dict[str, Any]:
    """The paper's settings for a game."""
    args = SCRIPTS[game].Args(game)
    by_task = dmc.task_settings(game, args.action_repeat) if SCRIPTS[game] is dmc else {}
    return asdict(args) | by_task


def frames(game: str, steps: int, args: dict[str, Any]) -> int:
    return steps * args.get("action_repeat", SCRIPTS[game].Args.action_repeat)


def full_length(game: str) -> int:
    """In frames."""
    return frames(game, defaults(game)["total_timesteps"], {})


def identify(args: dict[str, Any]) -> tuple[Agent, dict[str, Any]]:
    """A run's agent, and where else it departs from the paper, leaving its length aside."""
    agent = Agent(tuple(args["oni_layers"]), args["oni_iterations"]) if args["oni"] else PLAIN
    ignored = {"env_id", "seed", "oni", "oni_layers", "oni_iterations", "total_timesteps"}
    ignored |= {
        "run_dir",
        "resume",
        "device",
        "threads",
        "track",
        "checkpoint_frequency",
        "capture_video",
    }
    if args["env_id"] == SEAQUEST and args["learning_rate"] in RATES and agent in SWEEP:
        agent = replace(agent, learning_rate=args["learning_rate"])
        ignored.add("learning_rate")
    paper = defaults(args["env_id"])
    return agent, {n: x for n, x in sorted(args.items()) if n not in ignored and x != paper.get(n)}


def describe(settings: dict[str, Any]) -> str:
    """As name=value words. They start with a letter, so no spreadsheet takes them for a formula."""
    return " ".join(f"{name}={shlex.quote(str(value))}" for name, value in settings.items())


def digest(settings: str) -> str:
    """What stands for them in a folder's name."""
    return settings and hashlib.sha256(settings.encode()).hexdigest()[:8]


def title(game: str) -> str:
    if game.endswith("NoFrameskip-v4"):
        return f"Atari {game.removesuffix('NoFrameskip-v4')}"
    return game.replace("/", " ").removesuffix("-v0")
