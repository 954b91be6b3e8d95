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
import hashlib
import json
import logging
import os
import random as python_random  # an edit may give the name `random` to NumPy's
import re
import sys
import threading
import warnings
import weakref
import zipfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import cache
from importlib import import_module
from importlib.metadata import distributions
from inspect import isroutine
from pathlib import Path
from typing import Annotated, Any, cast, get_args, get_type_hints

import filelock
import numpy as np
import psutil
import torch
import torch._dynamo  # with a CUDA build and Mesa, Adam crashes if this comes after dm_control
import torch.nn.functional as F
import tyro
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import Tensor, nn
from torch.serialization import get_unsafe_globals_in_checkpoint
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import oni

BY_TASK = -1  # a default that `task_settings` fills in


@dataclass  # a flag that is Annotated has its type, then its least and its greatest value
class Args:
    """Train DrQ-v2 with Critic-ONI. Counts are agent steps unless their help says otherwise, and a
    default of -1 depends on the task."""

    # Run
    env_id: str = "cheetah-run"
    """one of the paper's fifteen tasks, such as hopper-hop, or any other of the dm_control suite"""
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
    total_timesteps: Annotated[int, 1, np.inf] = BY_TASK
    """length of the run: 1.55M steps, or 550k for an easy task and 15.05M for humanoid (DrQ-v2)"""
    run_dir: str | None = None
    """where the run is stored; by default a new folder under runs/"""
    resume: bool = False
    """continue this command's run from its last checkpoint"""
    checkpoint_frequency: Annotated[int, 0, np.inf] = 100_000
    """steps between checkpoints, each taken when the game in progress ends; 0 for none (ours)"""

    # ONI
    oni: bool = True
    """--no-oni is plain DrQ-v2, from the same initial weights"""
    oni_layers: tuple[int, ...] = (-2,)
    """positions from each critic's output: -2 is the 1024-to-1024 layer (Section 3.6)"""
    oni_iterations: Annotated[int, 0, 20] = 2
    """Newton steps T (Section 4.3); 0 only centres and scales"""

    # Network
    feature_dim: Annotated[int, 1, 8192] = BY_TASK
    """features after a projection: 50 (Table 2), or 100 for humanoid (DrQ-v2)"""
    hidden_dim: Annotated[int, 1, 8192] = 1024
    """units of each hidden layer (Table 2)"""

    # DrQ-v2
    buffer_size: Annotated[int, 1, np.inf] = BY_TASK
    """images in the replay, one from each step and one from each reset: 1M (Table 2), or 100k for
    quadruped-run (DrQ-v2)"""
    action_repeat: Annotated[int, 1, 1_000] = 2
    """frames in a step (Table 2)"""
    seed_frames: Annotated[int, 0, np.inf] = 4_000
    """warm-up frames before the first update (Table 2)"""
    exploration_steps: Annotated[int, 0, np.inf] = 2_000
    """first steps, whose actions are uniform (Table 2)"""
    n_step: Annotated[int, 1, np.inf] = BY_TASK
    """steps of reward in a target: 3 (Table 2), or 1 for walker (DrQ-v2)"""
    batch_size: Annotated[int, 1, 8192] = BY_TASK
    """transitions per update: 256 (Table 2), or 512 for walker (DrQ-v2)"""
    gamma: Annotated[float, 0, 1] = 0.99
    """discount factor (Table 2)"""
    learning_rate: Annotated[float, 1e-30, 1e30] = BY_TASK
    """Adam's learning rate: 1e-4 (Table 2), or 8e-5 for humanoid (DrQ-v2)"""
    train_frequency: Annotated[int, 1, np.inf] = 2
    """steps between updates (Table 2)"""
    tau: Annotated[float, 0, 1] = 0.01
    """share of the critic that the target takes after each update (Table 2)"""
    stddev_clip: Annotated[float, 0, 1e15] = 0.3
    """limit on the action noise in an update (Table 2)"""
    start_stddev: Annotated[float, 0, 1e15] = 1.0
    """standard deviation of the action noise at the start (DrQ-v2)"""
    end_stddev: Annotated[float, 0, 1e15] = 0.1
    """its final value (DrQ-v2)"""
    stddev_steps: Annotated[int, 0, np.inf] = BY_TASK
    """the step by which it has decayed linearly: 100k, 500k or 2M (DrQ-v2)"""
    history_length: Annotated[int, 1, 8192] = 3
    """images in an observation, one from each of the last steps (DrQ-v2)"""

    # Evaluation
    eval_frequency: Annotated[int, 0, np.inf] = 5_000
    """steps between evaluations, from step 0 (DrQ-v2), with one more at the last; 0 for none"""
    eval_episodes: Annotated[int, 1, np.inf] = 10
    """games in an evaluation, played with the mean action (DrQ-v2)"""
    max_episode_steps: Annotated[int, 1, np.inf] = 1_000
    """time limit of a game, in training and in evaluation; a task also has its own (ours)"""
    capture_video: bool = False
    """save a GIF of one game at each evaluation"""


# Networks (Figure 2)
SIDE = 84  # of an image, in pixels
ENCODED = 32 * ((SIDE - 1) // 2 - 6) ** 2  # features from the encoder: 32 x 35 x 35
PAD = 4  # pixels by which the augmentation may move an image, each way


class Encoder(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList([nn.Conv2d(channels, 32, kernel_size=3, stride=2)])
        self.convs.extend(nn.Conv2d(32, 32, kernel_size=3) for _ in range(3))

    def forward(self, obs: Tensor) -> Tensor:
        """From bytes of batch x (history x 3) x SIDE x SIDE."""
        x = obs.contiguous(memory_format=torch.channels_last).float().div_(255).sub_(0.5)
        for conv in self.convs:
            x = conv(x).relu_()
        return x.permute(0, 2, 3, 1).flatten(1)  # in the order of channels-last memory: no copy


def projection(feature_dim: int) -> nn.Module:
    return nn.Sequential(nn.Linear(ENCODED, feature_dim), nn.LayerNorm(feature_dim), nn.Tanh())


class Head(nn.Module):
    """The last three layers of the actor, and of each critic."""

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
        for q in (self.critic.q1, self.critic.q2):
            positions = nn.ModuleList([q.first, q.hidden, q.output])  # what ONI can reach
            if args.oni:
                oni.apply_oni(positions, args.oni_layers, args.oni_iterations)


# Agent
Batch = tuple[np.ndarray, ...]  # obs, action, n-step return, obs n steps later, discount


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
    def __init__(self, args: Args, frame_shape: tuple[int, ...], action_dim: int) -> None:
        self.args, self.action_dim = args, action_dim
        self.online = Networks(args, frame_shape, action_dim)
        self.online.to(args.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.online.eval()  # only `update` is in training mode, for edits such as dropout
        self.target = copy.deepcopy(self.online.critic).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.online.parameters(), args.learning_rate, fused=True)
        oni.hold(self.online)  # run Algorithm 1 once for each V, not at every call
        oni.hold(self.target)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.args.device, non_blocking=True)

    def noise(self, n: int, stddev: float, clip: float, rng: np.random.Generator) -> Tensor:
        """Gaussian, for n actions."""
        noise = stddev * rng.standard_normal((n, self.action_dim), np.float32)
        return self.tensor(noise.clip(-clip, clip))

    def draw(self, n: int, stddev: float, rng: np.random.Generator) -> tuple[Tensor, ...]:
        """All that is random in an update of n transitions: the images' shifts, in whole pixels,
        and the action noise of the critics' loss and of the actor's."""
        shifts = rng.integers(-PAD, PAD + 1, size=(2, 2, n, 1))  # obs or next_obs; down or across
        critic_noise = self.noise(n, stddev, self.args.stddev_clip, rng)
        actor_noise = self.noise(n, stddev, self.args.stddev_clip, rng)
        return self.tensor(shifts), critic_noise, actor_noise

    def augment(self, obs: Tensor, shift: Tensor) -> Tensor:
        """Shift each observation, and fill the gap by repeating its edge."""
        rows, columns = (torch.arange(SIDE, device=obs.device) + shift).clamp(0, SIDE - 1)
        each = torch.arange(len(obs), device=obs.device)[:, None, None]
        shifted = obs.flatten(1, 2)[each, :, rows[:, :, None], columns[:, None, :]]
        return shifted.permute(0, 3, 1, 2)  # indexing put the channels last

    def policy(self, encoded: Tensor, noise: Tensor) -> Tensor:
        """The actor's action with this noise, kept just inside [-1, 1]."""
        action = self.online.actor(encoded) + noise
        clamped = action.detach().clamp(-1 + 1e-6, 1 - 1e-6)
        return clamped + (action - action.detach())  # the gradient passes straight through

    @graphed
    def choose(self, obs: Tensor, noise: Tensor) -> Tensor:
        return self.policy(self.online.encoder(obs.flatten(1, 2)), noise)

    @torch.no_grad()  # a graph recorded under inference_mode breaks later ones: pytorch #135892
    def act(self, obs: np.ndarray, stddev: float, rng: np.random.Generator) -> np.ndarray:
        """An action for each observation of a batch. Here the noise is not clipped."""
        noise = self.noise(len(obs), stddev, np.inf, rng)
        return self.choose(self.tensor(obs), noise).cpu().numpy()

    @graphed
    def critic_loss(self, shifts: Tensor, noise: Tensor, *batch: Tensor) -> tuple[Tensor, Tensor]:
        """Eq. 9, summed over both critics; and the encoded observations. The target spans n steps,
        and takes the lower target critic at the online actor's noisy action."""
        obs, action, n_step_return, next_obs, discount = batch
        encoded = self.online.encoder(self.augment(obs, shifts[0]))
        with torch.no_grad():
            next_encoded = self.online.encoder(self.augment(next_obs, shifts[1]))
            next_action = self.policy(next_encoded, noise)
            next_value = torch.minimum(*self.target(next_encoded, next_action))
            td_target = n_step_return + discount * next_value
        q1, q2 = self.online.critic(encoded, action)
        return F.mse_loss(q1, td_target) + F.mse_loss(q2, td_target), encoded.detach()

    @graphed
    def actor_loss(self, encoded: Tensor, noise: Tensor) -> Tensor:
        """Its gradient is minus Eq. 10, with the lower of the two critics at a noisy action."""
        return -torch.minimum(*self.online.critic(encoded, self.policy(encoded, noise))).mean()

    def descend(self, loss: Tensor, networks: nn.Module) -> None:
        """One step of these networks alone: Adam skips a parameter that has no gradient."""
        self.optimizer.zero_grad()
        loss.backward(inputs=[p for p in networks.parameters() if p.requires_grad])
        self.optimizer.step()

    def update(self, batch: Batch, stddev: float, rng: np.random.Generator) -> None:
        self.online.train()
        shifts, critic_noise, actor_noise = self.draw(len(batch[0]), stddev, rng)
        loss, encoded = self.critic_loss(shifts, critic_noise, *map(self.tensor, batch))
        self.descend(loss, self.online)  # it reaches all but the actor, and V by Algorithm 2
        self.descend(self.actor_loss(encoded, actor_noise), self.online.actor)
        self.online.eval()
        self.update_target()

    @torch.no_grad()
    def update_target(self) -> None:
        for old, new in zip(self.target.parameters(), self.online.critic.parameters(), strict=True):
            old.lerp_(new, self.args.tau)  # averages V, not W
        for buffer, own in zip(self.target.buffers(), self.online.critic.buffers(), strict=True):
            buffer.copy_(own)  # for an edit that adds a normalization

    @torch.no_grad()
    def statistics(self, batch: Batch, stddev: float, rng: np.random.Generator) -> dict[str, float]:
        """On a batch: the losses, and Q_1's activation statistics and spectrum at layer -2."""
        shifts, critic_noise, actor_noise = self.draw(len(batch[0]), stddev, rng)
        loss, encoded = self.critic_loss(shifts, critic_noise, *map(self.tensor, batch))
        critic = self.online.critic
        activation = critic.q1.features(critic.inputs(encoded, self.tensor(batch[1])))
        layer = critic.q1.hidden
        W: Tensor = layer.weight
        if isinstance(layer, oni.ONILinear):
            W = oni.orthogonalize(layer.weight, layer.T)
        singular = torch.linalg.svdvals(W.nan_to_num().T)  # a NaN is for the loss to report
        return {
            "losses/critic_loss": loss.item(),
            "losses/actor_loss": self.actor_loss(encoded, actor_noise).item(),
            "losses/q_values": critic.q1.output(activation).mean().item(),
            "diagnostics/activation_mean_l1": activation.mean(dim=0).norm(1).item(),
            "diagnostics/activation_var_l1": activation.var(dim=0).norm(1).item(),
            "diagnostics/singular_value_max": singular[0].item(),
            "diagnostics/stable_rank": (singular / singular[0]).square().sum().item(),
        }


# Replay
class Replay:
    """A ring that stores each image once, with the action and reward that led to it."""

    def __init__(self, args: Args, frame_shape: tuple[int, ...], action_dim: int) -> None:
        self.size, slots = args.buffer_size, capacity(args)
        self.history_length, self.n_step, self.gamma = args.history_length, args.n_step, args.gamma
        self.count = 0  # images ever added; image i is in slot i % size
        self.frame = np.zeros((slots, *frame_shape), np.uint8)
        self.age = np.zeros(slots, np.int64)  # steps from the start of the game to this image
        self.action = np.zeros((slots, action_dim), np.float32)
        self.reward = np.zeros(slots, np.float32)
        self.terminated = np.zeros(slots, bool)

    def add_first(self, frame: np.ndarray) -> None:
        i = self.count % self.size
        np.copyto(self.frame[i], frame, "safe")  # unlike `=`, it refuses to round floats to bytes
        self.age[i] = 0
        self.count += 1

    def add(
        self, action: np.ndarray, reward: float, next_frame: np.ndarray, terminated: bool
    ) -> None:
        i = self.count % self.size
        self.frame[i], self.age[i] = next_frame, self.age[i - 1] + 1  # slot -1 is the ring's last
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
        return self.frame[i[:, None] - back]  # below slot 0, NumPy goes on from the ring's last


def capacity(args: Args) -> int:
    """The slots that the run can reach. A game has a first image, and 250 frames or more."""
    games = args.total_timesteps // min(args.max_episode_steps, 250 // args.action_repeat or 1) + 1
    return min(args.buffer_size, args.total_timesteps + games)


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


def task_settings(env_id: str, action_repeat: int) -> dict[str, Any]:
    """The defaults that depend on the task: Table 2's, with DrQ-v2's published departures."""
    frames, stddev_steps = 3_100_000, 500_000  # also where DrQ-v2 published none (ours)
    if env_id in EASY:
        frames, stddev_steps = 1_100_000, 100_000
    if env_id in HARD:
        frames, stddev_steps = 30_100_000, 2_000_000
    walker, humanoid = env_id.startswith("walker"), env_id in HARD
    return {
        "total_timesteps": frames // action_repeat,
        "stddev_steps": stddev_steps,
        "n_step": 1 if walker else 3,
        "batch_size": 512 if walker else 256,
        "buffer_size": 100_000 if env_id == "quadruped-run" else 1_000_000,
        "learning_rate": 8e-5 if humanoid else 1e-4,
        "feature_dim": 100 if humanoid else 50,
    }


class Game:
    """A task with a time limit. `obs` is its last images: history x 3 x SIDE x SIDE."""

    frame_shape = (3, SIDE, SIDE)

    def __init__(self, args: Args, seed: int) -> None:
        renderer()  # dm_control takes one when it is imported, so its imports wait until here
        domain, task = TASKS[args.env_id]
        if domain == "reach":  # reach_duplo_vision is this task, but renders at every frame
            with warnings.catch_warnings():  # or it turns every deprecation warning on for good
                manipulation = import_module("dm_control.manipulation")
            self.env = manipulation.load("reach_duplo_features", seed)
            self.random = self.env.random_state
        else:  # all games of a run load with its seed, since lqr draws its springs at that point
            self.env = import_module("dm_control.suite").load(domain, task, {"random": args.seed})
            self.random = self.env.task.random
            self.random.seed(seed)
        self.camera = {"quadruped": 2, "reach": "front_close"}.get(domain, 0)
        weakref.finalize(self, lambda env: env.physics.free(), self.env)  # the renderer's memory
        spec = self.env.action_spec()
        self.bounds = (-1, 1) if domain == "lqr" else (spec.minimum, spec.maximum)  # lqr has none
        self.action_dim, self.action_repeat = spec.shape[0], args.action_repeat
        self.history_length, self.max_episode_steps = args.history_length, args.max_episode_steps
        self.over = True

    def reset(self) -> None:
        self.env.reset()
        self.obs = np.empty((self.history_length, *self.frame_shape), np.uint8)
        np.copyto(self.obs, self.look(SIDE).transpose(2, 0, 1))  # fills the history; refuses floats
        self.score, self.length, self.over = 0.0, 0, False

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        """The reward, and whether the game terminated. `obs` changes in place: copy to keep it."""
        low, high = self.bounds
        control = low + (high - low) / 2 * (action.astype(float) + 1)  # from [-1, 1]
        reward = 0.0
        for _ in range(self.action_repeat):
            time_step = self.env.step(control)
            reward += float(time_step.reward)
            if time_step.last():
                break
        self.obs[:-1], self.obs[-1] = self.obs[1:], self.look(SIDE).transpose(2, 0, 1)
        self.score += reward
        self.length += 1
        self.over = time_step.last() or self.length >= self.max_episode_steps
        return reward, time_step.discount == 0

    def look(self, side: int) -> np.ndarray:
        return self.env.physics.render(side, side, self.camera)  # duplo's reset replaces `physics`

    def render(self) -> Image.Image:
        return Image.fromarray(self.look(240))

    def state_dict(self) -> dict[str, Any]:
        """All that outlives a game: the generator."""
        name, key, *rest = self.random.get_state()
        return {"random": (name, key.tolist(), *rest)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.random.set_state(state["random"])


# Evaluation
EVAL_GAMES = 5  # played side by side, so that one call of the network serves them all


def evaluate(
    agent: Agent, args: Args, rng: np.random.Generator, film: list[Image.Image] | None = None
) -> list[float]:
    """Scores of whole games, played with the mean action."""
    seeds = rng.integers(2**32, size=min(EVAL_GAMES, args.eval_episodes))
    games = [Game(args, int(seed)) for seed in seeds]
    scores: list[float] = []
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


# Training
LOG_FREQUENCY = 1_000  # steps
STATISTICS_BATCH = 256  # transitions
EVALUATION, STATISTICS = 1, 2  # part of the seeds of their generators, which keeps the two apart


def stddev_at(step: int, args: Args) -> float:
    """Linear, from start_stddev at step 0 to end_stddev at step stddev_steps."""
    progress = step / max(args.stddev_steps, 1)
    return args.start_stddev + (args.end_stddev - args.start_stddev) * min(progress, 1)


def train(args: Args) -> Path:
    """Run, resume or extend the run that `args` describes, and return its folder."""
    args = resolve(args)
    game = Game(args, args.seed)
    args = prepare(args, game)
    by_task = [f"{name}={getattr(args, name)}" for name in task_settings(args.env_id, 1)]
    print(f"{args.env_id} with {', '.join(by_task)}, rendered by {renderer()}")
    seed_globals(args.seed)  # the initial weights
    rng = np.random.default_rng(args.seed)  # noise, sampling and augmentation
    agent = Agent(args, game.frame_shape, game.action_dim)
    replay = Replay(args, game.frame_shape, game.action_dim)

    def examine() -> None:
        film: list[Image.Image] | None = [] if args.capture_video else None
        with run.aside(EVALUATION) as (agent_copy, own_rng):
            scores = evaluate(agent_copy, args, own_rng, film)
        run.log({"eval/episodic_return": float(np.mean(scores))})
        run.show(scores, film)

    # The run saves these between games, and restores them on --resume.
    with Run(args, lambda: dict(rng=rng, game=game, agent=agent, replay=replay)).open() as run:
        if run.step == 0 and args.eval_frequency:
            print("Evaluating the untrained agent, which takes minutes if rendering is in software")
            examine()
        for step in run.steps():
            if game.over:
                game.reset()
                replay.add_first(game.obs[-1])
            stddev = stddev_at(step, args)
            if step <= args.exploration_steps:
                action = rng.uniform(-1, 1, game.action_dim).astype(np.float32)
            else:
                [action] = agent.act(game.obs[None], stddev, rng)
            if np.isnan(action).any():  # MuJoCo would fail on it before the loss is next logged
                raise Stop(f"The action is nan at step {step:,}: training has diverged")
            reward, terminated = game.step(action)
            replay.add(action, reward, game.obs[-1], terminated)

            learning = step * args.action_repeat >= args.seed_frames and step >= args.n_step
            if learning and step % args.train_frequency == 0:
                agent.update(replay.sample(args.batch_size, rng), stddev, rng)

            # The rest only watches, with a copy of the agent and generators of its own.
            if game.over:
                run.log({"charts/episodic_return": game.score})
                run.log({"charts/episodic_length": game.length})
            if run.every(LOG_FREQUENCY) or run.every(args.eval_frequency):
                run.log({"charts/SPS": run.speed(), "charts/stddev": stddev})
                if learning:
                    with run.aside(STATISTICS) as (agent_copy, own_rng):
                        batch = replay.sample(STATISTICS_BATCH, own_rng)
                        run.log(agent_copy.statistics(batch, stddev, own_rng))
            if run.every(args.eval_frequency):
                examine()
    return run.folder


# The method ends here. What follows checks the settings and keeps the run's folder.

SUITE = {  # dm_control's own list cannot be imported on a machine that has no renderer
    "acrobot": "swingup swingup_sparse", "ball_in_cup": "catch",
    "cartpole": "balance balance_sparse swingup swingup_sparse two_poles three_poles",
    "cheetah": "run", "dog": "stand walk trot run fetch", "finger": "spin turn_easy turn_hard",
    "fish": "upright swim", "hopper": "stand hop", "humanoid": "stand walk run run_pure_state",
    "humanoid_CMU": "stand walk run", "lqr": "lqr_2_1 lqr_6_2",
    "manipulator": "bring_ball bring_peg insert_ball insert_peg", "pendulum": "swingup",
    "point_mass": "easy hard", "quadruped": "walk run escape fetch", "reach": "duplo",
    "reacher": "easy hard", "stacker": "stack_2 stack_4", "swimmer": "swimmer6 swimmer15",
    "walker": "stand walk run",
}  # fmt: skip
TASKS = {
    f"{domain}_{task}".removeprefix("ball_in_").replace("_", "-").lower(): (domain, task)
    for domain, tasks in SUITE.items()
    for task in tasks.split()
}


def resolve(args: Args) -> Args:
    """The settings in their one clean form, on any machine. A bad one ends the program."""
    # Also as others spell them: dm_control/cheetah-run-v0, ball_in_cup_catch, reach_duplo_vision.
    letters = re.sub(r"[\W_]", "", args.env_id.lower())
    letters = re.sub("^(dmcontrol|dmc)?(ballin)?|(vision)?(v0)?$", "", letters)
    if not (env_id := {task.replace("-", ""): task for task in TASKS}.get(letters)):
        near = ", ".join([task for task in TASKS if letters[:3] in task] or MEDIUM)
        raise Stop(f"--env-id takes a task of dm_control, such as {near}; not {args.env_id!r}")
    by_task = task_settings(env_id, max(args.action_repeat, 1))
    unset = {name: x for name, x in by_task.items() if getattr(args, name) == BY_TASK}
    args = checked(replace(args, env_id=env_id, **unset), depth=3)
    frames = 250 if env_id == "reach-duplo" else 1_000  # in a game, which must hold n steps
    if args.n_step > (most := min(args.max_episode_steps, (frames - 1) // args.action_repeat + 1)):
        raise Stop(f"--n-step takes ints from 1 to {most}, not {args.n_step}")
    if args.buffer_size < (least := args.batch_size + args.history_length + 2 * args.n_step):
        raise Stop(f"--buffer-size takes ints from {least}, not {args.buffer_size}")
    return args


@cache
def renderer() -> str:
    """Start it, and give its name."""
    choice = os.environ.setdefault("MUJOCO_GL", "egl" if sys.platform == "linux" else "glfw")
    os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")  # that thread fails at exit
    warnings.filterwarnings("error", module="glfw")  # or it goes on without a display
    try:
        physics = import_module("dm_control.mujoco").Physics.from_xml_string("<mujoco/>")
        with physics.contexts.gl.make_current() as context:
            GL = import_module("OpenGL.GL")
            name = context.call(GL.glGetString, GL.GL_RENDERER).decode()
        physics.free()
    except Exception as error:
        needs = "egl needs Debian's libegl1 libgl1-mesa-dri, osmesa libosmesa6, and glfw a display"
        raise Stop(f"Cannot render with MUJOCO_GL={choice} ({error!r}); {needs}") from None
    logging.getLogger("absl").setLevel(logging.ERROR)  # or each cheetah warns of its deprecated XML
    return f"{name}, through {choice}"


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
