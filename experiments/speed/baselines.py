"""The benchmark's contenders: ONI as one would first write it, and Stable-Baselines3's DQN."""

import copy
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack
from torch import Tensor, nn

import dqn_oni_atari as atari
import dqn_oni_minatar as dqn
import drqv2_oni_dmc as drq


class TextbookLinear(nn.Linear):
    """Algorithm 1 as printed, under autograd, at every call."""

    def __init__(self, in_features: int, out_features: int, T: int) -> None:
        super().__init__(in_features, out_features)
        self.T = T

    def forward(self, input: Tensor) -> Tensor:
        Vc = self.weight - self.weight.mean(dim=1, keepdim=True)
        Z = Vc / torch.linalg.matrix_norm(Vc @ Vc.T).sqrt()
        S = Z @ Z.T
        B = torch.eye(len(S), dtype=S.dtype, device=S.device)
        for _ in range(self.T):
            B = 1.5 * B - 0.5 * B @ B @ B @ S
        return F.linear(input, B @ Z, self.bias)


class TextbookNetwork(dqn.QNetwork):
    def features(self, obs: Tensor) -> Tensor:
        return textbook_features(self, obs.flatten(1, 2).float())


class TextbookAtariNetwork(atari.QNetwork):
    def features(self, obs: Tensor) -> Tensor:
        return textbook_features(self, obs.flatten(1, 2) / 255)


def textbook_features(network: dqn.QNetwork | atari.QNetwork, x: Tensor) -> Tensor:
    for conv in network.convs:
        x = conv(x).relu()
    return network.hidden(x.permute(0, 2, 3, 1).flatten(1)).relu()


def make_textbook(agent: Any, args: Any, game: Any) -> None:
    """Give an agent textbook ONI and PyTorch's default Adam and memory format; keep its weights."""
    kind = TextbookAtariNetwork if isinstance(args, atari.Args) else TextbookNetwork
    network = kind(args, game.frame_shape, game.num_actions)
    network.hidden = TextbookLinear(
        network.hidden.in_features, args.hidden_dim, args.oni_iterations
    )
    network.load_state_dict(dict(agent.online.named_parameters()))
    agent.online = network.to(args.device)
    agent.target = copy.deepcopy(network).requires_grad_(False)
    agent.optimizer = torch.optim.Adam(network.parameters(), args.learning_rate, eps=args.adam_eps)


class TextbookEncoder(drq.Encoder):
    def forward(self, obs: Tensor) -> Tensor:
        x = obs.contiguous() / 255 - 0.5
        for conv in self.convs:
            x = conv(x).relu()
        return x.permute(0, 2, 3, 1).flatten(1)


def make_textbook_drq(agent: drq.Agent, args: drq.Args) -> None:
    """The same for DrQ-v2. Its actor loss still sends no gradient to the critics' weights."""
    online, weights = agent.online, dict(agent.online.named_parameters())
    online.encoder = TextbookEncoder(3 * args.history_length)
    for q in (online.critic.q1, online.critic.q2):
        q.hidden = TextbookLinear(args.hidden_dim, args.hidden_dim, args.oni_iterations)
    online.to(args.device).load_state_dict(weights)
    agent.target = copy.deepcopy(online.critic).requires_grad_(False)
    agent.optimizer = torch.optim.Adam(online.parameters(), args.learning_rate)


class Encoder(BaseFeaturesExtractor):
    """The script's convolution, for Stable-Baselines3."""

    def __init__(self, space: gym.spaces.Box, channels: int) -> None:
        super().__init__(space, features_dim=channels * 8 * 8)
        self.conv = nn.Conv2d(space.shape[0] * space.shape[-1], channels, kernel_size=3)

    def forward(self, obs: Tensor) -> Tensor:
        return self.conv(obs.permute(0, 1, 4, 2, 3).flatten(1, 2)).relu().flatten(1)


def make_peer(args: dqn.Args | atari.Args) -> DQN:
    """The same network and settings, without ONI. Its loss is Huber's, and it clips gradients."""
    env: Any
    network: dict[str, Any]
    if isinstance(args, atari.Args):  # its own wrappers, and its default CNN, which is Figure 1's
        env = make_atari_env(args.env_id, seed=args.seed, env_kwargs={"frameskip": 1})
        env, policy = VecFrameStack(env, args.history_length), "CnnPolicy"
        network = {"features_extractor_kwargs": {"features_dim": args.hidden_dim}}
        args = replace(args, buffer_size=10_000)  # it stores a frame eight times: 56 GB for 10^6
    else:
        env = dqn.Game(args, args.seed).env
        env = gym.wrappers.DtypeObservation(env, np.uint8)
        env, policy = gym.wrappers.FrameStackObservation(env, args.history_length), "MlpPolicy"
        network = {
            "features_extractor_class": Encoder,
            "features_extractor_kwargs": {"channels": args.conv_channels},
            "net_arch": [args.hidden_dim],
        }
    return DQN(
        policy,
        env,
        learning_rate=args.learning_rate,
        buffer_size=args.buffer_size,
        learning_starts=args.learning_starts,
        batch_size=args.batch_size,
        gamma=args.gamma,
        train_freq=args.train_frequency,
        target_update_interval=args.target_network_frequency,
        exploration_initial_eps=args.start_e,
        exploration_final_eps=args.end_e,
        policy_kwargs={**network, "optimizer_kwargs": {"eps": args.adam_eps}},
        seed=args.seed,
        device=args.device,
    )
