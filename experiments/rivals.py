"""ONI's rivals at the same layer, from the same initial weights; and how to build on a script.

python experiments/launch.py rivals
python experiments/rivals.py --no-oni --norm spectral
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
from torch.nn.utils.parametrize import register_parametrization

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from experiments import build_on

dqn = build_on("dqn_oni_minatar.py", __file__)
Base: Any = dqn.Args
Network: Any = dqn.QNetwork


@dataclass
class Args(Base):
    """Train DQN on MinAtar, with another normalization of the hidden layer."""

    norm: Literal["none", "spectral", "weight", "layer", "scale"] = "none"
    """PyTorch's spectral or weight normalization, LayerNorm before the ReLU, or the product times
    a fixed 0.22. Add --no-oni, as ONI cancels any scaling of the weight"""


class Scale(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return 0.22 * weight  # as small as ONI at T=0 makes the layer at the start, on Asterix


class QNetwork(Network):
    def __init__(self, args: Args, frame_shape: tuple[int, ...], num_actions: int) -> None:
        super().__init__(args, frame_shape, num_actions)
        if args.norm == "spectral":  # one power iteration in each update
            spectral_norm(self.hidden)
        if args.norm == "weight":
            weight_norm(self.hidden)
        if args.norm == "scale":
            register_parametrization(self.hidden, "weight", Scale())
        self.norm = nn.LayerNorm(args.hidden_dim) if args.norm == "layer" else nn.Identity()

    def features(self, obs: Tensor) -> Tensor:
        x = obs.flatten(1, 2).contiguous(memory_format=torch.channels_last).float()
        for conv in self.convs:
            x = conv(x).relu_()
        return self.norm(self.hidden(x.permute(0, 2, 3, 1).flatten(1))).relu()


dqn.Args, dqn.QNetwork = Args, QNetwork

if __name__ == "__main__":
    dqn.main()
