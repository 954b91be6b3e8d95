"""Runs that earlier releases stored, in tests/data, still open and go on."""

import json
import shutil
import subprocess
import sys
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, contents, curves, load, weights
from torch.testing import assert_close

import dqn_oni_atari as atari
import dqn_oni_minatar as dqn
import drqv2_oni_dmc as drq


def outputs(script, args, weights):
    """Of the stored networks, on a fixed pattern of pixels."""
    game = script.Game(args, 0)
    obs = np.resize(np.arange(251, dtype=np.uint8), (1, args.history_length, *game.frame_shape))
    if script is atari:
        network = atari.QNetwork(args, game.frame_shape, game.num_actions)
        network.load_state_dict(weights)
        return network(torch.from_numpy(obs))[0].tolist()
    networks = drq.Networks(args, game.frame_shape, game.action_dim)
    networks.load_state_dict(weights)
    encoded = networks.encoder(torch.from_numpy(obs).flatten(1, 2))
    action = networks.actor(encoded)
    return torch.cat([action[0], *networks.critic(encoded, action)]).tolist()


def scores(folder):
    """But for the remark that a resume adds where this machine rounds differently."""
    return {tag: x for tag, x in curves(folder).items() if tag != "charts/resume_differs"}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name, script", [("atari", atari), ("dmc", drq)])
def test_an_atari_or_dmc_run_opens_resumes_and_extends(version, name, script, request, monkeypatch):
    if script is drq:
        request.getfixturevalue("renderer")
    monkeypatch.setattr(script, "STATISTICS_BATCH", 2)
    folder = Path(shutil.copytree(ROOT / f"tests/data/format-{version}-{name}", "run"))
    stored = json.loads(Path("run/args.json").read_text())["args"]
    args = script.Args(**stored | {"run_dir": "run", "resume": True})
    wanted, before = json.loads(Path("run/outputs.json").read_text()), curves(folder)
    assert outputs(script, args, weights(folder)) == pytest.approx(wanted, rel=1e-3, abs=1e-6)

    # As if killed: its checkpoint leads to the same networks again, and no point is added.
    Path("run/model.pt").unlink()
    assert load("run/checkpoint.pt")["step"] < args.total_timesteps
    script.train(args)
    assert outputs(script, args, weights(folder)) == pytest.approx(wanted, rel=1e-3, abs=1e-6)
    assert scores(folder) == before

    args.total_timesteps *= 2
    old = load(ROOT / f"tests/data/format-{version}-{name}/checkpoint.pt")
    new = load(script.train(args) / "checkpoint.pt")
    assert new["step"] > stored["total_timesteps"]
    adam = [x["agent"].get("optimizer", x["agent"].get("adam"))["state"][0] for x in (old, new)]
    updates = new["step"] // args.train_frequency - old["step"] // args.train_frequency
    assert adam[1]["step"] - adam[0]["step"] == updates
    assert all(curves(folder)[tag][: len(points)] == points for tag, points in before.items())


@pytest.mark.parametrize("version", [1, 2])
def test_a_minatar_run_opens_and_extends(version):
    folder = shutil.copytree(ROOT / f"tests/data/format-{version}", "run")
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
    assert load(Path("run/checkpoint.pt"))["step"] > model["step"]


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("place", [[], ["agent"], ["replay"]], ids=str)
def test_a_stored_key_that_matches_nothing_is_an_error(version, place, unfinished):
    folder = unfinished
    if version < 3:
        folder = Path(shutil.copytree(ROOT / f"tests/data/format-{version}", "run"))
    saved = load(folder / "checkpoint.pt")
    reduce(dict.get, place, saved)["stray"] = 1
    torch.save(saved, folder / "checkpoint.pt")
    before, changes = contents(folder), {"run_dir": folder, "resume": True, "total_timesteps": 1300}
    with pytest.raises(SystemExit, match=".".join([*place, "stray"])):
        dqn.train(dqn.Args(**saved["args"] | changes))
    assert contents(folder) == before


@pytest.mark.parametrize("run", ["reference", "atari_reference", "drq_reference"])
def test_todays_files_load_in_a_process_that_has_only_torch(run, request):
    code = "import sys, torch; [torch.load(x, weights_only=True) for x in sys.argv[1:]]"
    files = sorted(request.getfixturevalue(run).glob("*.pt"))
    assert len(files) == 2 and subprocess.call([sys.executable, "-c", code, *files]) == 0
