"""Read runs' folders as rows of the table."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from tqdm import tqdm

from experiments import games, variants
from experiments.events import RETURN, Events

Note = Callable[[str], Any]


def open_stored(path: Path) -> dict[str, Any]:
    """args.json, or a .pt file whose tensors stay on the disk; nothing if it is missing or bad."""
    try:
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
        else:
            content = torch.load(path, "cpu", weights_only=True, mmap=True)
        return content if {"env_id", "seed", "total_timesteps"} <= content["args"].keys() else {}
    except Exception:
        return {}


def find(top: Path, note: Note) -> Iterator[Path]:
    """The folders of runs at any depth, through links too."""

    def unreadable(error: OSError) -> None:
        note(f"Left out {error.filename}: {error.strerror}")

    seen = set()
    for folder, inner, files in os.walk(top, onerror=unreadable, followlinks=True):
        seen.add(Path(folder).resolve())
        inner[:] = sorted(x for x in inner if Path(folder, x).resolve() not in seen)
        for name in files:
            if not Path(folder, name).exists():
                note(f"{Path(folder, name)} is a broken link")
        if "args.json" in files:
            yield Path(folder)


def read(
    folders: list[Path], tags: Sequence[str], at_evaluations: Sequence[str], note: Note
) -> Iterator[pd.DataFrame]:
    stored = {folder: open_stored(folder / "args.json") for folder in folders}
    values = defaultdict(set)  # a flag whose default a script has changed is named in all its runs
    for content in stored.values():
        for name, default in content.get("defaults", {}).items():
            values[content["script"], name].add(str(default))
    for folder, content in tqdm(stored.items(), unit="run", disable=None, leave=False):
        if not content:
            note(f"Left out {folder}: its args.json is damaged or not ours")
            continue
        script, defaults = content.get("script"), content.get("defaults", {})
        steady = {name: x for name, x in defaults.items() if len(values[script, name]) == 1}
        agent, settings = variants.identify(content["args"], script, steady)
        rows = points_of(folder, content["args"], tags, at_evaluations)
        paper = games.defaults(content["args"]["env_id"])
        added = variants.describe({x: steady[x] for x in steady if paper and x not in paper})
        about = {"agent": agent, "settings": settings, "digest": content.get("digest", "")}
        yield rows.assign(defaults=added, **about)


def points_of(
    folder: Path, args: dict[str, Any], tags: Sequence[str], at_evaluations: Sequence[str]
) -> pd.DataFrame:
    events, repeat = Events(folder), games.frames_per_step(args)
    curves = {tag: events.points(tag) for tag in {RETURN, *tags}}
    for tag in set(at_evaluations) - set(curves):
        curves[tag] = events.points(tag, curves[RETURN])
    planned = args["total_timesteps"] * repeat  # a run that was shortened has points beyond this
    points = []
    for tag, curve in curves.items():
        points += [(tag, x, y) for x, y in curve.items() if x <= planned and math.isfinite(y)]

    length = max((x for tag, x, _ in points if tag == RETURN), default=0)
    finished = length == planned
    if not finished:  # unless its model says so, or it is an extension that has not got anywhere
        trained = open_stored(folder / "model.pt").get("step", -1) * repeat
        finished = trained in (planned, length)
        length = trained if finished else length
    if not any(tag == RETURN for tag, _, _ in points):
        points.append((RETURN, 0, math.nan))
    return pd.DataFrame(points, columns=["tag", "frames", "value"]).assign(
        env_id=args["env_id"],
        seed=args["seed"],
        length=length,
        planned_frames=0 if finished else planned,
        resume_differs=bool(events.points("charts/resume_differs")),
        same_code=False,
        published_by="",
        file=str(folder),
    )
