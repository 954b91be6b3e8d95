"""Scoring and filming stored agents, and the rivals as an example of a user's script."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import ROOT, after, assert_same_run, edited, load, short, short_flags, weights
from PIL import Image
from scipy import stats
from torch.testing import assert_close

import dqn_oni_minatar as dqn
from experiments import build_on, folders, grid, play, rivals
from experiments import load as load_table


def scores(folder, *flags, **options):
    return play.play(play.Options(Path(folder), **options), list(flags))


def test_the_score_is_the_stored_networks(finished, capsys):
    args = short(eval_steps=2000, seed=5)
    agent = dqn.Agent(args, (4, 10, 10), 6)
    agent.online.load_state_dict(weights(finished))
    wanted = dqn.evaluate(agent, args, np.random.default_rng(5))
    assert scores(finished, "--eval-steps", "2k", "--seed", "5") == wanted
    half = stats.t.ppf(0.975, len(wanted) - 1) * stats.sem(wanted)
    interval = f"{np.mean(wanted) - half:.2f} to {np.mean(wanted) + half:.2f}"
    assert half > 0 and interval in capsys.readouterr().out


@pytest.mark.parametrize("draw", ["random.randrange(6)", "np.random.randint(6)"])
def test_the_seed_decides_what_an_edit_draws_from_a_global_generator(finished, draw):
    drawn = "(obs).argmax(dim=1)", f"(obs).argmax(dim=1).mul(0).add({draw})"
    mine = edited(("import os\n", "import os\nimport random\n"), drawn)
    first, second = (
        scores(finished, "--eval-steps", "2k", script=Path(mine.__file__)) for _ in "12"
    )
    assert first == second and len(set(first)) > 1


@pytest.mark.parametrize("name", sorted(x.name for x in (ROOT / "tests/data").iterdir()))
@pytest.mark.parametrize("file", ["model.pt", "checkpoint.pt"])
def test_each_agent_is_played_and_filmed(name, file, request, capsys):
    if "dmc" in name:
        request.getfixturevalue("renderer")
    shutil.copytree(ROOT / "tests/data" / name, "run")
    if file == "checkpoint.pt":
        Path("run/model.pt").unlink()
    assert scores("run", "--max-episode-steps", "3", gif=Path("new/game.gif"))
    assert f"Step {load(Path('run', file))['step']}:" in capsys.readouterr().out
    assert Image.open("new/game.gif").format == "GIF"


def test_the_replay_stays_on_the_disk(unfinished):
    saved = folders.open_stored(unfinished / "checkpoint.pt")
    assert str(unfinished / "checkpoint.pt") in [x.path for x in psutil.Process().memory_maps()]
    assert len(saved["replay"]["frame"]) == 400


def test_code_in_a_runs_folder_is_never_run(capsys):
    script = edited(("    # DQN\n", "    # DQN\n    mine: int = 0\n"))
    folder = script.train(short("run", script, total_timesteps=5))
    for name in ("mine.py", "dqn_oni_minatar.py", "oni.py"):
        (folder / name).write_text("raise ZeroDivisionError")
    with pytest.raises(SystemExit, match="trained by 'mine.py'.*--script"):
        scores(folder)
    with pytest.raises(SystemExit, match="lacks this run's mine"):
        scores(folder, script=Path(dqn.__file__))
    assert scores(folder, script=Path("mine.py"))


@pytest.mark.parametrize(
    "flags, message", [(["--gamma", "0.5"], "--gamma cannot"), (["--device", "tpu"], "tpu")]
)
def test_what_cannot_be_played_is_refused(finished, flags, message):
    with pytest.raises(SystemExit, match=message):
        scores(finished, *flags)
    with pytest.raises(SystemExit, match="no model.pt"):
        scores(".")


def rival(*flags):
    return rivals.dqn.train(rivals.dqn.parse_flags([*short_flags(dqn), *flags]))


def test_the_rivals_script_without_a_norm_is_minatars(reference):
    assert_same_run(rival(), reference)
    assert dqn.QNetwork is not rivals.QNetwork and not hasattr(dqn.Args, "norm")


@pytest.mark.parametrize("variant", grid.RIVALS, ids=lambda x: x.title)
def test_a_rival_starts_from_the_plain_weights_trains_and_is_recognized(variant):
    norm, networks = variant.title.split()[0].lower(), []
    for script, more in (dqn, {}), (rivals, {"norm": norm}):
        torch.manual_seed(1)
        networks.append(script.QNetwork(script.Args(oni=False, **more), (4, 10, 10), 6).eval())
    plain, network = networks
    obs, W = (torch.rand(5, 4, 4, 10, 10) < 0.2).byte(), plain.hidden.weight
    x = plain.convs[0](obs.flatten(1, 2).float()).relu().permute(0, 2, 3, 1).flatten(1) @ W.T
    wanted = {
        "spectral": x / torch.linalg.matrix_norm(W, 2),
        "weight": x,
        "layer": (x - x.mean(1, True)) / x.std(1, correction=0, keepdim=True),
    }
    assert_close(network(obs), plain.output(wanted[norm].relu()), rtol=0.05, atol=1e-3)

    folder = rival("--no-oni", "--norm", norm, "--total-timesteps", "300")
    assert set(grid.cast(load_table(folder), [grid.ASTERIX], grid.RIVALS).part) == {variant.name}
    assert scores(folder)


def test_the_fixed_scale_is_that_of_t0_at_the_start_and_stays():
    networks = []
    for settings in {"oni": False}, {"oni": False, "norm": "scale"}, {"oni_iterations": 0}:
        torch.manual_seed(1)
        networks.append(rivals.QNetwork(rivals.Args(**settings), (4, 10, 10), 6))
    plain, scaled, t0 = (network.hidden(torch.eye(1024)) for network in networks)
    assert_close(scaled, 0.22 * plain)
    assert scaled.norm().item() == pytest.approx(t0.norm().item(), rel=0.03)

    [trained] = [x for x in networks[1].hidden.parameters() if x.dim() == 2]
    trained.data *= 2  # unlike ONI, it lets the layer grow
    assert_close(networks[1].hidden(torch.eye(1024)), 2 * scaled)


def test_a_file_that_builds_on_a_script_has_the_code_of_both():
    def digest():
        script = build_on("mine.py", "top.py")
        folder = script.train(script.Args(total_timesteps=1, eval_frequency=0))
        stored = folders.open_stored(folder / "args.json")
        assert folder.name.startswith("top__") and stored["script"] == "top.py"
        return stored["digest"]

    edited(), Path("top.py").write_text("1")
    first = digest()
    edited(("F.mse_loss(q", "F.huber_loss(q"))
    second = digest()
    Path("top.py").write_text("2")
    assert len({first, second, digest()}) == 3


def test_a_file_that_fails_its_checksum_is_not_played(finished):
    path, weight = finished / "model.pt", weights(finished)["output.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, weight[::-1]))
    with pytest.raises(SystemExit, match="checksum"):
        scores(finished)


def test_a_device_is_chosen_as_the_script_chooses_it(finished):
    assert scores(finished, "--device", "auto") and scores(finished, "--device", " CPU")


@pytest.mark.parametrize("file", ["model.pt", "checkpoint.pt"])
def test_a_run_whose_t_was_changed_is_played_at_that_t(file):
    line = "                agent.update_target()\n"
    script = edited(
        (line, f"{line}            agent.online.hidden.T = agent.target.hidden.T = 3\n")
    )
    path = script.train(short("run", script, total_timesteps=300)) / file
    saved, agent = load(path), dqn.Agent(short(oni_iterations=3), (4, 10, 10), 6)
    state = saved.get("weights") or saved["agent"]["online"]
    agent.online.load_state_dict({name: x for name, x in state.items() if name})
    wanted = dqn.evaluate(agent, short(eval_steps=2000), np.random.default_rng(1))
    assert scores(path, "--eval-steps", "2k", script=Path("mine.py")) == wanted


COUNT = after("        self.optimizer.step()", "        self.updates += 1")
COUNTER = after("        oni.hold(self.target)", "        self.updates = 0")
ACTING_BY_MORE = {
    "a gain on the network": [
        after(
            "        self.convs = nn.ModuleList()  # the last is position -3",
            "        self.gain = 1",
        ),
        ("self.output(self.features(obs))", "self.gain * self.output(self.features(obs))"),
        after("        self.optimizer.step()", "        self.online.gain = -1"),
    ],
    "a counter on the agent": [
        COUNT,
        COUNTER,
        ("(obs).argmax(dim=1)", "(obs).argmax(dim=1).add(self.updates > 0).remainder(6)"),
    ],
}


@pytest.mark.parametrize("name", ACTING_BY_MORE)
def test_an_agent_that_acts_by_more_than_weights_is_played_whole_or_not_at_all(name, monkeypatch):
    script, found = edited(*ACTING_BY_MORE[name]), []
    checkpoint, args = script.Run.checkpoint, short(None, script, eval_steps=2000)

    def evaluating(run):
        found.append(script.evaluate(run.parts()["agent"], args, np.random.default_rng(1)))
        checkpoint(run)

    monkeypatch.setattr(script.Run, "checkpoint", evaluating)
    folder = script.train(short("run", script, total_timesteps=300))
    flags, mine = ["--eval-steps", "2k"], Path("mine.py")
    assert scores(folder / "checkpoint.pt", *flags, script=mine) == found[-1]
    with pytest.raises(SystemExit, match="checkpoint.pt"):
        scores(folder, *flags, script=mine)


IN_TRAIN = after("    replay = Replay(args, game.frame_shape)", "    agent.updates = 0")


@pytest.mark.parametrize("made", [COUNTER, IN_TRAIN], ids=["in Agent", "in train"])
def test_state_that_acting_does_not_read_keeps_nothing_from_playing(finished, made):
    script = edited(COUNT, made)
    folder = script.train(short("mine", script))
    for file in ("model.pt", "checkpoint.pt"):
        assert scores(folder / file, script=Path("mine.py")) == scores(finished / file)


def test_playing_drq_imports_no_other_script(drq_reference):
    code = "import runpy, sys; sys.modules |= dict.fromkeys(['minatar', 'ale_py']); del sys.argv[0]"
    code += "; runpy.run_path(sys.argv[0], run_name='__main__')"
    subprocess.run([sys.executable, "-c", code, play.__file__, drq_reference], check=True)
