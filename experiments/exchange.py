"""Runs as CSVs, in which a row is one evaluation, and as TensorBoard folders."""

import io
import math
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import pandas as pd
from torch.utils.tensorboard import SummaryWriter

from experiments.runs import DIAGNOSTICS, TAGS, Run, merge
from experiments.variants import Variant, defaults, describe, folder_name, normalized

REQUIRED = ["env_id", "agent", "seed", "frames", "eval_return"]
COLUMNS = [*REQUIRED, *DIAGNOSTICS, "planned_frames", "settings", "script_digest"]


def parse_cell(column: str, text: str, decimal: str) -> Any:
    """Raises ValueError for what cannot be read in just one way."""
    if column == "settings":
        words = dict(word.split("=", 1) for word in shlex.split(text))
        if not all(map(str.isidentifier, words)):
            raise ValueError
        return tuple(sorted(words.items()))
    if not text or column == "script_digest":
        if column in REQUIRED:
            raise ValueError
        return text.lower().removeprefix("sha256:") or None
    if column == "env_id":
        return defaults(text).get("env_id", text)
    if column == "agent":  # Format 1 wrote the sweep's rate here: plain_lr0.001
        known = re.fullmatch(r"(plain|oni[-\d]+_t\d+)(?:_lr(.+))?", text.lower())
        agent = Variant(known[1].replace("_t", "_T") if known else text)
        return agent.but(learning_rate=float(known[2])) if known and known[2] else agent
    if column in TAGS:
        value = float(text.replace(decimal, ".").replace("−", "-"))
        if ("," if decimal == "." else ".") in text or not math.isfinite(value):
            raise ValueError  # 2.194 could be 2194
        return value
    text = re.sub(rf"\{decimal}00?$", "", text)
    if decimal == "," and "," in text:  # 125,000 could be 125
        raise ValueError
    return int(re.sub(r"(?<=\d)[,\s'’](?=\d{3}(?!\d))", "", text))  # 1.13E+06 has lost digits


def read_csv(path: Path) -> Iterator[Run]:
    """Title rows, empty rows and columns that are not ours are passed over."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
        top = next((i for i, line in enumerate(lines) if "env_id" in line.lower()), None)
        if top is None:
            raise ValueError(f"no line names the columns {','.join(REQUIRED)}")
        separator = max(",;\t|", key=lines[top].count)
        options: dict[str, Any] = {"dtype": str, "na_filter": False, "skip_blank_lines": False}
        body = io.StringIO("\n".join(lines[top:]))
        table = pd.read_csv(body, sep=separator, header=None, skipinitialspace=True, **options)
        names = [name.strip().lower() for name in table.iloc[0]]
        for name in COLUMNS:
            if names.count(name) > 1 or name in REQUIRED and name not in names:
                raise ValueError(f"it has {names.count(name)} columns named {name}")
    except ValueError as error:
        sys.exit(f"Cannot read {path} as a UTF-8 CSV: {str(error).strip()}")
    table = table[1:].set_axis(names, axis=1).map(str.strip)
    table = table.loc[:, table.columns.isin(COLUMNS)].reindex(columns=COLUMNS, fill_value="")
    # A point that is not followed by just three digits separates no thousands.
    has_point = table[list(TAGS)].map(lambda x: bool(re.search(r"\.(?!\d{3}\b)", x))).any(axis=None)
    decimal = "." if has_point or separator == "," else ","
    runs: dict[Any, Run] = {}
    for line, cells in enumerate(table.to_dict("records"), top + 2):
        if not any(cells.values()):
            continue
        row: dict[Any, Any] = {}
        if cells["planned_frames"] and not cells["frames"] + cells["eval_return"]:
            del cells["frames"], cells["eval_return"]  # a run that has no evaluation
        for column, cell in cells.items():
            try:
                row[column] = parse_cell(str(column), cell, decimal)
            except ValueError:
                forms = {"env_id": "a name", "agent": "a name", "settings": "name=value words"}
                form = forms.get(str(column), "a number, in a spreadsheet's General format")
                sys.exit(f"{path}, line {line}: {column} is {cell!r}, and must be {form}")
        key = row["env_id"], row["agent"].but(**dict(row["settings"])), row["seed"]
        more = row["planned_frames"] or 0, row["script_digest"] or "", str(path)
        run = runs.setdefault((key, more), Run(*key, {x: {} for x in TAGS}, *more))
        for column in (x for x in TAGS if row.get(x) is not None and "frames" in row):
            if run.points[column].setdefault(row["frames"], row[column]) != row[column]:
                sys.exit(f"{path}, line {line}: an earlier line has another {column} for {run}")
    yield from runs.values()


def export(runs: list[Run], path: Path) -> None:
    """Add runs to a CSV. Those that are already in it stay."""
    if path.exists():
        runs = [*read_csv(path), *runs]
        if not set(re.split("[,;\t]", path.read_text("utf-8-sig").split("\n")[0])) <= set(COLUMNS):
            sys.exit(
                f"{path} has titles or columns that an export would lose: choose another folder"
            )
    rows = [
        [run.game, run.variant.agent, run.seed, frames, *(run.points[x].get(frames) for x in TAGS)]
        + [run.planned or None, describe(run.variant.settings) or None]
        + [f"sha256:{run.text}" if run.text else None]  # or a spreadsheet may take it for a number
        for run in merge(runs)
        for frames in sorted(run.returns) or [cast(int, None)]
    ]
    table = pd.DataFrame(rows, columns=COLUMNS)
    table = table[[x for x in COLUMNS if x in REQUIRED or table[x].notna().any()]]
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(
        path.with_suffix(".partial"), index=False, float_format="%.12g", lineterminator="\n"
    )
    path.with_suffix(".partial").replace(path)
    print("Wrote", path)


def to_tensorboard(runs: list[Run], top: Path) -> None:
    """Under the scripts' own tags, so that the curves share their charts. Repeating it is safe."""
    for run in runs:
        curves = {tag: run.points[column] for column, tag in TAGS.items()}
        with suppress(KeyError, AttributeError):  # not every game has reference scores
            percent = {x: normalized(run.game, y) for x, y in run.returns.items()}
            curves["eval/normalized_score"] = percent
        folder = top / folder_name(run.game, run.variant, run.seed, dict(run.variant.settings))
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            with SummaryWriter(scratch) as writer:
                for tag, points in curves.items():
                    for frames in sorted(points):
                        writer.add_scalar(tag, points[frames], frames)
            next(Path(scratch).iterdir()).replace(folder / "events.out.tfevents.reference")
