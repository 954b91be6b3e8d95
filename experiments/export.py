"""Add runs to a folder of CSVs: the report's --export."""

import re
import sys
from pathlib import Path

import pandas as pd

from experiments import games, grid, sheets
from experiments.folders import Note
from experiments.table import RUN, assemble

OTHERS = "variants"  # the file of the runs that belong to no experiment


def to_csvs(
    table: pd.DataFrame, experiments: list[str], folder: Path, same_code: bool, note: Note
) -> None:
    """Your runs of these experiments, or with none all. If any is refused, no file changes."""
    table = table[(table.source == "") & table.tag.isin(sheets.TAGS.values())]
    runs, files = pd.MultiIndex.from_frame(table[RUN]), {}
    taken = pd.Series(False, table.index)
    for name in experiments or grid.EXPERIMENTS:
        own = grid.EXPERIMENTS[name]
        belongs = runs.isin(
            pd.MultiIndex.from_frame(grid.playing(table, own.games, own.parts)[RUN])
        )
        files[name], taken = table[belongs], taken | belongs
    if not experiments:
        files[OTHERS] = table[~taken]
    elif others := len(table[~taken].drop_duplicates(RUN)):
        note(f"{others} runs belong to none of --experiments, and were not exported")
    files = {name: rows for name, rows in files.items() if len(rows)}
    if not files:
        return

    paths = {name: folder / f"{name}.csv" for name in [*grid.EXPERIMENTS, OTHERS]}
    stored = {name: sheets.read(path) for name, path in paths.items() if path.exists()}
    if stored:  # the folder is read as a whole, so the new runs must fit all of it
        added(pd.concat(files.values()).drop_duplicates(), pd.concat(stored.values()), same_code)
    texts = {}
    for name, rows in files.items():
        if name in stored:
            header = paths[name].read_text("utf-8-sig").split("\n")[0]
            if not set(re.split("[,;\t]", header)) <= set(sheets.COLUMNS):
                sys.exit(f"{paths[name]} has titles or columns that an export would lose")
            rows = added(rows, stored[name], same_code)
        texts[paths[name]] = sheets.text_of(rows)
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in texts.items():
        path.with_suffix(".partial").write_text(text, "utf-8", newline="")
        path.with_suffix(".partial").replace(path)
        print("Wrote", path)


def added(new: pd.DataFrame, stored: pd.DataFrame, same_code: bool) -> pd.DataFrame:
    """Both as one table. Refuses runs that would displace a stored one, or part its variant."""

    def refuse(reason: str) -> None:
        sys.exit(f"Nothing was exported: {reason}")

    new = new.assign(same_code=new.code != new.digest)
    stored = stored.assign(code=stored.digest.mask(stored.same_code | same_code, ""))
    known = stored[stored.published_by == ""].groupby(["env_id", "agent", "settings"]).code.agg(set)
    for x in new.drop_duplicates(["env_id", "variant"]).to_dict("records"):
        if x["code"] not in known.get((x["env_id"], x["agent"], x["settings"]), {x["code"]}):
            refuse(
                f"the folder has {x['variant']} on {games.title(x['env_id'])} under other code. "
                "Choose another folder, or add --same-code if the edit does not change training"
            )
    rows = pd.concat([stored.assign(source=""), new], ignore_index=True)
    return assemble(rows.drop(columns=["variant", "code", "hole"]), same_code, refuse)
