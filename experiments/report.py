"""The command that compares variants, and writes the report's page and figures.

python experiments/report.py runs
python experiments/report.py runs --baseline gamma=0.9 --tag losses/q_values
python experiments/report.py runs --reference experiments/results --tensorboard runs/reference
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import tyro
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from experiments import (
    aggregate,
    boards,
    choose,
    claims,
    compare,
    events,
    figures,
    games,
    grid,
    load,
    paper,
    remarks,
    sheets,
    variants,
)
from experiments.cli import command
from experiments.events import RETURN
from experiments.export import to_csvs


def escape(text: object) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"[\\`*\[\]<>|&$~]|\b_|_\b", r"\\\g<0>", " ".join(str(text).split()))


def markdown(table: pd.DataFrame) -> str:
    header, *body = [f"| {' | '.join(map(escape, row))} |" for row in [table, *table.to_numpy()]]
    return "\n".join([header, "| --- " * table.shape[1] + "|", *body])


def bullets(notes: list[str]) -> str:
    return "\n".join(f"- {escape(note)}" for note in notes)


def picture(figure: Figure, out: Path, name: str) -> str:
    name = re.sub(r"\W+", "-", name.lower())
    figures.save(figure, out / f"{name}.png")
    return f"![{name}]({name}.png)\n\n[PDF]({name}.pdf)"


def settings_of(game: pd.DataFrame) -> list[str]:
    """What the short names leave out."""
    found = []
    for source, rows in game.drop_duplicates("variant").groupby("source"):
        words = {x: variants.parse(y).items() for x, y in rows[["variant", "settings"]].to_numpy()}
        common = set.intersection(*map(set, words.values()))
        if common:
            found.append(f"All {str(source) or 'your'} runs: {variants.describe(dict(common))}")
        for variant, own in words.items():
            if any(value not in variant for _, value in own - common):
                found.append(f"{variant} has {variants.describe(dict(own - common))}")
    return found


def of_a_game(
    game: pd.DataFrame, tags: list[str], typed: str | None, styles: figures.Styles, out: Path
) -> Iterator[str]:
    env_id = game.env_id.iloc[0]
    yield f"## {escape(games.title(env_id))}"
    for tag in tags:
        rows = game[game.tag == tag]
        if rows.empty:
            continue
        if tags != [RETURN]:
            yield f"### {escape(tag)}"
        if not tag.startswith("eval/"):
            rows = compare.binned(rows)
            yield "Each point is the mean of what was logged since the one before."
        rows = compare.as_far_as_yours(rows)
        if rows.value.notna().any():
            name = f"game-{env_id}" if tag == RETURN else f"game-{env_id}-{tag}"
            yield picture(figures.of_a_game(rows, styles), out, name)
        baseline = choose.baseline(rows, typed)
        yield f"Differences are from the baseline, **{escape(baseline)}**."
        yield markdown(compare.summary(rows, baseline))
        if lacking := set(game.variant) - set(rows.variant):
            yield escape(f"It has no point in {'; '.join(sorted(lacking))}.")
    yield bullets(settings_of(game) + remarks.on(game[game.tag == RETURN]))


def over_games(table: pd.DataFrame, styles: figures.Styles, out: Path) -> Iterator[str]:
    for script, suite in games.SUITES.items():
        own = table[
            table.env_id.isin([x for x in set(table.env_id) if games.script_of(x) == script])
        ]
        if own.env_id.nunique() < 2:
            continue
        rows = aggregate.common(own)
        yield f"## Over the games of {suite}"
        if len(rows):
            yield picture(figures.draw(figures.aggregate_panels(rows), styles), out, f"all-{suite}")
            yield markdown(aggregate.summary(rows))
            yield aggregate.RULE
        lacking = {
            "with no reference scores, or that a variant lacks": set(own.env_id) - set(rows.env_id),
            "that lack a second game": set(own.variant) - set(rows.variant),
        }
        yield bullets(
            [f"Left out, {why}: {'; '.join(sorted(x))}" for why, x in lacking.items() if x]
        )


def of_the_paper(table: pd.DataFrame, asked: list[str], out: Path) -> Iterator[str]:
    """The experiments that were asked for, or else those that a run of yours belongs to."""
    yours, begun, not_run = table[(table.source == "") & table.value.notna()], [], []
    for name in asked or grid.EXPERIMENTS:
        experiment = grid.EXPERIMENTS[name]
        rows = grid.cast(yours, experiment.games, experiment.parts)
        if len(rows) or asked:
            begun.append(name)
        cells = len(experiment.games) * len(experiment.parts)
        if lacking := cells - len(rows.drop_duplicates(["env_id", "part"])):
            launch = f"`python experiments/launch.py {name}`"
            not_run.append(f"- {launch}: {lacking} of its {cells} curves have no run")
    if not begun:
        return
    for file, layout in paper.FIGURES.items():
        figure, notes = paper.draw(table, layout) if layout.experiment in begun else (None, [])
        if figure:
            yield from (
                f"## {file} ({layout.experiment})",
                picture(figure, out, file),
                bullets(notes),
            )
    if len(verdicts := claims.summary(table)):
        yield from ("## The paper's claims", markdown(verdicts), claims.RULE)
    if not_run:
        yield from ("## Not run", "\n".join(not_run))


def report(
    paths: tuple[Path, ...] = (Path("runs"),),
    /,
    reference: tuple[Path, ...] = (),
    baseline: str | None = None,
    experiments: tuple[str, ...] = (),
    out: Path = Path("report"),
    export: Path | None = None,
    tensorboard: Path | None = None,
    only: tyro.conf.UseAppendAction[tuple[tuple[str, ...], ...]] = (),
    tag: tyro.conf.UseAppendAction[tuple[tuple[str, ...], ...]] = (),
    same_code: bool = False,
) -> None:
    """
    Args:
        paths: CSVs, and folders that hold runs or CSVs
        reference: more of them, whose plain agent and ONI of the paper stand beside yours
        baseline: a variant's name, or words that it has: oni, my_dqn.py, "plain gamma=0.9"
        experiments: of the paper's, draw and export only these; by default all that you have begun
        out: the folder for the figures and report.md
        export: add your runs to CSVs in this folder: one for each experiment, and variants.csv
        tensorboard: write the reference of your games as TensorBoard runs in this folder
        only: the variants to show, each given as the baseline is: yours "T=0 reference"
        tag: what to draw and compare; by default eval/episodic_return
        same_code: your edits between runs did not change training, so they make no variant
    """
    names = [grid.experiment_name(name) for name in experiments]
    tags = list(dict.fromkeys(name.strip() for given in tag for name in given)) or [RETURN]
    if tensorboard and not reference:
        sys.exit("--tensorboard writes the curves of --reference, so give that too")
    notes: list[str] = []

    def note(text: str) -> None:
        print(text)
        notes.append(text)

    stored = [*sheets.TAGS.values()] if export or tensorboard else [*paper.TAGS]
    options = {"same_code": same_code, "at_evaluations": stored, "note": note}
    table = load(paths, [RETURN, *tags], reference=reference, **options)  # type: ignore[arg-type]
    for name in set(tags) - set(table.tag[table.value.notna()]):
        folder = next(filter(Path.is_dir, map(Path, table.file.unique())), None)
        known = events.tags_in(folder) if folder else sheets.TAGS.values()
        sys.exit(f"No run has a point of {name}; there is {', '.join(known) or 'no tag yet'}")

    omitted = []
    if played := set(table.env_id[table.source == ""]):
        others = sorted(set(table.env_id) - played)
        table = table[table.env_id.isin(played)]
        if others:
            omitted.append(f"Games of the reference that fit none of yours: {', '.join(others)}")
        if reference and not table.source.any():
            print("The reference has none of your games; it has", ", ".join(others))
    shown = choose.shown(table, [words for given in only for words in given], baseline)
    if hidden := table.variant.nunique() - shown.variant.nunique():
        omitted.append(f"Variants that are not shown: {hidden}. --only chooses among them")

    (out := out.expanduser()).mkdir(parents=True, exist_ok=True)
    styles = figures.styles_of(shown)
    page: list[str] = []
    for _, game in shown.groupby("env_id"):
        page += of_a_game(game, tags, baseline, styles, out)
    page += [
        bullets(omitted),
        compare.RULE,
        *over_games(shown, styles, out),
        *of_the_paper(shown, names, out),
    ]
    text = "\n\n".join(filter(None, ["# Report", bullets(notes), *page]))
    (out / "report.md").write_text(text + "\n", "utf-8", "replace")

    if export:
        to_csvs(table, names, export.expanduser(), same_code, print)
    if tensorboard:
        boards.write(table[table.source != ""], tensorboard.expanduser())
    said = remarks.on(shown[shown.tag == RETURN])
    print(*said, f"The report is {out / 'report.md'}, with each figure as PNG and PDF", sep="\n")


if __name__ == "__main__":
    command(lambda: tyro.cli(report, description=__doc__))
