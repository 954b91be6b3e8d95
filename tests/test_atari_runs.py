"""Whole Atari runs. What refuses, locks and writes is MinAtar's code: see test_scripts_agree."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from helpers import (
    DEVICES,
    ROOT,
    assert_same_run,
    contents,
    curves,
    flag,
    launch,
    load,
    short,
    wait_for,
    weights,
)
from torch.testing import assert_close

import dqn_oni_atari as atari
import dqn_oni_minatar as minatar


def test_the_tags_are_minatars_and_the_x_axis_is_frames(atari_reference, reference):
    frames = {tag: [x for x, _ in points] for tag, points in curves(atari_reference).items()}
    assert frames.keys() == curves(reference).keys()
    games = frames.pop("charts/episodic_return")
    assert games == frames.pop("charts/episodic_length") == list(range(80, 1000, 80))
    assert frames == dict.fromkeys(frames, [600, 1000])


def test_a_bare_copy_resumes_exactly_after_kill_9(atari_reference):
    """Killed in the middle of writing a checkpoint, and between two."""
    for name in ("oni.py", "dqn_oni_atari.py"):
        shutil.copy(ROOT / name, name)
    flags = ["--checkpoint-frequency", 20, "--resume", "--capture-video"]
    for moment in ("checkpoint.partial", "eval-000000150.gif"):
        process = launch(*flags, script=atari, source=".")
        wait_for(lambda pattern=moment: any(Path().glob(f"runs/*/{pattern}")), process)
        process.kill()
        process.communicate()
        assert process.returncode == -signal.SIGKILL
    process = launch(*flags, script=atari, source=".")
    output = process.communicate()[0]
    assert process.returncode == 0 and len(output.splitlines()) <= 4 + 2, output
    [folder] = Path("runs").iterdir()
    assert folder.name.startswith("Asterix-v5__oni-2_T2__seed1__")
    assert_same_run(folder, atari_reference)


def test_the_seed_decides_a_run_and_watching_does_not(atari_reference):
    unwatched = {"eval_frequency": 0, "checkpoint_frequency": 0}
    same, other = (weights(atari.train(short(None, atari, seed=s, **unwatched))) for s in (1, 2))
    assert_close(same, weights(atari_reference), atol=0, rtol=0)
    assert not other["hidden.weight"].allclose(same["hidden.weight"])


@pytest.mark.parametrize("device", DEVICES)
def test_extending_equals_one_longer_run_of_whole_games(device, monkeypatch):
    monkeypatch.setattr(atari, "STATISTICS_BATCH", 8)
    settings = {"device": device, "oni_layers": (-2, -3), "eval_frequency": 0, "end_e": 0.5}
    settings |= {"max_episode_steps": 27_000, "train_frequency": 20}
    for folder, steps, env_id in [
        ("parts", 330, "Break out"),
        ("parts", 500, "BreakoutNoFrameskip-v4"),
        ("whole", 500, "breakout"),
    ]:
        args = short(folder, atari, env_id=env_id, total_timesteps=steps, resume=True, **settings)
        assert (atari.train(args) / "checkpoint.pt").exists()
    assert_same_run("parts", "whole", stops=[4 * 330])


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs CUDA")
def test_a_run_moves_between_devices(atari_reference):
    shutil.copytree(atari_reference, "run")
    for steps, device in [(350, "cuda"), (450, "cpu")]:
        atari.train(short("run", atari, total_timesteps=steps, device=device, resume=True))
        saved = load(Path("run/checkpoint.pt"))
        assert saved["args"]["device"] == device
        assert saved["agent"]["optimizer"]["state"][0]["step"] == saved["step"] // 4 - 30 // 4


def test_the_other_scripts_run_is_refused(atari_reference, reference):
    for script, theirs in [(atari, reference), (minatar, atari_reference)]:
        before = contents(theirs)
        with pytest.raises(SystemExit, match="Cannot resume .*--env-id was"):
            script.train(short(theirs, script, resume=True))
        assert contents(theirs) == before


def test_a_million_frames_take_7_1_gb():
    arrays = vars(atari.Replay(atari.Args(buffer_size=1000), atari.Game.frame_shape)).values()
    assert 84 * 84 * 10**3 < sum(getattr(x, "nbytes", 0) for x in arrays) < 7.1e6


@pytest.mark.parametrize(
    "name, value, accepts",
    [
        ("env_id", "brakeout", "breakout"),
        ("oni_layers", (-6,), "-5 to -1"),
        ("oni_iterations", -1, "from 0"),
        ("buffer_size", 6, "from 7"),
        ("history_length", 0, "from 1"),
        ("device", "cuda:99", "cpu"),
    ],
)
def test_bad_settings_are_refused_by_name(name, value, accepts):
    with pytest.raises(SystemExit) as refusal:
        atari.train(short(None, atari, **{name: value}))
    assert refusal.value.code.startswith(flag(name)) and accepts in refusal.value.code
    assert not os.listdir()


def test_settings_at_the_edge_train(monkeypatch):
    monkeypatch.setattr(atari, "STATISTICS_BATCH", 8)
    edge = {"seed": 2**32 - 1, "history_length": 1, "oni_layers": (-1, -5), "learning_starts": 0}
    folder = atari.train(short(None, atari, total_timesteps=9, eval_frequency=0, **edge))
    assert all(x.isfinite().all() for x in weights(folder).values())
