"""What a reader must be told about runs: that they are short, broken, or of different code."""

import math

import pandas as pd

from experiments import games, variants
from experiments.table import RUN


def on(rows: pd.DataFrame) -> list[str]:
    """Whatever keeps a variant's seeds from being equal runs, or two variants from being alike."""
    runs = (
        rows.sort_values("value").drop_duplicates(RUN).sort_index()
    )  # NaN only if it has no other
    runs = runs.assign(longest=runs.groupby(["env_id", "variant"]).length.transform("max"))
    found = []
    for run in runs.to_dict("records"):
        name = f"{games.title(run['env_id'])}, {run['variant']}, seed {run['seed']}"
        length, planned = run["length"], run["planned_frames"]
        if math.isnan(run["value"]):
            found.append(f"No evaluation: {name}")
        elif planned:
            found.append(f"Unfinished: {name}, at {length:,} of {planned:,} frames")
        elif length < run["longest"]:
            found.append(f"Shorter: {name} ends at {length:,} frames, others at {run['longest']:,}")
        if run["hole"]:
            found.append(f"Hole: {name} lacks {run['hole']}")
        if run["resume_differs"]:
            found.append(f"Not exact: {name} was resumed, and its losses then differed")
        if "+" in run["code"]:
            found.append(f"Mixed: {name} was trained by one code and then another")
    scripts = runs.settings.map(lambda x: variants.parse(x).get("script", ""))
    for (game, _, _), alike in runs.groupby(["env_id", "source", scripts]):
        if alike.code.nunique() > 1:
            codes = ", ".join(alike.code.replace("", "unknown").unique())
            advice = "If the edits do not change training, add --same-code"
            found.append(f"Different code on {games.title(str(game))}: {codes}. {advice}")
    return found
