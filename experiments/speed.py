"""Measure the speed and memory that docs/speed.md reports, and print them as Markdown tables.

    python -m experiments.speed training
    python -m experiments.speed layers --device cuda
    python -m experiments.speed evaluation runs/*

Contenders run on one thread of one process and take turns, after a warm-up. A ratio is taken within
each round, so a machine whose speed drifts moves both of its sides.
"""

import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

import dqn_oni_minatar as dqn
import oni
from experiments import baselines

SHAPES = [(128, 1024, 32, 1), (512, 3136, 32, 2), (1024, 1024, 256, 2)]  # d_o, d_i, batch, T
TURN = dqn.LOG_FREQUENCY  # training steps in a turn, so that each includes its share of logging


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

    def __init__(self, args: dqn.Args) -> None:
        self.folder = tempfile.TemporaryDirectory()
        self.args = dqn.resolve(replace(args, run_dir=self.folder.name))
        self.state = dqn.State(self.args)
        self.writer = SummaryWriter(self.folder.name)

    def __call__(self, steps: int = TURN) -> None:
        dqn.learn(
            replace(self.args, total_timesteps=self.state.step + steps), self.state, self.writer
        )
        self.writer.flush()


def training(env_id: str = "asterix", device: str = "cpu", rounds: int = 15) -> None:
    """Training steps per second at Table 1's settings and final exploration rate."""
    args = dqn.Args(env_id, device=device, learning_starts=TURN, start_e=0.01, eval_frequency=0)
    textbook = Run(args)
    baselines.make_textbook(textbook.state.agent, textbook.args, textbook.state.game)
    peer = baselines.make_peer(textbook.args)
    work: dict[str, Callable[[], object]] = {
        "ONI": Run(args),
        "`--no-oni`": Run(replace(args, oni=False)),
        "Textbook ONI": textbook,
        "Stable-Baselines3, no ONI": partial(peer.learn, TURN, reset_num_timesteps=False),
    }
    seconds = race(work, rounds)
    table(
        ["Agent", "Steps per second", "ONI's speed over this"],
        ([name, spread(TURN / s, 0), spread(s / seconds["ONI"])] for name, s in seconds.items()),
    )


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


def memory(buffer_size: int = 20_000) -> None:
    """Anonymous memory of a run that goes on to ten times its replay, with an evaluation and a
    checkpoint at each multiple."""
    every = buffer_size
    args = dqn.Args(device="cpu", buffer_size=buffer_size, learning_starts=TURN, eval_steps=TURN)
    run = Run(replace(args, eval_frequency=every, checkpoint_frequency=every))
    megabytes: list[object] = []
    for _ in range(10):
        run(every)
        used = psutil.Process().memory_info()
        megabytes.append(f"{(used.rss - used.shared) / 1e6:.1f}")
    table(["Steps / replay size", *map(str, range(1, 11))], [["MB", *megabytes]])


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
        {f.__name__: f for f in (training, layers, memory, evaluation)}
    )
