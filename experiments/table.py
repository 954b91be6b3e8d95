"""`load`: runs' folders and CSVs as one pandas table, with a row for each logged point."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from experiments import folders, games, sheets, variants
from experiments.events import RETURN
from experiments.folders import Note
from experiments.variants import VARIANT

RUN = ["env_id", "variant", "seed"]  # the columns that tell runs apart
ABOUT = ["digest", "length", "planned_frames", "resume_differs", "published_by", "file"]
COLUMNS = [*RUN, "tag", "frames", "value", *VARIANT, "defaults", "hole", *ABOUT]
NORMALIZED = "eval/normalized_score"
Paths = str | Path | Iterable[str | Path]


def load(
    paths: Paths,
    tags: str | Sequence[str] = RETURN,
    *,
    reference: Paths = (),
    same_code: bool = False,
    at_evaluations: Sequence[str] = (),
    note: Note = print,
) -> pd.DataFrame:
    """The table that docs/experiments.md describes.

    Args:
        paths: CSVs, and folders: the runs under each at any depth, and the CSVs directly in it
        tags: those to read every point of
        reference: more paths, whose variants get the source "reference"
        same_code: the edits between the runs' codes do not change training
        at_evaluations: more tags, to read only at the frames of evaluations, which is faster
        note: is told what was left out
    """
    tags = [tags] if isinstance(tags, str) else tags
    theirs = read(reference, tags, at_evaluations, note).assign(source="reference")
    mine = read(paths, tags, at_evaluations, note).assign(source="")
    taken = {Path(file).resolve() for file in theirs.file.unique()}  # it may lie in your folder
    mine = mine[mine.file.isin([x for x in mine.file.unique() if Path(x).resolve() not in taken])]
    if mine.empty and theirs.empty:
        sys.exit("There is no run that can be read")
    rows = pd.concat([x for x in (mine, theirs) if len(x)], ignore_index=True)

    played = set(mine.env_id)
    ids = {x: x if x in played else games.one_of(played, x) for x in rows.env_id.unique()}
    rows["env_id"] = rows.env_id.map(ids)
    table = assemble(rows, same_code, note)
    if NORMALIZED in tags:
        table = with_normalized_scores(table)
    for tag in set(tags) - set(table.tag):
        note(f"No run has the tag {tag}")
    return table[table.tag.isin([*tags, *at_evaluations])].reset_index(drop=True)


def read(
    paths: Paths, tags: Sequence[str], at_evaluations: Sequence[str], note: Note
) -> pd.DataFrame:
    runs, files = [], []
    for typed in [paths] if isinstance(paths, str | Path) else paths:
        path = Path(typed).expanduser()
        if path.is_file() and path.name == "args.json":
            runs.append(path.parent)
        elif path.is_file():
            files.append(path)
        else:
            inside, beside = [*folders.find(path, note)], sorted(path.glob("*.csv"))
            if not inside and not beside:
                sys.exit(f"{path} is no CSV, and no folder with runs or CSVs")
            runs, files = runs + inside, files + beside
    found = [
        *folders.read(runs, tags, at_evaluations, note),
        *map(sheets.read, dict.fromkeys(files)),
    ]
    found = [rows for rows in found if len(rows)]
    return pd.concat(found) if found else pd.DataFrame(columns=["env_id", "file"])


def assemble(rows: pd.DataFrame, same_code: bool, note: Note) -> pd.DataFrame:
    """From the rows of the files to the table: each run once, under its variant's name."""
    rows = rows.assign(
        source=rows.published_by.where(rows.published_by != "", rows.source),
        code=rows.digest.mask(rows.same_code | same_code, ""),
    )
    rows = rows.drop(columns="defaults").merge(variants.names(rows))
    repeated = rows.groupby(RUN).file.transform("nunique") > 1
    repeated |= rows.groupby(RUN).digest.transform("nunique") > 1
    repeated |= rows.groupby(RUN).planned_frames.transform("nunique") > 1
    merged = [one_run(records, note) for _, records in rows[repeated].groupby(RUN)]
    table = pd.concat([rows[~repeated], *merged], ignore_index=True)
    table = table.merge(holes(table), how="left").fillna({"hole": ""})

    table = table.assign(with_oni=table.agent != "plain")
    by = ["env_id", "source", "with_oni", "agent", "rank", "code", "seed", "tag", "frames"]
    return table.sort_values(by, ignore_index=True)[COLUMNS]


def evaluations(table: pd.DataFrame) -> pd.DataFrame:
    return table[(table.tag == RETURN) & table.value.notna()]


def one_run(rows: pd.DataFrame, note: Note) -> pd.DataFrame:
    """Several records of one game, variant and seed. Only equal evaluations show them to be one."""
    rows = rows.sort_values(["length", "planned_frames"], ascending=[False, True], kind="stable")
    furthest, *others = (
        x for _, x in rows.groupby(["file", "digest", "planned_frames"], sort=False)
    )
    first = furthest.iloc[0]
    run = f"{games.title(first.env_id)}, {first.variant}, seed {first.seed}"
    for other in others:
        files = f"{first.file} and {other.file.iloc[0]}"
        both = evaluations(furthest).merge(evaluations(other), on="frames")
        if not np.allclose(both.value_x, both.value_y, rtol=1e-4, atol=0):
            sys.exit(f"{files} hold different results for {run}: leave one out")
        if len(both):
            furthest = pd.concat([furthest, other]).drop_duplicates(["tag", "frames"])
        elif len(evaluations(other)):
            note(f"{files} share no evaluation of {run}, so the second is left out")
    about = {column: first[column] for column in ABOUT}
    return furthest.assign(**about).assign(resume_differs=bool(rows.resume_differs.any()))


def holes(table: pd.DataFrame) -> pd.DataFrame:
    """A hole is a regular evaluation that a run lacks before its end, and its like have."""

    def schedule(settings: str) -> str:
        words = variants.parse(settings)
        return f"{words.get('eval_frequency')} {words.get('action_repeat')}"

    table, found = evaluations(table).sort_values("frames"), []
    schedules = table.settings.map({x: schedule(x) for x in table.settings.unique()})
    for _, like in table.groupby(["env_id", "source", schedules]):
        gaps = like.groupby(RUN).frames.diff().fillna(like.frames)
        period = max(gaps[gaps > 0].mode(), default=1)
        regular = set(like.frames[like.frames % period == 0])
        for run, frames in like.groupby(RUN).frames.agg(set).items():
            if lacks := [x for x in regular - frames if x < max(frames)]:
                hole = f"{len(lacks)} evaluations from {min(lacks):,} to {max(lacks):,} frames"
                found.append([*run, hole])  # type: ignore[misc]
    return pd.DataFrame(found, columns=[*RUN, "hole"]).astype(table.dtypes[RUN].to_dict())


def normalized(table: pd.DataFrame) -> pd.DataFrame:
    """The evaluations as normalized scores, on the games that have references."""
    table = evaluations(table)
    scores = table.groupby("env_id").value.transform(lambda x: games.normalized(str(x.name), x))
    return table.assign(tag=NORMALIZED, value=scores)[scores.notna()]


def with_normalized_scores(table: pd.DataFrame) -> pd.DataFrame:
    """A CSV does not hold them."""
    return pd.concat([table, normalized(table)]).drop_duplicates([*RUN, "tag", "frames"])
