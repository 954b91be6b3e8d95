"""What is known of a game: its script, its id, the paper's settings and its normalized score."""

import json
import re
import sys
from dataclasses import asdict
from functools import cache
from typing import Any

from experiments.scripts import ROOT, import_script

MINATAR, ATARI, DMC = "dqn_oni_minatar.py", "dqn_oni_atari.py", "drqv2_oni_dmc.py"
SUITES = {MINATAR: "MinAtar", ATARI: "Atari", DMC: "DeepMind Control"}
NAME = r"[A-Z][a-z]\w*"
ID = rf"MinAtar/{NAME}-v\d|ALE/{NAME}-v5|{NAME}NoFrameskip-v4|[a-z]+(-[a-z\d]+)+"


def script_of(game: str) -> str:
    """By the form of its name alone, so that no script is imported. Nothing for CartPole-v1."""
    name = game.lower()
    if name.startswith("minatar"):
        return MINATAR
    if name.startswith("ale/") or name.endswith("noframeskip-v4"):
        return ATARI
    return "" if re.search(r"-v\d+$", name) else DMC


@cache
def ours(script: str) -> Any:
    return import_script(ROOT / script)


@cache
def settings(script: str, typed: str) -> dict[str, Any]:
    """What `script --env-id typed` would train with; nothing if it has no such game."""
    if not script:
        return {}
    try:
        args = ours(script).resolve(ours(script).Args(typed))
    except ours(script).Stop:
        return {}
    return stored_form(args) | {"action_repeat": args.action_repeat, "script": script}


def stored_form(args: Any) -> dict[str, Any]:
    return json.loads(json.dumps(asdict(args), default=str))


def defaults(game: str) -> dict[str, Any]:
    """The paper's settings; nothing for a game that is not ours."""
    found = settings(script_of(game), game)
    return found if found.get("env_id") == game else {}


def id_of(typed: str) -> str:
    """The id of a game whose name tells its script, as hopper_hop does. Any other name stays."""
    if re.fullmatch(ID, typed):
        return typed
    return settings(script_of(typed), typed).get("env_id", typed)


def one_of(games: set[str], typed: str) -> str:
    """The one of these games that its script's --env-id reads a name as, such as breakout."""
    found = {settings(script_of(game), typed).get("env_id", "") for game in games} & games
    if len(found) > 1:
        sys.exit(f"The game {typed!r} could be {' or '.join(sorted(found))}: write its id")
    return found.pop() if found else typed


def frames_per_step(args: dict[str, Any]) -> int:
    return (defaults(args["env_id"]) | args).get("action_repeat", 1)


def full_length(game: str) -> int:
    return defaults(game)["total_timesteps"] * defaults(game)["action_repeat"]


def normalized(game: str, score: Any) -> Any:
    """In percent: Eq. 11, or of the 1,000 that a DMC task can give. NaN with no reference."""
    if not defaults(game):
        return score * float("nan")
    if script_of(game) == DMC:
        return score / 10
    try:
        return ours(script_of(game)).normalized_score(game, score)
    except KeyError:
        return score * float("nan")


def title(game: str) -> str:
    if game.endswith("NoFrameskip-v4"):
        return f"Atari {game.removesuffix('NoFrameskip-v4')}"
    return game.replace("/", " ").removesuffix("-v0")
