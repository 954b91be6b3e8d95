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
import hashlib
import json
import os
import random as python_random  # an edit may give the name `random` to NumPy's
import re
import sys
import threading
import zipfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import distributions
from inspect import isroutine
from pathlib import Path
from typing import Annotated, Any, ClassVar, cast, get_args, get_type_hints

import filelock
import gymnasium as gym
import minatar.gym
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import Tensor, nn
from torch.serialization import get_unsafe_globals_in_checkpoint
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import oni


@dataclass  # a flag that is Annotated has its type, then its least and its greatest value
class Args:
    """Train DQN-ONI on MinAtar. Counts are agent steps unless their help says otherwise."""

    # Run
    env_id: str = "MinAtar/Asterix-v0"
    """asterix, space_invaders or seaquest (the paper's games), breakout or freeway"""
    seed: Annotated[int, 0, 2**32 - 1] = 1
    """decides the initial weights, the games, exploration and sampling"""
    exp_name: str = ""
    """a label to put before the name of the run's folder"""
    device: str = "auto"
    """cpu, cuda or cuda:N; auto is CUDA where there is one"""
    compile: bool = False
    """act and learn through CUDA graphs, which is faster; needs CUDA"""
    threads: Annotated[int, 1, 8192] = int(os.getenv("OMP_NUM_THREADS", "").split(",")[0] or 1)
    """CPU threads, by default OMP_NUM_THREADS or 1; another count rounds differently"""
    track: bool = False
    """also log to Weights & Biases, in the project that WANDB_PROJECT names"""
    total_timesteps: Annotated[int, 1, np.inf] = 5_000_000
    """length of the run (snrl)"""
    run_dir: str | None = None
    """where the run is stored; by default a new folder under runs/"""
    resume: bool = False
    """continue this command's run from its last checkpoint"""
    checkpoint_frequency: Annotated[int, 0, np.inf] = 100_000
    """steps between checkpoints, each taken when the game in progress ends; 0 for none (ours)"""

    # ONI
    oni: bool = True
    """--no-oni is plain DQN, from the same initial weights"""
    oni_layers: tuple[int, ...] = (-2,)
    """positions from the output: -2 is the hidden layer, -3 the last convolution (Section 3.5)"""
    oni_iterations: Annotated[int, 0, 20] = 1
    """Newton steps T (Section 4.2); 0 only centres and scales"""

    # Network
    conv_layers: Annotated[int, 1, 4] = 1
    """unpadded 3 x 3 convolutions (snrl)"""
    conv_channels: Annotated[int, 1, 256] = 16
    """channels of each convolution (snrl)"""
    hidden_dim: Annotated[int, 1, 8192] = 128
    """units of the hidden layer (snrl)"""

    # DQN
    gamma: Annotated[float, 0, 1] = 0.99
    """discount factor (Table 1)"""
    train_frequency: Annotated[int, 1, np.inf] = 4
    """steps between updates (Table 1)"""
    target_network_frequency: Annotated[int, 1, np.inf] = 8_000
    """steps between copies to the target network (Table 1)"""
    start_e: Annotated[float, 0, 1] = 1.0
    """exploration rate through the warm-up (Table 1)"""
    end_e: Annotated[float, 0, 1] = 0.01
    """final exploration rate (Table 1)"""
    exploration_steps: Annotated[int, 0, np.inf] = 250_000
    """the step, counting the warm-up, by which the rate has decayed linearly (Table 1)"""
    learning_starts: Annotated[int, 0, np.inf] = 20_000
    """warm-up steps before the first update (Table 1)"""
    buffer_size: Annotated[int, 1, np.inf] = 1_000_000
    """frames in the replay, one from each step and one from each reset (Table 1)"""
    batch_size: Annotated[int, 1, 8192] = 32
    """transitions per update (Table 1)"""
    history_length: Annotated[int, 1, 8192] = 4
    """frames in an observation, one from each of the last steps (Table 1)"""
    learning_rate: Annotated[float, 1e-30, 1e30] = 2.5e-4
    """Adam's learning rate (Table 1)"""
    adam_eps: Annotated[float, 1e-30, 1e30] = 3.125e-4
    """Adam's damping term (Table 1)"""
    action_repeat: ClassVar[int] = 1  # frames in a step; not a flag

    # Evaluation
    eval_frequency: Annotated[int, 0, np.inf] = 125_000
    """steps between evaluations (snrl), with one more at the last step; 0 for none"""
    eval_steps: Annotated[int, 1, np.inf] = 125_000
    """steps of an evaluation (Table 1), after which games in progress are played to their end"""
    eval_epsilon: Annotated[float, 0, 1] = 0.001
    """exploration rate in evaluation (Table 1)"""
    max_episode_steps: Annotated[int, 1, np.inf] = 27_000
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
        positions = nn.ModuleList([*self.convs, self.hidden, self.output])  # what ONI can reach
        if args.oni:
            oni.apply_oni(positions, args.oni_layers, args.oni_iterations)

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


def graphed(method: Callable[..., Any]) -> Callable[..., Any]:
    """With --compile, the method's kernels are recorded, and then launched as one CUDA graph."""

    def record(graph: torch.fx.GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
        launch: Any = torch._dynamo.lookup_backend("cudagraphs")(graph, examples)
        return lambda *inputs: [x.clone() for x in launch(*inputs)]  # the next launch overwrites x

    # If a Python number that the method reads has changed, dynamic=False records it again.
    compiled = cache(lambda: torch.compile(method, backend=record, dynamic=False))

    def call(agent: "Agent", *inputs: Any, **named: Any) -> Any:
        return (compiled() if agent.args.compile else method)(agent, *inputs, **named)

    return call


class Agent:
    def __init__(self, args: Args, frame_shape: tuple[int, ...], num_actions: int) -> None:
        self.args, self.num_actions = args, num_actions
        self.online = QNetwork(args, frame_shape, num_actions)
        self.online.to(args.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.online.eval()  # only `update` is in training mode, for edits such as dropout
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.optimizer = torch.optim.Adam(
            self.online.parameters(), args.learning_rate, eps=args.adam_eps, fused=True
        )
        oni.hold(self.online)  # run Algorithm 1 once for each V, not at every call
        oni.hold(self.target)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.args.device, non_blocking=True)

    @graphed
    def greedy(self, obs: Tensor) -> Tensor:
        return self.online(obs).argmax(dim=1)

    @torch.no_grad()  # a graph recorded under inference_mode breaks later ones: pytorch #135892
    def act(self, obs: np.ndarray, epsilon: float, rng: np.random.Generator) -> list[int]:
        """An epsilon-greedy action for each observation of a batch."""
        exploring = [i for i in range(len(obs)) if rng.random() < epsilon]
        actions = [0] * len(obs)
        if len(exploring) < len(obs):  # or the network would run for nothing
            actions = self.greedy(self.tensor(obs)).tolist()
        for i in exploring:
            actions[i] = int(rng.integers(self.num_actions))
        return actions

    @graphed
    def loss(self, *batch: Tensor) -> tuple[Tensor, Tensor]:
        """Eq. 8, and the Q(s, a) in it. A time limit is no termination: it bootstraps."""
        obs, action, reward, next_obs, terminated = batch
        with torch.no_grad():
            next_value = self.target(next_obs).amax(dim=1)
            td_target = reward + self.args.gamma * next_value * ~terminated
        q = self.online(obs).gather(1, action[:, None])[:, 0]
        return F.mse_loss(q, td_target), q

    def update(self, batch: Batch) -> None:
        self.online.train()
        loss, _ = self.loss(*map(self.tensor, batch))
        self.optimizer.zero_grad()
        loss.backward()  # reaches V through Algorithm 2
        self.optimizer.step()
        self.online.eval()

    def update_target(self) -> None:
        self.target.load_state_dict(self.online.state_dict())  # copies V, not W

    @torch.no_grad()
    def statistics(self, batch: Batch) -> dict[str, float]:
        """On a batch: the loss, Section 5.4's activation statistics, and layer -2's spectrum."""
        loss, q = self.loss(*map(self.tensor, batch))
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


# Replay
class Replay:
    """A ring that stores each frame once, with the action and reward that led to it."""

    def __init__(self, args: Args, frame_shape: tuple[int, ...]) -> None:
        self.size, self.history_length = args.buffer_size, args.history_length
        slots = capacity(args)
        self.count = 0  # frames ever added; frame i is in slot i % size
        self.frame = np.zeros((slots, *frame_shape), np.uint8)
        self.age = np.zeros(slots, np.int64)  # steps from the start of the game to this frame
        self.action = np.zeros(slots, np.int64)
        self.reward = np.zeros(slots, np.float32)
        self.terminated = np.zeros(slots, bool)

    def add_first(self, frame: np.ndarray) -> None:
        i = self.count % self.size
        np.copyto(self.frame[i], frame, "safe")  # unlike `=`, it refuses to round floats to bytes
        self.age[i] = 0
        self.count += 1

    def add(self, action: int, reward: float, next_frame: np.ndarray, terminated: bool) -> None:
        i = self.count % self.size
        self.frame[i], self.age[i] = next_frame, self.age[i - 1] + 1  # slot -1 is the ring's last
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
        frames = self.frame[i[:, None] - back]  # below slot 0, NumPy goes on from the ring's last
        return frames[:, :-1], self.action[i], self.reward[i], frames[:, 1:], self.terminated[i]


def capacity(args: Args) -> int:
    """The slots that the run can reach: with a reset, a step adds two frames."""
    return min(args.buffer_size, 2 * args.total_timesteps)


# Environment and score
NAMES = ("asterix", "breakout", "freeway", "seaquest", "space_invaders")
GAMES = {name.title().replace("_", ""): name for name in NAMES}  # by the name in their ids
REFERENCE_SCORES = {  # Section 4.1: random, max. They are for -v0, which has all six actions.
    "MinAtar/Asterix-v0": (0.49, 78.90),
    "MinAtar/SpaceInvaders-v0": (2.86, 360.92),
    "MinAtar/Seaquest-v0": (0.09, 93.91),
}


def normalized_score(env_id: str, score: float) -> float:
    """Eq. 11, in percent."""
    random, best = REFERENCE_SCORES[env_id]
    return 100 * (score - random) / (best - random)


class Game:
    """A MinAtar environment with a time limit. `obs` is its last frames: history x C x 10 x 10."""

    def __init__(self, args: Args, seed: int) -> None:
        game, revision = args.env_id.removeprefix("MinAtar/").split("-")
        env = minatar.gym.BaseEnv(GAMES[game], "rgb_array", use_minimal_action_set=revision == "v1")
        env.seed(seed)
        [env.np_random] = np.random.default_rng(seed).spawn(1)  # a wrapper may draw from it
        self.env = cast(Any, gym.wrappers.TimeLimit(env, args.max_episode_steps))
        height, width, channels = self.env.observation_space.shape
        self.frame_shape, self.num_actions = (channels, height, width), int(self.env.action_space.n)
        self.history_length, self.over = args.history_length, True

    def reset(self) -> None:
        frame, _ = self.env.reset()
        self.obs = np.empty((self.history_length, *self.frame_shape), np.uint8)
        np.copyto(self.obs, frame.transpose(2, 0, 1))  # fills the history, and refuses floats
        self.score, self.length, self.over = 0.0, 0, False

    def step(self, action: int) -> tuple[float, bool]:
        """The reward, and whether the game terminated. `obs` changes in place: copy to keep it."""
        frame, reward, terminated, truncated, _ = self.env.step(action)
        self.obs[:-1], self.obs[-1] = self.obs[1:], frame.transpose(2, 0, 1)
        self.score += float(reward)
        self.length += 1
        self.over = terminated or truncated
        return reward, terminated

    def render(self) -> Image.Image:
        image = Image.fromarray((255 * self.env.render()).astype(np.uint8))
        return image.resize((240, 240), Image.Resampling.NEAREST)

    def state_dict(self) -> dict[str, Any]:
        """All that outlives a game: the generators, and the action that may stick in the next."""
        game, rng = self.env.unwrapped.game, self.env.np_random.bit_generator.state
        _, key, at, *_ = game.random.get_state()
        return {"key": key.tolist(), "position": at, "last_action": game.last_action, "rng": rng}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        game, generator = self.env.unwrapped.game, self.env.np_random.bit_generator
        game.random.set_state(("MT19937", state["key"], state["position"]))
        game.last_action, generator.state = state["last_action"], state.get("rng", generator.state)


# Evaluation
EVAL_GAMES = 32  # played side by side, so that one call of the network serves them all
VIDEO_FRAMES = 2_000  # at most, one from each step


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


# Training
LOG_FREQUENCY = 1_000  # steps
STATISTICS_BATCH = 256  # transitions
EVALUATION, STATISTICS = 1, 2  # part of the seeds of their generators, which keeps the two apart


def epsilon_at(step: int, args: Args) -> float:
    """start_e through the warm-up; then linear, to end_e at step exploration_steps or at once."""
    progress = (step - args.learning_starts) / max(args.exploration_steps - args.learning_starts, 1)
    return args.start_e + (args.end_e - args.start_e) * min(max(progress, 0), 1)


def train(args: Args) -> Path:
    """Run, resume or extend the run that `args` describes, and return its folder."""
    args = resolve(args)
    game = Game(args, args.seed)
    args = prepare(args, game)
    seed_globals(args.seed)  # the initial weights
    rng = np.random.default_rng(args.seed)  # exploration and sampling
    agent = Agent(args, game.frame_shape, game.num_actions)
    replay = Replay(args, game.frame_shape)

    # The run saves these between games, and restores them on --resume.
    with Run(args, lambda: dict(rng=rng, game=game, agent=agent, replay=replay)).open() as run:
        for step in run.steps():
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

            # The rest only watches, with a copy of the agent and generators of its own.
            if game.over:
                run.log({"charts/episodic_return": game.score})
                run.log({"charts/episodic_length": game.length})
            if run.every(LOG_FREQUENCY) or run.every(args.eval_frequency):
                run.log({"charts/SPS": run.speed(), "charts/epsilon": epsilon})
                if learning:
                    with run.aside(STATISTICS) as (agent_copy, own_rng):
                        run.log(agent_copy.statistics(replay.sample(STATISTICS_BATCH, own_rng)))
            if run.every(args.eval_frequency):
                film: list[Image.Image] | None = [] if args.capture_video else None
                with run.aside(EVALUATION) as (agent_copy, own_rng):
                    scores = evaluate(agent_copy, args, own_rng, film)
                run.log({"eval/episodic_return": (score := float(np.mean(scores)))})
                if args.env_id in REFERENCE_SCORES:
                    run.log({"eval/normalized_score": normalized_score(args.env_id, score)})
                run.show(scores, film)
    return run.folder


# The method ends here. What follows checks the settings and keeps the run's folder.


def resolve(args: Args) -> Args:
    """The settings in their one clean form, on any machine. A bad one ends the program."""
    if args.buffer_size < (least := args.batch_size + args.history_length + 1):
        raise Stop(f"--buffer-size takes ints from {least}, not {args.buffer_size}")
    letters = re.sub(r"[\W_]|minatar|space", "", args.env_id.lower())  # the paper says "invaders"
    for game in GAMES:
        if match := re.fullmatch(f"{game.lower().removeprefix('space')}(v[01])?", letters):
            env_id = f"MinAtar/{game}-{match[1] or 'v0'}"
            return checked(replace(args, env_id=env_id), depth=args.conv_layers + 2)
    raise Stop(f"--env-id takes a MinAtar game ({', '.join(NAMES)}), not {args.env_id!r}")


# Flags, folder and checkpoint. From here on, the three scripts are the same to the letter.
FORMAT_VERSION = 3  # of args.json, checkpoint.pt and model.pt
MAY_CHANGE = {"run_dir", "resume", "device", "threads", "track", "total_timesteps", "capture_video"}
MAY_CHANGE |= {"checkpoint_frequency", "eval_frequency", "eval_steps", "eval_episodes", "compile"}
# Members that no checkpoint holds: a copy of --device, oni.py's and an RNN's caches, and hooks.
UNSAVED = {"device", "_held_at", "_flat_weight_refs", *(x for x in dir(nn.Module()) if "hook" in x)}
VERSIONS = {x.name: x.version for x in reversed([*distributions()])}  # the first on the path wins
# A run's code, as it was imported: this script, oni.py, and all that they import from beside them.
FILES, CODE = [Path(__file__), Path(oni.__file__)], dict[str, str]()
for source in FILES:  # the list grows
    CODE[source.name] = code = source.read_text("utf-8")
    imports = " ".join(re.findall(r"(?m)^ *(?:from \w+|import [\w, ]+)", code))
    names = set(re.split("[ ,]", imports)) - {"oni"}  # the oni.py that counts may be elsewhere
    FILES += [x for x in sorted(source.parent.glob("*.py")) if x.stem in names and x not in FILES]
    loaded = getattr(sys.modules.get(source.stem), "__spec__", None)  # a notebook keeps its imports
    if loaded and source != FILES[0] and vars(loaded).setdefault("code", code) != code:
        sys.exit(f"{source.name} has changed since it was imported: restart Python")
SCRIPT, DIGEST = FILES[0], hashlib.sha256("".join(CODE.values()).encode()).hexdigest()[:12]
# What an edit adds to a checkpoint may hold NumPy's arrays and numbers. These are what builds them.
NUMPY: list[Any] = [np.ndarray, np.dtype, np.zeros(0).__reduce__()[0], np.int8().__reduce__()[0]]
torch.serialization.add_safe_globals(NUMPY + [type(np.dtype(x)) for x in "?bBhHiIlLqQefd"])


class Stop(SystemExit, Exception):
    """Ends the program with one line. As an Exception, it also reaches the parent of a pool."""


def parse_flags(words: list[str] | None = None) -> Args:
    """tyro's flags. 1000000 may also be 1,000,000, 1e6 or 1M, and -2 -3 may be -2,-3 or [−2&−3]."""

    def count(words: list[str]) -> int:
        text = re.sub(r"[,_ ](?=\d{3}(?!\d))|\.0$", "", words[0].strip().lower())
        text = text.replace("k", "e3").replace("m", "e6")
        return int(float(text)) if "e" in text and float(text).is_integer() else int(text)

    def several(words: list[str]) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"[^\s,&()\[\]]+", " ".join(words).replace("−", "-"))))

    Spec = tyro.constructors.PrimitiveConstructorSpec
    one: Any = Spec(1, "INT", count, np.isscalar, lambda x: [str(x)])
    many: Any = Spec("*", "INT ...", several, np.iterable, lambda x: list(map(str, x)))
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda info: {int: one, tuple[int, ...]: many}.get(info.type))
    return tyro.cli(Args, args=words, registry=registry)


def checked(args: Args, depth: int) -> Args:
    """Hold each setting to the range on its field, and ONI to the `depth` layers that it has."""
    for name, hint in get_type_hints(Args, include_extras=True).items():
        if len(getattr(hint, "__metadata__", ())) == 2:
            (kind, low, high), x, flag = get_args(hint), getattr(args, name), name.replace("_", "-")
            if not low <= x <= high or kind(x) != x:
                raise Stop(f"--{flag} takes {kind.__name__}s from {low} to {high}, not {x}")
            setattr(args, name, kind(x))  # from Python, 1e6 is a float
    layers = tuple(sorted(set(map(int, args.oni_layers)), reverse=True))
    if not layers or not -depth <= min(layers) <= max(layers) <= -1:
        raise Stop(f"--oni-layers takes positions -{depth} to -1, such as -2 -3, not {layers}")
    if args.capture_video and not args.eval_frequency:
        raise Stop("--capture-video films an evaluation, so --eval-frequency must be above 0")
    if len(args.exp_name) > 40 or set(args.exp_name) & set('/\\:*?"<>|\n'):
        raise Stop('--exp-name names a folder: at most 40 characters, and none of /\\:*?"<>|')
    return replace(args, oni_layers=layers)


def prepare(args: Args, game: Game) -> Args:
    """Set this machine up for the run, or refuse it; and choose the device and the folder."""
    needed, memory = capacity(args) * np.prod(game.frame_shape), psutil.virtual_memory().total
    if needed > memory:
        raise Stop(f"--buffer-size needs {needed / 1e9:.1f} GB, and there is {memory / 1e9:.1f} GB")
    if args.track and "wandb" not in VERSIONS:
        raise Stop("--track needs Weights & Biases: pip install wandb")
    device, gpus = args.device.strip().lower().replace("gpu", "cuda"), torch.cuda.device_count()
    usable = torch.cuda.is_available()
    devices = ["cuda", *(f"cuda:{i}" for i in range(gpus)), "cpu"] if usable else ["cpu"]
    if gpus and not usable and device != "cpu":
        print(f"The GPU cannot be used: its driver may be too old for CUDA {torch.version.cuda}")
    if device not in ("auto", *devices):
        raise Stop(f"--device {args.device!r} is not available; choose from {', '.join(devices)}")
    if args.compile and (device == "cpu" or not usable):
        raise Stop("--compile needs CUDA, and this run would be on the CPU")
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)
    torch.set_num_threads(args.threads)
    torch.backends.cudnn.deterministic, torch.backends.cuda.matmul.allow_tf32 = True, False
    folder = Path(args.run_dir or choose_folder(args)).expanduser()
    return replace(args, device=devices[0] if device == "auto" else device, run_dir=str(folder))


def seed_globals(seed: int) -> None:
    """torch's generators, and those of `random` and `np.random`, which an edit may draw from."""
    torch.manual_seed(seed)
    python_random.seed(seed)
    np.random.seed(python_random.getrandbits(32))  # `seed` itself would repeat torch's bits


def choose_folder(args: Args) -> Path:
    """To resume, the furthest run with these settings and this code; else a new folder."""
    positions = "".join(map(str, args.oni_layers))
    variant = f"oni{positions}_T{args.oni_iterations}" if args.oni else "plain"
    renamed = re.sub("^(dqn_oni_minatar|dqn_oni_atari|drqv2_oni_dmc)$", "", SCRIPT.stem)
    parts = [args.exp_name, renamed, args.env_id.split("/")[-1], variant, f"seed{args.seed}"]
    name = "__".join(filter(None, parts)) + "__"
    named = [x for x in sorted(Path("runs").glob("*/args.json")) if x.parent.name.startswith(name)]
    alike = [x.parent for x in named if args.resume and not conflicts(args, read(x))]
    if same := [x for x in alike if read(x / "args.json").get("digest", "").endswith(DIGEST)]:
        return max(same, key=lambda folder: max(points(folder), default=(0,))[0])
    if alike:
        raise Stop(f"Code changed: drop --resume, or add --run-dir {' or '.join(map(str, alike))}")
    return Path("runs", f"{name}{datetime.now():%Y%m%d-%H%M%S-%f}")


def settings(args: Args) -> dict[str, Any]:
    return json.loads(json.dumps(asdict(args), default=str))


def conflicts(args: Args, stored: dict[str, Any]) -> list[str]:
    """The flags that keep `args` from continuing a stored run. One added since had its default."""
    old, new = settings(Args()) | json.loads(json.dumps(stored["args"])), settings(args)
    changed = [x for x in old if x not in MAY_CHANGE and old[x] != new.get(x, ...)]
    return [f"--{x.replace('_', '-')} was {old[x]}, not {new.get(x, 'gone')}" for x in changed]


def points(folder: Path) -> list[tuple[int, str, float]]:
    events = EventAccumulator(str(folder), {"scalars": 0}, purge_orphaned_data=False).Reload()
    return [(x.step, tag, x.value) for tag in events.Tags()["scalars"] for x in events.Scalars(tag)]


def read(path: Path) -> dict[str, Any]:
    """The content of args.json, checkpoint.pt or model.pt."""
    if path.suffix == ".json":
        content = json.loads(path.read_bytes())
    elif not zipfile.is_zipfile(path) or zipfile.ZipFile(path).testzip():  # torch.load does not
        raise Stop(f"Cannot read {path}: it is cut short or fails its checksums")
    else:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    if content["format_version"] > FORMAT_VERSION:
        raise Stop(f"Cannot read {path}: a newer release wrote it")
    if content["format_version"] == 1 and "agent" in content:
        content["agent"]["optimizer"] = content["agent"].pop("adam")
        del content["event_sizes"]  # where it would have cut the curves
    return content


def write(path: Path, args: Args, **content: Any) -> None:
    """The file takes the place of `path` only once it is whole and on the disk."""
    content = {"format_version": FORMAT_VERSION, "args": settings(args), **content}
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            if path.suffix == ".json":
                file.write(json.dumps(content, indent=2).encode())
            else:
                torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        if path.suffix == ".pt" and (unsafe := get_unsafe_globals_in_checkpoint(partial)):
            raise Stop(f"{path.name} cannot hold {', '.join(unsafe)}: see docs/editing.md")
        partial.replace(path)
    except RuntimeError as error:  # torch.save hides a full disk, or Ctrl-C, behind its own error
        raise error.__context__ or error from None
    finally:
        partial.unlink(missing_ok=True)


def state_of(x: Any, name: str, pieces: dict[str, Any]) -> Any:
    """All that can change in `x`. `pieces` gets each object on the way, by name: .agent.target"""
    pieces[name] = x
    if isinstance(x, np.random.Generator):
        return x.bit_generator.state
    if hasattr(x, "state_dict") and not isinstance(x, nn.Module):
        return x.state_dict()
    if isinstance(x, list | deque) or type(x) is tuple:
        items = [state_of(item, f"{name}.{i}", pieces) for i, item in enumerate(x)]
        return tuple(items) if isinstance(x, tuple) else items
    members = x if isinstance(x, dict) else getattr(x, "__dict__", None)
    if members is None or isinstance(x, Tensor | python_random.Random):
        return x.cpu() if isinstance(x, Tensor) else x  # `write` refuses a kind that is unknown
    state = {}
    for key, y in members.items():
        if isinstance(x, Replay) and isinstance(y, np.ndarray) and y.shape[:1] == x.age.shape:
            state[key] = torch.from_numpy(y[: x.count])  # the slots that are filled, with no copy
        elif not (isinstance(y, Args | Run | Path | type) or isroutine(y) or key in UNSAVED):
            state[key] = state_of(y, f"{name}.{key}", pieces)
    # A state dict lacks plain attributes and what is frozen. They go under "", which is no name.
    return x.state_dict() | {"": state} if isinstance(x, nn.Module) else state


def restore(x: Any, state: Any, name: str, made: dict[str, str]) -> Any:
    """`x` as it was: in place, as others may refer to it; if `made`, anew on that one's device."""
    if isinstance(x, nn.Module):
        restore(vars(x), state.pop("", {}), name, made)
    if hasattr(x, "load_state_dict"):
        x.load_state_dict(copy.deepcopy(state))  # or Adam would keep the file mapped
    elif isinstance(x, np.random.Generator):
        x.bit_generator.state = state
    elif type(state) in (list, tuple):
        old = dict(enumerate(x or ()))
        items = [restore(old.get(i), y, f"{name}.{i}", made) for i, y in enumerate(state)]
        if not isinstance(x, list | deque):
            return type(state)(items)
        x.clear()
        x.extend(items)
    elif isinstance(state, dict):
        x = {} if x is None else x
        members = x if isinstance(x, dict) else vars(x)
        for key, y in state.items():
            if key not in members and f"{name}.{key}" not in made:
                raise Stop(f"The checkpoint has {name}.{key}, which this script lacks")
            members[key] = restore(members.get(key), y, f"{name}.{key}", made)
    elif isinstance(x, np.ndarray) and name not in made:
        x[tuple(map(slice, state.shape))] = state  # of the replay, only the filled slots are stored
    elif isinstance(x, Tensor) and name not in made and 0 not in x.stride():  # 0: it is expanded
        x.requires_grad_(state.requires_grad).data.copy_(state)
    elif isinstance(state, Tensor):
        return state.to(made.get(name, getattr(x, "device", "cpu")), copy=True)
    else:
        return copy.deepcopy(state)
    return x


class Run:
    """A run's folder: its settings, its curves, and checkpoints of all that the rest depends on."""

    def __init__(self, args: Args, parts: Callable[[], dict[str, Any]]) -> None:
        state_of(parts(), "", built := dict[str, Any]())  # the pieces that a resume builds again
        self.args, self.parts = replace(args), parts  # the loop may change `args`, or swap a part
        self.folder, self.step, self.digest, self.built = Path(str(args.run_dir)), 0, DIGEST, built
        if odd := [k for k, x in parts().items() if np.isscalar(x) or type(x) in (set, tuple)]:
            raise Stop(f"A resume cannot set {', '.join(odd)} in `train`: keep it on the agent")

    @contextmanager
    def open(self) -> Iterator["Run"]:
        """Hold the folder against other processes, and go to where its run has got."""
        try:
            with filelock.FileLock(self.folder / ".lock", timeout=0), ExitStack() as closing:
                unfinished = self.start(closing)
                yield self
                if unfinished:
                    self.parts()["agent"].online.zero_grad()  # a graph may have reused their memory
                    self.save("model.pt", weights=self.parts()["agent"].online.cpu().state_dict())
        except filelock.Timeout as error:
            raise Stop(f"{self.folder} is in use: a live run holds {error.lock_file}") from None
        except OSError as error:
            raise Stop(f"Cannot go on in --run-dir {self.folder}: {error}") from None
        except KeyboardInterrupt:
            print(f"Interrupted. To continue {self.folder}, run the same command with --resume")
            sys.exit(130)

    def stored(self, name: str) -> dict[str, Any]:
        """A file of the run that these settings continue. That of any other run is refused."""
        if not self.args.resume:
            raise Stop(f"{self.folder} holds a run: add --resume, or choose another --run-dir")
        if changed := conflicts(self.args, content := read(self.folder / name)):
            raise Stop(f"Cannot resume {self.folder}: {'; '.join(changed)}")
        return content

    def start(self, closing: ExitStack) -> bool:
        """Restore the checkpoint, if there is one, and open the log. False if the run is over."""
        args, folder, total = self.args, self.folder, self.args.total_timesteps
        if any(any(folder.glob(x)) for x in ("args.json", "checkpoint.pt", "model.pt", "events.*")):
            self.digest = self.stored("args.json").get("digest", "unknown")
        if (folder / "model.pt").exists() and self.stored("model.pt")["step"] >= total:
            print(f"{folder} is finished; a larger --total-timesteps extends it")
            self.step = total
            return False
        if (folder / "checkpoint.pt").exists():
            saved = self.stored("checkpoint.pt")
            self.step, made = saved["step"], saved.get("made", {})
            if self.step > total:
                raise Stop(f"--total-timesteps must be at least {self.step:,}, where the run is")
            parts = {x: saved[x] for x in saved.keys() - {"format_version", "args", "step", "made"}}
            restore(self.parts(), parts, "", {x: args.device if made[x] else "cpu" for x in made})
        if not self.digest.endswith(DIGEST):
            print("The code has changed: from here on, this run mixes the two")
            self.digest += f"+{DIGEST}"
        about = {"script": SCRIPT.name, "digest": self.digest, "defaults": settings(Args())}
        write(folder / "args.json", args, versions=VERSIONS, **about)
        size = tqdm.format_sizeof(self.parts()["replay"].frame.nbytes, "B")
        print(f"Device {args.device}, threads {args.threads}. Replay {size}, twice that on disk")
        print(f"From {self.step or 'the beginning'} to step {total}, logged in {folder}")

        logged, frame = points(folder), self.step * args.action_repeat
        self.ends = defaultdict(lambda: -1, {tag: at for at, tag, _ in sorted(logged)})  # by tag
        again = [x for x in logged if x[0] > frame and x[1].startswith("losses/")]  # to check
        self.losses = {(at, tag): loss for at, tag, loss in reversed(again)}  # a step's first
        if self.step and not self.losses:
            print("No loss is logged past the checkpoint, so this resume cannot check itself")
        if args.track:
            import wandb

            tracker = wandb.init(name=folder.name, config=settings(args), sync_tensorboard=True)
            closing.enter_context(tracker)
        self.writer = closing.enter_context(SummaryWriter(folder, flush_secs=10))
        self.writer.add_text("hyperparameters", f"    {json.dumps(settings(args))}")
        return True

    def steps(self) -> Iterator[int]:
        """The steps that are left. After the first game to end in each period, a checkpoint."""
        first, total, period = self.step, self.args.total_timesteps, self.args.checkpoint_frequency
        began = datetime.now(UTC)
        self.speed = lambda: (self.step - first) / (datetime.now(UTC) - began).total_seconds()
        for step in tqdm(range(first + 1, total + 1), initial=first, total=total, disable=None):
            # A resume starts at a new game. Seeded at each, the global generators need no saving.
            if self.parts()["game"].over:
                seed_globals(hash((self.args.seed, step)))
            self.step = step
            yield step
            if (game := self.parts()["game"]).over and period and step % period < game.length:
                self.checkpoint()

    def checkpoint(self) -> None:
        """Of the pieces that the run has `made` since it began, a resume brings back only data."""
        made = {}  # whether each is on the run's device. The parts themselves are never among them
        state = state_of(self.parts(), "", pieces := dict[str, Any]())
        for name, x in pieces.items():
            built = self.built.get(name, ...)  # not None, which a piece may be
            is_object = hasattr(x, "__dict__") or isinstance(x, deque | np.random.Generator)
            is_new = is_object and not isinstance(x, Tensor | dict) and type(x) is not type(built)
            if is_new or isinstance(x, dict) and any(map(torch.is_tensor, x)):  # tensors as keys
                raise Stop(f"A resume could not bring back {name}: see docs/editing.md")
            if x is not built and not isinstance(built, nn.Parameter) and name[1:] not in state:
                made[name] = isinstance(x, Tensor) and x.device.type in self.args.device
        self.save("checkpoint.pt", made=made, **state)

    def save(self, name: str, **content: Any) -> None:
        if not nn.utils.get_total_norm(self.parts()["agent"].online.parameters()).isfinite():
            raise Stop(f"The weights are not finite at step {self.step:,}: training has diverged")
        self.writer.flush()  # no file is ever ahead of the curves
        write(self.folder / name, self.args, step=self.step, **content)

    def every(self, period: int) -> bool:
        """Whether this step is a multiple of `period`, or the last. A period of 0 is never."""
        return period > 0 and (self.step % period == 0 or self.step == self.args.total_timesteps)

    @contextmanager
    def aside(self, purpose: int) -> Iterator[tuple[Agent, np.random.Generator]]:
        """A copy of the agent, and a generator. Nothing done with them changes training."""
        state_of(agent := self.parts()["agent"], "", pieces := dict[str, Any]())
        tensors = [x for x in pieces.values() if isinstance(x, Tensor) and not x.is_leaf]
        memo: Any = {id(x): x.detach().clone() for x in tensors}  # deepcopy would refuse these
        memo[id(agent.args)] = replace(agent.args, compile=False)  # graphs are for training's sizes
        memo[id(self)] = mute = copy.copy(self)  # if the agent holds the run, its copy gets this
        mute.ends, mute.losses = defaultdict(lambda: sys.maxsize), {}  # all is logged already
        python_state, numpy_state = python_random.getstate(), np.random.get_state()
        with torch.random.fork_rng([] if self.args.device == "cpu" else [self.args.device]):
            rng = np.random.default_rng([self.args.seed, self.step, purpose])
            yield copy.deepcopy(agent, memo), rng
        python_random.setstate(python_state)
        np.random.set_state(numpy_state)

    def log(self, values: dict[str, float]) -> None:
        """Curves only grow. A loss that is computed again after a resume must be the logged one."""
        frame = self.step * self.args.action_repeat  # the paper's x-axis
        for tag, value in zip(values, map(float, values.values()), strict=True):
            if tag.startswith("losses/") and not np.isfinite(value):
                raise Stop(f"The loss is {value} at step {self.step:,}: training has diverged")
            if frame > self.ends[tag]:
                self.writer.add_scalar(tag, value, frame)
            elif (frame, tag) in self.losses and self.losses.pop((frame, tag)) != np.float32(value):
                tqdm.write("Losses differ from those logged: another machine, or unsaved state")
                self.losses.clear()
                self.log({"charts/resume_differs": 1})

    def show(self, scores: list[float], film: list[Image.Image] | None) -> None:
        tqdm.write(f"Step {self.step:,}: return {np.mean(scores):.2f} over {len(scores):,} games")
        if film:
            path = self.folder / f"eval-{self.step:09}.gif"
            film[0].save(path, save_all=True, append_images=film[1:], duration=60, loop=0)


def main() -> None:
    if hasattr(sys.stdout, "reconfigure"):  # a notebook's output lacks it
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    hook = threading.excepthook  # the log's thread hands a full disk to `train` as well
    threading.excepthook = lambda x: isinstance(x.exc_value, OSError) or hook(x)
    train(parse_flags())


if __name__ == "__main__":
    main()
