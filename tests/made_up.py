"""Runs whose curves are made up, so that the answers are known; and reading a report."""

import json
import tempfile
from dataclasses import asdict
from pathlib import Path

import pandas as pd
from torch.utils.tensorboard import SummaryWriter

import dqn_oni_minatar as dqn
from experiments import games, load, report, sheets

BREAKOUT = "MinAtar/Breakout-v0"


def run(game, part, seed, returns, length=None, **columns):
    """Lines of a CSV: evenly spaced evaluations, by default over the full length."""
    step = (length or games.full_length(game)) // len(returns)
    about = {"env_id": game, "agent": part.agent, "settings": part.settings, "seed": seed}
    return [
        about | {"frames": step * i, "eval_return": x} | columns for i, x in enumerate(returns, 1)
    ]


def seeds(game, part, finals, **more):
    """Each seed scores 0 until its last tenth, which is two evaluations."""
    found = [run(game, part, s, [0] * 18 + [x, x], **more) for s, x in enumerate(finals, 1)]
    return sum(found, [])


def saved(lines, path):
    Path(path).parent.mkdir(exist_ok=True)
    pd.DataFrame(lines).to_csv(path, index=False)
    return Path(path)


def table(lines, reference=()):
    with tempfile.TemporaryDirectory() as folder:
        theirs = [saved(reference, f"{folder}/b.csv")] if reference else []
        return load(saved(lines, f"{folder}/a.csv"), [*sheets.TAGS.values()], reference=theirs)


def store(name, returns, about=None, first=1, tags=None, **settings):
    """A run's folder, with an evaluation at each 100 frames."""
    args = asdict(dqn.Args(total_timesteps=100 * (first - 1 + len(returns)) or 100)) | settings
    with SummaryWriter(f"runs/{name}") as writer:
        for tag, points in (tags or {}).items():
            for frames, value in points.items():
                writer.add_scalar(tag, value, frames)
        for i, value in enumerate(returns, first):
            writer.add_scalar("eval/episodic_return", value, 100 * i)
    Path("runs", name, "args.json").write_text(json.dumps({"args": args} | (about or {})))


def same(a, b):
    pd.testing.assert_frame_equal(a.drop(columns="file"), b.drop(columns="file"))


def page(*paths, only=(), tag=(), **options):
    report.report(tuple(map(Path, paths or ["runs"])), only=(only,), tag=(tag,), **options)
    return Path("report/report.md").read_text("utf-8").replace("\\", "")


def rows(text, index=1):
    """Of the page's first table, by name."""
    lines = text.split("| --- |\n")[index].split("\n\n")[0].splitlines()
    return {cells[0]: cells[1:] for cells in (line[2:-2].split(" | ") for line in lines)}


def means(text):
    return {name: row[1] for name, row in rows(text).items()}
