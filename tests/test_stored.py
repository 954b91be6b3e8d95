"""Runs that earlier releases stored, in tests/data, still open and go on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, weights
from torch.testing import assert_close

import dqn_oni_atari as atari
import dqn_oni_minatar as dqn
import drqv2_oni_dmc as drq


def outputs(script, args, weights):
    """Of the stored networks, on a fixed pattern of pixels."""
    state = script.State(args)
    networks, shape = state.agent.online, (1, args.history_length, *state.game.frame_shape)
    networks.load_state_dict(weights)
    obs = torch.from_numpy(np.resize(np.arange(251, dtype=np.uint8), shape))
    if script is atari:
        return networks(obs)[0].tolist()
    encoded = networks.encoder(obs.flatten(1, 2))
    action = networks.actor(encoded)
    return torch.cat([action[0], *networks.critic(encoded, action)]).tolist()


@pytest.mark.parametrize("name, script", [("atari", atari), ("dmc", drq)])
def test_an_atari_or_dmc_run_of_format_1_opens_whole_and_extends(name, script, monkeypatch):
    monkeypatch.setattr(script, "STATISTICS_BATCH", 2)
    folder = Path(shutil.copytree(ROOT / f"tests/data/format-1-{name}", "run"))
    stored = json.loads(Path("run/args.json").read_text())["args"]
    args = script.resolve(script.Args(**stored | {"run_dir": "run", "resume": True}))
    wanted = json.loads(Path("run/outputs.json").read_text())
    assert outputs(script, args, weights(folder)) == pytest.approx(wanted, rel=1e-3, abs=1e-6)

    state, saved = script.State(args), torch.load("run/checkpoint.pt", weights_only=True)
    script.rewind(folder, args, state)
    again = state.state_dict()
    assert again["step"] == saved["step"] > 0 and again["rng"] == saved["rng"]
    assert_close(again["replay"], saved["replay"], atol=0, rtol=0)
    for part in again, saved:
        for name in ("online", "target"):
            part["agent"][name] = {k: x for k, x in part["agent"][name].items() if "oni_T" not in k}
        part["agent"]["adam"] = part["agent"]["adam"]["state"]
    assert_close(again["agent"], saved["agent"], atol=0, rtol=0)

    args.total_timesteps *= 2
    assert script.read(script.train(args) / "checkpoint.pt")["step"] > stored["total_timesteps"]


def test_a_minatar_run_of_format_1_opens_and_extends():
    folder = shutil.copytree(ROOT / "tests/data/format-1", "run")
    model = torch.load("run/model.pt", weights_only=True)
    args = dqn.Args(**model["args"])
    game = dqn.Game(args, 0)
    network = dqn.QNetwork(args, game.frame_shape, game.num_actions)
    network.load_state_dict(model["weights"])
    game.reset()
    q = network(torch.from_numpy(game.obs[None]))[0].tolist()
    assert q == pytest.approx(json.loads(Path("run/q_at_reset.json").read_text()), abs=1e-5)

    # The checkpoint leads to the same weights again.
    Path("run/model.pt").unlink()
    stored = json.loads(Path("run/args.json").read_text())["args"]
    dqn.train(dqn.Args(**stored | {"run_dir": folder, "resume": True}))
    assert_close(
        {n: weights(folder)[n] for n in model["weights"]}, model["weights"], atol=1e-4, rtol=0
    )
    dqn.train(dqn.Args(**stored | {"run_dir": folder, "resume": True, "total_timesteps": 300}))
    assert dqn.read(Path("run/checkpoint.pt"))["step"] > model["step"]
