"""Score a trained agent, and film it.

    python experiments/play.py RUN_DIR --gif game.gif
    python experiments/play.py RUN_DIR --script my_dqn.py --eval-steps 10k

It plays model.pt, or the checkpoint of an unfinished run, with the run's own evaluation settings
and on the CPU. --seed, --device, --max-episode-steps and the script's --eval flags change those.
"""

import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from scipy import stats

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from experiments import command, grid, runs, variants
from experiments.variants import load


@dataclass
class Options:
    run_dir: tyro.conf.Positional[Path]
    """a run's folder, or its model.pt or checkpoint.pt"""
    script: Path | None = None
    """the script that trained it, if that is not one of ours"""
    gif: Path | None = None
    """save one game here"""


def play(options: Options, flags: list[str]) -> list[float]:
    path = options.run_dir.expanduser()
    files = [path] if path.is_file() else [path / "model.pt", path / "checkpoint.pt"]
    dqn = load(variants.SCRIPTS[0])  # it lets torch read the NumPy values that edits store
    saved = max(map(runs.open_stored, files), key=lambda content: content.get("step", -1))
    if "step" not in saved:
        sys.exit(f"{path} has no model.pt or checkpoint.pt that can be read")
    stored, record = saved["args"], runs.open_stored(files[0].parent / "args.json")
    name = record.get("script") or variants.defaults(stored["env_id"]).get("script")
    ours = {x.script.name: x.script for x in grid.EXPERIMENTS.values()}
    if not options.script and name not in ours:  # what is in the run's folder is never run
        sys.exit(f"This run was trained by {name!r}: give that file as --script")
    source = options.script.expanduser().resolve() if options.script else ours[str(name)]
    script = load(source)
    if not record.get("digest", (text := variants.text_digest(source))).endswith(text):
        print(f"{source.name} is not the text that trained this run")
    if unknown := sorted(set(stored) - set(vars(given := script.parse_flags(flags)))):
        sys.exit(f"{source.name} lacks this run's {', '.join(unknown)}: give its own as --script")
    typed = {x[2:].split("=")[0].replace("-", "_") for x in flags if x.startswith("--")}
    if fixed := [x for x in typed if not re.fullmatch("seed|device|max_episode_steps|eval_.*", x)]:
        sys.exit(f"--{fixed[0].replace('_', '-')} cannot change how a trained agent plays")

    args = replace(script.Args(**stored), device="cpu")
    args = script.resolve(replace(args, **{x: getattr(given, x) for x in typed}))
    torch.set_num_threads(given.threads)
    dqn.seed_globals(args.seed)
    game = script.Game(args, args.seed)
    try:
        agent = script.Agent(
            args, game.frame_shape, getattr(game, "num_actions", None) or game.action_dim
        )
        weights = saved.get("weights") or saved["agent"]["online"]
        agent.online.load_state_dict({name: x for name, x in weights.items() if name})
    except (RuntimeError, AssertionError) as error:  # other networks, or no such device
        sys.exit(f"{source.name} cannot load this run on {args.device}: {error}")
    film: list[Any] = []
    if options.gif:
        options.gif.expanduser().parent.mkdir(parents=True, exist_ok=True)
    scores = script.evaluate(
        agent, args, np.random.default_rng(args.seed), film if options.gif else None
    )
    line = f"Step {saved['step']:,}: mean return {np.mean(scores):,.2f} over {len(scores):,} games"
    if len(set(scores)) > 1:
        line += ", 95% interval {:,.2f} to {:,.2f}".format(
            *stats.ttest_1samp(scores, 0).confidence_interval()
        )
    print(line)
    if options.gif:
        film[0].save(
            options.gif.expanduser(),
            "GIF",
            save_all=True,
            append_images=film[1:],
            duration=60,
            loop=0,
        )
    return scores


if __name__ == "__main__":
    command(lambda: play(*tyro.cli(Options, description=__doc__, return_unknown_args=True)))
