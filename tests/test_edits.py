"""Edits that researchers make: each is made to a copy of a script, which then trains."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    after,
    assert_same_run,
    contents,
    curves,
    documented,
    edited,
    load,
    short,
    weights,
)
from torch.testing import assert_close

import dqn_oni_minatar as dqn
import drqv2_oni_dmc as drq


def in_the_network(added):
    return after(
        "            oni.apply_oni(positions, args.oni_layers, args.oni_iterations)", added
    )


def wrapper(call):
    line = "        height, width, channels ="
    return line, f"        self.env = gym.wrappers.{call}\n{line}"


def assert_safe(script, first=333, last=520, **settings):
    """Neither evaluation nor a stop changes the training, and the edit did change it."""
    settings = {"total_timesteps": last, "resume": True, "eval_frequency": 0} | settings
    whole = script.train(short("whole", script, checkpoint_frequency=0, **settings))
    for steps in (first, last):
        changes = {"total_timesteps": steps, "eval_frequency": first // 2}
        script.train(short("parts", script, **settings | changes))
    assert_close(weights("parts"), weights(whole), atol=0, rtol=0)
    assert curves("parts")["charts/episodic_return"] == curves(whole)["charts/episodic_return"]
    return whole


def test_double_dqn_values_the_online_networks_action():
    script = edited(*documented("Double DQN"))
    agent = script.Agent(script.Args(device="cpu", double=True, gamma=0.5), (4, 10, 10), 3)
    for network, q in (agent.online, [0, 0, 1.0]), (agent.target, [8, 0, 6.0]):
        network.output.weight.data.zero_()
        network.output.bias.data = torch.tensor(q)
    obs = np.zeros((1, 4, 4, 10, 10), np.uint8)
    batch = obs, np.array([0]), np.float32([1]), obs, np.array([False])
    loss, _ = agent.loss(*map(agent.tensor, batch))
    assert loss.item() == (1 + 0.5 * 6) ** 2
    assert_safe(script, double=True)


def test_a_new_flag_resumes_an_older_run_at_its_default_only(unfinished, reference):
    script = edited(*documented("Double DQN"))
    with pytest.raises(SystemExit, match="--double was False, not True"):
        script.train(short(unfinished, script, resume=True, double=True))
    assert_same_run(script.train(short(unfinished, script, resume=True)), reference)


def test_a_script_that_lacks_a_stored_flag_refuses_the_run():
    script = edited(*documented("Double DQN"))
    before = contents(script.train(short("run", script, double=True, total_timesteps=5)))
    with pytest.raises(SystemExit, match="--double was True"):
        dqn.train(short("run", resume=True))
    assert contents("run") == before


def test_a_renamed_copy_is_recorded_and_never_takes_the_originals_run():
    script, settings = edited(*documented("A soft target")), {"total_timesteps": 5, "resume": True}
    folders = [each.train(short(None, each, **settings)) for each in (dqn, script)]
    original, copy = (json.loads((folder / "args.json").read_text()) for folder in folders)
    assert copy["script"] == "mine.py" and copy["digest"] != original["digest"]
    assert folders[1].name.startswith("mine__Asterix-v0")


def test_a_path_is_a_flag_like_any_other():
    script = edited(after("    # DQN", '    notes: Path = Path("a/b")'))
    assert script.parse_flags(["--notes", "c"]).notes == Path("c")
    assert load(assert_safe(script) / "model.pt")["args"]["notes"] == str(Path("a/b"))


def test_a_soft_target_trains_as_it_does_with_no_reuse():
    soft, settings = documented("A soft target"), {"target_network_frequency": 4}
    held = assert_safe(edited(*soft), **settings)
    script = edited(
        *soft, ("        oni.hold(self.target)\n", ""), ("oni.hold(self.online)", "pass")
    )
    fresh = script.train(short("fresh", script, total_timesteps=520, **settings))
    assert_close(weights(held), weights(fresh), atol=0, rtol=0)


def test_a_soft_target_follows_the_buffers_of_a_normalization():
    script = edited(*documented("A soft target"), *documented("Another normalization"))
    script.train(short("run", script, oni=False, target_network_frequency=4, total_timesteps=300))
    agent, name = load("run/checkpoint.pt")["agent"], "hidden.parametrizations.weight.0._u"
    assert agent["target"][name].equal(agent["online"][name])


HIDDEN = "return self.hidden(x).relu()"
COUNTERS = """        self.updates = 0
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)"""
COUNTED = """        self.updates += 1
        self.schedule.step()
        if self.updates % 30 == 0:
            self.online.hidden.reset_parameters()"""
HELPERS = """        self.tree, self.recent, self.own = Tree(), deque(maxlen=3), default_rng(0)
        self.more = {"bias": torch.optim.SGD([self.online.output.bias], 0.01, momentum=0.9)}"""
HELPED = """        self.more["bias"].step()
        self.last_loss = loss
        self.recent.append((self.own.random(2), np.float32(loss.item())))
        self.tree.total = self.recent[0][0] + (0 if self.tree.total is None else self.tree.total)
        self.optimizer.param_groups[0]["lr"] = 1e-3 * np.cos(self.tree.total.sum()) ** 2"""
EDITS = {
    "spectral": documented("Another normalization"),
    "older spectral": [in_the_network("        nn.utils.spectral_norm(self.hidden)")],
    "batch": [
        in_the_network("        self.norm = nn.BatchNorm1d(args.hidden_dim)"),
        (HIDDEN, "return self.norm(self.hidden(x)).relu()"),
    ],
    "dropout": [(HIDDEN, "return F.dropout(self.hidden(x).relu(), 0.2, self.training)")],
    "noise in acting": [("(obs).argmax(dim=1)", "(obs).softmax(1).multinomial(1)[:, 0]")],
    "global generators": [
        after("import os", "import random"),
        ("rng.random() < epsilon", "random.random() < epsilon"),
        ("rng.integers(self.num_actions)", "np.random.randint(self.num_actions)"),
        in_the_network("        self.output.bias.data += random.random() + np.random.rand()"),
    ],
    "reset and schedule": [
        after(
            "        oni.hold(self.target)",
            COUNTERS,
        ),
        after("        self.optimizer.step()", COUNTED),
    ],
    "new agent": [
        after(
            "                agent.update_target()",
            "            if step == 170:\n                agent = Agent(args, game.frame_shape, 6)",
        )
    ],
    "helpers": [
        (
            "class Agent:",
            "from numpy.random import default_rng\nclass Tree:\n    total = None\n\n\nclass Agent:",
        ),
        after("        oni.hold(self.target)", HELPERS),
        after("        self.optimizer.step()", HELPED),
    ],
    "sticky wrapper": [wrapper("StickyAction(self.env, 0.5)")],
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_keeps_a_run_exact(name):
    whole = assert_safe(edited(*EDITS[name]), oni=False)
    plain = dqn.train(short("plain", oni=False, total_timesteps=520, eval_frequency=0))
    assert not weights(whole)["output.weight"].equal(weights(plain)["output.weight"])
    if name == "batch":  # it has seen each update's batch, and nothing else
        assert weights(whole)["norm.num_batches_tracked"] == (520 - 100) // 4
    if name == "spectral":
        assert curves(whole)["diagnostics/singular_value_max"][-1][1] == pytest.approx(1, abs=0.05)


def test_drqs_target_follows_the_buffers_of_a_normalization(renderer):
    line = "                oni.apply_oni(positions, args.oni_layers, args.oni_iterations)"
    added = "            q.first = nn.Sequential(q.first, nn.BatchNorm1d(args.hidden_dim))"
    script = edited(
        after(line, added), ("STATISTICS_BATCH = 256", "STATISTICS_BATCH = 2"), script=drq
    )
    assert_safe(script, first=12, last=20)
    agent = load("parts/checkpoint.pt")["agent"]
    mean = agent["target"]["q1.first.1.running_mean"]
    assert mean.any() and mean.equal(agent["online"]["critic.q1.first.1.running_mean"])


def test_a_module_added_to_drqs_networks_is_trained(renderer):
    added = after(
        "        self.critic = Critic(args, action_dim)",
        "        self.norm = nn.LayerNorm(ENCODED)",
    )
    used = (
        "q1, q2 = self.online.critic(encoded,",
        "q1, q2 = self.online.critic(self.online.norm(encoded),",
    )
    script = edited(added, used, ("STATISTICS_BATCH = 256", "STATISTICS_BATCH = 2"), script=drq)
    assert weights(script.train(short(None, script, total_timesteps=8, eval_frequency=0)))[
        "norm.bias"
    ].any()


def test_an_edit_keeps_its_own_meaning_of_random():
    assert edited(after("import os", "from numpy import random")).random is np.random


def test_a_second_head_does_not_move_oni():
    head = after(
        "        self.output = nn.Linear(args.hidden_dim, num_actions)  # position -1",
        "        self.value = nn.Linear(args.hidden_dim, 1)",
    )
    script = edited(head)
    found = weights(script.train(short(None, script, total_timesteps=1, eval_frequency=0)))
    assert [name for name in found if "oni" in name] == ["hidden.oni_T1"]


def test_a_sum_tree_keeps_its_leaves_when_a_short_run_is_extended():
    made = after(
        "        self.terminated = np.zeros(slots, bool)",
        "        self.tree = np.zeros(2 * self.size)",
    )
    used = after("        self.age[i] = 0", "        self.tree[self.size + i] = 1")
    assert_safe(script := edited(made, used), buffer_size=5_000)
    replay = script.read(Path("parts/checkpoint.pt"))["replay"]
    assert (
        np.flatnonzero(replay["tree"]).tolist()
        == (5_000 + np.flatnonzero(replay["age"] == 0)).tolist()
    )


def test_what_a_checkpoint_cannot_hold_is_named_and_spoils_none(finished):
    script = edited(
        after("        self.optimizer.step()", "        self.odd = np.random.RandomState(0)")
    )
    good = contents(finished)["checkpoint.pt"]
    with pytest.raises(SystemExit, match="cannot hold .*numpy.random"):
        script.train(short(finished, script, resume=True, total_timesteps=1500))
    assert contents(finished)["checkpoint.pt"] == good


def test_a_run_records_each_text_that_has_trained_it(finished, capsys):
    script = edited(*documented("A soft target"))
    first = json.loads((finished / "args.json").read_text())["digest"]
    for steps in (1240, 1250):
        script.train(short(finished, script, resume=True, total_timesteps=steps))
    texts = json.loads((finished / "args.json").read_text())["digest"].split("+")
    assert len(texts) == 2 and texts[0] == first
    assert capsys.readouterr().out.count("has changed") == 1


def test_a_reward_wrapper_changes_what_is_learned():
    script = edited(wrapper("ClipReward(self.env, 0, 0.5)"))
    assert_safe(script, env_id="invaders")
    assert set(load("parts/checkpoint.pt")["replay"]["reward"].tolist()) == {0, 0.5}


def test_a_time_limit_wrapper_ends_games_and_bootstraps():
    whole = assert_safe(edited(wrapper("TimeLimit(self.env, 5)")))
    assert {length for _, length in curves(whole)["charts/episodic_length"]} == {5}
    assert not load("parts/checkpoint.pt")["replay"]["terminated"].any()


def test_frames_that_are_not_bytes_fail_at_the_first_one():
    script = edited(wrapper("TransformObservation(self.env, lambda x: 0.5 * x, None)"))
    with pytest.raises(TypeError, match="uint8"):
        script.train(short("run", script, total_timesteps=1, eval_frequency=0))
