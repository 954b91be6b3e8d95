"""Threads, memory, GPUs that are mocked, renderers, and Weights & Biases."""

import json
import os
import subprocess
import sys
from ctypes.util import find_library
from types import SimpleNamespace

import psutil
import pytest
import torch
from helpers import ROOT, edited, launch, load, short

import dqn_oni_atari as atari
import dqn_oni_minatar as dqn
import drqv2_oni_dmc as drq


@pytest.mark.parametrize("variable, threads", [(None, 1), ("", 1), ("2", 2), ("2,1", 2)])
def test_one_thread_unless_the_user_asks_for_more(variable, threads, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if variable is not None:
        monkeypatch.setenv("OMP_NUM_THREADS", variable)
    script = edited()
    torch.set_num_threads(3)
    try:
        folder = script.train(script.Args(total_timesteps=1, eval_frequency=0))
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(1)
    assert json.loads((folder / "args.json").read_text())["args"]["threads"] == threads


@pytest.mark.parametrize("script", [dqn, atari, drq])
def test_the_replay_needs_memory_only_for_the_steps_of_the_run(script, monkeypatch, request):
    if script is drq:
        request.getfixturevalue("renderer")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=16e9))
    settings = {"buffer_size": 10**9, "eval_frequency": 0}
    with pytest.raises(SystemExit, match="--buffer-size needs .* GB, and there is 16.0 GB"):
        script.train(short(None, script, total_timesteps=10**9, **settings))
    assert not os.listdir()
    assert load(script.train(short(None, script, total_timesteps=2, **settings)) / "model.pt")


def test_an_easy_task_fits_in_16_gb(renderer, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=16e9))
    monkeypatch.setattr(drq, "Agent", lambda *_: sys.exit("accepted"))
    with pytest.raises(SystemExit, match="accepted"):
        drq.train(drq.Args("cartpole-balance"))


def test_a_gpu_whose_driver_is_too_old_leaves_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    folder = dqn.train(short(device="auto", total_timesteps=110))
    assert load(folder / "model.pt")["args"]["device"] == "cpu"
    assert "driver" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="--device 'cuda' is not available"):
        dqn.train(short(device="cuda"))


@pytest.mark.parametrize(
    "typed, wanted", [("cuda:1", ["cuda:1"] * 2), ("GPU:0", ["cuda:0"] * 2), ("auto", ["cuda"])]
)
def test_the_chosen_gpu_is_current_before_the_agent_is_made(typed, wanted, monkeypatch):
    seen = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", seen.append)
    monkeypatch.setattr(dqn, "Agent", lambda args, *_: sys.exit(seen.append(args.device)))
    with pytest.raises(SystemExit):
        dqn.train(short(device=typed))
    assert seen == wanted


def test_the_renderer_is_named(renderer, capsys):
    drq.train(short(None, drq, total_timesteps=1, eval_frequency=0))
    from OpenGL import GL

    game = drq.Game(drq.Args(), 0)
    with game.env.physics.contexts.gl.make_current() as context:
        assert context.call(GL.glGetString, GL.GL_RENDERER).decode() in capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="the advice is for Linux")
@pytest.mark.parametrize(
    "choice, advice",
    [
        ("egl", "libegl1 libgl1-mesa-dri"),
        ("osmesa", "libosmesa6"),
        ("glfw", "display"),
        ("off", "egl"),
    ],
)
def test_a_renderer_that_cannot_start_gives_one_line_that_fits(choice, advice, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "PYOPENGL_PLATFORM"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MUJOCO_GL", choice)
    code = """if True:
        import OpenGL.platform.ctypesloader as loader, drqv2_oni_dmc
        def missing(dll, name, **options): raise OSError(name)
        loader.loadLibrary = missing
        drqv2_oni_dmc.main()"""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and f"MUJOCO_GL={choice}" in line and advice in line.split(";")[-1]
    assert not os.listdir()


@pytest.mark.skipif(not find_library("OSMesa"), reason="needs Debian's libosmesa6")
def test_osmesa_ends_without_a_traceback(monkeypatch):
    monkeypatch.delenv("PYOPENGL_PLATFORM", raising=False)
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    process = launch("--total-timesteps", 2, script=drq)
    output = process.communicate()[0]
    assert process.returncode == 0 and "osmesa" in output and "Traceback" not in output


def test_track_without_wandb_is_refused(monkeypatch):
    monkeypatch.delitem(dqn.VERSIONS, "wandb")
    with pytest.raises(SystemExit, match="--track.*pip install wandb"):
        dqn.train(short(track=True))
    assert not os.listdir()
