# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "filelock==4.7.0", "gymnasium==1.4.0", "minatar==1.0.15", "numpy==2.4.6", "pillow==13.0.0",
#     "psutil==7.2.2", "tensorboard==2.22.0", "torch==2.13.0", "tqdm==4.70.2", "tyro==1.0.17",
# ]
# ///
"""DQN-ONI on MinAtar: Sections 3.5, 4.1, 4.2 and 5.4 of "Controllable Orthogonalization for
Stabilizing Neural Network Training in Deep Reinforcement Learning".

    python dqn_oni_minatar.py --env-id asterix            # DQN-ONI[-2] at T=1
    python dqn_oni_minatar.py --env-id asterix --no-oni   # the paper's baseline
    tensorboard --logdir runs

Counts are agent steps, and a MinAtar step is one frame. Where the paper is silent, "snrl" marks a
default from the code of its reference 32 (Gogianu et al. 2021), and "ours" a choice of our own.
"""

import copy
import glob
import json
import math
import os
import re
import sys
import threading
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from fractions import Fraction
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, BinaryIO, ClassVar, cast

import filelock
import minatar.gym
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from PIL import Image
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import oni


def parse_count(words: list[str]) -> int:
    """1000000, 1_000_000, 1,000,000, 1e6 and 1M are the same number."""
    text = re.sub(r"[,_ ](\d{3})(?!\d)", r"\1", words[0].strip().lower())
    text = text.replace("k", "e3").replace("m", "e6")
    if not re.fullmatch(r"-?\d+(\.0|(\.\d+)?e\+?\d\d?)?", text) or Fraction(text) % 1:
        raise ValueError(f"{words[0]} is no whole number such as 250000, 250k or 2.5e5")
    return int(Fraction(text))


def parse_positions(words: list[str]) -> tuple[int, ...]:
    """-2 -3, -2,-3 and the paper's [−2&−3] are the same layers."""
    return tuple(map(int, re.findall(r"[^\s,&()\[\]]+", " ".join(words).replace("−", "-"))))


Spec = tyro.constructors.PrimitiveConstructorSpec
Count = Annotated[int, Spec(1, "INT", parse_count, np.isscalar, lambda n: [str(n)])]
Positions = Annotated[
    tuple[int, ...], Spec("*", "INT ...", parse_positions, np.iterable, lambda x: list(map(str, x)))
]


@dataclass
class Args:
    """Train DQN-ONI on MinAtar. Counts are agent steps unless their help says otherwise."""

    # Run
    env_id: str = "MinAtar/Asterix-v0"
    """asterix, space_invaders or seaquest (the paper's games), breakout or freeway"""
    seed: int = 1
    """decides the initial weights, the games, exploration and sampling"""
    exp_name: str = ""
    """a label to put before the name of the run's folder"""
    device: str = "auto"
    """cpu, cuda or cuda:N; auto is CUDA where there is one"""
    total_timesteps: Count = 5_000_000
    """length of the run (snrl)"""
    run_dir: str | None = None
    """where the run is stored; by default a new folder under runs/"""
    resume: bool = False
    """continue this command's run from its last checkpoint"""
    checkpoint_frequency: Count = 100_000
    """steps between checkpoints, each taken when the game in progress ends; 0 for none (ours)"""

    # ONI
    oni: bool = True
    """--no-oni is plain DQN, from the same initial weights"""
    oni_layers: Positions = (-2,)
    """positions from the output: -2 is the hidden layer, -3 the last convolution (Section 3.5)"""
    oni_iterations: int = 1
    """Newton steps T (Section 4.2); 0 only centres and scales"""

    # Network
    conv_layers: int = 1
    """unpadded 3 x 3 convolutions (snrl)"""
    conv_channels: int = 16
    """channels of each convolution (snrl)"""
    hidden_dim: int = 128
    """units of the hidden layer (snrl)"""

    # DQN
    gamma: float = 0.99
    """discount factor (Table 1)"""
    train_frequency: Count = 4
    """steps between updates (Table 1)"""
    target_network_frequency: Count = 8_000
    """steps between copies to the target network (Table 1)"""
    start_e: float = 1.0
    """exploration rate through the warm-up (Table 1)"""
    end_e: float = 0.01
    """final exploration rate (Table 1)"""
    exploration_steps: Count = 250_000
    """the step, counting the warm-up, by which the rate has decayed linearly (Table 1)"""
    learning_starts: Count = 20_000
    """warm-up steps before the first update (Table 1)"""
    buffer_size: Count = 1_000_000
    """frames in the replay, one from each step and one from each reset (Table 1)"""
    batch_size: Count = 32
    """transitions per update (Table 1)"""
    history_length: int = 4
    """frames in an observation, one from each of the last steps (Table 1)"""
    learning_rate: float = 2.5e-4
    """Adam's learning rate (Table 1)"""
    adam_eps: float = 3.125e-4
    """Adam's damping term (Table 1)"""
    action_repeat: ClassVar[int] = 1  # frames in a step; not a flag

    # Evaluation
    eval_frequency: Count = 125_000
    """steps between evaluations (snrl), with one more at the last step; 0 for none"""
    eval_steps: Count = 125_000
    """steps of an evaluation (Table 1), after which games in progress are played to their end"""
    eval_epsilon: float = 0.001
    """exploration rate in evaluation (Table 1)"""
    max_episode_steps: Count = 27_000
    """time limit of a game, in training and in evaluation (ours)"""
    capture_video: bool = False
    """save a GIF of one game at each evaluation"""


# Network


class QNetwork(nn.Module):
    """Q(s, ·). Figure 1's encoder cannot take a 10 x 10 input, so this one is snrl's."""

    def __init__(self, args: Args, frame_shape: tuple[int, ...], num_actions: int) -> None:
        super().__init__()
        channels, side = args.history_length * frame_shape[0], frame_shape[1]
        self.convs = nn.ModuleList()  # the last is position -3
        for _ in range(args.conv_layers):
            self.convs.append(nn.Conv2d(channels, args.conv_channels, kernel_size=3))
            channels, side = args.conv_channels, side - 2
        self.hidden = nn.Linear(channels * side * side, args.hidden_dim)  # position -2
        self.output = nn.Linear(args.hidden_dim, num_actions)  # position -1
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(cast(Tensor, layer.bias))
        if args.oni:
            oni.apply_oni(self, args.oni_layers, args.oni_iterations)

    def features(self, obs: Tensor) -> Tensor:
        """The penultimate layer's activations, from bytes of batch x history x C x 10 x 10."""
        x = obs.flatten(1, 2).contiguous(memory_format=torch.channels_last).float()
        for conv in self.convs:
            x = conv(x).relu_()
        x = x.permute(0, 2, 3, 1).flatten(1)  # in the order of channels-last memory: no copy
        return self.hidden(x).relu()

    def forward(self, obs: Tensor) -> Tensor:
        return self.output(self.features(obs))


# Agent

Batch = tuple[np.ndarray, ...]  # obs, action, reward, next_obs, terminated


class Agent:
    def __init__(self, args: Args, frame_shape: tuple[int, ...], num_actions: int) -> None:
        self.gamma, self.num_actions, self.device = args.gamma, num_actions, args.device
        self.online = QNetwork(args, frame_shape, num_actions)
        self.online.to(args.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.optimizer = torch.optim.Adam(
            self.online.parameters(), args.learning_rate, eps=args.adam_eps, fused=True
        )
        oni.hold(self.online)  # run Algorithm 1 once for each V, not at every call
        oni.hold(self.target)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    @torch.inference_mode()
    def act(self, obs: np.ndarray, epsilon: float, rng: np.random.Generator) -> list[int]:
        """An epsilon-greedy action for each observation of a batch."""
        exploring = [i for i in range(len(obs)) if rng.random() < epsilon]
        actions = [0] * len(obs)
        if len(exploring) < len(obs):  # or the network would run for nothing
            actions = self.online(self.tensor(obs)).argmax(dim=1).tolist()
        for i in exploring:
            actions[i] = int(rng.integers(self.num_actions))
        return actions

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Eq. 8, and the Q(s, a) in it. A time limit is no termination: it bootstraps."""
        obs, action, reward, next_obs, terminated = map(self.tensor, batch)
        with torch.no_grad():
            next_value = self.target(next_obs).amax(dim=1)
            td_target = reward + self.gamma * next_value * ~terminated
        q = self.online(obs).gather(1, action[:, None])[:, 0]
        return F.mse_loss(q, td_target), q

    def update(self, batch: Batch) -> None:
        loss, _ = self.loss(batch)
        self.optimizer.zero_grad()
        loss.backward()  # reaches V through Algorithm 2
        self.optimizer.step()

    def update_target(self) -> None:
        self.target.load_state_dict(self.online.state_dict())  # copies V, not W

    @torch.no_grad()
    def statistics(self, batch: Batch) -> dict[str, float]:
        """On a batch: the loss, Section 5.4's activation statistics, and layer -2's spectrum."""
        loss, q = self.loss(batch)
        activation = self.online.features(self.tensor(batch[0]))
        layer = self.online.hidden
        W: Tensor = layer.weight
        if isinstance(layer, oni.ONILinear):
            W = oni.orthogonalize(layer.weight, layer.T)
        singular = torch.linalg.svdvals(W.nan_to_num().T)  # a NaN is for the loss to report
        return {
            "losses/td_loss": loss.item(),
            "losses/q_values": q.mean().item(),
            "diagnostics/activation_mean_l1": activation.mean(dim=0).norm(1).item(),
            "diagnostics/activation_var_l1": activation.var(dim=0).norm(1).item(),
            "diagnostics/singular_value_max": singular[0].item(),
            "diagnostics/stable_rank": (singular / singular[0]).square().sum().item(),
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "online": self.online.state_dict(),
            "target": self.target.state_dict(),
            "adam": self.optimizer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.online.load_state_dict(state["online"])
        self.target.load_state_dict(state["target"])
        adam = copy.deepcopy(state["adam"])  # or Adam would keep the checkpoint's file mapped
        self.optimizer.load_state_dict(adam)


# Replay


class Replay:
    """A ring that stores each frame once, with the action and reward that led to it."""

    def __init__(self, size: int, frame_shape: tuple[int, ...], history_length: int) -> None:
        self.size, self.history_length = size, history_length
        self.count = 0  # frames ever added; frame i is in slot i % size
        self.frame = np.zeros((size, *frame_shape), np.uint8)
        self.age = np.zeros(size, np.int64)  # steps from the start of the game to this frame
        self.action = np.zeros(size, np.int64)
        self.reward = np.zeros(size, np.float32)
        self.terminated = np.zeros(size, bool)

    def add_first(self, frame: np.ndarray) -> None:
        i = self.count % self.size
        self.frame[i], self.age[i] = frame, 0
        self.count += 1

    def add(self, action: int, reward: float, next_frame: np.ndarray, terminated: bool) -> None:
        i = self.count % self.size
        self.frame[i], self.age[i] = next_frame, self.age[i - 1] + 1
        self.action[i], self.reward[i], self.terminated[i] = action, reward, terminated
        self.count += 1

    def sample(self, n: int, rng: np.random.Generator) -> Batch:
        """n transitions, drawn uniformly and with replacement."""
        # Once the ring has wrapped, its oldest frames have lost their history.
        oldest = 0 if self.count <= self.size else self.count - self.size + self.history_length
        i = rng.integers(oldest, self.count, n) % self.size
        while (first := self.age[i] == 0).any():  # no transition leads to a game's first frame
            i[first] = rng.integers(oldest, self.count, first.sum()) % self.size
        # Look back no further than that first frame, which repeats, as it does in `Game.reset`.
        back = np.minimum(np.arange(self.history_length, -1, -1), self.age[i, None])
        frames = self.frame[i[:, None] - back]
        return frames[:, :-1], self.action[i], self.reward[i], frames[:, 1:], self.terminated[i]

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}

    def state_dict(self) -> dict[str, Any]:
        views = {name: torch.from_numpy(x[: self.count]) for name, x in self.arrays().items()}
        return {"count": self.count, **views}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        for name, x in self.arrays().items():
            x[: self.count] = state[name].numpy()


# Environment and score

GAMES = {
    "Asterix": "asterix",
    "Breakout": "breakout",
    "Freeway": "freeway",
    "Seaquest": "seaquest",
    "SpaceInvaders": "space_invaders",
}
REFERENCE_SCORES = {  # Section 4.1: random, max. They are for -v0, which has all six actions.
    "MinAtar/Asterix-v0": (0.49, 78.90),
    "MinAtar/SpaceInvaders-v0": (2.86, 360.92),
    "MinAtar/Seaquest-v0": (0.09, 93.91),
}


def normalized_score(env_id: str, score: float) -> float:
    """Eq. 11, in percent."""
    random, best = REFERENCE_SCORES[env_id]
    return 100 * (score - random) / (best - random)


def resolve_env_id(typed: str) -> str:
    """The Gymnasium id of a game, in whatever case and punctuation it was typed."""
    letters = re.sub(r"[\W_]", "", typed.lower()).removeprefix("minatar")
    letters = re.sub("^invaders", "spaceinvaders", letters)  # the paper's name
    for game in GAMES:
        if match := re.fullmatch(f"{game.lower()}(v[01])?", letters):
            return f"MinAtar/{game}-{match[1] or 'v0'}"
    sys.exit(f"--env-id {typed!r} is no MinAtar game; choose from {', '.join(GAMES.values())}")


class Game:
    """A MinAtar environment with a time limit. `obs` is its last frames: history x C x 10 x 10."""

    def __init__(self, args: Args, seed: int) -> None:
        game, revision = args.env_id.removeprefix("MinAtar/").split("-")
        self.env = minatar.gym.BaseEnv(
            GAMES[game], "rgb_array", use_minimal_action_set=revision == "v1"
        )
        self.env.seed(seed)
        height, width, channels = self.env.observation_space.shape
        self.frame_shape, self.num_actions = (channels, height, width), int(self.env.action_space.n)
        self.history_length, self.max_episode_steps = args.history_length, args.max_episode_steps
        self.over = True

    def reset(self) -> None:
        frame, _ = self.env.reset()
        self.obs = np.empty((self.history_length, *self.frame_shape), np.uint8)
        self.obs[:] = frame.transpose(2, 0, 1)  # the first frame fills the history
        self.score, self.length, self.over = 0.0, 0, False

    def step(self, action: int) -> tuple[float, bool]:
        """The reward, and whether the game terminated. `obs` changes in place: copy to keep it."""
        frame, reward, terminated, _, _ = self.env.step(action)
        self.obs[:-1], self.obs[-1] = self.obs[1:], frame.transpose(2, 0, 1)
        self.score += float(reward)
        self.length += 1
        self.over = terminated or self.length >= self.max_episode_steps
        return reward, terminated

    def render(self) -> Image.Image:
        image = Image.fromarray((255 * self.env.render()).astype(np.uint8))
        return image.resize((240, 240), Image.Resampling.NEAREST)

    def state_dict(self) -> dict[str, Any]:
        """All that outlives a game: the generator, and the action that may stick in the next."""
        _, key, position, *_ = self.env.game.random.get_state()
        return {"key": key.tolist(), "position": position, "last_action": self.env.game.last_action}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.env.game.random.set_state(("MT19937", state["key"], state["position"]))
        self.env.game.last_action = state["last_action"]


# Evaluation

EVAL_GAMES = 32  # played side by side, so that one call of the network serves them all
VIDEO_FRAMES = 2_000  # at most, one from each step
LOG_FREQUENCY = 1_000  # steps
STATISTICS_BATCH = 256  # transitions


def evaluate(
    agent: Agent, args: Args, rng: np.random.Generator, film: list[Image.Image] | None = None
) -> list[float]:
    """Scores of whole games. Each that starts is counted, or the long ones would be left out."""
    playing = games = [Game(args, int(seed)) for seed in rng.integers(2**32, size=EVAL_GAMES)]
    for game in games:
        game.reset()
    scores, steps = [], 0
    while playing:
        actions = agent.act(np.stack([game.obs for game in playing]), args.eval_epsilon, rng)
        for game, action in zip(playing, actions, strict=True):
            game.step(action)
        steps += len(playing)
        if film is not None:
            film.append(games[0].render())
            if games[0].over or len(film) == VIDEO_FRAMES:
                film = None
        for game in playing:
            if game.over:
                scores.append(game.score)
                if steps < args.eval_steps:
                    game.reset()
        playing = [game for game in playing if not game.over]
    return scores


def log_evaluation(writer: SummaryWriter, agent: Agent, args: Args, step: int) -> None:
    film: list[Image.Image] = []
    rng = np.random.default_rng([args.seed, step, 1])  # its own, so that training is left as it is
    scores = evaluate(agent, args, rng, film if args.capture_video else None)
    score = float(np.mean(scores))
    log(writer, args, step, {"eval/episodic_return": score})
    if args.env_id in REFERENCE_SCORES:
        percent = normalized_score(args.env_id, score)
        log(writer, args, step, {"eval/normalized_score": percent})
    if film:
        with replacing(Path(writer.log_dir, f"eval-{step:09}.gif")) as file:
            film[0].save(file, "GIF", save_all=True, append_images=film[1:], duration=60, loop=0)
    say(f"Step {step:,}: evaluation return {score:.2f} over {len(scores):,} games")


def log_statistics(
    writer: SummaryWriter, agent: Agent, replay: Replay, args: Args, step: int
) -> None:
    rng = np.random.default_rng([args.seed, step, 2])
    statistics = agent.statistics(replay.sample(STATISTICS_BATCH, rng))
    if not math.isfinite(loss := statistics["losses/td_loss"]):
        sys.exit(f"The loss is {loss} at step {step:,}: training has diverged")
    log(writer, args, step, statistics)


def log(writer: SummaryWriter, args: Args, step: int, values: dict[str, float]) -> None:
    for tag, value in values.items():
        writer.add_scalar(tag, value, step * args.action_repeat)  # the paper's x-axis is frames


def say(line: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # it may lack a letter of the run's name
    with tqdm.external_write_mode():
        print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)


# State


class State:
    """Everything on which the rest of a run depends. It starts from the seed alone."""

    def __init__(self, args: Args) -> None:
        torch.manual_seed(args.seed)  # used for the initial weights only
        torch.backends.cudnn.deterministic = True
        self.rng = np.random.default_rng(args.seed)  # exploration and sampling
        self.game = Game(args, args.seed)
        self.agent = Agent(args, self.game.frame_shape, self.game.num_actions)
        self.replay = Replay(args.buffer_size, self.game.frame_shape, args.history_length)
        self.step = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "rng": self.rng.bit_generator.state,
            "game": self.game.state_dict(),
            "agent": self.agent.state_dict(),
            "replay": self.replay.state_dict(),
            "step": self.step,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["rng"]
        self.game.load_state_dict(state["game"])
        self.agent.load_state_dict(state["agent"])
        self.replay.load_state_dict(state["replay"])
        self.step = state["step"]


# Settings and files. This is bookkeeping: the method goes on at Training, below.

FORMAT_VERSION = 2  # of args.json, checkpoint.pt and model.pt
EVENTS = "events.out.tfevents.*"
LIBRARIES = ("torch", "numpy", "gymnasium", "minatar", "tensorboard", "tyro")
MAY_CHANGE = {  # when a run resumes; total_timesteps may also grow
    *("run_dir", "resume", "device", "checkpoint_frequency"),
    *("eval_frequency", "eval_steps", "eval_epsilon", "capture_video"),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def resolve(args: Args) -> Args:
    """The settings in their one clean form. A bad one ends the program before it writes a file."""
    ranges = {
        ("seed",): (0, 2**32 - 1),
        ("gamma", "start_e", "end_e", "eval_epsilon"): (0, 1),
        ("learning_rate", "adam_eps"): (1e-30, 1e30),
        ("total_timesteps", "train_frequency", "target_network_frequency"): (1, 1e15),
        ("buffer_size", "eval_steps", "max_episode_steps"): (1, 1e15),
        ("learning_starts", "exploration_steps"): (0, 1e15),
        ("eval_frequency", "checkpoint_frequency"): (0, 1e15),
        ("oni_iterations",): (0, 100),
        ("conv_layers",): (1, 4),
        ("conv_channels", "history_length"): (1, 256),
        ("hidden_dim", "batch_size"): (1, 8192),
    }
    for names, (low, high) in ranges.items():
        for name in names:
            value, kind = getattr(args, name), type(getattr(Args, name))
            if not low <= value <= high or kind(value) != value:
                accepts = f"{kind.__name__}s from {low} to {high:.10g}"
                sys.exit(f"{flag(name)} takes {accepts}, not {value}")
            args = replace(args, **{name: kind(value)})  # from Python, 1e6 or a NumPy number
    if args.capture_video and not args.eval_frequency:
        sys.exit("--capture-video films an evaluation, so --eval-frequency must be above 0")
    layers = tuple(sorted(set(map(int, args.oni_layers)), reverse=True))
    depth = args.conv_layers + 2  # learnable layers
    if not layers or not -depth <= min(layers) <= max(layers) <= -1:
        sys.exit(f"--oni-layers takes positions from -{depth} to -1, such as -2 -3, not {layers}")
    if not re.fullmatch(r'[^/\\:*?"<>|\x00-\x1f]{0,40}', args.exp_name):
        sys.exit('--exp-name names a folder: at most 40 characters, and none of / \\ : * ? " < > |')

    device = args.device.strip().lower().replace("gpu", "cuda")
    gpus = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    devices = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
    if device not in ("auto", *devices):
        sys.exit(f"--device {args.device!r} is not available; choose from {', '.join(devices)}")
    device = devices[0] if device == "auto" else device

    args = replace(args, env_id=resolve_env_id(args.env_id), oni_layers=layers, device=device)
    if args.buffer_size < (least := args.batch_size + args.history_length + 1):
        sys.exit(f"--buffer-size must be at least {least}, for a batch and its history")
    needed, memory = replay_bytes(args) / 1e9, psutil.virtual_memory().total / 1e9
    if needed > memory:
        fits = f"{memory:,.1f} GB, or room for under {args.buffer_size * memory / needed:,.0f}"
        sys.exit(f"--buffer-size needs {needed:,.1f} GB, and this machine has {fits}")
    return replace(args, run_dir=str(choose_folder(args)))


def replay_bytes(args: Args) -> int:
    slot = Replay(1, Game(args, 0).frame_shape, args.history_length)
    return args.buffer_size * sum(x.nbytes for x in slot.arrays().values())


def choose_folder(args: Args) -> Path:
    """--run-dir; else, to resume, the newest run that is most like this one; else a new folder."""
    if args.run_dir:
        return Path(args.run_dir).expanduser()
    positions = "".join(map(str, args.oni_layers))
    variant = f"oni{positions}_T{args.oni_iterations}" if args.oni else "plain"
    parts = [args.exp_name, args.env_id.removeprefix("MinAtar/"), variant, f"seed{args.seed}"]
    name = "__".join(filter(None, parts))
    earlier = sorted(Path("runs").glob(f"{glob.escape(name)}__*/args.json"), reverse=True)
    if args.resume and earlier:
        return min(earlier, key=lambda path: len(conflicts(args, read(path)))).parent
    return Path("runs", f"{name}__{datetime.now():%Y%m%d-%H%M%S-%f}")


def conflicts(args: Args, stored: dict[str, Any]) -> list[str]:
    """The flags that keep `args` from continuing a stored run."""
    return [
        f"{flag(name)} was {old}, not {new}"
        for name, new in asdict(args).items()
        if not np.array_equal(old := stored["args"].get(name), new)  # JSON made lists of tuples
        and name not in MAY_CHANGE
        and not (name == "total_timesteps" and new > old)
    ]


def read(path: Path) -> dict[str, Any]:
    """The content of args.json, checkpoint.pt or model.pt."""
    try:
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
        else:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.load does not look at the checksums
                    raise ValueError("a checksum is wrong")
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if content["format_version"] > FORMAT_VERSION:
            raise ValueError("a newer release wrote it")
    except Exception as error:
        sys.exit(f"Cannot read {path} ({error}); nothing was changed")
    return content


def write(path: Path, args: Args, **content: Any) -> None:
    content = {"format_version": FORMAT_VERSION, "args": asdict(args), **content}
    with replacing(path) as file:
        if path.suffix == ".json":
            file.write(json.dumps(content, indent=2).encode())
        else:
            torch.save(content, file)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole and on the disk."""
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except RuntimeError as error:  # torch.save hides a full disk, or Ctrl-C, behind its own error
        raise error.__context__ or error from None
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def claim(folder: Path, args: Args) -> Iterator[None]:
    """Hold the folder against other processes, if it is free or holds the run to resume."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / ".lock", timeout=0):
            if any(any(folder.glob(f)) for f in ("args.json", "checkpoint.pt", "model.pt", EVENTS)):
                if not args.resume:
                    sys.exit(f"{folder} holds a run: add --resume, or choose another --run-dir")
                if changed := conflicts(args, read(folder / "args.json")):
                    sys.exit(f"Cannot resume {folder}: {'; '.join(changed)}")
            yield
    except filelock.Timeout:
        sys.exit(f"{folder} is in use by a live run: stop it, or choose another --run-dir")
    except OSError as error:
        sys.exit(f"Cannot go on in --run-dir {folder}: {error}")
    except KeyboardInterrupt:
        say(f"Interrupted. To continue {folder}, run the same command with --resume")
        sys.exit(130)


def save_checkpoint(folder: Path, args: Args, state: State) -> None:
    event_sizes = {path.name: path.stat().st_size for path in folder.glob(EVENTS)}
    write(folder / "checkpoint.pt", args, event_sizes=event_sizes, **state.state_dict())


def rewind(folder: Path, args: Args, state: State) -> None:
    """Load the last checkpoint, if any, into a new state, and cut the curves back to its step."""
    event_sizes = {}
    if (path := folder / "checkpoint.pt").exists():
        saved = read(path)
        if changed := conflicts(args, saved):
            sys.exit(f"Cannot resume from {path}: {'; '.join(changed)}")
        state.load_state_dict(saved)
        event_sizes = saved["event_sizes"]
    write(folder / "args.json", args, versions={name: version(name) for name in LIBRARIES})
    for path in folder.glob(EVENTS):  # TensorBoard ignores purge_step, and would show points twice
        if path.name in event_sizes:
            os.truncate(path, event_sizes[path.name])
        else:
            path.unlink()


def is_finished(folder: Path, args: Args) -> bool:
    """Whether the run is at its last step. Refuses an extension that would redo a long run."""
    step = read(folder / "model.pt")["step"] if (folder / "model.pt").exists() else 0
    if step == args.total_timesteps:
        return True
    too_long_to_repeat = step > args.checkpoint_frequency + args.max_episode_steps
    if too_long_to_repeat and not (folder / "checkpoint.pt").exists():
        sys.exit(f"{folder} has no checkpoint.pt, so --total-timesteps cannot extend it")
    return False


# Training


def epsilon_at(step: int, args: Args) -> float:
    """start_e through the warm-up; then linear, to end_e at step exploration_steps or at once."""
    progress = (step - args.learning_starts) / max(args.exploration_steps - args.learning_starts, 1)
    return args.start_e + (args.end_e - args.start_e) * min(max(progress, 0), 1)


def learn(args: Args, state: State, writer: SummaryWriter) -> None:
    """DQN's loop, from `state` to the last step."""
    agent, replay, game, rng = state.agent, state.replay, state.game, state.rng
    first_step, start_time = state.step, time.perf_counter()
    steps = range(first_step + 1, args.total_timesteps + 1)
    for step in tqdm(steps, initial=first_step, total=steps.stop - 1, disable=None, smoothing=0):
        state.step = step
        if game.over:
            game.reset()
            replay.add_first(game.obs[-1])
        epsilon = epsilon_at(step, args)
        [action] = agent.act(game.obs[None], epsilon, rng)
        reward, terminated = game.step(action)
        replay.add(action, reward, game.obs[-1], terminated)

        learning = step > args.learning_starts
        if learning and step % args.train_frequency == 0:
            agent.update(replay.sample(args.batch_size, rng))
        if learning and step % args.target_network_frequency == 0:
            agent.update_target()

        last = step == args.total_timesteps
        evaluating = args.eval_frequency > 0 and (step % args.eval_frequency == 0 or last)
        if step % LOG_FREQUENCY == 0 or evaluating or last:
            speed = (step - first_step) / (time.perf_counter() - start_time)
            log(writer, args, step, {"charts/SPS": speed, "charts/epsilon": epsilon})
            if learning:
                log_statistics(writer, agent, replay, args, step)
        if evaluating:
            log_evaluation(writer, agent, args, step)
        if game.over:
            log(writer, args, step, {"charts/episodic_return": game.score})
            log(writer, args, step, {"charts/episodic_length": game.length})
            period, began = args.checkpoint_frequency, step - game.length
            due = period > 0 and step // period > began // period
            if due and not last:  # an extended run must not keep the last step's extra points
                writer.flush()
                save_checkpoint(Path(writer.log_dir), args, state)


def train(args: Args) -> Path:
    """Run, resume or extend the run that `args` describes, and return its folder."""
    args = resolve(args)
    folder = Path(str(args.run_dir))
    with claim(folder, args):
        if is_finished(folder, args):
            say(f"{folder} is finished; a larger --total-timesteps extends it")
            return folder
        state = State(args)
        rewind(folder, args, state)
        variant = f"DQN-ONI{list(args.oni_layers)}, T={args.oni_iterations}," if args.oni else "DQN"
        say(f"{variant} on {args.env_id}, seed {args.seed}, device {args.device}")
        say(f"Steps {state.step:,} to {args.total_timesteps:,}, logged in {folder}")
        size = tqdm.format_sizeof(replay_bytes(args), "B")
        say(f"A full replay needs {size} of memory, and twice that of disk to replace a checkpoint")
        if args.env_id not in REFERENCE_SCORES:
            say(f"The paper gives no reference scores for {args.env_id}: no normalized score")
        with SummaryWriter(folder, flush_secs=10) as writer:
            learn(args, state, writer)
        weights = state.agent.online.cpu().state_dict()
        write(folder / "model.pt", args, step=state.step, weights=weights)
    return folder


if __name__ == "__main__":
    threading.excepthook = lambda _: None  # the log's thread hands its errors to `train` as well
    train(tyro.cli(Args))
