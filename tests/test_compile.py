"""--compile trains as the script reads, whatever changes on the way, and resumes."""

import numpy as np
import pytest
import torch
from helpers import DEVICES, SHORT, after, assert_same_run, curves, documented, edited, short
from test_agent import make_agent, make_batch
from torch import nn
from torch.testing import assert_close

import dqn_oni_minatar as dqn
from experiments import play

needs_cuda = pytest.mark.skipif("cuda" not in DEVICES, reason="needs CUDA")


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch.compiler.reset()  # past eight recordings of a method, torch would run it uncompiled


def losses(folder):
    return {tag: points for tag, points in curves(folder).items() if tag.startswith("losses/")}


def test_it_is_refused_on_a_cpu(tmp_path):
    with pytest.raises(SystemExit, match="--compile needs CUDA"):
        dqn.train(short(compile=True))
    assert not any(tmp_path.iterdir())


def change_the_rate_and_the_target(agent):
    agent.optimizer.param_groups[0]["lr"] /= 2
    agent.update_target()


def change_the_code(agent):
    agent.args.gamma, agent.online.hidden.T = 0.5, 2
    agent.online.convs.requires_grad_(False)
    torch.manual_seed(1)
    agent.online.output = nn.Linear(16, 6).to(agent.args.device)
    agent.optimizer.add_param_group({"params": agent.online.output.parameters()})


@pytest.mark.parametrize("device", DEVICES)
def test_a_compiled_agent_follows_changes_in_mid_run(device):
    settings = {"conv_channels": 4, "hidden_dim": 16, "learning_rate": 1e-2}
    agents = eager, compiled = [make_agent(device, compile=x, **settings) for x in (False, True)]
    rng = np.random.default_rng(0)
    for i in range(12):
        batch = make_batch(i)
        for agent in agents:
            if change := {4: change_the_rate_and_the_target, 8: change_the_code}.get(i):
                change(agent)
            agent.update(batch)
        assert_close(compiled.online.state_dict(), eager.online.state_dict(), atol=1e-4, rtol=0)
        assert compiled.act(batch[0], 0, rng) == eager.act(batch[0], 0, rng)


def test_an_edit_can_give_the_loss_a_keyword():
    script = edited(
        ("def loss(self, *batch: Tensor)", "def loss(self, *batch: Tensor, weight=1)"),
        ("F.mse_loss(q, td_target)", "weight * F.mse_loss(q, td_target)"),
    )
    agent = script.Agent(script.Args(device="cpu"), (4, 10, 10), 6)
    batch = [*map(agent.tensor, make_batch())]
    assert agent.loss(*batch, weight=2)[0] == 2 * agent.loss(*batch)[0] > 0


@needs_cuda
@pytest.mark.parametrize("script", SHORT, ids=lambda x: f"cuda-{x.__name__}")
def test_a_compiled_run_has_the_eager_losses_resumes_and_plays(script, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    settings, total = {"device": "cuda", "resume": True}, SHORT[script]["total_timesteps"]
    eager = script.train(short("eager", script, **settings))
    whole = script.train(short("whole", script, compile=True, **settings))
    assert_close(losses(whole), losses(eager), atol=1e-4, rtol=1e-2)
    for steps in (total * 2 // 3, total):
        torch.compiler.reset()
        script.train(short("parts", script, compile=True, total_timesteps=steps, **settings))
    assert_same_run("parts", whole, stops=[total * 2 // 3 * short(None, script).action_repeat])
    assert play.play(play.Options(whole), [])


TARGET = "            td_target = reward + self.args.gamma * next_value * ~terminated"
EDITS = {
    "spectral": (documented("Another normalization"), {"oni": False}),
    "double": (documented("Double DQN"), {"double": True}),
    "counter": (
        [
            after("        oni.hold(self.target)", "        self.calls = 0"),
            after(TARGET, "        self.calls += 1\n        td_target += self.calls / 100"),
        ],
        {},
    ),
    "schedule": (
        [
            after("        oni.hold(self.target)", "        self.bonus = 1.0"),
            after("        self.optimizer.step()", "        self.bonus *= 0.99"),
            after(TARGET, "        td_target += self.bonus"),
        ],
        {},
    ),
    "running mean": (
        [
            after("        oni.hold(self.target)", "        self.mean = torch.ones(1).cuda()"),
            after(TARGET, "        self.mean = self.mean.lerp(reward.mean(), 0.01)"),
            ("F.mse_loss(q, td_target)", "F.mse_loss(q, td_target + self.mean)"),
        ],
        {},
    ),
    "torch's noise": ([after(TARGET, "        td_target += torch.rand(())")], {}),
    "Python's noise": ([after(TARGET, "        td_target += python_random.random()")], {}),
    "branch": ([after(TARGET, "        if reward.sum() > 0:\n            td_target *= 2")], {}),
    "dropout": (
        [
            (
                "self.output(self.features(obs))",
                "self.output(F.dropout(self.features(obs), 0.2, self.training))",
            )
        ],
        {},
    ),
}


@needs_cuda
@pytest.mark.parametrize("name", EDITS, ids=lambda x: f"cuda-{x}")
def test_an_edit_trains_the_same_compiled(name):
    edits, settings = EDITS[name]
    script = edited(*edits)
    eager, compiled = (
        script.train(short(str(x), script, device="cuda", compile=x, **settings))
        for x in (False, True)
    )
    assert_close(losses(compiled), losses(eager), atol=1e-4, rtol=1e-2)


@needs_cuda
def test_gradients_that_outlive_an_update_are_an_error():
    script = edited(("        self.optimizer.zero_grad()\n", ""))
    with pytest.raises(RuntimeError, match="overwritten"):
        script.train(short(None, script, device="cuda", compile=True))
