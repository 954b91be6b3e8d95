"""Measure the speed and memory that docs/speed.md reports, and print them as Markdown tables.

    python -m experiments.speed training --script atari
    python -m experiments.speed training --script dmc --device cuda
    python -m experiments.speed evaluation runs/*

Contenders run on one thread of one process and take turns, after a warm-up. A ratio is taken within
each round, so a machine whose speed drifts moves both of its sides.
"""

import gc
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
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

import dqn_oni_atari as atari
import dqn_oni_minatar as dqn
import drqv2_oni_dmc as drq
import oni
from experiments.speed import baselines

SHAPES = [(128, 1024, 32, 1), (512, 3136, 32, 2), (1024, 1024, 256, 2)]  # d_o, d_i, batch, T
TURNS = {"minatar": 400, "atari": 16, "dmc": 4}  # training steps in a turn
SCRIPTS: dict[str, Any] = {"minatar": dqn, "atari": atari, "dmc": drq}
Script = Literal["minatar", "atari", "dmc"]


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


def use(device: str) -> str:
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)  # `race` waits for the current one
    return device


class Trainer:
    """A script's game, agent and replay, trained a few steps at a time and without logging."""

    def __init__(self, args: Any) -> None:
        script, self.rng = sys.modules[type(args).__module__], np.random.default_rng(0)
        args = script.resolve(replace(args, threads=1))
        self.game = game = script.Game(args, 0)
        self.args = args = script.prepare(args, game)  # torch as the script sets it up
        self.noise = (0.5, self.rng) if script is drq else ()  # further arguments of `update`
        torch.manual_seed(0)
        if script is drq:
            self.agent = script.Agent(args, game.frame_shape, game.action_dim)
            self.replay = script.Replay(args, game.frame_shape, game.action_dim)
        else:
            self.agent = script.Agent(args, game.frame_shape, game.num_actions)
            self.replay = script.Replay(args, game.frame_shape)
        self.act(40)

    def act(self, steps: int) -> None:
        for _ in range(steps):
            if self.game.over:
                self.game.reset()
                self.replay.add_first(self.game.obs[-1])
            [action] = self.agent.act(self.game.obs[None], 0.01, self.rng)
            reward, terminated = self.game.step(action)
            self.replay.add(action, reward, self.game.obs[-1], terminated)

    def update(self) -> None:
        self.agent.update(self.replay.sample(self.args.batch_size, self.rng), *self.noise)

    def train(self, steps: int) -> None:
        for _ in range(steps // self.args.train_frequency):
            self.act(self.args.train_frequency)
            self.update()

    def parts(self, rounds: int) -> list[str]:
        """Median milliseconds of each part of a step, repeated on its own."""
        sample = partial(self.replay.sample, self.args.batch_size, self.rng)
        choose = partial(self.agent.act, self.game.obs[None], 0, self.rng)
        [action] = choose()

        def play() -> None:
            if self.game.over:
                self.game.reset()
            self.game.step(action)

        learn = partial(self.agent.update, sample(), *self.noise)
        seconds = [race({"": part}, rounds)[""] for part in (choose, play, sample, learn)]
        return [f"{1e3 * np.median(s):.2f}" for s in seconds]


def training(
    env_id: str | None = None,
    device: str = "cpu",
    rounds: int = 15,
    script: Script = "minatar",
    turn: int | None = None,
) -> None:
    """Training steps per second at the paper's settings, and the time of each part of a step."""
    turn, args = turn or TURNS[script], SCRIPTS[script].Args(device=use(device))
    args.env_id = env_id or args.env_id
    if script == "dmc":
        args.buffer_size = 10_000
    else:
        args.learning_starts, args.start_e = turn, 0.01
    trainers = {"ONI": Trainer(args), "`--no-oni`": Trainer(replace(args, oni=False))}
    if device != "cpu":
        trainers["ONI, `--compile`"] = Trainer(replace(args, compile=True))
        trainers["`--no-oni --compile`"] = Trainer(replace(args, oni=False, compile=True))
        trainers["ONI without caching"] = uncached = Trainer(args)
        oni.release(uncached.agent.online)
        oni.release(uncached.agent.target)
    trainers["Textbook ONI"] = textbook = Trainer(args)
    work: dict[str, Callable[[], object]] = {
        name: partial(trainer.train, turn) for name, trainer in trainers.items()
    }
    if script == "dmc":
        baselines.make_textbook_drq(textbook.agent, textbook.args)
    else:
        baselines.make_textbook(textbook.agent, textbook.args, textbook.game)
        peer = baselines.make_peer(textbook.args)
        work["Stable-Baselines3, no ONI"] = partial(peer.learn, turn, reset_num_timesteps=False)
    seconds = race(work, rounds)
    table(
        ["Agent", "Steps per second", "ONI's speed over this"],
        ([name, spread(turn / s, 0), spread(s / seconds["ONI"])] for name, s in seconds.items()),
    )
    table(
        ["Agent", "Action, ms", "Game, ms", "Sampling, ms", "Update, ms"],
        ([name, *trainer.parts(rounds)] for name, trainer in trainers.items()),
    )


def action(device: str = "cpu", rounds: int = 15, script: Script = "atari") -> None:
    """One greedy action for one observation, from the frames' bytes to the action's number."""
    work: dict[str, Callable[[], object]] = {}
    for name, with_oni in ("ONI", True), ("`--no-oni`", False):
        trainer = Trainer(SCRIPTS[script].Args(device=use(device), oni=with_oni))
        work[name] = partial(trainer.agent.act, trainer.game.obs[None], 0, trainer.rng)
    seconds = race(work, rounds, calls=50)
    table(
        ["Agent", "ms", "Time over the plain network's"],
        ([name, spread(1e3 * s), spread(s / seconds["`--no-oni`"])] for name, s in seconds.items()),
    )


def update(device: str = "cpu", rounds: int = 15, batch_size: int = 256) -> None:
    """One DrQ-v2 update at Table 2's sizes, with its sampling from real cheetah-run frames."""
    args = drq.Args(device=use(device), batch_size=batch_size, buffer_size=10_000)
    ours, plain, textbook = Trainer(args), Trainer(replace(args, oni=False)), Trainer(args)
    baselines.make_textbook_drq(textbook.agent, textbook.args)
    work = {"ONI": ours.update, "`--no-oni`": plain.update, "Textbook ONI": textbook.update}
    seconds = race({**work}, rounds)
    table(
        ["Agent", "Seconds per update", "ONI's speed over this"],
        ([name, spread(s), spread(s / seconds["ONI"])] for name, s in seconds.items()),
    )
    step = race({"": partial(plain.act, 1)}, 50)[""]
    print(f"A step with its rendering: {spread(1e3 * step, 0)} ms")


def forward_backward(layer: nn.Linear, batch: int, device: str) -> Callable[[], object]:
    x = torch.randn(batch, layer.in_features, device=device, requires_grad=True)
    dy = torch.randn(batch, layer.out_features, device=device)
    layer.to(use(device))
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
    megabytes: list[object] = []
    evaluate = dqn.evaluate

    def measuring(*inputs: Any) -> list[float]:
        megabytes.append(f"{anonymous_bytes() / 1e6:.1f}")
        return evaluate(*inputs)

    args = dqn.Args(device="cpu", buffer_size=buffer_size, learning_starts=1_000, eval_steps=1_000)
    args = replace(args, eval_frequency=buffer_size, checkpoint_frequency=buffer_size)
    with tempfile.TemporaryDirectory() as folder, patch.object(dqn, "evaluate", measuring):
        dqn.train(replace(args, total_timesteps=10 * buffer_size, run_dir=folder))
    table(["Steps / replay size", *map(str, range(1, 11))], [["MB", *megabytes]])


def checkpoint(buffer_size: int = 1_000_000) -> None:
    """Seconds and peak anonymous memory as an Atari run with a full replay saves and resumes."""
    readings, times, add = [0], [], atari.Replay.add

    def watch() -> None:
        while True:
            readings.append(anonymous_bytes())
            time.sleep(0.01)

    def filling(replay: atari.Replay, *transition: Any) -> None:
        """Fills the replay with one real frame, and stops the run just after its checkpoint."""
        while replay.count < buffer_size:
            add(replay, *transition)
        times.append(time.perf_counter())
        if len(times) % 101 == 0:
            raise StopIteration

    threading.Thread(target=watch, daemon=True).start()
    args = atari.Args(device="cpu", buffer_size=buffer_size, resume=True, eval_frequency=0)
    args = replace(args, max_episode_steps=100, checkpoint_frequency=100)
    with tempfile.TemporaryDirectory() as folder, patch.object(atari.Replay, "add", filling):
        for _ in range(2):
            gc.collect()
            start = time.perf_counter()
            with suppress(StopIteration):
                atari.train(replace(args, run_dir=folder))
        size = Path(folder, "checkpoint.pt").stat().st_size
    seconds = [times[100] - times[99], times[101] - start, times[201] - times[200]]
    table(
        ["Save, s", "Resume, s", "Save again, s", "Peak anonymous memory, GB", "File, GB"],
        [[*(f"{s:.0f}" for s in seconds), f"{max(readings) / 1e9:.2f}", f"{size / 1e9:.2f}"]],
    )


def replay(sizes: tuple[int, ...] = (10_000, 100_000)) -> None:
    """Anonymous memory that a step takes in a DrQ-v2 replay that has wrapped."""
    rows: list[list[object]] = []
    for size in sizes:
        ring = drq.Replay(drq.resolve(drq.Args(buffer_size=size)), drq.Game.frame_shape, 6)
        frame, before = np.ones(drq.Game.frame_shape, np.uint8), anonymous_bytes()
        for _ in range(2 * size):
            ring.add(np.zeros(6), 0, frame, False)
        rows.append([f"{size:,}", f"{(anonymous_bytes() - before) / size / 1e3:.1f}"])
    table(["Replay size", "kB per step"], rows)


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
