"""Draw the paper's figures and judge its claims, from run folders or exported CSVs.

python experiments/report.py runs
python experiments/report.py runs --export results
python experiments/report.py runs --reference results --tensorboard runs/reference
"""

import math
import re
import sys
from pathlib import Path

import pandas as pd
import tyro

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from experiments import claims, curves, figures, grid


def escape(text: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"[\\`*\[\]<>|&$~]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def number(value: float) -> str:
    return "" if math.isnan(value) else f"{value:+,.2f}"


def claims_table(table: pd.DataFrame) -> list[str]:
    lines = ["| Figure | Claim | Verdict | Difference | 95% interval | Runs |", "| --- " * 6 + "|"]
    for claim, setup, result in claims.judge_all(table):
        interval = number(result.low) and f"{number(result.low)} to {number(result.high)}"
        runs = "; ".join(filter(None, [result.basis, setup]))
        short = " (short)" if result.short else ""
        cells = [claim.figure, claim.text, result.verdict + short, number(result.difference)]
        cells = list(map(escape, [*cells, interval, runs]))
        if result.verdict == "not run":
            launches = grid.launches(claim.games, claim.agents)
            cells[-1] = " and ".join(f"`python experiments/launch.py {x}`" for x in launches)
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def report(
    paths: tuple[Path, ...] = (Path("runs"),),
    /,
    reference: tuple[Path, ...] = (),
    experiments: tuple[str, ...] = (),
    out: Path = Path("report"),
    export: Path | None = None,
    tensorboard: Path | None = None,
) -> None:
    """
    Args:
        paths: CSVs, and folders that hold runs or CSVs
        reference: more of them, to draw beside yours as the reference
        experiments: draw and export only these; by default all that have a run
        out: the folder for the figures and report.md
        export: add your runs to one CSV for each experiment in this folder
        tensorboard: write the reference as TensorBoard runs in this folder
    """
    names = [grid.experiment_name(name) for name in experiments] or list(grid.EXPERIMENTS)
    if tensorboard and not reference:
        sys.exit("--tensorboard writes the curves of --reference, so give that too")
    notes: list[str] = []
    rows = curves.read(map(Path.expanduser, paths), "", notes)
    rows += curves.read(map(Path.expanduser, reference), "reference", notes)
    if not rows:
        sys.exit("\n".join([*notes, "There is no evaluation to report"]))
    table, out = curves.tabulate(rows), out.expanduser()
    out.mkdir(parents=True, exist_ok=True)

    page = ["# Report", "", *(f"- {escape(note)}" for note in notes)]
    for name in names:
        experiment = grid.EXPERIMENTS[name]
        runs = curves.select(table, experiment.games, experiment.agents)
        if export and (runs["source"] == "").any():
            print("Wrote", curves.export(runs[runs["source"] == ""], name, export.expanduser()))
        for file, panels in figures.FIGURES[name].items():
            if runs["env_id"].isin([game for panel in panels for game in panel.games]).any():
                figure, remarks = figures.draw(table, panels)
                figure.savefig(out / f"{file}.png", dpi=130)
                print("Wrote", out / f"{file}.png")
                page += ["", f"## {file} ({name})", "", f"![{file}]({file}.png)", ""]
                page += [f"- {escape(remark)}" for remark in remarks]
                notes += [x for x in remarks if not x.startswith("All runs")]
    page += ["", "## Claims", "", *claims_table(table), "", claims.RULE, ""]
    (out / "report.md").write_text(re.sub("\n{3,}", "\n\n", "\n".join(page)), "utf-8")
    if tensorboard:
        curves.to_tensorboard(table[table["source"] == "reference"], tensorboard.expanduser())
    print(*dict.fromkeys(notes), f"The figures and claims are in {out / 'report.md'}", sep="\n")


if __name__ == "__main__":
    try:
        tyro.cli(report, description=__doc__)
    except OSError as error:
        sys.exit(f"Cannot go on: {error}")
