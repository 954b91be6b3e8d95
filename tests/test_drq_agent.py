"""DrQ-v2's networks, augmentation and update, against a plain restatement."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICES
from torch import nn
from torch.testing import assert_close

import drqv2_oni_dmc as drq
from experiments.speed import baselines
from test_oni import svd_oracle

SMALL = {"feature_dim": 6, "hidden_dim": 24, "learning_rate": 1e-3}


def make_agent(device="cpu", **settings):
    torch.manual_seed(0)
    return drq.Agent(drq.Args(device=device, **SMALL | settings), (3, 84, 84), 2)


def make_batch(seed=0, n=4):
    rng = np.random.default_rng(seed)
    obs, next_obs = rng.integers(256, size=(2, n, 3, 3, 84, 84), dtype=np.uint8)
    action = rng.uniform(-1, 1, (n, 2)).astype(np.float32)
    return obs, action, rng.random(n, np.float32), next_obs, np.float32(np.arange(n) / n)


def snapshot(module):
    return {name: x.detach().cpu().double().clone() for name, x in module.named_parameters()}


class Published:
    """The agent as its definition reads, on dictionaries of weights. It draws in the same order."""

    def __init__(self, layers, stddev, rng):
        self.layers, self.stddev, self.rng = layers, stddev, rng

    def encode(self, p, obs):
        padded = F.pad(torch.tensor(obs).flatten(1, 2).double(), [4] * 4, mode="replicate")
        tops, lefts = self.rng.integers(9, size=(2, len(obs)))
        crops = [x[:, i : i + 84, j : j + 84] for x, i, j in zip(padded, tops, lefts, strict=True)]
        x = torch.stack(crops) / 255 - 0.5
        for i, stride in enumerate([2, 1, 1, 1]):
            name = f"encoder.convs.{i}"
            x = F.conv2d(x, p[f"{name}.weight"], p[f"{name}.bias"], stride).relu()
        return x.permute(0, 2, 3, 1).flatten(1)

    def project(self, p, name, x):
        x = F.linear(x, p[f"{name}.0.weight"], p[f"{name}.0.bias"])
        return F.layer_norm(x, x.shape[1:], p[f"{name}.1.weight"], p[f"{name}.1.bias"]).tanh()

    def head(self, p, name, x, layers=()):
        for position, layer in zip([-3, -2, -1], ["first", "hidden", "output"], strict=True):
            weights = {"weight": p[f"{name}.{layer}.weight"], "bias": p[f"{name}.{layer}.bias"]}
            if position in layers:
                x = torch.func.functional_call(baselines.TextbookLinear(1, 1, 2), weights, x)
            else:
                x = F.linear(x, *weights.values())
            x = x if position == -1 else x.relu()
        return x

    def action(self, p, encoded):
        mean = self.head(p, "actor.1", self.project(p, "actor.0", encoded)).tanh()
        noise = self.stddev * torch.tensor(self.rng.standard_normal(mean.shape, np.float32))
        x = mean + noise.clamp(-0.3, 0.3)
        return x + (x.clamp(-1 + 1e-6, 1 - 1e-6) - x).detach()

    def q(self, p, prefix, encoded, action):
        x = torch.cat([self.project(p, f"{prefix}projection", encoded), action], dim=1)
        return torch.cat([self.head(p, prefix + q, x, self.layers) for q in ("q1", "q2")], dim=1)

    def critic_loss(self, online, target, batch):
        obs, action, reward, next_obs, discount = batch
        encoded, next_encoded = self.encode(online, obs), self.encode(online, next_obs)
        value = self.q(target, "", next_encoded, self.action(online, next_encoded)).amin(dim=1)
        td_target = torch.tensor(reward) + torch.tensor(discount) * value.detach()
        error = self.q(online, "critic.", encoded, torch.tensor(action)) - td_target[:, None]
        return error.square().mean(dim=0).sum(), encoded.detach()

    def actor_loss(self, online, encoded):
        return -self.q(online, "critic.", encoded, self.action(online, encoded)).amin(dim=1).mean()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layers", [(), (-2,), (-2, -3)], ids=str)
def test_updates_follow_the_published_agent(layers, device, monkeypatch):
    """Both losses and their gradients, which networks each one moves, and the target's average."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    agent = make_agent(device, oni=bool(layers), oni_layers=layers, tau=0.25)
    agent.online.actor[1].output.bias.data[0] = 3  # so that the clamp at 1 is reached
    descents, descend = [], agent.descend

    def recording_descend(loss, *networks):
        before = snapshot(agent.online)
        descend(loss, *networks)
        parameters = dict(agent.online.named_parameters())
        moved = {n for n, x in snapshot(agent.online).items() if not x.equal(before[n])}
        gradients = {n: parameters[n].grad.cpu() for n in moved}
        descents.append(
            (loss.item(), {n: x.requires_grad_() for n, x in before.items()}, gradients)
        )

    def check(found, wanted, online, gradients, networks):
        assert found == pytest.approx(wanted.item(), rel=1e-4)
        assert set(gradients) == {name for name in online if name.startswith(networks)}
        wanted.backward()
        for name, gradient in gradients.items():
            assert (gradient - online[name].grad).norm() < 2e-3 * online[name].grad.norm(), name

    monkeypatch.setattr(agent, "descend", recording_descend)
    rng, published = np.random.default_rng(0), Published(layers, 0.4, np.random.default_rng(0))
    for seed in range(3):  # from the second on, a stale online or target W would show
        batch, target = make_batch(seed), snapshot(agent.target)
        agent.update(batch, 0.4, rng)
        (first, online, gradients), (second, updated, actor_gradients) = descents[-2:]
        loss, encoded = published.critic_loss(online, target, batch)
        check(first, loss, online, gradients, ("encoder", "critic"))
        check(second, published.actor_loss(updated, encoded), updated, actor_gradients, "actor")
        average = {n: 0.75 * V + 0.25 * updated[f"critic.{n}"] for n, V in target.items()}
        assert_close(snapshot(agent.target), average, atol=1e-6, rtol=0)
    assert {state["step"].item() for state in agent.optimizer.state.values()} == {3}


def test_the_benchmarks_textbook_is_the_same_agent():
    agent, textbook = make_agent(), make_agent()
    baselines.make_textbook_drq(textbook, drq.Args(device="cpu", **SMALL))
    for each in (agent, textbook):
        each.update(make_batch(), 0.4, np.random.default_rng(0))
    ours, theirs = (
        a.statistics(make_batch(1), 0.4, np.random.default_rng(1)) for a in (agent, textbook)
    )
    assert ours["losses/critic_loss"] == pytest.approx(theirs["losses/critic_loss"], rel=1e-2)


def test_the_networks_are_figure_2_from_the_baselines_initial_weights():
    sizes = {"feature_dim": 50, "hidden_dim": 1024}
    networks = make_agent(**sizes).online
    layers = {n: m for n, m in networks.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}
    assert [tuple(layer.weight.shape) for layer in layers.values()] == [
        *[(32, 9, 3, 3), *[(32, 32, 3, 3)] * 3],
        *[(50, 39_200), (1024, 50), (1024, 1024), (2, 1024)],
        *[(50, 39_200), *[(1024, 52), (1024, 1024), (1, 1024)] * 2],
    ]
    with_oni = {name: layer.T for name, layer in layers.items() if hasattr(layer, "T")}
    assert with_oni == {"critic.q1.hidden": 2, "critic.q2.hidden": 2}
    for name, layer in layers.items():
        V = layer.weight.detach().flatten(1)
        gram = V @ V.T if len(V) <= V.shape[1] else V.T @ V
        assert_close(gram, (2 if "conv" in name else 1) * torch.eye(len(gram)), atol=1e-4, rtol=0)
        assert not layer.bias.any()
    assert_close(snapshot(make_agent().online), snapshot(make_agent(oni=False).online))


def test_an_augmented_image_is_a_whole_pixel_shift_of_the_padded_one():
    obs = make_batch(n=1)[0]
    padded = np.pad(obs.reshape(9, 84, 84), [(0, 0), (4, 4), (4, 4)], mode="edge")
    crops = {padded[:, i : i + 84, j : j + 84].tobytes() for i in range(9) for j in range(9)}
    agent = make_agent()
    shifts, _, _ = agent.draw(1200, 0.4, np.random.default_rng(0))
    shifted = agent.augment(torch.from_numpy(obs.repeat(1200, 0)), shifts[0])
    assert {image.numpy().tobytes() for image in shifted} == crops


def test_acting_adds_unclipped_noise_to_the_mean():
    agent, obs, rng = make_agent(), make_batch(n=40)[0], np.random.default_rng(0)
    mean = agent.online.actor(agent.online.encoder(torch.from_numpy(obs).flatten(1, 2))).detach()
    assert (agent.act(obs, 0, rng) == mean.numpy()).all()
    noise = 0.8 * copy.deepcopy(rng).standard_normal((40, 2), np.float32)
    actions = agent.act(obs, 0.8, rng)
    assert actions == pytest.approx(np.clip(mean.numpy() + noise, -1, 1), abs=2e-6)
    assert 0.999 < np.abs(actions).max() < 1


def test_noise_schedule():
    args = drq.Args(stddev_steps=500_000)
    steps = [0, 250_000, 500_000, 10**7]
    assert [drq.stddev_at(step, args) for step in steps] == pytest.approx([1, 0.55, 0.1, 0.1])
    assert drq.stddev_at(1, replace(args, stddev_steps=0)) == pytest.approx(0.1)


@pytest.mark.parametrize("with_oni", [False, True])
def test_diagnostics(with_oni):
    agent, batch, seen = make_agent(oni=with_oni), make_batch(), []
    q1 = agent.online.critic.q1
    q1.output.register_forward_hook(lambda _, x, y: seen.append((x[0].numpy(), y.numpy())))
    statistics = agent.statistics(batch, 0.4, np.random.default_rng(0))
    published = Published((-2,) * with_oni, 0.4, np.random.default_rng(0))
    loss, encoded = published.critic_loss(snapshot(agent.online), snapshot(agent.target), batch)
    V, (activation, q) = q1.hidden.weight.detach(), seen[0]
    W = (svd_oracle(V, 2) if with_oni else V).numpy()
    wanted = {
        "losses/critic_loss": loss.item(),
        "losses/actor_loss": published.actor_loss(snapshot(agent.online), encoded).item(),
        "losses/q_values": q.mean(),
        "diagnostics/activation_mean_l1": np.abs(activation.mean(axis=0)).sum(),
        "diagnostics/activation_var_l1": activation.var(axis=0, ddof=1).sum(),
        "diagnostics/singular_value_max": np.linalg.norm(W, 2),
        "diagnostics/stable_rank": (np.linalg.norm(W) / np.linalg.norm(W, 2)) ** 2,
    }
    assert statistics == pytest.approx(wanted, rel=1e-3)
    assert math.isclose(wanted["diagnostics/singular_value_max"], 1, rel_tol=1e-4) != with_oni


def test_an_update_takes_frames_as_bytes(monkeypatch):
    agent, sent = make_agent(), []
    tensor = agent.tensor
    monkeypatch.setattr(agent, "tensor", lambda array: sent.append(array) or tensor(array))
    agent.update(make_batch(), 0.4, np.random.default_rng(0))
    assert [array.dtype for array in sent if array.ndim == 5] == [np.uint8] * 2
