"""ONI in other people's agents."""

import re

import pytest
import torch
from helpers import ROOT
from stable_baselines3 import DQN

import oni


def test_the_stable_baselines3_recipe_survives_save_and_load():
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/layers.md").read_text("utf-8"), re.S)
    exec(code, names := {"__name__": "__main__"})
    obs = torch.randn(64, 4, generator=torch.Generator().manual_seed(0)).to(names["model"].device)
    for network in ("q_net", "q_net_target"):
        trained, loaded = (getattr(names[x], network) for x in ("model", "loaded"))
        assert loaded.q_net[2].T == 2 and torch.equal(loaded(obs), trained(obs))


def test_a_stable_baselines3_agent_converted_afterwards_does_not_load_as_plain():
    model = DQN("MlpPolicy", "CartPole-v1")
    oni.apply_oni(model.q_net, (-2,), 2)
    model.save("cartpole")
    with pytest.raises(RuntimeError, match=r"q_net\.q_net\.2"):
        DQN.load("cartpole")
