"""Redraw docs/results/ and the tables of docs/results.md from the CSVs in experiments/results/.

python -m experiments.publish
"""

import re
from pathlib import Path

import pandas as pd

from experiments import claims, compare, grid, load, paper, report, sheets
from experiments.events import RETURN
from experiments.scripts import ROOT

SHORT = 1_250_000  # frames at which the variants on Asterix are compared


def against_plain_and_oni(table: pd.DataFrame, parts: list[grid.Part]) -> pd.DataFrame:
    """On Asterix. The last tenth of ten evaluations is the last one."""
    rows = grid.cast(table[(table.tag == RETURN) & (table.frames <= SHORT)], [grid.ASTERIX], parts)
    rows = rows.assign(variant=paper.labels(rows, parts))
    plain, oni = (
        compare.table(rows, x.label).set_index("Variant") for x in (grid.PLAIN, grid.ONI[1])
    )
    columns = {
        "Seeds": rows.groupby("variant").seed.nunique(),
        "Mean": plain["Over training"],
        "Against plain": plain["Difference"],
        "Against T=1": oni["Difference"],
        "Final": plain["Last tenth"],
        "Final, against plain": plain["Difference there"],
        "Final, against T=1": oni["Difference there"],
    }
    return pd.DataFrame(columns).loc[plain.index].reset_index(names="Agent")


def publish(docs: Path = ROOT / "docs") -> None:
    table = load(ROOT / "experiments/results", [*sheets.TAGS.values()])
    ours, verdicts = table[table.source == ""], claims.table(table)
    page = (docs / "results.md").read_text("utf-8")
    for file in re.findall(r"\]\(results/([\w-]+)\.png\)", page):
        figure, _ = paper.draw(ours, paper.FIGURES[file])
        assert figure, f"{file} would be blank"
        figure.savefig(docs / "results" / f"{file}.png", dpi=130)

    def fill(match: re.Match[str]) -> str:
        """Under <!-- figure-3 -->, its variants; under <!-- claims 5a 6 -->, their claims."""
        name, *numbers = match[1].split()
        if name == "claims":
            lines = verdicts[verdicts.Figure.isin(numbers)].drop(columns="Figure")
        else:
            lines = against_plain_and_oni(ours, paper.FIGURES[name].parts)
        return f"<!-- {match[1]} -->\n{report.markdown(lines)}\n"

    (docs / "results.md").write_text(re.sub(r"<!-- (.*) -->\n(\|.*\n)*", fill, page), "utf-8")


if __name__ == "__main__":
    publish()
