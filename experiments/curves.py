"""Evaluation curves as one table: read from run folders and CSVs, written to CSVs and TensorBoard.

A row is one evaluation. A run is the rows that share RUN. `planned_frames` is set only in a run
that has not finished, and `source` is "reference" or empty.
"""

import io
import json
import math
import re
import shlex
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from experiments import grid

TAGS = {
    "eval_return": "eval/episodic_return",
    "activation_mean_l1": "diagnostics/activation_mean_l1",
    "activation_var_l1": "diagnostics/activation_var_l1",
}
REQUIRED = ["env_id", "agent", "seed", "frames", "eval_return"]
COLUMNS = [*REQUIRED, *list(TAGS)[1:], "planned_frames", "settings"]
SETUP = ["source", "settings"]  # runs are averaged and compared only within one of these
RUN = [*SETUP, "env_id", "agent", "seed"]
CELLS = {(g, a.name) for e in grid.EXPERIMENTS.values() for g in e.games for a in e.agents}


def read_run(folder: Path, notes: list[str]) -> list[dict[str, Any]]:
    try:
        args = json.loads((folder / "args.json").read_bytes())["args"]
        game = args["env_id"]
    except (ValueError, LookupError, TypeError) as error:
        notes.append(f"Left out {folder}: its args.json is damaged or not ours ({error!r})")
        return []
    agent, settings = grid.identify(args) if game in grid.SCRIPTS else (grid.PLAIN, {})
    if (game, agent.name) not in CELLS:
        notes.append(f"Left out {folder}: no experiment has its agent and game")
        return []
    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    points = {  # at the precision of an exported CSV, so that both give the same report
        column: {event.step: float(f"{event.value:.6g}") for event in events.Scalars(tag)}
        for column, tag in TAGS.items()
        if tag in events.Tags()["scalars"]
    }
    if "eval_return" not in points:
        notes.append(f"Left out {folder}: it has no evaluation yet")
        return []
    run = {"env_id": game, "agent": agent.name, "seed": args["seed"]}
    run |= {"settings": grid.describe(settings), "file": str(folder)}
    if max(points["eval_return"]) < (planned := grid.frames(game, args["total_timesteps"], args)):
        run["planned_frames"] = planned
    return [
        run | {"frames": frames} | {column: x.get(frames) for column, x in points.items()}
        for frames in points["eval_return"]
    ]


def parse_cell(column: str, text: str, decimal: str) -> Any:
    """Raises ValueError for what cannot be read in just one way."""
    if column == "settings":
        words = [word.split("=", 1) for word in shlex.split(text)]
        if not all(len(word) == 2 and word[0].isidentifier() for word in words):
            raise ValueError
        return grid.describe({name: value for name, value in words})
    if not text:
        if column in REQUIRED:
            raise ValueError
        return None
    if column in ("env_id", "agent"):
        return {name.lower(): name for cell in CELLS for name in cell}.get(text.lower(), text)
    if ("," if decimal == "." else ".") in text and column in TAGS:  # 2.194 could be 2194
        raise ValueError
    if column in TAGS:
        if not math.isfinite(value := float(text.replace(decimal, ".").replace("−", "-"))):
            raise ValueError
        return value
    text = re.sub(rf"\{decimal}00?$", "", text)
    if decimal == "," and "," in text:  # 125,000 could be 125
        raise ValueError
    return int(re.sub(r"(?<=\d)[,\s'’](?=\d{3}(?!\d))", "", text))  # 1.13E+06 has lost digits


def read_csv(path: Path) -> list[dict[str, Any]]:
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
    rows = []
    for line, cells in enumerate(table.itertuples(index=False), top + 2):
        if not any(cells):
            continue
        row = {"file": str(path), "source": ""}
        for column, cell in zip(COLUMNS, cells, strict=True):
            try:
                row[column] = parse_cell(column, cell, decimal)
            except ValueError:
                forms = {"env_id": "a name", "agent": "a name", "settings": "name=value words"}
                form = forms.get(column, "a number, in a spreadsheet's General format")
                sys.exit(f"{path}, line {line}: {column} is {cell!r}, and must be {form}")
        rows.append(row)
    return rows


def tabulate(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """Records of the same run become one, if they agree: two experiments may both hold it."""
    table = pd.DataFrame(rows, columns=[*COLUMNS, "source", "file"])
    table = table.astype(dict.fromkeys([*TAGS, "planned_frames"], float))
    point = [*RUN, "frames"]
    for key, copies in table[table.duplicated(point, keep=False)].groupby(RUN):
        returns = copies.groupby("frames")["eval_return"]
        if not np.allclose(returns.min(), returns.max(), rtol=1e-4, atol=0):
            run, files = name_run(*key[2:]), " and ".join(copies["file"].unique())
            sys.exit(f"{files} hold different results for {run}: leave one out")
    # The record that got furthest says which points the run has, and whether it has finished.
    last = table.sort_values(["frames", "planned_frames"]).drop_duplicates(RUN, keep="last")
    points = table[[*point, "file"]].merge(last[[*RUN, "file", "planned_frames"]])
    values = table.groupby(point)[list(TAGS)].first().reset_index()
    return values.merge(points.drop(columns="file").drop_duplicates())


def outside_the_sweep(rows: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """A run of the sweep is also Seaquest's run among any others at that --learning-rate."""
    known = {row["settings"] for row in rows}
    for row in rows:
        agent, _, rate = row["agent"].partition("_lr")
        if rate:
            words = sorted([*shlex.split(row["settings"]), f"learning_rate={rate}"])
            if (settings := parse_cell("settings", shlex.join(words), ".")) in known:
                yield row | {"agent": agent, "settings": settings}


def read(paths: Iterable[Path], source: str, notes: list[str]) -> list[dict[str, Any]]:
    """A folder gives the runs under it, at any depth, and the CSVs directly in it."""
    files: list[Path] = []
    for path in paths:
        found = [*sorted(path.rglob("args.json")), *sorted(path.glob("*.csv"))]
        if not found and not path.is_file():
            sys.exit(f"{path} is no CSV, and no folder with runs or CSVs")
        files += found or [path]
    rows = []
    for file in tqdm(files, unit="file", disable=None, leave=False):
        found_rows = read_run(file.parent, notes) if file.name == "args.json" else read_csv(file)
        for game, agent in sorted({(row["env_id"], row["agent"]) for row in found_rows} - CELLS):
            notes.append(f"Left out {agent} on {game} in {file}: no experiment has them")
        rows += [r | {"source": source} for r in found_rows if (r["env_id"], r["agent"]) in CELLS]
    return [*rows, *outside_the_sweep(rows)]


def select(table: pd.DataFrame, games: list[str], agents: list[grid.Agent]) -> pd.DataFrame:
    return table[table["env_id"].isin(games) & table["agent"].isin([a.name for a in agents])]


def comparable(rows: pd.DataFrame) -> pd.DataFrame:
    """What may be averaged over runs, so that one stopped run does not cut all the others short:
    finished runs, if there are any, that are as long as their agent's longest on their game."""
    finished = rows[rows["planned_frames"].isna()]
    rows = rows if finished.empty else finished
    longest = rows.groupby(["env_id", "agent"])["frames"].transform("max")
    return rows[rows.groupby(RUN)["frames"].transform("max") == longest]


def at_shared_frames(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows.groupby("frames")["seed"].transform("size") == rows.groupby(RUN).ngroups]


def name_run(game: Any, agent: Any, seed: Any) -> str:
    return f"{grid.title(game)} {agent} seed {seed}"


def name_setup(setup: Iterable[Any]) -> str:
    return " ".join(filter(None, setup))


def irregularities(table: pd.DataFrame, games: list[str], agents: list[grid.Agent]) -> list[str]:
    """Whatever keeps these runs from being a full grid of equal runs of the paper's length."""
    notes = []
    for setup, rows in select(table, games, agents).groupby(SETUP):
        found = []
        ends = rows.groupby(RUN[2:]).last()
        finished = ends[ends["planned_frames"].isna()]["frames"]
        lengths = {game: x.max() for game, x in finished.groupby("env_id")}
        if short := [(g, n) for g, n in lengths.items() if n < grid.full_length(str(g))]:
            parts = {f"{n:,} of {grid.full_length(str(g)):,}" for g, n in short}
            found.append(f"Short: {' and '.join(sorted(parts))} frames")
        for (game, agent, seed), end, planned in ends[["frames", "planned_frames"]].itertuples():
            run = name_run(game, agent, seed)
            if not math.isnan(planned):
                found.append(f"Unfinished: {run}, at {end:,} of {planned:,.0f} frames")
            elif end < lengths[game]:
                found.append(f"Shorter: {run} ends at {end:,} frames, others at {lengths[game]:,}")
        missing, seeds = [], sorted(set(rows["seed"]))
        for game in games:
            if game not in set(rows["env_id"]):
                missing.append(grid.title(game))
                continue
            for name in (agent.name for agent in agents):
                if absent := [str(s) for s in seeds if (game, name, s) not in ends.index]:
                    missing.append(name_run(game, name, ", ".join(absent)))
        found += [f"Missing: {'; '.join(missing)}"] if missing else []
        several = len(select(table, games, agents).groupby(SETUP)) > 1
        notes += [f"{x} ({name_setup(setup) or 'yours'})" if several else x for x in found]
    return notes


def export(table: pd.DataFrame, name: str, folder: Path) -> Path:
    """Add an experiment's runs to its CSV. The runs that are already in that file stay."""
    experiment, path = grid.EXPERIMENTS[name], folder / f"{name}.csv"
    columns = [c for c in COLUMNS if name == "activations" or not c.startswith("activation")]
    new = select(table, experiment.games, experiment.agents)[columns]
    rows: list[Any] = new.assign(file="the new runs", source="").to_dict("records")
    if path.exists():
        rows = read_csv(path) + rows
        if not set(re.split("[,;\t]", path.read_text("utf-8-sig").split("\n")[0])) <= set(COLUMNS):
            sys.exit(
                f"{path} has titles or columns that an export would lose: choose another folder"
            )
    merged = tabulate(rows)[COLUMNS].replace("", None).dropna(axis=1, how="all")
    folder.mkdir(parents=True, exist_ok=True)
    merged.to_csv(
        path.with_suffix(".partial"), index=False, float_format="%.12g", lineterminator="\n"
    )
    return path.with_suffix(".partial").replace(path)


def normalized(game: str, score: Any) -> Any:
    return grid.SCRIPTS[game].normalized_score(game, score)


def to_tensorboard(table: pd.DataFrame, folder: Path) -> None:
    """Under the scripts' own tags, so that the curves share their charts. Repeating it is safe."""
    for (_, settings, game, agent, seed), rows in table.groupby(RUN):
        name = f"{str(game).removeprefix('MinAtar/')}__{agent}__seed{seed}"
        run = folder / "__".join(filter(None, [name, grid.digest(str(settings))]))
        columns = {tag: rows.set_index("frames")[column].dropna() for column, tag in TAGS.items()}
        if grid.SCRIPTS[str(game)] is not grid.dmc:
            columns["eval/normalized_score"] = normalized(str(game), columns[TAGS["eval_return"]])
        run.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=run) as scratch:
            with SummaryWriter(scratch) as writer:
                for tag, points in columns.items():
                    for frames, value in points.items():
                        writer.add_scalar(tag, value, frames)
            next(Path(scratch).iterdir()).replace(run / "events.out.tfevents.reference")
