"""Figure 1's network and Table 1 on Atari, against a plain restatement."""

from dataclasses import asdict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICES
from torch.testing import assert_close

import dqn_oni_atari as atari
import dqn_oni_minatar as minatar
from test_oni import svd_oracle


def make_agent(device="cpu", **settings):
    torch.manual_seed(0)
    return atari.Agent(atari.Args(device=device, **settings), (1, 84, 84), 6)


def make_batch(seed=0, n=4):
    rng = np.random.default_rng(seed)
    obs, next_obs = rng.integers(256, size=(2, n, 4, 1, 84, 84), dtype=np.uint8)
    return obs, rng.integers(6, size=n), rng.random(n, np.float32), next_obs, np.arange(n) == 0


def restated(parameters, obs, layers):
    """Figure 1, with Algorithm 1 as printed at T=2."""

    def weight(name, position):
        V = parameters[f"{name}.weight"]
        if position not in layers:
            return V
        Vc = V.flatten(1) - V.flatten(1).mean(dim=1, keepdim=True)
        Z = Vc / torch.linalg.matrix_norm(Vc @ Vc.T).sqrt()
        B = torch.eye(len(V), dtype=V.dtype)
        for _ in range(2):
            B = 1.5 * B - 0.5 * B @ B @ B @ Z @ Z.T
        return (B @ Z).reshape(V.shape)

    x = torch.tensor(obs[:, :, 0] / 255)
    for i, stride in enumerate([4, 2, 1]):
        x = F.conv2d(x, weight(f"convs.{i}", i - 5), parameters[f"convs.{i}.bias"], stride).relu()
    x = (
        x.permute(0, 2, 3, 1).flatten(1) @ weight("hidden", -2).T + parameters["hidden.bias"]
    ).relu()
    return x @ weight("output", -1).T + parameters["output.bias"]


def test_defaults_are_minatars_table_1_but_for_these():
    ours, theirs = asdict(atari.Args()), asdict(minatar.Args())
    assert {name: value for name, value in ours.items() if value != theirs[name]} == {
        "env_id": "AsterixNoFrameskip-v4",
        "total_timesteps": 200_000_000 // 4,
        "checkpoint_frequency": 250_000,
        "oni_iterations": 2,
        "hidden_dim": 512,
        "eval_frequency": 250_000,
    }
    assert ours["max_episode_steps"] * atari.Args.action_repeat == 108_000


def test_the_network_is_figure_1_from_the_baselines_initial_weights():
    agent, plain = make_agent(), make_agent(oni=False)
    shapes = [tuple(p.shape) for p in agent.online.parameters() if p.ndim > 1]
    assert shapes == [(32, 4, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3), (512, 3136), (6, 512)]
    assert_close(list(agent.online.parameters()), list(plain.online.parameters()), atol=0, rtol=0)
    largest = torch.linalg.matrix_norm(svd_oracle(plain.online.hidden.weight.detach(), 2), 2)
    found = agent.statistics(make_batch())["diagnostics/singular_value_max"]
    assert found == pytest.approx(largest.item(), rel=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layers", [(), (-2,), (-3,), (-2, -3)], ids=str)
def test_the_gradient_of_eq_8(layers, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    agent = make_agent(device, oni=bool(layers), oni_layers=layers, hidden_dim=32)
    agent.update(make_batch(1))  # so that the target differs, and what was held is out of date
    online, target = (
        {name: x.cpu().double().requires_grad_() for name, x in network.state_dict().items()}
        for network in (agent.online, agent.target)
    )
    obs, action, reward, next_obs, terminated = batch = make_batch()
    best = restated(target, next_obs, layers).detach().numpy().max(axis=1)
    td_target = torch.tensor(np.where(terminated, reward, reward + 0.99 * best))
    (restated(online, obs, layers)[range(4), action] - td_target).square().mean().backward()
    agent.update(batch)
    for name, parameter in agent.online.named_parameters():
        wanted = online[name].grad
        assert (parameter.grad.cpu() - wanted).norm() < 1e-3 * wanted.norm(), name


def test_an_update_takes_frames_as_bytes(monkeypatch):
    agent, sent = make_agent(oni_layers=(-2, -3), hidden_dim=32), []
    tensor = agent.tensor
    monkeypatch.setattr(agent, "tensor", lambda array: sent.append(array) or tensor(array))
    agent.update(make_batch())
    agent.update_target()
    assert [array.dtype for array in sent if array.ndim > 1] == [np.uint8] * 2
