"""Keep runs' mean training return in each million frames, which is the form of Dopamine's curves.

python -m experiments.training_returns RUN_DIR...
"""

import sys
from pathlib import Path

import pandas as pd
import tyro

from experiments import load
from experiments.cli import command
from experiments.scripts import ROOT

FILE = ROOT / "experiments/results/training/returns.csv"  # apart, as a line is no evaluation
KEY = ["env_id", "agent", "settings", "published_by", "seed", "frames"]
SPAN = 1_000_000  # frames


def per_span(table: pd.DataFrame) -> pd.DataFrame:
    """A game counts in the span where it ends. `frames` is the end of a span that is complete."""
    table = table.assign(frames=(table.frames + SPAN - 1) // SPAN * SPAN)
    spans = table[table.frames <= table.length].groupby([*KEY, "code"]).value.mean().round(3)
    return spans.reset_index(name="train_return").drop(columns="code")


def read(file: Path = FILE) -> pd.DataFrame:
    return pd.read_csv(file, keep_default_na=False)


def add(runs: list[Path], /, file: Path = FILE) -> None:
    """Add these runs to the file, unless it has other results for one of them."""
    lines = pd.concat([read(file), per_span(load(runs, "charts/episodic_return"))])
    lines = lines.drop_duplicates().sort_values(KEY)
    for x in lines[lines.duplicated(KEY)].itertuples():
        sys.exit(f"Nothing was added: two results for {x.env_id}, {x.agent}, seed {x.seed}")
    lines.to_csv(file, index=False, lineterminator="\n")


if __name__ == "__main__":
    command(lambda: tyro.cli(add))
