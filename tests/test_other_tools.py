"""The scripts beside other people's tools: Weights & Biases, notebooks, pools and libraries."""

import io
import json
import multiprocessing
import os
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from helpers import ROOT, SHORT, assert_same_run, curves, edited, launch, short, short_flags

import dqn_oni_atari as atari
import dqn_oni_minatar as dqn
import drqv2_oni_dmc as drq


def test_weights_and_biases_gets_each_point_once_and_tensorboard_sees_one_run(monkeypatch):
    from wandb.proto.wandb_internal_pb2 import Record

    monkeypatch.setenv("HOME", os.getcwd())
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    process = launch("--track", "--total-timesteps", 12_000, "--eval-frequency", 2_000)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    [events] = Path("runs").rglob("*tfevents*")
    [path] = Path("wandb").glob("offline-*/*.wandb")
    assert b"adam_eps" in path.read_bytes()
    sent = Counter()
    for data in leveldb_records(path.read_bytes()):
        items = Record.FromString(data).history.item
        row = {x.key or "/".join(x.nested_key): json.loads(x.value_json) for x in items}
        sent.update(
            (tag, row["global_step"]) for tag in row if tag.startswith(("eval/", "losses/"))
        )
    logged = curves(events.parent)
    tags = [tag for tag in logged if tag.startswith(("eval/", "losses/"))]
    assert sent == Counter((tag, frame) for tag in tags for frame, _ in logged[tag]) and tags


def leveldb_records(data):
    """Blocks of 32 KiB hold fragments: a checksum, a length, whether more follows, and data."""
    at, record = 7, b""
    while at + 7 <= len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield record
            record = b""
        at += -at % 32768 if -at % 32768 < 7 else 0


def test_a_script_runs_where_the_output_is_a_notebooks(reference, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    monkeypatch.setattr(sys, "argv", ["script", *short_flags(dqn), "--run-dir", "run"])
    monkeypatch.setattr("threading.excepthook", None)  # to have it put back
    runpy.run_path(dqn.__file__, run_name="__main__")
    assert_same_run("run", reference)


def test_the_parent_of_a_pool_gets_a_runs_error():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for changes, error in [({"learning_rate": 1e20}, "diverged"), ({"gamma": 2}, "--gamma")]:
            with pytest.raises(SystemExit, match=error):
                pool.map_async(dqn.train, [short(**changes)]).get(timeout=120)


def test_tf32_products_are_off_whatever_the_environment_says(monkeypatch):
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    code = """if True:
        import torch, dqn_oni_minatar as dqn
        assert torch.backends.cuda.matmul.allow_tf32
        dqn.train(dqn.Args(total_timesteps=1, eval_frequency=0))
        assert not torch.backends.cuda.matmul.allow_tf32"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": ROOT}, check=True)


def test_atari_runs_with_the_opencv_that_is_not_headless(monkeypatch):
    import importlib.metadata as metadata

    Path("opencv_python-5.dist-info").mkdir()
    Path("opencv_python-5.dist-info/METADATA").write_text("Name: opencv-python\nVersion: 5\n")
    installed = [x for x in metadata.distributions() if "opencv" not in x.name]
    installed += metadata.distributions(path=["."])
    monkeypatch.setattr(metadata.Distribution, "discover", lambda **_: iter(installed))
    script = edited(script=atari)
    folder = script.train(short(None, script, total_timesteps=1, eval_frequency=0))
    assert json.loads((folder / "args.json").read_text())["versions"]["opencv-python"] == "5"


def test_no_task_turns_deprecation_warnings_on(renderer):
    code = """if True:
        import warnings, drqv2_oni_dmc as drq
        for task in ("humanoid-walk", "dog-run", "reach-duplo"):
            drq.Game(drq.Args(task), 0).reset()
            exec("warnings.warn('old', DeprecationWarning)", {"warnings": warnings})"""
    env = os.environ | {"PYTHONPATH": ROOT}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("side", [64, 47])
def test_drqs_image_size_stands_in_one_place(side, renderer):
    script = edited(("SIDE = 84", f"SIDE = {side}"), ("BATCH = 256", "BATCH = 2"), script=drq)
    folder = script.train(short(None, script, total_timesteps=10))
    saved = script.read(folder / "checkpoint.pt")
    assert saved["replay"]["frame"].shape[1:] == (3, side, side)
    assert saved["agent"]["optimizer"]["state"][0]["step"] == 3


@pytest.mark.parametrize("script", SHORT)
def test_the_replay_refuses_floats_at_the_first_frame(script):
    args = script.resolve(short(None, script))
    replay = script.Replay(args, (2,), *[1] * (script is drq))
    with pytest.raises(TypeError, match="uint8"):
        replay.add_first(replay.frame[0] + 0.5)
