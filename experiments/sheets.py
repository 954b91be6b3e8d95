"""Read and write the table as CSVs, in which a line is one evaluation."""

import io
import math
import re
import sys
from pathlib import Path
from typing import Any

import pandas as pd

from experiments import games, variants
from experiments.events import RETURN

DIAGNOSTICS = ["activation_mean_l1", "activation_var_l1", "singular_value_max", "stable_rank"]
LOSSES = ["td_loss", "critic_loss", "actor_loss", "q_values"]
TAGS = {"eval_return": RETURN}  # by column
TAGS |= {x: f"diagnostics/{x}" for x in DIAGNOSTICS} | {x: f"losses/{x}" for x in LOSSES}
REQUIRED = ["env_id", "agent", "seed", "frames", "eval_return"]
MARKS = ["same_code", "resume_differs"]
ABOUT = ["planned_frames", "settings", "defaults", "script_digest", *MARKS, "published_by"]
COLUMNS = [*REQUIRED, *DIAGNOSTICS, *LOSSES, *ABOUT]
RECORD = ["env_id", "agent", "seed", *ABOUT]  # the same on all the lines of a run


def parse_cell(column: str, text: str, decimal: str) -> Any:
    """Raises ValueError, with the form that it takes, for what cannot be read in just one way."""
    if column in ("env_id", "agent") and not text:
        raise ValueError("a name")
    if column == "env_id":
        return games.id_of(text)
    if column == "agent":
        known = re.fullmatch(r"(plain|oni[-\d]+_t\d+)(_lr[-\d.e]+)?", text.lower())
        return known[0].replace("_t", "_T") if known else text
    if column == "published_by":
        return text
    if column == "script_digest":
        return text.lower().removeprefix("sha256:")
    if column in MARKS:
        if text.lower() not in ("", "yes", "no"):
            raise ValueError("yes, or empty")
        return text.lower() == "yes"
    try:
        if column in ("settings", "defaults"):
            return parse_settings(text)
        if not text and column not in REQUIRED:
            return math.nan if column in TAGS else 0
        return parse_float(text, decimal) if column in TAGS else parse_int(text, decimal)
    except ValueError:
        number = "a number, in a spreadsheet's General format"
        raise ValueError(
            "name=value words" if column in ("settings", "defaults") else number
        ) from None


def parse_settings(text: str) -> str:
    words = variants.parse(text)
    if not all(map(str.isidentifier, words)):
        raise ValueError
    words.pop("script_digest", None)  # format 2 could repeat that column here
    return variants.describe(words)


def parse_float(text: str, decimal: str) -> float:
    value = float(text.replace(decimal, ".").replace("−", "-"))
    if ("," if decimal == "." else ".") in text or not math.isfinite(value):
        raise ValueError  # 2.194 could be 2194
    return value


def parse_int(text: str, decimal: str) -> int:
    text = re.sub(rf"\{decimal}00?$", "", text)
    if decimal == "," and "," in text:  # 125,000 could be 125
        raise ValueError
    return int(re.sub(r"(?<=\d)[,\s'’](?=\d{3}(?!\d))", "", text))  # 1.13E+06 has lost digits


def read_cells(path: Path) -> tuple[pd.DataFrame, str]:
    """Our columns as text, by line number, without titles and empty lines; and the decimal mark."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
        top = next((i for i, line in enumerate(lines) if "env_id" in line.lower()), None)
        if top is None:
            raise ValueError(f"no line names the columns {','.join(REQUIRED)}")
        separator = max(",;\t|", key=lines[top].count)
        options: dict[str, Any] = {"dtype": str, "na_filter": False, "skip_blank_lines": False}
        body = io.StringIO("\n".join(lines[top:]))
        cells = pd.read_csv(body, sep=separator, header=None, skipinitialspace=True, **options)
        names = [name.strip().lower() for name in cells.iloc[0]]
        for name in COLUMNS:
            if names.count(name) > 1 or name in REQUIRED and name not in names:
                raise ValueError(f"it has {names.count(name)} columns named {name}")
    except ValueError as error:
        sys.exit(f"Cannot read {path} as a UTF-8 CSV: {str(error).strip()}")
    cells = cells.set_axis(names, axis=1).set_axis(cells.index + top + 1)[1:]
    cells = cells.loc[:, cells.columns.isin(COLUMNS)].map(str.strip)
    # A point that is not followed by just three digits separates no thousands.
    has_point = any(cells[x].str.contains(r"\.(?!\d{3}\b)").any() for x in TAGS if x in cells)
    cells = cells[(cells != "").any(axis=1)].reindex(columns=COLUMNS, fill_value="")
    return cells, "." if has_point or separator == "," else ","


def read(path: Path) -> pd.DataFrame:
    cells, decimal = read_cells(path)
    unevaluated = (cells.planned_frames != "") & (cells.frames == "") & (cells.eval_return == "")
    cells.loc[unevaluated, ["frames", "eval_return"]] = "0"
    lines = pd.DataFrame(index=cells.index)
    for column in COLUMNS:
        parsed = {}
        for line, text in cells[column].drop_duplicates().items():
            try:
                parsed[text] = parse_cell(column, text, decimal)
            except ValueError as form:
                sys.exit(f"{path}, line {line}: {column} is {text!r}, and must be {form}")
        lines[column] = cells[column].map(parsed)
    lines["eval_return"] = lines.eval_return.mask(unevaluated)
    for agent in lines.agent.unique():  # format 1 wrote the sweep's rate here: plain_lr0.001
        if match := re.fullmatch(r"(plain|oni[-\d]+_T\d+)_lr([\d.]+(e-\d+)?)", agent):
            rate = variants.describe({"learning_rate": float(match[2])})
            swept = lines.agent == agent
            lines.loc[swept, "settings"] = (f"{rate} " + lines.settings[swept]).map(parse_settings)
            lines.loc[swept, "agent"] = match[1]
    lines["length"] = lines.groupby(RECORD).frames.transform("max")

    kept = [*RECORD, "length", "frames"]
    rows = lines.rename(columns=TAGS).melt(kept, var_name="tag", ignore_index=False)
    rows = rows[rows.value.notna() | (rows.tag == RETURN)].drop_duplicates()
    for line in rows.index[rows.duplicated([*kept, "tag"])]:
        sys.exit(f"{path}, line {line}: an earlier line has another result for that run and frame")
    return rows.rename(columns={"script_digest": "digest"}).assign(file=str(path))


def text_of(table: pd.DataFrame) -> str:
    """The evaluations, each with the other tags of TAGS at its frame."""
    table = table.assign(
        planned_frames=table.planned_frames.astype(str).replace("0", ""),
        script_digest=("sha256:" + table.digest).where(table.digest != "", ""),  # not a number
        same_code=(table.code != table.digest).map({True: "yes", False: ""}),
        resume_differs=table.resume_differs.map({True: "yes", False: ""}),
    )
    index = [*RECORD, "frames"]
    lines = table.pivot(index=index, columns="tag", values="value").reset_index()
    lines = lines.merge(table.loc[table.tag == RETURN, index])
    lines = lines.rename(columns={tag: column for column, tag in TAGS.items()})
    lines = lines.sort_values(["env_id", "agent", "settings", "seed", "script_digest", "frames"])
    unevaluated = lines.eval_return.isna()
    lines.loc[unevaluated & (lines.planned_frames == ""), "planned_frames"] = "0"
    lines["frames"] = lines.frames.astype(str).mask(unevaluated, "")
    used = [x for x in COLUMNS if x in lines and (lines[x].notna() & (lines[x] != "")).any()]
    columns = [x for x in COLUMNS if x in REQUIRED or x in used]
    return lines[columns].to_csv(index=False, float_format="%.12g", lineterminator="\n")
