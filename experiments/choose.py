"""Which variants a report shows, and which is the baseline: --only, --reference and --baseline."""

import shlex
import sys
from collections.abc import Sequence
from typing import Any

import pandas as pd

from experiments import games, variants


def clean(word: str) -> Any:
    """Equal for --Gamma=.90 and gamma=0.9, and for script=my_dqn.py and my_dqn."""
    name, _, value = word.lower().strip(",").removeprefix("--").rpartition("=")
    name = "" if name == "script" else name.replace("-", "_")
    return name, variants.by_value(value.strip().removesuffix(".py"))


def words_of(variant: Any) -> set[Any]:
    """All that is true of a variant: its name, its source, and every flag that it trained with."""
    usual = games.defaults(variant.env_id)
    flags = {name: x for name, x in usual.items() if not name.startswith("oni")}
    flags |= variants.parse(variant.defaults) | variants.parse(variant.settings)
    flags |= variants.oni_flags(variant.agent)
    words = [f"{name}={value}" for name, value in flags.items()]
    words += [*variant.variant.split(), variant.agent, variant.code]
    words += ["no-oni" if variant.agent == "plain" else variant.agent.split("-")[0]]
    words += ["reference" if variant.source else "yours"]
    return set(map(clean, words))


def matching(table: pd.DataFrame, typed: str) -> list[str]:
    """The variants of that name, or else those that have each of its words."""
    wanted = set(map(clean, typed.split()))
    every = list(table.drop_duplicates(["env_id", "variant"]).itertuples())
    named = [x for x in every if wanted == set(map(clean, str(x.variant).split()))]
    found = named or [x for x in every if wanted <= words_of(x)]
    return list(dict.fromkeys(str(x.variant) for x in found))


def nearest_to_the_paper(table: pd.DataFrame) -> list[str]:
    """Plain before ONI, yours before the reference, and then with the fewest settings."""
    ranks = {}
    for x in table.drop_duplicates("variant").to_dict("records"):
        ranks[x["variant"]] = (
            x["agent"] != "plain",
            x["source"] != "",
            len(variants.parse(x["settings"])),
        )
    return [name for name, rank in ranks.items() if rank == min(ranks.values())]


def baseline(game: pd.DataFrame, typed: str | None) -> str:
    """Of one game's rows. With no such variant, the nearest to the paper that meets your runs."""
    if typed and (asked := matching(game, typed)):
        best = nearest_to_the_paper(game[game.variant.isin(asked)])
        if len(best) > 1:
            choices = " or ".join(map(shlex.quote, best))
            sys.exit(f"On {game.env_id.iloc[0]}, --baseline {typed!r} could be {choices}")
        return best[0]
    scored = game[game.value.notna()]
    meeting = scored[scored.frames.isin(scored.frames[scored.source == ""])]
    return nearest_to_the_paper(next(x for x in (meeting, scored, game) if len(x)))[0]


def by_default(game: pd.DataFrame) -> set[str]:
    """Yours, and each reference's plain agent and ONI of the paper; with neither, all of it."""
    paper, _ = variants.identify({"env_id": ""} | games.defaults(game.env_id.iloc[0]), None, {})
    chosen = set(game.variant[game.source == ""])
    for _, source in game[game.source != ""].groupby("source"):
        usual = source[source.agent.isin(["plain", paper])]
        for _, agent in usual.groupby("agent"):
            chosen.update(nearest_to_the_paper(agent))
        if usual.empty:
            chosen.update(source.variant)
    return chosen


def shown(table: pd.DataFrame, only: Sequence[str], typed: str | None) -> pd.DataFrame:
    """The rows of the variants to show, with the baseline that was typed."""
    for flag, words in [*(("--only", x) for x in only), ("--baseline", typed)]:
        if words and not matching(table, words):
            known = "; ".join(table.variant.unique())
            sys.exit(f"{flag} {words!r} is no variant; choose from {known}")
    asked = {name for words in only for name in matching(table, words)}
    found = []
    for _, game in table.groupby("env_id"):
        chosen = set(asked) if only else by_default(game)
        if typed and matching(game, typed):
            chosen.add(baseline(game, typed))
        found.append(game[game.variant.isin(chosen)])
    return pd.concat(found)
