"""Write rows of the table as TensorBoard runs: the report's --tensorboard."""

import re
import tempfile
from pathlib import Path

import pandas as pd
from torch.utils.tensorboard import SummaryWriter

from experiments import variants
from experiments.table import RUN, with_normalized_scores


def write(table: pd.DataFrame, top: Path) -> None:
    """Under the scripts' own tags, so that the curves share their charts. Repeating it is safe."""
    table = with_normalized_scores(table[table.value.notna()])
    several = table.groupby(["env_id", "source", "agent", "settings"]).code.transform("nunique") > 1
    for _, run in table.assign(code=table.code.where(several, "")).groupby(RUN):
        x = run.iloc[0]
        name = variants.folder_name(
            x.env_id, x.agent, x.settings, x.seed, variants.parse(x.settings)
        )
        words = [x.published_by, name, x.code]
        folder = top / "__".join(re.sub(r"[^\w.,=-]+", "_", word) for word in words if word)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            with SummaryWriter(scratch) as writer:
                for tag, frames, value in run[["tag", "frames", "value"]].to_numpy():
                    writer.add_scalar(tag, value, frames)
            next(Path(scratch).iterdir()).replace(folder / "events.out.tfevents.reference")
