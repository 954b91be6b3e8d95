"""Measure the speed and memory that docs/speed.md reports, and print them as Markdown tables.

    python -m experiments.speed training --script atari
    python -m experiments.speed layers --device cuda
    python -m experiments.speed evaluation runs/*

Contenders run on one thread of one process and take turns, after a warm-up. A ratio is taken within
each round, so a machine whose speed drifts moves both of its sides.
"""

import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

import numpy as np
import psutil
import torch
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

import dqn_oni_atari as atari
import dqn_oni_minatar as dqn
import drqv2_oni_dmc as drq
import oni
from experiments import baselines

SHAPES = [(128, 1024, 32, 1), (512, 3136, 32, 2), (1024, 1024, 256, 2)]  # d_o, d_i, batch, T
TURN = dqn.LOG_FREQUENCY  # training steps in a turn, so that each includes its share of logging
ATARI_TURN = 40  # the textbook would take minutes over a whole turn
SCRIPTS: dict[str, Any] = {"minatar": dqn, "atari": atari}
Script = Literal["minatar", "atari"]


def race(
    work: dict[str, Callable[[], object]], rounds: int, calls: int = 1
) -> dict[str, np.ndarray]:
    """Seconds per call of each contender in each round. Two first rounds are the warm-up."""
    seconds: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(2 + rounds):
        for name, function in work.items():
            start = time.perf_counter()
            for _ in range(calls):
                function()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            seconds[name].append((time.perf_counter() - start) / calls)
    return {name: np.array(times[2:]) for name, times in seconds.items()}


def spread(values: np.ndarray, digits: int = 2) -> str:
    """The median, with the quartiles."""
    return "{1:,.{3}f} ({0:,.{3}f} to {2:,.{3}f})".format(
        *np.percentile(values, [25, 50, 75]), digits
    )


def table(header: list[str], rows: Iterable[list[object]]) -> None:
    lines: list[Iterable[object]] = [header, ["---"] * len(header), *rows]
    for row in lines:
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


class Run:
    """The script's own loop, a few steps at a time, in a folder that is removed at exit."""

    def __init__(self, args: dqn.Args | atari.Args | drq.Args) -> None:
        self.script = sys.modules[type(args).__module__]
        self.folder = tempfile.TemporaryDirectory()
        self.args = self.script.resolve(replace(args, run_dir=self.folder.name))
        self.state = self.script.State(self.args)
        self.writer = SummaryWriter(self.folder.name)

    def __call__(self, steps: int = TURN) -> None:
        args = replace(self.args, total_timesteps=self.state.step + steps)
        self.script.learn(args, self.state, self.writer)
        self.writer.flush()


def training(
    env_id: str = "asterix", device: str = "cpu", rounds: int = 15, script: Script = "minatar"
) -> None:
    """Training steps per second at Table 1's settings and final exploration rate."""
    turn = TURN if script == "minatar" else ATARI_TURN
    args = SCRIPTS[script].Args(env_id, device=device, learning_starts=turn, start_e=0.01)
    args = replace(args, eval_frequency=0)
    ours, textbook = Run(args), Run(args)
    baselines.make_textbook(textbook.state.agent, textbook.args, textbook.state.game)
    peer = baselines.make_peer(textbook.args)
    work: dict[str, Callable[[], object]] = {
        "ONI": partial(ours, turn),
        "`--no-oni`": partial(Run(replace(args, oni=False)), turn),
        "Textbook ONI": partial(textbook, turn),
        "Stable-Baselines3, no ONI": partial(peer.learn, turn, reset_num_timesteps=False),
    }
    with patch.object(atari, "log_statistics"):  # a short turn would get 25 times its share
        seconds = race(work, rounds)
    table(
        ["Agent", "Steps per second", "ONI's speed over this"],
        ([name, spread(turn / s, 0), spread(s / seconds["ONI"])] for name, s in seconds.items()),
    )
    state = ours.state
    log = partial(ours.script.log_statistics, ours.writer, state.agent, state.replay, ours.args, 0)
    print(f"Statistics, once in {TURN:,} steps: {spread(race({'': log}, 5)[''], 3)} s")


def action(device: str = "cpu", rounds: int = 15, script: Script = "atari") -> None:
    """One greedy action for one observation, from the frames' bytes to the action's number."""
    work: dict[str, Callable[[], object]] = {}
    for name, with_oni in ("ONI", True), ("`--no-oni`", False):
        state = SCRIPTS[script].State(SCRIPTS[script].Args(device=device, oni=with_oni))
        state.game.reset()
        work[name] = partial(state.agent.act, state.game.obs[None], 0, state.rng)
    seconds = race(work, rounds, calls=50)
    table(
        ["Agent", "ms", "Time over the plain network's"],
        ([name, spread(1e3 * s), spread(s / seconds["`--no-oni`"])] for name, s in seconds.items()),
    )


def update(device: str = "cpu", rounds: int = 15, batch_size: int = 256) -> None:
    """One DrQ-v2 update at Table 2's sizes, with its sampling from real cheetah-run frames."""
    args = drq.resolve(drq.Args(device=device, batch_size=batch_size, buffer_size=10_000))
    run = Run(replace(args, eval_frequency=0))
    run(100)
    state = run.state
    agents = {
        name: drq.Agent(replace(args, oni=with_oni), state.game.frame_shape, state.game.action_dim)
        for name, with_oni in [("ONI", True), ("`--no-oni`", False), ("Textbook ONI", True)]
    }
    baselines.make_textbook_drq(agents["Textbook ONI"], args)

    def step(agent: drq.Agent) -> None:
        agent.update(state.replay.sample(batch_size, state.rng), 0.5, state.rng)

    seconds = race({name: partial(step, agent) for name, agent in agents.items()}, rounds)
    table(
        ["Agent", "Seconds per update", "ONI's speed over this"],
        ([name, spread(s), spread(s / seconds["ONI"])] for name, s in seconds.items()),
    )
    print(f"A step with its rendering: {spread(1e3 * race({'': partial(run, 1)}, 50)[''], 0)} ms")


def forward_backward(layer: nn.Linear, batch: int, device: str) -> Callable[[], object]:
    x = torch.randn(batch, layer.in_features, device=device, requires_grad=True)
    dy = torch.randn(batch, layer.out_features, device=device)
    layer.to(device)
    return lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], dy)


def saved_megabytes(work: Callable[[], object]) -> float:
    """What autograd keeps between the forward and the backward pass, each storage counted once."""
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        work()
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values()) / 1e6


def layers(device: str = "cpu", rounds: int = 15) -> None:
    """One layer, forward plus backward and with no reuse: against the textbook, then against T."""
    against_textbook: list[list[object]] = []
    against_T: list[list[object]] = []
    for d_o, d_i, batch, paper_T in SHAPES:
        work = {
            f"T={T}": forward_backward(oni.ONILinear(d_i, d_o, T=T), batch, device)
            for T in range(1, 6)
        }
        textbook = forward_backward(baselines.TextbookLinear(d_i, d_o, paper_T), batch, device)
        calls = 1 if device == "cpu" and d_o > 128 else 20
        ms = {
            name: 1e3 * s for name, s in race(work | {"textbook": textbook}, rounds, calls).items()
        }
        ours, shape = ms[f"T={paper_T}"], f"{d_o} x {d_i}, batch {batch}"
        times = [f"{np.median(t):.2f}" for t in (ours, ms["textbook"])]
        against_textbook.append([shape, paper_T, *times, spread(ms["textbook"] / ours)])
        against_T.append([f"{shape}: ms", *(f"{np.median(ms[name]):.2f}" for name in work)])
        against_T.append([f"{shape}: MB", *(f"{saved_megabytes(f):.2f}" for f in work.values())])
    table(["Layer", "T", "ONI, ms", "Textbook, ms", "Speed-up"], against_textbook)
    table(["Layer", *work], against_T)


def anonymous_bytes() -> int:
    used = psutil.Process().memory_info()
    return used.rss - used.shared


def memory(buffer_size: int = 20_000) -> None:
    """Anonymous memory of a run that goes on to ten times its replay, with an evaluation and a
    checkpoint at each multiple."""
    every = buffer_size
    args = dqn.Args(device="cpu", buffer_size=buffer_size, learning_starts=TURN, eval_steps=TURN)
    run = Run(replace(args, eval_frequency=every, checkpoint_frequency=every))
    megabytes: list[object] = []
    for _ in range(10):
        run(every)
        megabytes.append(f"{anonymous_bytes() / 1e6:.1f}")
    table(["Steps / replay size", *map(str, range(1, 11))], [["MB", *megabytes]])


def checkpoint(buffer_size: int = 1_000_000) -> None:
    """Seconds and peak anonymous memory as an Atari run with a full replay saves and resumes."""
    args = atari.Args(device="cpu", buffer_size=buffer_size, learning_starts=100, eval_steps=1)
    run = Run(args)
    folder, args, readings = Path(run.folder.name), run.args, [0]

    def watch() -> None:
        while True:
            readings.append(anonymous_bytes())
            time.sleep(0.01)

    def fill() -> None:  # by repeating one real frame: a checkpoint is not compressed
        run(200)
        for _ in range(buffer_size):
            run.state.replay.add(0, 0, run.state.game.obs[-1], False)

    def resume() -> None:
        del run.state
        run.state = atari.State(args)
        atari.rewind(folder, args, run.state)

    phases: dict[str, Callable[[], object]] = {
        "Train, and fill the replay": fill,
        "Save": lambda: atari.save_checkpoint(folder, args, run.state),
        "Resume": resume,
        "Train 200 steps, and evaluate": partial(run, 200),
        "Save over the first": lambda: atari.save_checkpoint(folder, args, run.state),
    }
    threading.Thread(target=watch, daemon=True).start()
    rows: list[list[object]] = []
    for name, phase in phases.items():
        start, first = time.perf_counter(), len(readings) - 1
        phase()
        rows.append(
            [name, f"{time.perf_counter() - start:.0f}", f"{max(readings[first:]) / 1e9:.2f}"]
        )
    table(["Phase", "Seconds", "Peak anonymous memory, GB"], rows)
    print(f"checkpoint.pt: {(folder / 'checkpoint.pt').stat().st_size / 1e9:.2f} GB")


def replay(sizes: tuple[int, ...] = (10_000, 100_000)) -> None:
    """Anonymous memory and disk that a step takes in a DrQ-v2 replay that has wrapped."""
    rows: list[list[object]] = []
    for size in sizes:
        run = Run(drq.Args(device="cpu", buffer_size=size, eval_frequency=0))
        run(1)
        game, folder, before = run.state.game, Path(run.folder.name), anonymous_bytes()
        for _ in range(2 * size):
            run.state.replay.add(np.zeros(game.action_dim), 0, game.obs[-1], False)
        used = anonymous_bytes() - before
        torch.save(run.state.replay.state_dict(), folder / "replay.pt")
        disk = (folder / "replay.pt").stat().st_size
        rows.append([f"{size:,}", f"{used / size / 1e3:.1f}", f"{disk / size / 1e3:.1f}"])
    table(["Replay size", "Memory, kB per step", "Disk, kB per step"], rows)


def evaluation(folders: list[Path], /) -> None:
    """The share of evaluation in runs that were never stopped, from their events' wall times."""
    rows: list[list[object]] = []
    for folder in folders:
        events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
        before = {event.step: event.wall_time for event in events.Scalars("charts/SPS")}
        after = {event.step: event.wall_time for event in events.Scalars("eval/episodic_return")}
        spent = sum(after[step] - before[step] for step in after)
        total = max(after.values()) - events.FirstEventTimestamp()
        rows.append([folder.name, f"{total:,.0f}", f"{spent:,.0f}", f"{spent / total:.1%}"])
    table(["Run", "Seconds", "Of them evaluating", "Share"], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    tyro.extras.subcommand_cli_from_dict(
        {
            f.__name__: f
            for f in (training, action, update, layers, memory, checkpoint, replay, evaluation)
        }
    )
