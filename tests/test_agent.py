"""The network, Eq. 8, exploration and the diagnostics."""

import copy
from dataclasses import asdict

import numpy as np
import pytest
import torch
from helpers import DEVICES
from torch.testing import assert_close

import dqn_oni_minatar as dqn
import oni
from experiments.speed import baselines
from test_oni import svd_oracle


def make_agent(device="cpu", **settings):
    torch.manual_seed(0)
    return dqn.Agent(dqn.Args(device=device, **settings), (4, 10, 10), 6)


def make_batch(seed=0, n=8):
    rng = np.random.default_rng(seed)
    obs, next_obs = (rng.random((2, n, 4, 4, 10, 10)) < 0.1).astype(np.uint8)
    return obs, rng.integers(6, size=n), rng.random(n, np.float32), next_obs, rng.random(n) < 0.3


def test_defaults_are_table_1():
    wanted = {
        "gamma": 0.99,
        "train_frequency": 4,
        "target_network_frequency": 8000,
        "start_e": 1.0,
        "end_e": 0.01,
        "exploration_steps": 250_000,
        "learning_starts": 20_000,
        "buffer_size": 10**6,
        "batch_size": 32,
        "history_length": 4,
        "learning_rate": 0.00025,
        "adam_eps": 0.0003125,
        "eval_steps": 125_000,
        "eval_epsilon": 0.001,
        "oni": True,
        "oni_layers": (-2,),
        "oni_iterations": 1,
    }
    assert wanted.items() <= asdict(dqn.Args()).items()
    assert make_agent().optimizer.defaults["betas"] == (0.9, 0.999)


@pytest.mark.parametrize(
    "layers, names", [((-2,), ["hidden"]), ((-3,), ["convs.1"]), ((-2, -3), ["convs.1", "hidden"])]
)
def test_placement_from_the_baselines_initial_weights(layers, names):
    agent = make_agent(oni_layers=layers, oni_iterations=3, conv_layers=2)
    plain = make_agent(oni=False, conv_layers=2)
    for network in (agent.online, agent.target):
        found = {name: m.T for name, m in network.named_modules() if hasattr(m, "T")}
        assert found == dict.fromkeys(names, 3)
        assert_close(list(network.parameters()), list(plain.online.parameters()), atol=0, rtol=0)
    assert not any(hasattr(m, "T") for m in plain.online.modules())


def test_initialization_is_xavier_uniform_with_zero_bias():
    layer = make_agent().online.hidden
    assert layer.weight.shape == (128, 1024) and not layer.bias.any()
    assert layer.weight.abs().max().item() == pytest.approx((6 / (128 + 1024)) ** 0.5, rel=1e-3)


def test_update_against_a_hand_computed_target():
    agent = make_agent(gamma=0.5, learning_rate=0.1, adam_eps=1.0)
    for network, q in (agent.online, [1, 2, 3, 4, 5, 6]), (agent.target, [0, 8, 0, 0, 0, 2]):
        network.output.weight.data.zero_()
        network.output.bias.data = torch.tensor(q, dtype=torch.float32)
    obs, _, _, next_obs, _ = make_batch(n=2)
    batch = obs, np.array([0, 2]), np.float32([1, 2]), next_obs, np.array([False, True])
    # Targets: 1 + 0.5 * 8 = 5, and 2 alone. Errors: 1 - 5 = -4, and 3 - 2 = 1.
    statistics = agent.statistics(batch)
    assert (statistics["losses/td_loss"], statistics["losses/q_values"]) == ((16 + 1) / 2, 2)
    target = copy.deepcopy(agent.target.state_dict())
    agent.update(batch)
    # The gradients g are -4 and 1, and Adam's first step is -0.1 g / (|g| + 1).
    assert agent.online.output.bias.tolist() == pytest.approx([1.08, 2, 2.95, 4, 5, 6])
    assert_close(agent.target.state_dict(), target, atol=0, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("T", [0, 1, 2])
def test_updates_follow_the_textbook_agent(T, device, monkeypatch):
    """It rebuilds W at every call, so a stale W would show here."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    agent, textbook = (
        make_agent(device, oni_iterations=T, learning_rate=1e-3),
        make_agent(oni_iterations=T),
    )
    args = dqn.Args(device="cpu", oni_iterations=T, learning_rate=1e-3)
    baselines.make_textbook(textbook, args, dqn.Game(args, 0))
    rng = np.random.default_rng(0)
    for i in range(9):
        batch = make_batch(i)
        for each in (agent, textbook):
            each.update(batch)
            if i % 3 == 1:
                each.update_target()
        for name in ("online", "target"):
            obs = torch.from_numpy(batch[0])
            ours = getattr(agent, name)(obs.to(device)).detach().cpu()
            assert_close(ours, getattr(textbook, name)(obs), atol=2e-5, rtol=1e-3)
        assert agent.act(batch[0], 0, rng) == textbook.online(obs).argmax(1).tolist()


def test_loaded_weights_give_the_trained_agents_actions():
    trained, agent, obs = make_agent(learning_rate=0.01), make_agent(), make_batch(n=200)[0]
    for seed in range(20):
        trained.update(make_batch(seed))
    rng = np.random.default_rng(0)
    assert agent.act(obs, 0, rng) != trained.act(obs, 0, rng)
    agent.online.load_state_dict(trained.online.state_dict())
    assert agent.act(obs, 0, rng) == trained.act(obs, 0, rng)


def test_exploration_schedule():
    steps = [1, 20_000, 135_000, 250_000, 10**7]
    for args in (dqn.Args(), dqn.Args(total_timesteps=1000)):
        assert [dqn.epsilon_at(s, args) for s in steps] == pytest.approx([1, 1, 0.505, 0.01, 0.01])
    args = dqn.Args(exploration_steps=5)  # over before the warm-up is
    assert [dqn.epsilon_at(s, args) for s in (20_000, 20_001)] == pytest.approx([1, 0.01])


def test_epsilon_greedy():
    agent, obs = make_agent(), make_batch(n=1)[0]
    best = agent.online(torch.from_numpy(obs)).argmax().item()
    actions = agent.act(obs.repeat(3000, axis=0), 0.6, np.random.default_rng(0))
    wanted = [0.5 if action == best else 0.1 for action in range(6)]
    assert np.bincount(actions) / 3000 == pytest.approx(wanted, abs=0.03)


@pytest.mark.parametrize("with_oni", [False, True])
def test_diagnostics(with_oni):
    agent, batch, seen = make_agent(oni=with_oni), make_batch(), []
    agent.online.output.register_forward_pre_hook(lambda _, x: seen.append(x[0].numpy()))
    statistics = agent.statistics(batch)
    V = agent.online.hidden.weight.detach()
    W = (svd_oracle(V, 1) if with_oni else V).numpy()
    wanted = {
        "activation_mean_l1": np.abs(seen[0].mean(axis=0)).sum(),
        "activation_var_l1": seen[0].var(axis=0, ddof=1).sum(),
        "singular_value_max": np.linalg.norm(W, 2),
        "stable_rank": (np.linalg.norm(W) / np.linalg.norm(W, 2)) ** 2,
    }
    assert {k: statistics[f"diagnostics/{k}"] for k in wanted} == pytest.approx(wanted, rel=1e-4)
    assert isinstance(agent.online.hidden, oni.ONILinear) == with_oni
