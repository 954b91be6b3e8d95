"""What makes a variant, and what it is called.

A variant is an agent, such as "oni-2_T1"; its settings, such as "gamma=0.9 script=my_dqn.py", which
are where it departs from the paper; and its code.
"""

import re
import shlex
from collections import Counter
from typing import Any

import pandas as pd

from experiments import games, scripts

# The flags that make no variant.
BOOKKEEPING = {"env_id", "seed", "total_timesteps", "run_dir", "resume", "device", "threads"}
BOOKKEEPING |= {"compile", "track", "checkpoint_frequency", "capture_video"}
VARIANT = ["source", "agent", "settings", "code"]  # the columns that tell variants apart
ONI = re.compile(r"oni(-[-\d]+)_T(\d+)")


def describe(settings: dict[str, Any]) -> str:
    """As name=value words. They start with a letter, so no spreadsheet takes them for a formula."""
    return " ".join(f"{name}={shlex.quote(str(settings[name]))}" for name in sorted(settings))


def parse(settings: str) -> dict[str, str]:
    return dict(word.split("=", 1) for word in shlex.split(settings))


def identify(args: dict[str, Any], script: str | None, own: dict[str, Any]) -> tuple[str, str]:
    """A run's agent and settings. `own` has the defaults of the flags that its script has added."""
    positions = "".join(map(str, args.get("oni_layers", ())))
    agent = f"oni{positions}_T{args.get('oni_iterations')}" if args.get("oni") else "plain"
    usual = own | games.defaults(args["env_id"])
    given = args | ({"script": script} if script else {})
    names = set(given) - BOOKKEEPING - {"oni", "oni_layers", "oni_iterations"}
    return agent, describe({x: given[x] for x in names if given[x] != usual.get(x, ...)})


def oni_flags(agent: str) -> dict[str, str]:
    if match := ONI.fullmatch(agent):
        layers = match[1].replace("-", " -").strip()
        return {"oni": "True", "oni_layers": layers, "oni_iterations": match[2]}
    return {"oni": "False"}


def label(agent: str) -> str:
    """In the paper's notation."""
    if match := ONI.fullmatch(agent):
        return f"ONI[{match[1].replace('-', '&-')[1:]}], T={match[2]}"
    return "Plain" if agent == "plain" else agent


def short_settings(every: set[str]) -> dict[str, str]:
    """For each of several settings, just enough words to tell it from the others."""
    words = {}
    for settings in every:
        words[settings] = [describe({name: x}) for name, x in parse(settings).items()]
    uses = Counter(word for own in words.values() for word in own)
    full, short = {}, {}
    for settings, own in words.items():
        script = [word.removeprefix("script=") for word in own if word.startswith("script=")]
        differing = [x for x in own if uses[x] < len(every) and not x.startswith("script=")]
        full[settings] = short[settings] = " ".join(script + differing)
        if len(differing) > 3:
            rarest = sorted(differing, key=lambda word: uses[word])[:2]
            short[settings] = " ".join([*script, *rarest, f"+{len(differing) - 2} more"])
    return short if len(set(short.values())) == len(every) else full


def names(table: pd.DataFrame) -> pd.DataFrame:
    """Each game's variants, with a short name that is the same on every game, and a rank."""
    found = table[["env_id", *VARIANT, "defaults"]].drop_duplicates()
    found["defaults"] = found.groupby(VARIANT).defaults.transform("max")  # an older CSV has none
    found = found.drop_duplicates()
    varied = {name for settings in found.settings for name in parse(settings)}

    def spelled_out(row: Any) -> str:
        """Beside double=True, a variant that left that flag alone says double=False."""
        usual = {name: x for name, x in parse(row.defaults).items() if name in varied}
        return describe(usual | parse(row.settings))

    found["words"] = list(map(spelled_out, found.itertuples()))
    alike = [found.env_id.map(games.script_of), "source", "agent", "words"]
    found["codes"] = found.groupby(alike).code.transform("nunique")
    short = {x: short_settings(set(own.words)) for x, own in found.groupby("source")}

    def name(row: Any) -> str:
        code = f"code {row.code or 'unknown'}" if row.codes > 1 else ""
        words = [label(row.agent), short[row.source][row.words], code, row.source]
        return ", ".join(filter(None, words))

    found["variant"] = list(map(name, found.itertuples()))
    found["rank"] = found.words.map(sorted(set(found.words), key=order).index)
    return found.drop(columns=["words", "codes"])


def order(settings: str) -> list[tuple[str, float, str]]:
    """To sort by, so that batch_size=8 comes before batch_size=16."""
    return [(name, *by_value(value)) for name, value in parse(settings).items()]


def by_value(text: str) -> tuple[float, str]:
    """Equal for .90 and 0.9, and for 1M and 1000000."""
    try:
        return float(text.lower().replace("k", "e3").replace("m", "e6")), ""
    except ValueError:
        return float("inf"), text.lower()


def folder_name(game: str, agent: str, settings: str, seed: int, shown: Any = ()) -> str:
    """With the settings that are `shown`, and a digest of them all."""
    words = parse(settings)
    parts = [words.get("exp_name"), words.get("script", "").removesuffix(".py")]
    parts += [game.removeprefix("MinAtar/"), agent, f"seed{seed}"]
    parts += [",".join(f"{name}={words[name]}" for name in shown if name in words)]
    parts += [scripts.digest(settings)[:8] if settings else ""]
    return "__".join(re.sub(r"[^\w.,=-]+", "_", part)[:40] for part in parts if part)
