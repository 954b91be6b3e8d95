"""Redraw docs/results/ and the tables of docs/results.md from the CSVs in experiments/results/.

python -m experiments.publish
"""

import re
from dataclasses import replace
from pathlib import Path

from experiments import claims, compare, figures, grid, report, runs
from experiments.runs import Run
from experiments.variants import ROOT, Variant

SHORT = 1_250_000  # frames at which the variants on Asterix are compared
ON_ASTERIX = {"figure-3": grid.EXPERIMENTS["minatar-ablation"].variants, "rivals": figures.AGAINST}


def cut(run: Run) -> Run:
    points = {c: {x: y for x, y in curve.items() if x <= SHORT} for c, curve in run.points.items()}
    return replace(run, points=points)


def against_plain_and_oni(found: list[Run], parts: list[Variant]) -> list[list[str]]:
    """The last tenth of ten evaluations is the last one."""
    own = [x for x in found if x.game == grid.ASTERIX and x.variant in parts]
    cells = runs.group(own, lambda run: run.variant)
    named = {x: x.label for x in parts if x in cells}
    tables = [compare.table(own, named, x)[1:] for x in (grid.PLAIN, grid.ONI[1])]
    against = ["Against plain", "Against T=1"]
    return [["Agent", "Seeds", "Mean", *against, "Final", *against]] + [
        [a[0], str(len(compare.comparable(cells[x])[0])), *a[2:4], b[3], *a[4:], b[5]]
        for x, a, b in zip(named, *tables, strict=True)
    ]


def publish(docs: Path = ROOT / "docs") -> None:
    found = runs.merge(report.read((ROOT / "experiments/results",), "", []))
    runs.mark_holes(found)
    page, short = (docs / "results.md").read_text("utf-8"), [cut(run) for run in found]
    panels = {file: x for files in figures.FIGURES.values() for file, x in files.items()}
    for file in re.findall(r"\]\(results/([\w-]+)\.png\)", page):
        zoom = file in (*ON_ASTERIX, "spectra")
        figure, _ = figures.of_the_paper(short if zoom else found, panels[file])
        report.picture(figure, docs / "results" / f"{file}.png")

    def table(match: re.Match[str]) -> str:
        """Under <!-- figure-3 -->, its variants; under <!-- claims 5a 6 -->, their claims."""
        name, *numbers = match[1].split()
        if name == "claims":
            header, *rows = claims.table(found)
            rows = [header[1:], *(row[1:] for row in rows if row[0] in numbers)]
        else:
            rows = against_plain_and_oni(short, ON_ASTERIX[name])
        return f"<!-- {match[1]} -->\n{report.markdown(rows)}\n"

    (docs / "results.md").write_text(re.sub(r"<!-- (.*) -->\n(\|.*\n)*", table, page), "utf-8")


if __name__ == "__main__":
    publish()
