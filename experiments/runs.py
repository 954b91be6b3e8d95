"""Runs and their evaluations: read from folders, and merged where several files hold one."""

import json
import math
import os
import re
import struct
import sys
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any, TypeVar

import torch
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import masked_crc32c
from tqdm import tqdm

from experiments.variants import Variant, describe, frames_per_step, identify, title

DIAGNOSTICS = ["activation_mean_l1", "activation_var_l1", "singular_value_max", "stable_rank"]
TAGS = {"eval_return": "eval/episodic_return"} | {x: f"diagnostics/{x}" for x in DIAGNOSTICS}
Item = TypeVar("Item")


@dataclass
class Run:
    game: str
    variant: Variant
    seed: int
    points: dict[str, dict[int, float]]  # for each column of TAGS, by frames
    planned: int = 0  # frames, if it has not finished
    text: str = ""  # the digest of its script
    file: str = ""
    hole: str = ""  # the evaluations that it lacks
    part: Variant = Variant()  # that it plays in an experiment

    @property
    def returns(self) -> dict[int, float]:
        return self.points["eval_return"]

    @property
    def end(self) -> int:
        return max(self.returns, default=-1)

    def __str__(self) -> str:
        words = [self.variant.agent, describe(self.variant.settings), self.variant.source]
        return " ".join(filter(None, [title(self.game), *words, f"seed {self.seed}"]))


def group(items: Iterable[Item], key: Callable[[Item], Any]) -> dict[Any, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def evaluations(folder: Path) -> dict[str, dict[int, float]]:
    """TensorBoard's reader takes seconds for a run. This one decodes only around an evaluation."""
    data, ends, wanted, values = b"", [0], TAGS["eval_return"].encode(), {}
    length = struct.Struct("<Q").unpack_from  # a record: 8 bytes of length, 4, an event, a checksum
    for path in sorted(folder.glob("*tfevents*")):
        data = data[: (at := ends[-1])] + path.read_bytes()  # without a torn last record
        size = len(data)
        while at + 8 <= size and (at := at + 16 + length(data, at)[0]) <= size:
            ends.append(at)
    for i in (bisect(ends, match.start()) for match in re.finditer(wanted, data)):
        for start, end in pairwise(ends[max(i - 32, 0) : i + 32]):  # a step's points lie together
            record = data[start + 12 : end]
            named = wanted in record or b"diagnostics/" in record
            event = Event.FromString(record[:-4]) if named and is_whole(record) else Event()
            for value in event.summary.value:
                values[value.tag, event.step] = float(f"{value.simple_value:.6g}")  # as in a CSV
    frames = sorted(x for (tag, x), y in values.items() if tag == TAGS["eval_return"])
    frames = [x for x in frames if math.isfinite(values[TAGS["eval_return"], x])]
    return {
        column: {x: values[tag, x] for x in frames if math.isfinite(values.get((tag, x), math.nan))}
        for column, tag in TAGS.items()
    }


def is_whole(record: bytes) -> bool:
    return masked_crc32c(record[:-4]) == int.from_bytes(record[-4:], "little")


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


def find(top: Path, notes: list[str]) -> Iterator[Path]:
    """The folders of runs at any depth, through links too."""

    def unreadable(error: OSError) -> None:
        notes.append(f"Left out {error.filename}: {error.strerror}")

    seen = set()
    for folder, inner, files in os.walk(top, onerror=unreadable, followlinks=True):
        seen.add(Path(folder).resolve())
        inner[:] = sorted(x for x in inner if Path(folder, x).resolve() not in seen)
        notes += [
            f"{Path(folder, x)} is a broken link" for x in files if not Path(folder, x).exists()
        ]
        if "args.json" in files:
            yield Path(folder)


def read_folders(folders: Iterable[Path], notes: list[str]) -> Iterator[Run]:
    stored = {folder: open_stored(folder / "args.json") for folder in folders}
    known = defaultdict(set)  # a flag whose default a script has changed is named in all its runs
    for content in stored.values():
        for name, value in content.get("defaults", {}).items():
            known[content["script"], name].add(str(value))
    for folder, content in tqdm(stored.items(), unit="run", disable=None, leave=False):
        if not content:
            notes.append(f"Left out {folder}: its args.json is damaged or not ours")
            continue
        args, script = content["args"], content.get("script")
        own = {n: x for n, x in content.get("defaults", {}).items() if len(known[script, n]) == 1}
        run = Run(args["env_id"], identify(args, script, own), args["seed"], evaluations(folder))
        run.text, run.file, repeat = content.get("digest", ""), str(folder), frames_per_step(args)
        planned = args["total_timesteps"] * repeat
        if (
            run.end < planned
            and open_stored(folder / "model.pt").get("step", -9) * repeat != run.end
        ):
            run.planned = planned
        yield run


def agree(a: Run, b: Run) -> bool:
    shared = a.returns.keys() & b.returns.keys()
    return all(math.isclose(a.returns[x], b.returns[x], rel_tol=1e-4) for x in shared)


def merge(records: list[Run]) -> list[Run]:
    """Records of one run become one, if they agree. Texts of a script that disagree are parted."""
    runs = []
    records = [replace(x, variant=x.variant.without("script_digest")) for x in records]
    for cell in group(records, lambda run: (run.game, run.variant)).values():
        if any(not agree(a, b) for a, b in pairs(cell)):
            cell = [
                replace(x, variant=x.variant.but(script_digest=x.text)) if x.text else x
                for x in cell
            ]
        for a, b in pairs(cell):
            if not agree(a, b):
                sys.exit(f"{a.file} and {b.file} hold different results for {a}: leave one out")
        for copies in group(cell, lambda run: (run.variant, run.seed)).values():
            copies.sort(
                key=lambda run: (run.end, not run.planned)
            )  # the furthest has the last word
            points = {c: {x: y for run in copies for x, y in run.points[c].items()} for c in TAGS}
            runs.append(replace(copies[-1], points=points))
    return sorted(runs, key=lambda run: (run.game, run.variant, run.seed))


def pairs(cell: list[Run]) -> Iterator[tuple[Run, Run]]:
    for copies in group(cell, lambda run: (run.variant, run.seed)).values():
        yield from combinations(copies, 2)


def mark_holes(runs: list[Run]) -> None:
    """A hole is a regular evaluation that a run lacks before its end, and its like have."""

    def schedule(run: Run) -> Any:
        periods = map(dict(run.variant.settings).get, ("eval_frequency", "action_repeat"))
        return run.game, run.variant.source, *periods

    for like in group(runs, schedule).values():
        gaps = Counter(b - a for run in like for a, b in pairwise(sorted({0, *run.returns})))
        period = max(gaps, key=lambda gap: gaps[gap], default=1)
        regular = {x for run in like for x in run.returns if x % period == 0}
        for run in like:
            if lacks := [x for x in regular - run.returns.keys() if x < run.end]:
                run.hole = f"{len(lacks)} evaluations from {min(lacks):,} to {max(lacks):,} frames"
