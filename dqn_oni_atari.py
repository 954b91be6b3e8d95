# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "ale-py==0.12.1", "filelock==4.7.0", "numpy==2.4.6", "opencv-python-headless==5.1.0.95",
#     "pillow==13.0.0", "psutil==7.2.2", "tensorboard==2.22.0", "torch==2.13.0", "tqdm==4.70.2",
#     "tyro==1.0.17",
# ]
# ///
"""DQN-ONI on Atari: Sections 3.5, 4.1, 4.2 and 5.4 of "Controllable Orthogonalization for
Stabilizing Neural Network Training in Deep Reinforcement Learning".

    python dqn_oni_atari.py --env-id asterix            # DQN-ONI[-2] at T=2
    python dqn_oni_atari.py --env-id asterix --no-oni   # the paper's baseline
    tensorboard --logdir runs

Counts are agent steps, and an Atari step is four frames. Where the paper is silent, "snrl" marks a
default from the code of its reference 32 (Gogianu et al. 2021), and "ours" a choice of our own.
The agent learns from clipped rewards and takes a lost life as an end (see `Game.step`), but every
score that is logged is the game's own, over all lives.
"""

import copy
import difflib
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

import ale_py.roms
import cv2
import filelock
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
    """Train DQN-ONI on Atari. Counts are agent steps unless their help says otherwise."""

    # Run
    env_id: str = "AsterixNoFrameskip-v4"
    """asterix, battle_zone, boxing, breakout, gopher, name_this_game, robotank or seaquest (the
    paper's games), or any other ALE game; an id such as ALE/Boxing-v5 adds sticky actions"""
    seed: int = 1
    """decides the initial weights, the games, exploration and sampling"""
    exp_name: str = ""
    """a label to put before the name of the run's folder"""
    device: str = "auto"
    """cpu, cuda or cuda:N; auto is CUDA where there is one"""
    total_timesteps: Count = 50_000_000
    """length of the run (snrl)"""
    run_dir: str | None = None
    """where the run is stored; by default a new folder under runs/"""
    resume: bool = False
    """continue this command's run from its last checkpoint"""
    checkpoint_frequency: Count = 250_000
    """steps between checkpoints, each taken when the game in progress ends; 0 for none (ours)"""

    # ONI
    oni: bool = True
    """--no-oni is plain DQN, from the same initial weights"""
    oni_layers: Positions = (-2,)
    """positions from the output: -2 is the hidden layer, -3 the last convolution (Section 3.5)"""
    oni_iterations: int = 2
    """Newton steps T (Section 4.2); 0 only centres and scales"""

    # Network
    hidden_dim: int = 512
    """units of the hidden layer (Figure 1)"""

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
    action_repeat: ClassVar[int] = 4  # frames in a step (snrl); not a flag

    # Evaluation
    eval_frequency: Count = 250_000
    """steps between evaluations (snrl), with one more at the last step; 0 for none"""
    eval_steps: Count = 125_000
    """steps of an evaluation (Table 1), after which games in progress are played to their end"""
    eval_epsilon: float = 0.001
    """exploration rate in evaluation (Table 1)"""
    max_episode_steps: Count = 27_000
    """time limit of a game, in training and in evaluation: 108,000 frames (snrl)"""
    capture_video: bool = False
    """save a GIF of one game at each evaluation"""


# Network


class QNetwork(nn.Module):
    """Q(s, ·), as in Figure 1."""

    def __init__(self, args: Args, frame_shape: tuple[int, ...], num_actions: int) -> None:
        super().__init__()
        channels = args.history_length * frame_shape[0]
        self.convs = nn.ModuleList()  # the last is position -3
        self.convs.append(nn.Conv2d(channels, 32, kernel_size=8, stride=4))  # 84 x 84 to 20 x 20
        self.convs.append(nn.Conv2d(32, 64, kernel_size=4, stride=2))  # to 9 x 9
        self.convs.append(nn.Conv2d(64, 64, kernel_size=3))  # to 7 x 7
        self.hidden = nn.Linear(64 * 7 * 7, args.hidden_dim)  # position -2
        self.output = nn.Linear(args.hidden_dim, num_actions)  # position -1
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(cast(Tensor, layer.bias))
        if args.oni:
            oni.apply_oni(self, args.oni_layers, args.oni_iterations)

    def features(self, obs: Tensor) -> Tensor:
        """The penultimate layer's activations, from bytes of batch x history x 1 x 84 x 84."""
        x = obs.flatten(1, 2).contiguous(memory_format=torch.channels_last).float().div_(255)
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

MAX_NOOPS = 30  # a game opens with up to this many idle frames (snrl)
STICKY = 0.25  # with a -v5 id, the chance that a frame repeats the action of the one before (ALE)
GAMES = sorted({*ale_py.roms.get_all_rom_ids()} - {"combat", "joust", "maze_craze", "warlords"})
IDS = {  # the game of each id; the four ROMs left out above need two players
    form.format(game.title().replace("_", "")): game
    for game in GAMES
    for form in ("{}NoFrameskip-v4", "ALE/{}-v5")
}
REFERENCE_SCORES = {  # random, human. From google-deepmind/dqn_zoo, atari_data.py (Apache-2.0).
    "alien": (227.8, 7127.7), "amidar": (5.8, 1719.5), "assault": (222.4, 742.0),
    "asterix": (210.0, 8503.3), "asteroids": (719.1, 47388.7), "atlantis": (12850.0, 29028.1),
    "bank_heist": (14.2, 753.1), "battle_zone": (2360.0, 37187.5), "beam_rider": (363.9, 16926.5),
    "berzerk": (123.7, 2630.4), "bowling": (23.1, 160.7), "boxing": (0.1, 12.1),
    "breakout": (1.7, 30.5), "centipede": (2090.9, 12017.0), "chopper_command": (811.0, 7387.8),
    "crazy_climber": (10780.5, 35829.4), "defender": (2874.5, 18688.9),
    "demon_attack": (152.1, 1971.0), "double_dunk": (-18.6, -16.4), "enduro": (0.0, 860.5),
    "fishing_derby": (-91.7, -38.7), "freeway": (0.0, 29.6), "frostbite": (65.2, 4334.7),
    "gopher": (257.6, 2412.5), "gravitar": (173.0, 3351.4), "hero": (1027.0, 30826.4),
    "ice_hockey": (-11.2, 0.9), "jamesbond": (29.0, 302.8), "kangaroo": (52.0, 3035.0),
    "krull": (1598.0, 2665.5), "kung_fu_master": (258.5, 22736.3),
    "montezuma_revenge": (0.0, 4753.3), "ms_pacman": (307.3, 6951.6),
    "name_this_game": (2292.3, 8049.0), "phoenix": (761.4, 7242.6), "pitfall": (-229.4, 6463.7),
    "pong": (-20.7, 14.6), "private_eye": (24.9, 69571.3), "qbert": (163.9, 13455.0),
    "riverraid": (1338.5, 17118.0), "road_runner": (11.5, 7845.0), "robotank": (2.2, 11.9),
    "seaquest": (68.4, 42054.7), "skiing": (-17098.1, -4336.9), "solaris": (1236.3, 12326.7),
    "space_invaders": (148.0, 1668.7), "star_gunner": (664.0, 10250.0), "surround": (-10.0, 6.5),
    "tennis": (-23.8, -8.3), "time_pilot": (3568.0, 5229.2), "tutankham": (11.4, 167.6),
    "up_n_down": (533.4, 11693.2), "venture": (0.0, 1187.5), "video_pinball": (16256.9, 17667.9),
    "wizard_of_wor": (563.5, 4756.5), "yars_revenge": (3092.9, 54576.9), "zaxxon": (32.5, 9173.3),
}  # fmt: skip


def normalized_score(env_id: str, score: float) -> float:
    """Eq. 11 with a human's score as the upper reference (Section 4.1), in percent."""
    random, human = REFERENCE_SCORES[IDS[env_id]]
    return 100 * (score - random) / (human - random)


def resolve_env_id(typed: str) -> str:
    """The id of a game, in whatever case and punctuation it was typed."""
    letters = re.sub(r"[\W_]", "", typed.lower()).removeprefix("alepy").removeprefix("atari")
    if letters.startswith("minatar"):
        sys.exit(f"--env-id {typed!r} is a game for dqn_oni_minatar.py")
    letters = letters.replace("montezumas", "montezuma").replace("upanddown", "upndown")
    for game in GAMES:
        name = game.title().replace("_", "")
        plain, sticky = f"{name}NoFrameskip-v4", f"ALE/{name}-v5"
        if re.fullmatch(f"(?i){name}(NoFrameskip(v4)?)?", letters):
            return plain
        if re.fullmatch(f"(?i)ALE{name}|(ALE)?{name}v5", letters):
            return sticky
        if re.fullmatch(f"(?i)(ALE)?{name}(NoFrameskip|Deterministic)?(v[0-9])?", letters):
            sys.exit(f"--env-id {typed!r} is another protocol; choose {plain} or {sticky}")
    stem = re.sub("^ale|noframeskip|v[0-9]$", "", letters)
    near = [game for game in GAMES if stem in game.replace("_", "")]
    near = near or difflib.get_close_matches(stem, GAMES) or ["asterix", "battle_zone", "boxing"]
    sys.exit(f"--env-id {typed!r} is no one-player ALE game; try {', '.join(near[:3])}")


class Game:
    """An Atari game with a time limit. `obs` is its last frames: history x 1 x 84 x 84."""

    frame_shape = (1, 84, 84)

    def __init__(self, args: Args, seed: int) -> None:
        [self.rng] = np.random.default_rng(seed).spawn(1)  # apart from the agent's generator
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.ale = ale_py.ALEInterface()  # the emulator itself, which skips no frames
        self.ale.setInt("random_seed", int(self.rng.integers(2**31)))
        self.ale.setFloat("repeat_action_probability", STICKY if "-v5" in args.env_id else 0)
        self.ale.loadROM(str(ale_py.roms.get_rom_path(IDS[args.env_id])))
        self.actions = self.ale.getMinimalActionSet()
        self.num_actions = len(self.actions)
        self.history_length, self.max_episode_steps = args.history_length, args.max_episode_steps
        self.over = True

    def reset(self) -> None:
        self.ale.reset_game()
        for _ in range(self.rng.integers(1, MAX_NOOPS + 1)):  # and no FIRE: the agent learns that
            self.ale.act(ale_py.Action.NOOP)
        self.obs = np.empty((self.history_length, *self.frame_shape), np.uint8)
        self.obs[:] = self.shrink(self.ale.getScreenGrayscale())  # fills the history (ours)
        self.score, self.length, self.over = 0.0, 0, False

    def step(self, action: int) -> tuple[float, bool]:
        """The reward and termination to learn from. `obs` changes in place: copy to keep it."""
        lives, reward, screens = self.ale.lives(), 0, []
        for i in range(Args.action_repeat):
            reward += self.ale.act(self.actions[action])
            if i >= Args.action_repeat - 2:  # some sprites are drawn on every other frame only
                screens.append(self.ale.getScreenGrayscale())
        self.obs[:-1], self.obs[-1] = self.obs[1:], self.shrink(np.maximum(*screens))
        self.score += float(reward)
        self.length += 1
        self.over = self.ale.game_over() or self.length >= self.max_episode_steps
        # For learning alone, rewards are clipped and a lost life ends the bootstrap (snrl).
        return min(max(reward, -1), 1), self.ale.game_over() or self.ale.lives() < lives

    def shrink(self, screen: np.ndarray) -> np.ndarray:
        return cv2.resize(screen, self.frame_shape[1:], interpolation=cv2.INTER_AREA)

    def render(self) -> Image.Image:
        return Image.fromarray(self.ale.getScreenRGB())

    def state_dict(self) -> dict[str, Any]:
        """All that outlives a game: the two generators, and what the console has in memory."""
        console = self.ale.cloneState(include_rng=True).serialize()
        return {"rng": self.rng.bit_generator.state, "console": console}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["rng"]
        self.ale.restoreState(ale_py.ALEState(state["console"]))


# Evaluation

EVAL_GAMES = 4  # played side by side. Few, because each may last 27,000 steps past the budget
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
    if IDS[args.env_id] in REFERENCE_SCORES:
        percent = normalized_score(args.env_id, score)
        log(writer, args, step, {"eval/normalized_score": percent})
    if film:
        with replacing(Path(writer.log_dir, f"eval-{step:09}.gif")) as file:
            film[0].save(file, "GIF", save_all=True, append_images=film[1:], duration=70, loop=0)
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
LIBRARIES = ("torch", "numpy", "ale-py", "opencv-python-headless", "tensorboard", "tyro")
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
        ("history_length",): (1, 256),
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
    depth = 3 + 2  # learnable layers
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
    slot = Replay(1, Game.frame_shape, args.history_length)
    return args.buffer_size * sum(x.nbytes for x in slot.arrays().values())


def choose_folder(args: Args) -> Path:
    """--run-dir; else, to resume, the newest run that is most like this one; else a new folder."""
    if args.run_dir:
        return Path(args.run_dir).expanduser()
    positions = "".join(map(str, args.oni_layers))
    variant = f"oni{positions}_T{args.oni_iterations}" if args.oni else "plain"
    parts = [args.exp_name, args.env_id.removeprefix("ALE/"), variant, f"seed{args.seed}"]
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
        if IDS[args.env_id] not in REFERENCE_SCORES:
            say(f"There are no random and human scores for {args.env_id}: no normalized score")
        with SummaryWriter(folder, flush_secs=10) as writer:
            learn(args, state, writer)
        weights = state.agent.online.cpu().state_dict()
        write(folder / "model.pt", args, step=state.step, weights=weights)
    return folder


if __name__ == "__main__":
    threading.excepthook = lambda _: None  # the log's thread hands its errors to `train` as well
    train(tyro.cli(Args))
