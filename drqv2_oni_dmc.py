# /// script
# requires-python = ">=3.11,<3.13"  # dm-control needs labmaze, which has no later wheel
# dependencies = [
#     "dm-control==1.0.54", "filelock==4.7.0", "mujoco==4.2.0", "numpy==2.4.6", "pillow==13.0.0",
#     "psutil==7.2.2", "tensorboard==2.22.0", "torch==2.13.0", "tqdm==4.70.2", "tyro==1.0.17",
# ]
# ///
"""DrQ-v2 with Critic-ONI on DeepMind Control: Sections 3.6 and 4.3 of "Controllable
Orthogonalization for Stabilizing Neural Network Training in Deep Reinforcement Learning".

    python drqv2_oni_dmc.py --env-id hopper-hop            # Critic-ONI[-2] at T=2
    python drqv2_oni_dmc.py --env-id hopper-hop --no-oni   # the paper's baseline
    tensorboard --logdir runs

Counts are agent steps. A step is two frames of the simulator, of which the second is rendered as an
image; a game is an episode. The paper keeps the published agent of its reference 10 (Yarats et al.
2021): "DrQ-v2" marks a default from there, and "ours" a choice of our own. That agent has no target
actor, although Eq. 9 shows one.
"""

import copy
import glob
import json
import logging
import math
import os
import re
import sys
import threading
import time
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from fractions import Fraction
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, BinaryIO, cast

import filelock
import numpy as np
import psutil
import torch
import torch._dynamo  # with a CUDA build and Mesa, Adam crashes if this comes after dm_control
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
# A default of None is for `task_settings` to fill in.
TaskCount = Annotated[Any, Spec(1, "INT", parse_count, lambda _: True, lambda _: ["by task"])]
TaskRate = Annotated[
    Any, Spec(1, "FLOAT", lambda words: float(words[0]), lambda _: True, lambda _: ["by task"])
]


@dataclass
class Args:
    """Train DrQ-v2 with Critic-ONI. Counts are agent steps unless their help says otherwise."""

    # Run
    env_id: str = "cheetah-run"
    """one of the paper's fifteen tasks, such as hopper-hop, or one of DrQ-v2's nine easy ones"""
    seed: int = 1
    """decides the initial weights, the games, exploration and sampling"""
    exp_name: str = ""
    """a label to put before the name of the run's folder"""
    device: str = "auto"
    """cpu, cuda or cuda:N; auto is CUDA where there is one"""
    total_timesteps: TaskCount = None
    """length of the run: 1.55M steps, or 550k for an easy task and 15.05M for humanoid (DrQ-v2)"""
    run_dir: str | None = None
    """where the run is stored; by default a new folder under runs/"""
    resume: bool = False
    """continue this command's run from its last checkpoint"""
    checkpoint_frequency: Count = 100_000
    """steps between checkpoints, each taken when the game in progress ends; 0 for none (ours)"""

    # ONI
    oni: bool = True
    """--no-oni is plain DrQ-v2, from the same initial weights"""
    oni_layers: Positions = (-2,)
    """positions from each critic's output: -2 is the 1024-to-1024 layer (Section 3.6)"""
    oni_iterations: int = 2
    """Newton steps T (Section 4.3); 0 only centres and scales"""

    # Network
    feature_dim: TaskCount = None
    """features after a projection: 50 (Table 2), or 100 for humanoid (DrQ-v2)"""
    hidden_dim: int = 1024
    """units of each hidden layer (Table 2)"""

    # DrQ-v2
    buffer_size: TaskCount = None
    """images in the replay, one from each step and one from each reset: 1M (Table 2), or 100k for
    quadruped-run (DrQ-v2)"""
    action_repeat: int = 2
    """frames in a step (Table 2)"""
    seed_frames: Count = 4_000
    """warm-up frames before the first update (Table 2)"""
    exploration_steps: Count = 2_000
    """first steps, whose actions are uniform (Table 2)"""
    n_step: TaskCount = None
    """steps of reward in a target: 3 (Table 2), or 1 for walker (DrQ-v2)"""
    batch_size: TaskCount = None
    """transitions per update: 256 (Table 2), or 512 for walker (DrQ-v2)"""
    gamma: float = 0.99
    """discount factor (Table 2)"""
    learning_rate: TaskRate = None
    """Adam's learning rate: 1e-4 (Table 2), or 8e-5 for humanoid (DrQ-v2)"""
    train_frequency: Count = 2
    """steps between updates (Table 2)"""
    tau: float = 0.01
    """share of the critic that the target takes after each update (Table 2)"""
    stddev_clip: float = 0.3
    """limit on the action noise in an update (Table 2)"""
    start_stddev: float = 1.0
    """standard deviation of the action noise at the start (DrQ-v2)"""
    end_stddev: float = 0.1
    """its final value (DrQ-v2)"""
    stddev_steps: TaskCount = None
    """the step by which it has decayed linearly: 100k, 500k or 2M (DrQ-v2)"""
    history_length: int = 3
    """images in an observation, one from each of the last steps (DrQ-v2)"""

    # Evaluation
    eval_frequency: Count = 5_000
    """steps between evaluations, from step 0 (DrQ-v2), with one more at the last; 0 for none"""
    eval_episodes: Count = 10
    """games in an evaluation, played with the mean action (DrQ-v2)"""
    max_episode_steps: Count = 1_000
    """time limit of a game, in training and in evaluation; a task also has its own (ours)"""
    capture_video: bool = False
    """save a GIF of one game at each evaluation"""


# Networks (Figure 2)

ENCODED = 32 * 35 * 35  # features from the encoder
PAD = 4  # pixels by which the augmentation may move an image, each way


class Encoder(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList([nn.Conv2d(channels, 32, kernel_size=3, stride=2)])
        self.convs.extend(nn.Conv2d(32, 32, kernel_size=3) for _ in range(3))

    def forward(self, obs: Tensor) -> Tensor:
        """From bytes of batch x (history x 3) x 84 x 84."""
        x = obs.contiguous(memory_format=torch.channels_last).float().div_(255).sub_(0.5)
        for conv in self.convs:
            x = conv(x).relu_()
        return x.permute(0, 2, 3, 1).flatten(1)  # in the order of channels-last memory: no copy


def projection(feature_dim: int) -> nn.Module:
    return nn.Sequential(nn.Linear(ENCODED, feature_dim), nn.LayerNorm(feature_dim), nn.Tanh())


class Head(nn.Module):
    def __init__(self, inputs: int, hidden_dim: int, outputs: int) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, hidden_dim)  # position -3
        self.hidden = nn.Linear(hidden_dim, hidden_dim)  # position -2
        self.output = nn.Linear(hidden_dim, outputs)  # position -1

    def features(self, x: Tensor) -> Tensor:
        """The penultimate layer's activations."""
        return self.hidden(self.first(x).relu()).relu()

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.features(x))


class Critic(nn.Module):
    """Q_1 and Q_2, which share a projection."""

    def __init__(self, args: Args, action_dim: int) -> None:
        super().__init__()
        self.projection = projection(args.feature_dim)
        self.q1 = Head(args.feature_dim + action_dim, args.hidden_dim, 1)
        self.q2 = Head(args.feature_dim + action_dim, args.hidden_dim, 1)
        if args.oni:
            for q in (self.q1, self.q2):
                oni.apply_oni(q, args.oni_layers, args.oni_iterations)

    def inputs(self, encoded: Tensor, action: Tensor) -> Tensor:
        return torch.cat([self.projection(encoded), action], dim=1)

    def forward(self, encoded: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        x = self.inputs(encoded, action)
        return self.q1(x)[:, 0], self.q2(x)[:, 0]


class Networks(nn.Module):
    """All that is trained. The actor gives the mean action."""

    def __init__(self, args: Args, frame_shape: tuple[int, ...], action_dim: int) -> None:
        super().__init__()
        self.encoder = Encoder(args.history_length * frame_shape[0])
        head = Head(args.feature_dim, args.hidden_dim, action_dim)
        self.actor = nn.Sequential(projection(args.feature_dim), head, nn.Tanh())
        self.critic = Critic(args, action_dim)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.orthogonal_(layer.weight, 2**0.5 if isinstance(layer, nn.Conv2d) else 1)
                nn.init.zeros_(cast(Tensor, layer.bias))


# Agent

Batch = tuple[np.ndarray, ...]  # obs, action, n-step return, obs n steps later, discount


class Agent:
    def __init__(self, args: Args, frame_shape: tuple[int, ...], action_dim: int) -> None:
        self.tau, self.stddev_clip, self.device = args.tau, args.stddev_clip, args.device
        self.online = Networks(args, frame_shape, action_dim)
        self.online.to(args.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.target = copy.deepcopy(self.online.critic).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.online.parameters(), args.learning_rate, fused=True)
        oni.hold(self.online)  # run Algorithm 1 once for each V, not at every call
        oni.hold(self.target)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def augment(self, obs: Tensor, rng: np.random.Generator) -> Tensor:
        """Shift each observation by whole pixels, and fill the gap by repeating its edge."""
        shift = rng.integers(-PAD, PAD + 1, size=(2, len(obs), 1))
        rows, columns = self.tensor(np.clip(np.arange(84) + shift, 0, 83))
        each = torch.arange(len(obs), device=obs.device)[:, None, None]
        shifted = obs.flatten(1, 2)[each, :, rows[:, :, None], columns[:, None, :]]
        return shifted.permute(0, 3, 1, 2)  # indexing put the channels last

    def policy(
        self, encoded: Tensor, stddev: float, clip: float, rng: np.random.Generator
    ) -> Tensor:
        """The actor's action with Gaussian noise, kept just inside [-1, 1]."""
        mean = self.online.actor(encoded)
        noise = stddev * rng.standard_normal(mean.shape, np.float32)
        action = mean + self.tensor(noise.clip(-clip, clip))
        clamped = action.detach().clamp(-1 + 1e-6, 1 - 1e-6)
        return clamped + (action - action.detach())  # the gradient passes straight through

    @torch.inference_mode()
    def act(self, obs: np.ndarray, stddev: float, rng: np.random.Generator) -> np.ndarray:
        """An action for each observation of a batch. Here the noise is not clipped."""
        encoded = self.online.encoder(self.tensor(obs).flatten(1, 2))
        return self.policy(encoded, stddev, math.inf, rng).cpu().numpy()

    def critic_loss(
        self, batch: Batch, stddev: float, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Eq. 9, summed over both critics; and the encoded observations. The target spans n steps,
        and takes the lower target critic at the online actor's noisy action."""
        obs, action, n_step_return, next_obs, discount = map(self.tensor, batch)
        encoded = self.online.encoder(self.augment(obs, rng))
        with torch.no_grad():
            next_encoded = self.online.encoder(self.augment(next_obs, rng))
            next_action = self.policy(next_encoded, stddev, self.stddev_clip, rng)
            next_value = torch.minimum(*self.target(next_encoded, next_action))
            td_target = n_step_return + discount * next_value
        q1, q2 = self.online.critic(encoded, action)
        return F.mse_loss(q1, td_target) + F.mse_loss(q2, td_target), encoded.detach()

    def actor_loss(self, encoded: Tensor, stddev: float, rng: np.random.Generator) -> Tensor:
        """Its gradient is minus Eq. 10, with the lower of the two critics at a noisy action."""
        action = self.policy(encoded, stddev, self.stddev_clip, rng)
        return -torch.minimum(*self.online.critic(encoded, action)).mean()

    def descend(self, loss: Tensor, *networks: nn.Module) -> None:
        """One step of these networks alone: Adam skips a parameter that has no gradient."""
        self.optimizer.zero_grad()
        loss.backward(inputs=[p for network in networks for p in network.parameters()])
        self.optimizer.step()

    def update(self, batch: Batch, stddev: float, rng: np.random.Generator) -> None:
        loss, encoded = self.critic_loss(batch, stddev, rng)
        self.descend(loss, self.online.encoder, self.online.critic)  # reaches V by Algorithm 2
        self.descend(self.actor_loss(encoded, stddev, rng), self.online.actor)
        self.update_target()

    @torch.no_grad()
    def update_target(self) -> None:
        for old, new in zip(self.target.parameters(), self.online.critic.parameters(), strict=True):
            old.lerp_(new, self.tau)  # averages V, not W

    @torch.no_grad()
    def statistics(self, batch: Batch, stddev: float, rng: np.random.Generator) -> dict[str, float]:
        """On a batch: the losses, and Q_1's activation statistics and spectrum at layer -2."""
        loss, encoded = self.critic_loss(batch, stddev, rng)
        critic = self.online.critic
        activation = critic.q1.features(critic.inputs(encoded, self.tensor(batch[1])))
        layer = critic.q1.hidden
        W: Tensor = layer.weight
        if isinstance(layer, oni.ONILinear):
            W = oni.orthogonalize(layer.weight, layer.T)
        singular = torch.linalg.svdvals(W.nan_to_num().T)  # a NaN is for the loss to report
        return {
            "losses/critic_loss": loss.item(),
            "losses/actor_loss": self.actor_loss(encoded, stddev, rng).item(),
            "losses/q_values": critic.q1.output(activation).mean().item(),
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
    """A ring that stores each image once, with the action and reward that led to it."""

    def __init__(self, args: Args, frame_shape: tuple[int, ...], action_dim: int) -> None:
        size = args.buffer_size
        self.size, self.history_length = size, args.history_length
        self.n_step, self.gamma = args.n_step, args.gamma
        self.count = 0  # images ever added; image i is in slot i % size
        self.frame = np.zeros((size, *frame_shape), np.uint8)
        self.age = np.zeros(size, np.int64)  # steps from the start of the game to this image
        self.action = np.zeros((size, action_dim), np.float32)
        self.reward = np.zeros(size, np.float32)
        self.terminated = np.zeros(size, bool)

    def add_first(self, frame: np.ndarray) -> None:
        i = self.count % self.size
        self.frame[i], self.age[i] = frame, 0
        self.count += 1

    def add(
        self, action: np.ndarray, reward: float, next_frame: np.ndarray, terminated: bool
    ) -> None:
        i = self.count % self.size
        self.frame[i], self.age[i] = next_frame, self.age[i - 1] + 1
        self.action[i], self.reward[i], self.terminated[i] = action, reward, terminated
        self.count += 1

    def sample(self, n: int, rng: np.random.Generator) -> Batch:
        """A batch of n windows, each of n_step steps within one game: uniform, with replacement."""
        # Once the ring has wrapped, its oldest images have lost their history.
        lost = self.history_length + self.n_step - 1
        oldest = 0 if self.count <= self.size else self.count - self.size + lost
        i = rng.integers(oldest, self.count, n) % self.size  # the image that ends the window
        while (early := self.age[i] < self.n_step).any():
            i[early] = rng.integers(oldest, self.count, early.sum()) % self.size
        steps = i[:, None] + np.arange(1 - self.n_step, 1)  # the slots of its actions and rewards
        powers = self.gamma ** np.arange(self.n_step + 1, dtype=np.float32)
        n_step_return = (self.reward[steps] * powers[:-1]).sum(axis=1)
        discount = powers[-1] * ~self.terminated[i]  # a time limit is no termination: it bootstraps
        obs, next_obs = self.stack(i - self.n_step), self.stack(i)
        return obs, self.action[steps[:, 0]], n_step_return, next_obs, discount

    def stack(self, i: np.ndarray) -> np.ndarray:
        """Look back no further than a game's first image, which repeats, as in `Game.reset`."""
        back = np.minimum(np.arange(self.history_length - 1, -1, -1), self.age[i, None])
        return self.frame[i[:, None] - back]

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}

    def state_dict(self) -> dict[str, Any]:
        views = {name: torch.from_numpy(x[: self.count]) for name, x in self.arrays().items()}
        return {"count": self.count, **views}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        for name, x in self.arrays().items():
            x[: self.count] = state[name].numpy()


# Environment

EASY = (
    *("cartpole-balance", "cartpole-balance-sparse", "cartpole-swingup", "cup-catch"),
    *("finger-spin", "hopper-stand", "pendulum-swingup", "walker-stand", "walker-walk"),
)
MEDIUM = (  # Section 4.3's twelve
    *("acrobot-swingup", "cartpole-swingup-sparse", "cheetah-run", "finger-turn-easy"),
    *("finger-turn-hard", "hopper-hop", "quadruped-run", "quadruped-walk", "reach-duplo"),
    *("reacher-easy", "reacher-hard", "walker-run"),
)
HARD = ("humanoid-stand", "humanoid-walk", "humanoid-run")  # Figure 9
TASKS = sorted(EASY + MEDIUM + HARD)


def task_settings(env_id: str, action_repeat: int) -> dict[str, Any]:
    """The defaults that depend on the task: Table 2's, with DrQ-v2's published departures."""
    frames, stddev_steps = 3_100_000, 500_000
    if env_id in EASY:
        frames, stddev_steps = 1_100_000, 100_000
    if env_id in HARD:
        frames, stddev_steps = 30_100_000, 2_000_000
    walker, humanoid = env_id.startswith("walker"), env_id.startswith("humanoid")
    return {
        "total_timesteps": frames // action_repeat,
        "stddev_steps": stddev_steps,
        "n_step": 1 if walker else 3,
        "batch_size": 512 if walker else 256,
        "buffer_size": 100_000 if env_id == "quadruped-run" else 1_000_000,
        "learning_rate": 8e-5 if humanoid else 1e-4,
        "feature_dim": 100 if humanoid else 50,
    }


def resolve_env_id(typed: str) -> str:
    """The paper's name of a task, in whatever case and punctuation it was typed."""
    letters = re.sub(r"[\W_]", "", typed.lower())
    letters = re.sub("^(dmcontrol|dmc)?(ballin)?|(vision)?(v0)?$", "", letters)
    for task in TASKS:
        if letters == task.replace("-", ""):
            return task
    sys.exit(f"--env-id {typed!r} is not one of the tasks; choose from {', '.join(TASKS)}")


def load_task(env_id: str, seed: int) -> Any:
    """The environment. dm_control picks its renderer when it is imported, so that happens here."""
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")  # it needs no display
    try:
        from dm_control import manipulation, mujoco, suite

        mujoco.Physics.from_xml_string("<mujoco/>").render(1, 1)
    except ModuleNotFoundError:
        raise
    except Exception as error:
        advice = "on Debian or Ubuntu, EGL needs `apt install libegl1 libgl1-mesa-dri`"
        sys.exit(f"Cannot render with MUJOCO_GL={os.getenv('MUJOCO_GL')} ({error!r}); {advice}")
    logging.getLogger("absl").setLevel(logging.ERROR)  # or each cheetah warns of its deprecated XML
    if env_id == "reach-duplo":  # reach_duplo_vision is this task, but renders at every frame
        return manipulation.load("reach_duplo_features", seed)
    domain, task = env_id.replace("-", "_").split("_", 1)
    return suite.load(domain.replace("cup", "ball_in_cup"), task, {"random": seed})


class Game:
    """A task with a time limit. `obs` is its last images: history x 3 x 84 x 84."""

    frame_shape = (3, 84, 84)

    def __init__(self, args: Args, seed: int) -> None:
        self.env = load_task(args.env_id, seed)
        domain = args.env_id.split("-")[0]
        self.camera = {"quadruped": 2, "reach": "front_close"}.get(domain, 0)
        self.random = self.env.random_state if domain == "reach" else self.env.task.random
        self.bounds = self.env.action_spec()
        self.action_dim, self.action_repeat = self.bounds.shape[0], args.action_repeat
        self.history_length, self.max_episode_steps = args.history_length, args.max_episode_steps
        self.over = True

    def reset(self) -> None:
        self.env.reset()
        self.obs = np.empty((self.history_length, *self.frame_shape), np.uint8)
        self.obs[:] = self.look(84).transpose(2, 0, 1)  # the first image fills the history
        self.score, self.length, self.over = 0.0, 0, False

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        """The reward, and whether the game terminated. `obs` changes in place: copy to keep it."""
        low, high = self.bounds.minimum, self.bounds.maximum
        control = low + (high - low) / 2 * (action.astype(float) + 1)  # from [-1, 1]
        reward = 0.0
        for _ in range(self.action_repeat):
            time_step = self.env.step(control)
            reward += float(time_step.reward)
            if time_step.last():
                break
        self.obs[:-1], self.obs[-1] = self.obs[1:], self.look(84).transpose(2, 0, 1)
        self.score += reward
        self.length += 1
        self.over = time_step.last() or self.length >= self.max_episode_steps
        return reward, time_step.discount == 0

    def look(self, side: int) -> np.ndarray:
        return self.env.physics.render(side, side, self.camera)  # duplo's reset replaces `physics`

    def render(self) -> Image.Image:
        return Image.fromarray(self.look(240))

    def close(self) -> None:
        self.env.physics.free()  # and with it the renderer's memory

    def state_dict(self) -> dict[str, Any]:
        """All that outlives a game: the generator."""
        name, key, *rest = self.random.get_state()
        return {"random": (name, key.tolist(), *rest)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.random.set_state(state["random"])


# Evaluation

EVAL_GAMES = 5  # played side by side, so that one call of the network serves them all
LOG_FREQUENCY = 1_000  # steps
STATISTICS_BATCH = 256  # transitions


def evaluate(
    agent: Agent, args: Args, rng: np.random.Generator, film: list[Image.Image] | None = None
) -> list[float]:
    """Scores of whole games, played with the mean action."""
    seeds = rng.integers(2**32, size=min(EVAL_GAMES, args.eval_episodes))
    scores: list[float] = []
    with ExitStack() as stack:
        games = [stack.enter_context(closing(Game(args, int(seed)))) for seed in seeds]
        while playing := games[: args.eval_episodes - len(scores)]:
            for game in playing:
                game.reset()
            while playing:
                actions = agent.act(np.stack([game.obs for game in playing]), 0, rng)
                for game, action in zip(playing, actions, strict=True):
                    game.step(action)
                if film is not None:
                    film.append(games[0].render())
                    if games[0].over:
                        film = None
                scores += [game.score for game in playing if game.over]
                playing = [game for game in playing if not game.over]
    return scores


def log_evaluation(writer: SummaryWriter, agent: Agent, args: Args, step: int) -> None:
    film: list[Image.Image] = []
    rng = np.random.default_rng([args.seed, step, 1])  # its own, so that training is left as it is
    scores = evaluate(agent, args, rng, film if args.capture_video else None)
    score = float(np.mean(scores))
    log(writer, args, step, {"eval/episodic_return": score})
    if film:
        with replacing(Path(writer.log_dir, f"eval-{step:09}.gif")) as file:
            film[0].save(file, "GIF", save_all=True, append_images=film[1:], duration=40, loop=0)
    say(f"Step {step:,}: evaluation return {score:.2f} over {len(scores):,} games")


def log_statistics(
    writer: SummaryWriter, agent: Agent, replay: Replay, args: Args, step: int
) -> None:
    rng = np.random.default_rng([args.seed, step, 2])
    statistics = agent.statistics(replay.sample(STATISTICS_BATCH, rng), stddev_at(step, args), rng)
    if not math.isfinite(loss := statistics["losses/critic_loss"]):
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
        self.rng = np.random.default_rng(args.seed)  # noise, sampling and augmentation
        self.game = Game(args, args.seed)
        self.agent = Agent(args, self.game.frame_shape, self.game.action_dim)
        self.replay = Replay(args, self.game.frame_shape, self.game.action_dim)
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
LIBRARIES = ("torch", "numpy", "dm-control", "mujoco", "tensorboard", "tyro")
MAY_CHANGE = {  # when a run resumes; total_timesteps may also grow
    *("run_dir", "resume", "device", "checkpoint_frequency"),
    *("eval_frequency", "eval_episodes", "capture_video"),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def resolve(args: Args) -> Args:
    """The settings in their one clean form. A bad one ends the program before it writes a file."""
    env_id = resolve_env_id(args.env_id)
    by_task = task_settings(env_id, max(1, args.action_repeat))
    args = replace(args, **{n: x for n, x in by_task.items() if getattr(args, n) is None})
    ranges = {
        ("seed",): (0, 2**32 - 1),
        ("gamma", "tau"): (0, 1),
        ("learning_rate",): (1e-30, 1e30),
        ("start_stddev", "end_stddev", "stddev_clip"): (0, 1e30),
        ("action_repeat", "n_step"): (1, 1_000),
        ("total_timesteps", "train_frequency"): (1, 1e15),
        ("buffer_size", "eval_episodes", "max_episode_steps"): (1, 1e15),
        ("seed_frames", "exploration_steps", "stddev_steps"): (0, 1e15),
        ("eval_frequency", "checkpoint_frequency"): (0, 1e15),
        ("oni_iterations",): (0, 100),
        ("history_length",): (1, 256),
        ("feature_dim", "hidden_dim", "batch_size"): (1, 8192),
    }
    for names, (low, high) in ranges.items():
        for name in names:
            value, kind = getattr(args, name), type(by_task.get(name, getattr(Args, name)))
            if not low <= value <= high or kind(value) != value:
                accepts = f"{kind.__name__}s from {low} to {high:.10g}"
                sys.exit(f"{flag(name)} takes {accepts}, not {value}")
            args = replace(args, **{name: kind(value)})  # from Python, 1e6 or a NumPy number
    if args.capture_video and not args.eval_frequency:
        sys.exit("--capture-video films an evaluation, so --eval-frequency must be above 0")
    layers = tuple(sorted(set(map(int, args.oni_layers)), reverse=True))
    depth = 3  # learnable layers of a critic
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

    args = replace(args, env_id=env_id, oni_layers=layers, device=device)
    frames = 250 if env_id == "reach-duplo" else 1_000  # in a game
    if args.n_step > (steps := min(args.max_episode_steps, math.ceil(frames / args.action_repeat))):
        sys.exit(f"--n-step must be at most {steps}, the steps in a game")
    if args.buffer_size < (least := args.batch_size + args.history_length + 2 * args.n_step):
        sys.exit(f"--buffer-size must be at least {least}, for a batch and its history")
    needed, memory = replay_bytes(args) / 1e9, psutil.virtual_memory().total / 1e9
    if needed > memory:
        fits = f"{memory:,.1f} GB, or room for under {args.buffer_size * memory / needed:,.0f}"
        sys.exit(f"--buffer-size needs {needed:,.1f} GB, and this machine has {fits}")
    return replace(args, run_dir=str(choose_folder(args)))


def replay_bytes(args: Args) -> int:
    with closing(Game(args, 0)) as game:
        slot = Replay(replace(args, buffer_size=1), game.frame_shape, game.action_dim)
    return args.buffer_size * sum(x.nbytes for x in slot.arrays().values())


def choose_folder(args: Args) -> Path:
    """--run-dir; else, to resume, the newest run that is most like this one; else a new folder."""
    if args.run_dir:
        return Path(args.run_dir).expanduser()
    positions = "".join(map(str, args.oni_layers))
    variant = f"oni{positions}_T{args.oni_iterations}" if args.oni else "plain"
    parts = [args.exp_name, args.env_id, variant, f"seed{args.seed}"]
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


def stddev_at(step: int, args: Args) -> float:
    """Linear, from start_stddev at step 0 to end_stddev at step stddev_steps."""
    progress = step / max(args.stddev_steps, 1)
    return args.start_stddev + (args.end_stddev - args.start_stddev) * min(progress, 1)


def learn(args: Args, state: State, writer: SummaryWriter) -> None:
    """DrQ-v2's loop, from `state` to the last step."""
    agent, replay, game, rng = state.agent, state.replay, state.game, state.rng
    if state.step == 0 and args.eval_frequency > 0:
        say("Evaluating the untrained agent, which takes minutes if rendering is in software")
        log_evaluation(writer, agent, args, 0)
    first_step, start_time = state.step, time.perf_counter()
    steps = range(first_step + 1, args.total_timesteps + 1)
    for step in tqdm(steps, initial=first_step, total=steps.stop - 1, disable=None, smoothing=0):
        state.step = step
        if game.over:
            game.reset()
            replay.add_first(game.obs[-1])
        stddev = stddev_at(step, args)
        if step <= args.exploration_steps:
            action = rng.uniform(-1, 1, game.action_dim).astype(np.float32)
        else:
            [action] = agent.act(game.obs[None], stddev, rng)
        if np.isnan(action).any():  # MuJoCo would fail on it before the loss is next logged
            sys.exit(f"The action is nan at step {step:,}: training has diverged")
        reward, terminated = game.step(action)
        replay.add(action, reward, game.obs[-1], terminated)

        learning = step * args.action_repeat >= args.seed_frames and step >= args.n_step
        if learning and step % args.train_frequency == 0:
            agent.update(replay.sample(args.batch_size, rng), stddev, rng)

        last = step == args.total_timesteps
        evaluating = args.eval_frequency > 0 and (step % args.eval_frequency == 0 or last)
        if step % LOG_FREQUENCY == 0 or evaluating or last:
            speed = (step - first_step) / (time.perf_counter() - start_time)
            log(writer, args, step, {"charts/SPS": speed, "charts/stddev": stddev})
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
        variant = f"-ONI{list(args.oni_layers)}, T={args.oni_iterations}," if args.oni else ""
        say(f"DrQ-v2{variant} on {args.env_id}, seed {args.seed}, device {args.device}")
        say(" ".join(f"{flag(n)} {getattr(args, n)}" for n in task_settings(args.env_id, 1)))
        say(f"Steps {state.step:,} to {args.total_timesteps:,}, logged in {folder}")
        size = tqdm.format_sizeof(replay_bytes(args), "B")
        say(f"A full replay needs {size} of memory, and twice that of disk to replace a checkpoint")
        with SummaryWriter(folder, flush_secs=10) as writer, closing(state.game):
            learn(args, state, writer)
        weights = state.agent.online.cpu().state_dict()
        write(folder / "model.pt", args, step=state.step, weights=weights)
    return folder


if __name__ == "__main__":
    threading.excepthook = lambda _: None  # the log's thread hands its errors to `train` as well
    train(tyro.cli(Args))
