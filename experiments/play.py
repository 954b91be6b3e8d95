"""The command that scores a trained agent, and films it.

    python experiments/play.py RUN_DIR --gif game.gif
    python experiments/play.py RUN_DIR --script my_dqn.py --eval-steps 10k

It plays model.pt, or the checkpoint of an unfinished run, with the run's own evaluation settings
and on the CPU. --seed, --device, --max-episode-steps and the script's --eval flags change those.
"""

import copy
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from scipy import stats

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from experiments import games, grid, scripts
from experiments.cli import command
from experiments.folders import open_stored

TRIAL_STEPS = 100  # of each game, to see whether two agents act alike


@dataclass
class Options:
    run_dir: tyro.conf.Positional[Path]
    """a run's folder, or its model.pt or checkpoint.pt"""
    script: Path | None = None
    """the script that trained it, if that is not one of ours"""
    gif: Path | None = None
    """save one game here"""


def open_run(options: Options) -> tuple[Any, dict[str, Any]]:
    """Its script, and its furthest file as that script reads it."""
    path = options.run_dir.expanduser()
    files = [path] if path.is_file() else [path / "model.pt", path / "checkpoint.pt"]
    if not (files := [file for file in files if file.suffix == ".pt" and file.exists()]):
        sys.exit(f"{path} has no model.pt or checkpoint.pt")
    if not (record := open_stored(files[0].with_name("args.json")) or open_stored(files[0])):
        sys.exit(f"Cannot read {files[0]}")
    name = record.get("script") or games.script_of(record["args"]["env_id"])
    ours = {x.script.name: x.script for x in grid.EXPERIMENTS.values()}
    if not options.script and name not in ours:  # what is in the run's folder is never run
        sys.exit(f"This run was trained by {name!r}: give that file as --script")
    source = options.script.expanduser().resolve() if options.script else ours[name]
    script = scripts.import_script(source)
    digest = scripts.digest("".join(scripts.code_of(source, script).values()))
    if not record.get("digest", digest).endswith(digest):
        print(f"{source.name} is not the code that trained this run")
    saved = script.read(files[0])
    if len(files) > 1 and saved["step"] < record["args"]["total_timesteps"]:  # it is being extended
        saved = max(saved, script.read(files[1]), key=lambda content: content["step"])
    return script, saved


def settings(script: Any, stored: dict[str, Any], flags: list[str]) -> Any:
    given = script.parse_flags(flags)
    if unknown := sorted(set(stored) - set(vars(given))):
        sys.exit(f"The script lacks this run's {', '.join(unknown)}: give its own as --script")
    typed = {x[2:].split("=")[0].replace("-", "_") for x in flags if x.startswith("--")}
    if fixed := [x for x in typed if not re.fullmatch("seed|device|max_episode_steps|eval_.*", x)]:
        sys.exit(f"--{fixed[0].replace('_', '-')} cannot change how a trained agent plays")
    here = {"device": "cpu", "threads": given.threads, "track": False}
    if "compile" in stored:  # a script from an earlier release lacks the flag
        here["compile"] = False
    return script.resolve(script.Args(**stored | here | {x: getattr(given, x) for x in typed}))


def new_agent(script: Any, args: Any) -> Any:
    game = script.Game(args, args.seed)
    args.device = script.prepare(replace(args, buffer_size=1), game).device  # it needs no replay
    script.seed_globals(args.seed)
    return script.Agent(args, game.frame_shape, getattr(game, "num_actions", 0) or game.action_dim)


def from_weights(script: Any, args: Any, saved: dict[str, Any]) -> Any:
    """An agent that is as it was built, but for the online network's state dict."""
    agent, state = new_agent(script, args), saved.get("weights") or saved["agent"]["online"]
    weights = {key: x for key, x in state.items() if key}  # "" holds a checkpoint's attributes
    for name, layer in agent.online.named_modules():
        for key in weights:
            if key.startswith(f"{name}.oni_T") and hasattr(layer, "T"):  # an edit may have set it
                layer.T = int(key.removeprefix(f"{name}.oni_T"))
    try:
        agent.online.load_state_dict(weights)
    except RuntimeError as error:
        sys.exit(f"The script has other networks than this run: {error}")
    return agent


def from_checkpoint(script: Any, args: Any, saved: dict[str, Any]) -> Any:
    """The whole agent, as a resume has it. None where that takes more than `Agent` builds."""
    if "made" not in saved:
        return None
    agent = new_agent(script, args)
    made = {name: args.device if there else "cpu" for name, there in saved["made"].items()}
    with suppress(SystemExit, RuntimeError):  # an edit may add to the agent in `train`
        return script.restore(agent, copy.deepcopy(saved["agent"]), ".agent", made)
    return None


def first_actions(script: Any, args: Any, agent: Any) -> list[Any]:
    """Those of a brief evaluation."""
    brief, actions, act = copy.copy(args), [], agent.act
    brief.max_episode_steps = min(args.max_episode_steps, TRIAL_STEPS)
    brief.eval_steps = brief.eval_episodes = 1

    def recording(*given: Any, **named: Any) -> Any:
        chosen = act(*given, **named)
        actions.append(np.asarray(chosen).tolist())
        return chosen

    agent.act = recording
    script.seed_globals(args.seed)
    script.evaluate(agent, brief, np.random.default_rng(args.seed))
    return actions


def trained_agent(script: Any, args: Any, saved: dict[str, Any], options: Options) -> Any:
    """A model is only weights. The checkpoint beside it shows whether an edit acts by more."""
    path = options.run_dir.expanduser()
    path = (path.parent if path.is_file() else path) / "checkpoint.pt"
    checkpoint = open_stored(path) if "weights" in saved else saved
    is_its_own = checkpoint and not script.conflicts(script.Args(**saved["args"]), checkpoint)
    whole = from_checkpoint(script, args, checkpoint) if is_its_own else None
    if whole is None:
        if options.script:
            print("Only the network's state dict is played: all else is as the script builds it")
    elif checkpoint is saved:
        return whole
    else:
        bare = from_weights(script, args, checkpoint)
        if first_actions(script, args, bare) != first_actions(script, args, whole):
            sys.exit(
                f"This agent acts by state that model.pt lacks. Play {path}, which has all of step "
                f"{checkpoint['step']:,}, or train with that state as a buffer of the network"
            )
    return from_weights(script, args, saved)


def play(options: Options, flags: list[str]) -> list[float]:
    script, saved = open_run(options)
    args = settings(script, saved["args"], flags)
    agent = trained_agent(script, args, saved, options)
    film: Any = None
    if gif := options.gif and options.gif.expanduser():
        gif.parent.mkdir(parents=True, exist_ok=True)
        film = []
    scores = script.evaluate(agent, args, np.random.default_rng(args.seed), film)
    line = f"Step {saved['step']:,}: mean return {np.mean(scores):,.2f} over {len(scores):,} games"
    if len(set(scores)) > 1:
        low, high = stats.ttest_1samp(scores, 0).confidence_interval()
        line += f", 95% interval {low:,.2f} to {high:,.2f}"
    print(line)
    if gif:
        film[0].save(gif, "GIF", save_all=True, append_images=film[1:], duration=60, loop=0)
        print("Wrote", gif)
    return scores


if __name__ == "__main__":
    command(lambda: play(*tyro.cli(Options, description=__doc__, return_unknown_args=True)))
