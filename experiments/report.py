"""Compare every variant on every game, then draw the paper's figures and judge its claims.

python experiments/report.py runs
python experiments/report.py runs --baseline gamma=0.9 --export results
python experiments/report.py runs --reference experiments/results --tensorboard runs/reference
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from experiments import claims, command, compare, exchange, figures, grid, runs, variants
from experiments.runs import Run, group


def escape(text: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"[\\`*\[\]<>|&$~]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def markdown(rows: list[list[str]]) -> str:
    header, *body = [f"| {' | '.join(map(escape, row))} |" for row in rows]
    return "\n".join([header, "| --- " * len(rows[0]) + "|", *body])


def bullets(notes: list[str]) -> str:
    return "\n".join(f"- {escape(note)}" for note in notes)


def picture(figure: Any, path: Path) -> str:
    figure.savefig(path, dpi=130)
    return f"![{path.stem}]({path.name})"


def read(paths: tuple[Path, ...], source: str, notes: list[str]) -> list[Run]:
    """A folder gives the runs under it, at any depth, and the CSVs directly in it."""
    folders, files = [], []
    for path in map(Path.expanduser, paths):
        inside = [] if path.is_file() else [*runs.find(path, notes)]
        if not (sheets := [path] if path.is_file() else sorted(path.glob("*.csv"))) + inside:
            sys.exit(f"{path} is no CSV, and no folder with runs or CSVs")
        folders += inside + [x.parent for x in sheets if x.name == "args.json"]
        files += [x for x in sheets if x.name != "args.json"]
    found = [*runs.read_folders(folders, notes), *(x for f in files for x in exchange.read_csv(f))]
    return [replace(run, variant=replace(run.variant, source=source)) for run in found]


def comparisons(found: list[Run], baseline: str | None, out: Path) -> Iterator[str]:
    played = {run.game for run in found if not run.variant.source}  # not the reference's alone
    games = group((x for x in found if x.game in played or not played), lambda run: run.game)
    names = {game: compare.names(game, sorted({x.variant for x in games[game]})) for game in games}
    if baseline and not any(compare.matches(game, names[game][0], baseline) for game in games):
        known = dict.fromkeys(name for named, _ in names.values() for name in named.values())
        sys.exit(f"--baseline {baseline!r} is no variant; choose from {'; '.join(known)}")
    for game, (named, common) in names.items():
        scored = {x.variant for x in games[game] if x.returns} or set(named)
        first = compare.choose_baseline(game, {x: named[x] for x in named if x in scored}, baseline)
        named = {first: named[first]} | named
        notes = [f"All runs: {common}"] * bool(common) + compare.remarks(games[game])
        yield f"## {escape(variants.title(game))}"
        if figure := figures.of_a_game(games[game], named, notes):
            yield picture(figure, out / f"game-{re.sub(r'[^a-z0-9]+', '-', game.lower())}.png")
        yield from (markdown(compare.table(games[game], named, first)), bullets(notes))
    yield compare.RULE


def the_paper(found: list[Run], names: list[str], out: Path) -> Iterator[str]:
    not_run = []
    for name in names:
        experiment = grid.EXPERIMENTS[name]
        own = [
            x for y in grid.cast(found, experiment.games, experiment.variants).values() for x in y
        ]
        for file, panels in figures.FIGURES[name].items() if own else ():
            figure, notes = figures.of_the_paper(found, panels)
            if figure:
                yield from (
                    f"## {file} ({name})",
                    picture(figure, out / f"{file}.png"),
                    bullets(notes),
                )
        cells = len(experiment.games) * len(experiment.variants)
        if lacking := cells - len({(x.game, x.part) for x in own if x.returns}):
            command = f"`python experiments/launch.py {name}`"
            not_run.append(f"- {command}: {lacking} of its {cells} curves have no run")
    if len(rows := claims.table(found)) > 1:
        yield from ("## The paper's claims", markdown(rows), claims.RULE)
    yield from ("## Not run", "\n".join(not_run)) if not_run else ()


def report(
    paths: tuple[Path, ...] = (Path("runs"),),
    /,
    reference: tuple[Path, ...] = (),
    baseline: str | None = None,
    experiments: tuple[str, ...] = (),
    out: Path = Path("report"),
    export: Path | None = None,
    tensorboard: Path | None = None,
) -> None:
    """
    Args:
        paths: CSVs, and folders that hold runs or CSVs
        reference: more of them, to stand beside yours as the reference
        baseline: a variant's name, or words that it has: oni, my_dqn.py, "plain gamma=0.9"
        experiments: of the paper's, draw and export only these; by default all that have a run
        out: the folder for the figures and report.md
        export: add your runs to CSVs in this folder: one for each experiment, and variants.csv
        tensorboard: write the reference as TensorBoard runs in this folder
    """
    names = [grid.experiment_name(name) for name in experiments] or list(grid.EXPERIMENTS)
    if tensorboard and not reference:
        sys.exit("--tensorboard writes the curves of --reference, so give that too")
    notes: list[str] = []
    theirs = read(reference, "reference", notes)
    taken = {Path(run.file).resolve() for run in theirs}  # it may lie within your own folder
    mine = [run for run in read(paths, "", notes) if Path(run.file).resolve() not in taken]
    found = runs.merge(mine + theirs)
    if not any(run.returns for run in found):
        sys.exit("\n".join([*notes, "There is no evaluation to report"]))
    runs.mark_holes(found)
    (out := out.expanduser()).mkdir(parents=True, exist_ok=True)
    page = ["# Report", bullets(notes), *comparisons(found, baseline, out)]
    page += the_paper(found, names, out)
    (out / "report.md").write_text("\n\n".join(filter(None, page)) + "\n", "utf-8", "replace")

    if export:
        rest = {str(run): run for run in found if not run.variant.source}
        mine = list(rest.values())
        for name, x in ((name, grid.EXPERIMENTS[name]) for name in names):
            if own := [*chain(*grid.setups(mine, x.games, x.variants).values())]:
                exchange.export(own, export.expanduser() / f"{name}.csv")
            for run in own:
                rest.pop(str(run), None)
        if rest and experiments:
            notes.append(f"{len(rest)} runs belong to none of --experiments, and were not exported")
        elif rest:
            exchange.export([*rest.values()], export.expanduser() / "variants.csv")
    if tensorboard:
        exchange.to_tensorboard([x for x in found if x.variant.source], tensorboard.expanduser())
    print(*notes, *compare.remarks(found), f"The report is {out / 'report.md'}", sep="\n")


if __name__ == "__main__":
    command(lambda: tyro.cli(report, description=__doc__))
