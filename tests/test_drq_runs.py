"""Whole DrQ-v2 runs. What refuses, locks and writes is MinAtar's code: see test_scripts_agree."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from helpers import (
    DEVICES,
    ROOT,
    assert_same_run,
    curves,
    flag,
    launch,
    load,
    short,
    wait_for,
    weights,
)
from torch.testing import assert_close

import drqv2_oni_dmc as drq

pytestmark = pytest.mark.usefixtures("renderer")


def test_the_tags_and_the_x_axis_in_frames(drq_reference):
    frames = {tag: [x for x, _ in points] for tag, points in curves(drq_reference).items()}
    games = frames.pop("charts/episodic_return")
    assert games == frames.pop("charts/episodic_length") == list(range(10, 84, 10))
    assert frames.pop("eval/episodic_return") == [0, 50, 84]
    tags = "charts/stddev losses/critic_loss losses/actor_loss losses/q_values"
    tags += " diagnostics/activation_mean_l1 diagnostics/activation_var_l1"
    tags += " diagnostics/singular_value_max diagnostics/stable_rank"
    assert frames == dict.fromkeys(tags.split(), [50, 84])


def test_a_bare_copy_with_no_display_resumes_exactly_after_kill_9(drq_reference, monkeypatch):
    """Killed in the middle of writing a checkpoint, after an evaluation."""
    for name in ("DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM"):
        monkeypatch.delenv(name, raising=False)
    for name in ("oni.py", "drqv2_oni_dmc.py"):
        shutil.copy(ROOT / name, name)
    process = launch("--resume", "--capture-video", script=drq, source=".")
    for moment in ("eval-000000025.gif", "checkpoint.partial"):
        wait_for(lambda pattern=moment: any(Path().glob(f"runs/*/{pattern}")), process)
    process.kill()
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    process = launch("--resume", script=drq, source=".")
    output = process.communicate()[0]
    assert process.returncode == 0 and len(output.splitlines()) <= 6 + 2, output
    [folder] = Path("runs").iterdir()
    assert folder.name.startswith("reacher-easy__oni-2_T2__seed1__")
    assert_same_run(folder, drq_reference)


def test_the_seed_decides_a_run_and_watching_does_not(drq_reference, monkeypatch):
    monkeypatch.setattr(drq, "STATISTICS_BATCH", 2)
    unwatched = {"eval_frequency": 0, "checkpoint_frequency": 0}
    same, other = (weights(drq.train(short(None, drq, seed=s, **unwatched))) for s in (1, 2))
    assert_close(same, weights(drq_reference), atol=0, rtol=0)
    assert not other["critic.q1.hidden.weight"].allclose(same["critic.q1.hidden.weight"])


@pytest.mark.parametrize("device", DEVICES)
def test_extending_duplo_equals_one_longer_run(device, monkeypatch):
    monkeypatch.setattr(drq, "STATISTICS_BATCH", 2)
    settings = {"env_id": "reach-duplo", "device": device, "eval_frequency": 0, "resume": True}
    for folder, steps in [("parts", 12), ("parts", 16), ("whole", 16)]:
        assert (drq.train(short(folder, drq, total_timesteps=steps, **settings))).exists()
    assert_same_run("parts", "whole", stops=[2 * 12])


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs CUDA")
def test_a_run_moves_between_devices(drq_reference):
    shutil.copytree(drq_reference, "run")
    for steps, device in [(62, "cuda"), (82, "cpu")]:
        drq.train(short("run", drq, total_timesteps=steps, device=device, resume=True))
        saved = load(Path("run/checkpoint.pt"))
        assert saved["args"]["device"] == device
        assert saved["agent"]["optimizer"]["state"][0]["step"] == saved["step"] // 2 - 2


def test_a_diverged_run_ends_with_its_step(monkeypatch):
    monkeypatch.setattr(drq, "STATISTICS_BATCH", 2)
    args = short("run", drq, learning_rate=1e20, total_timesteps=20, eval_frequency=0)
    with pytest.raises(SystemExit, match=r"at step \d+: training has diverged"):
        drq.train(args)


def test_a_million_frames_take_21_2_gb():
    args = drq.resolve(drq.Args(buffer_size=1000))
    arrays = vars(drq.Replay(args, drq.Game.frame_shape, 6)).values()
    assert 3 * 84 * 84 * 10**3 < sum(getattr(x, "nbytes", 0) for x in arrays) < 21.25e6


@pytest.mark.parametrize(
    "name, value, accepts",
    [
        ("env_id", "cheetah", "cheetah-run"),
        ("oni_layers", (-4,), "-3 to -1"),
        ("n_step", 6, "1 to 5"),
        ("n_step", 0, "from 1"),
        ("action_repeat", 0, "from 1"),
        ("batch_size", 0, "from 1"),
        ("learning_rate", -1e-4, "floats from"),
        ("tau", 2, "0 to 1"),
        ("eval_episodes", 0, "from 1"),
        ("buffer_size", 10, "from 11"),
    ],
)
def test_bad_settings_are_refused_by_name(name, value, accepts):
    with pytest.raises(SystemExit) as refusal:
        drq.train(short(None, drq, **{name: value}))
    assert refusal.value.code.startswith(flag(name)) and accepts in refusal.value.code
    assert not os.listdir()
