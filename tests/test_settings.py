"""Settings as people type them, and bad ones refused by name before anything is written."""

import os
from pathlib import Path

import numpy as np
import pytest
from helpers import flag, launch, load, short

import dqn_oni_minatar as dqn


def parse(*words):
    return dqn.resolve(dqn.parse_flags(list(words)))


@pytest.mark.parametrize(
    "typed",
    [
        "space_invaders",
        "Space-Invaders",
        "invaders",
        " Space Invaders ",
        "SpaceInvaders-v0",
        "MinAtar-invaders",
        "minatar/space_invaders",
    ],
)
def test_names_of_a_game(typed):
    assert parse("--env-id", typed) == parse("--env-id", "MinAtar/SpaceInvaders-v0")


def test_v1_is_not_taken_for_v0():
    assert parse("--env-id", "asterix-v1").env_id == "MinAtar/Asterix-v1"


@pytest.mark.parametrize(
    "typed", ["2500000", "2_500_000", "2,500,000", "2.5e6", "2.5E+06", "2.5M", "2500k", "2500000.0"]
)
def test_ways_to_write_a_count(typed):
    assert parse("--total-timesteps", typed).total_timesteps == 2_500_000


@pytest.mark.parametrize(
    "typed", ["2.5", "2,5M", "250.000", "1.2345k", "1,0000", "1e999", "many", ""]
)
def test_unclear_counts_are_refused(typed, capsys):
    with pytest.raises(SystemExit):
        parse("--total-timesteps", typed)
    assert "--total-timesteps" in capsys.readouterr().err


def test_other_spellings(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for typed in (["-2", "-3"], ["-3", "-2", "-2"], ["-2,-3"], ["-2,", "-3"], ["[−2&−3]"]):
        assert parse("--oni-layers", *typed, "--seed", "2").oni_layers == (-2, -3)
    folder = dqn.train(short("~/a b", device=" CPU", total_timesteps=1, eval_frequency=0))
    assert folder == tmp_path / "a b" and load(folder / "model.pt")["args"]["device"] == "cpu"
    args = dqn.resolve(short(total_timesteps=1e6, seed=np.int64(3), oni_layers=[-2]))
    assert repr((args.total_timesteps, args.seed, args.oni_layers)) == "(1000000, 3, (-2,))"


@pytest.mark.parametrize(
    "name, value, accepts",
    [
        ("env_id", "pong", "asterix, breakout, freeway, seaquest, space_invaders"),
        ("env_id", "ALE/Asterix-v5", "asterix, breakout"),
        ("oni_layers", (-4,), "-3 to -1"),
        ("oni_layers", (2,), "-3 to -1"),
        ("oni_layers", (), "-3 to -1"),
        ("oni_iterations", -1, "from 0"),
        ("oni_iterations", 1.5, "int"),
        ("buffer_size", 12, "from 13"),
        ("oni_iterations", 21, "to 20"),
        ("threads", 0, "from 1"),
        ("device", "cuda:99", "cpu"),
        ("device", "tpu", "cpu"),
        ("seed", -1, "from 0"),
        ("seed", 2**32, "to 4294967295"),
        ("gamma", 99, "0 to 1"),
        ("learning_rate", float("nan"), "from"),
        ("adam_eps", 0, "from"),
        ("conv_layers", 5, "1 to 4"),
        ("hidden_dim", 10**9, "1 to"),
        ("train_frequency", 0, "from 1"),
        ("max_episode_steps", 0, "from 1"),
        ("eval_frequency", -1, "from 0"),
        ("exp_name", "../elsewhere", "none of"),
    ],
)
def test_bad_settings_are_refused_by_name(name, value, accepts):
    with pytest.raises(SystemExit) as refusal:
        dqn.train(short(**{name: value}))
    message = refusal.value.code
    assert message.startswith(flag(name)) and accepts in message and "\n" not in message
    assert not os.listdir()


def test_video_needs_evaluation():
    with pytest.raises(SystemExit, match="--capture-video.*--eval-frequency"):
        dqn.train(short(capture_video=True, eval_frequency=0))


def test_a_refusal_is_one_line_with_a_failing_status():
    process = launch("--env-id", "pong")
    assert len(process.communicate()[0].splitlines()) == 1
    assert process.returncode == 1


def test_a_name_that_the_output_cannot_encode_still_names_the_run(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # as in a log file on Windows
    process = launch("--exp-name", "η-é", "--total-timesteps", 10, encoding="cp1252")
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert r"\u03b7-é__Asterix" in output
    assert len(list(Path("runs").glob("η-é__*/model.pt"))) == 1


def test_a_file_is_no_run_folder():
    Path("notes").write_text("mine")
    with pytest.raises(SystemExit, match="--run-dir notes"):
        dqn.train(short("notes"))
    assert Path("notes").read_text() == "mine"


@pytest.mark.parametrize(
    "edge",
    [
        {"learning_starts": 0, "train_frequency": 1},
        {"buffer_size": 13, "max_episode_steps": 1},
        {"batch_size": 1, "hidden_dim": 1, "conv_channels": 1, "history_length": 1},
        {"conv_layers": 4, "oni_layers": (-1, -2, -3, -6), "oni_iterations": 7},
        {"oni_iterations": 0, "seed": 2**32 - 1, "exploration_steps": 0},
    ],
    ids=str,
)
def test_settings_at_the_edge_train(edge):
    folder = dqn.train(short(total_timesteps=130, **edge))
    assert all(x.isfinite().all() for x in load(folder / "model.pt")["weights"].values())
