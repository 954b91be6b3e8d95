"""Short real runs, and reading what they leave."""

import ast
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

import dqn_oni_atari as atari
import dqn_oni_minatar as dqn
import drqv2_oni_dmc as drq

ROOT = Path(__file__).parent.parent
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
PROCESS = {
    "stdout": subprocess.PIPE,
    "stderr": subprocess.STDOUT,
    "text": True,
    # A shell's background jobs inherit an ignored SIGINT, and the tests press Ctrl-C.
    "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
}

# Long enough to wrap the replay, copy the target, evaluate, and write several checkpoints.
SHORT = {
    dqn: {
        "device": "cpu",
        "threads": 1,
        "total_timesteps": 1230,
        "learning_starts": 100,
        "exploration_steps": 600,
        "buffer_size": 400,
        "batch_size": 8,
        "target_network_frequency": 90,
        "conv_channels": 4,
        "hidden_dim": 16,
        "eval_frequency": 500,
        "eval_steps": 50,
        "max_episode_steps": 40,
        "checkpoint_frequency": 200,
    },
    atari: {
        "env_id": "ALE/Asterix-v5",  # sticky actions are more for a checkpoint to get right
        "device": "cpu",
        "threads": 1,
        "total_timesteps": 250,
        "learning_starts": 30,
        "exploration_steps": 200,
        "buffer_size": 100,
        "batch_size": 2,
        "target_network_frequency": 50,
        "hidden_dim": 16,
        "eval_frequency": 150,
        "eval_steps": 10,
        "max_episode_steps": 20,
        "checkpoint_frequency": 50,
    },
    drq: {
        "env_id": "reacher-easy",
        "device": "cpu",
        "threads": 1,
        "total_timesteps": 42,
        "seed_frames": 12,
        "exploration_steps": 8,
        "stddev_steps": 30,
        "buffer_size": 20,
        "batch_size": 2,
        "feature_dim": 4,
        "hidden_dim": 16,
        "eval_frequency": 25,
        "eval_episodes": 1,
        "max_episode_steps": 5,
        "checkpoint_frequency": 10,
    },
}


def short(folder=None, script=dqn, **changes):
    settings = SHORT[getattr(script, "original", script)]
    return replace(script.Args(**settings), run_dir=folder and str(folder), **changes)


def flag(name):
    return "--" + name.replace("_", "-")


def short_flags(script):
    return [word for name, value in SHORT[script].items() for word in (flag(name), str(value))]


def edited(*edits, script=dqn, name="mine"):
    """A copy of a script in the current folder, with each (old, new) made once; imported."""
    text = Path(script.__file__).read_text("utf-8")
    for old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    path = Path(f"{name}.py").absolute()
    path.write_text(text, "utf-8")
    copy = sys.modules[name] = ModuleType(name)
    copy.__file__, copy.original = str(path), script
    exec(compile(text, path, "exec"), vars(copy))
    return copy


def documented(heading):
    """The edits of a section of docs/editing.md: its diff, and its whole definitions."""
    page = (
        (ROOT / "docs/editing.md").read_text("utf-8").split(f"## {heading}\n")[1].split("\n## ")[0]
    )
    hunks = re.search(r"```diff\n(.*?)```", page, re.S)[1].split("@@\n")
    edits = [
        ["".join(x[1:] for x in hunk.splitlines(True) if x[0] != sign) for sign in "+-"]
        for hunk in hunks
    ]
    ours = definitions(Path(dqn.__file__).read_text("utf-8"))
    for code in re.findall(r"```python\n(.*?)```", page, re.S):
        edits += [(ours[name], text) for name, text in definitions(code).items()]
    return edits


def definitions(text):
    nodes = [node for node in ast.parse(text).body if hasattr(node, "name")]
    return {node.name: ast.get_source_segment(text, node) for node in nodes}


def after(line, added):
    return line + "\n", f"{line}\n{added}\n"


def interrupted(args, after, script=dqn):
    """Ctrl-C, that many steps after the start."""
    steps, add = iter(range(after + 1)), script.Replay.add

    def stopping(*given):
        if next(steps) == after:
            raise KeyboardInterrupt
        return add(*given)

    with patch.object(script.Replay, "add", stopping), pytest.raises(SystemExit, match="130"):
        script.train(args)


def launch(*flags, script=dqn, source=ROOT, **options):
    """The same short run, as a process. Later flags win."""
    path = Path(source, f"{script.__name__}.py")
    return subprocess.Popen(
        [sys.executable, *map(str, [path, *short_flags(script), *flags])],
        **PROCESS | options,
    )


def experiment(*words, **options):
    """experiments/launch.py as a process, with the short MinAtar run's flags. Later flags win."""
    command = [sys.executable, ROOT / "experiments/launch.py", words[0], *short_flags(dqn)]
    return subprocess.Popen(
        list(map(str, [*command, *words[1:]])),
        **PROCESS | options,
    )


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.001)


def curves(folder):
    """Every point of every tag but the speed, with TensorBoard's own clean-up switched off."""
    events = EventAccumulator(str(folder), {"scalars": 0}, purge_orphaned_data=False).Reload()
    return {
        tag: sorted((event.step, event.value) for event in events.Scalars(tag))
        for tag in events.Tags()["scalars"]
        if tag != "charts/SPS"
    }


def load(path):
    return torch.load(path, weights_only=True)


def weights(folder):
    return load(Path(folder, "model.pt"))["weights"]


def assert_same_run(folder, reference, stops=()):
    """A run that was finished at these frames, and then extended, also has their last points."""
    assert_close(weights(folder), weights(reference), atol=0, rtol=0)
    found, wanted = curves(folder), curves(reference)
    for tag in found:
        usual = dict(wanted[tag])
        found[tag] = [(x, y) for x, y in found[tag] if x in usual or x not in stops]
    assert found == wanted


def rows(batch):
    """A batch from the replay, as whole transitions that can be compared."""
    return [
        (obs.tobytes(), int(action), float(reward), next_obs.tobytes(), bool(terminated))
        for obs, action, reward, next_obs, terminated in zip(*batch, strict=True)
    ]


def contents(folder):
    return {p.name: p.read_bytes() for p in Path(folder).iterdir() if p.name != ".lock"}
