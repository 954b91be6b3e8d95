"""Add runs to a folder of CSVs, and write a reference as TensorBoard runs."""

import re
import sys
import tempfile
from pathlib import Path

import pandas as pd
from torch.utils.tensorboard import SummaryWriter

from experiments import games, grid, sheets, variants
from experiments.folders import Note
from experiments.table import RUN, assemble, with_normalized_scores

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
    rows = pd.concat([stored.assign(source=""), new], ignore_index=True)
    both = assemble(rows.drop(columns=["variant", "code", "hole"]), same_code, refuse)
    agent = ["env_id", "source", "agent", "settings"]
    alike = both.merge(new[agent].drop_duplicates())
    codes = alike.merge(new[[*agent, "code"]].drop_duplicates(), how="left", indicator=True)
    for x in codes[codes["_merge"] == "left_only"].head(1).to_dict("records"):
        refuse(
            f"{x['file']} has {x['variant']} on {games.title(x['env_id'])}, and yours is of other "
            "code. Choose another folder, or add --same-code if the edit does not change training"
        )
    return both


def to_tensorboard(table: pd.DataFrame, top: Path) -> None:
    """Under the scripts' own tags, so that the curves share their charts. Repeating it is safe."""
    table = with_normalized_scores(table[table.value.notna()])
    several = table.groupby(["env_id", "source", "agent", "settings"]).code.transform("nunique") > 1
    for _, run in table.assign(code=table.code.where(several, "")).groupby(RUN):
        x = run.iloc[0]
        name = variants.folder_name(
            x.env_id, x.agent, x.settings, x.seed, variants.parse(x.settings)
        )
        words = [x.published_by, name, x.code]
        folder = top / "__".join(re.sub(r"[^\w.,=-]+", "_", word) for word in words if word)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            with SummaryWriter(scratch) as writer:
                for tag, frames, value in run[["tag", "frames", "value"]].to_numpy():
                    writer.add_scalar(tag, value, frames)
            next(Path(scratch).iterdir()).replace(folder / "events.out.tfevents.reference")
