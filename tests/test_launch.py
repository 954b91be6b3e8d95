"""The table of experiments, and launching them on this machine."""

import os
import shutil
import signal
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import psutil
import pytest
import tyro
from helpers import ROOT, assert_same_run, contents, experiment, short_flags, wait_for

import dqn_oni_minatar as dqn
from experiments import grid, launch


def parse(*words):
    return tyro.cli(launch.Options, args=list(map(str, words)), return_unknown_args=True)


def plan(*words):
    return launch.plan(*parse(*words))[0]


def folders(*words):
    return {run.folder.name for run in plan(*words)}


def test_the_table_is_section_5():
    runs = {name: plan(name, "--seeds", 1, "--dry-run") for name in grid.EXPERIMENTS}
    assert [len({run.folder for run in x}) for x in runs.values()] == [
        10,
        8,
        6,
        16,
        6,
        24,
        16,
        2,
        3,
    ]

    def variants(name):
        script = grid.EXPERIMENTS[name].script
        parsed = [script.parse_flags(run.flags) for run in runs[name]]
        return {(args.oni_layers, args.oni_iterations) if args.oni else None for args in parsed}

    each_T = {None, *(((-2,), T) for T in range(1, 6))}
    assert variants("atari-ablation") == each_T | {((-3,), 2), ((-2, -3), 2)}
    assert variants("minatar-ablation") == variants("atari-ablation") | {((-3,), 1), ((-2, -3), 1)}
    assert variants("minatar") == variants("learning-rate") == {None, ((-2,), 1)}
    assert variants("humanoid") == variants("activations") == {None, ((-2,), 2)}
    assert variants("control") == {((-2,), 0)}
    rates = [tyro.cli(dqn.Args, args=run.flags).learning_rate for run in runs["learning-rate"]]
    assert rates == 2 * [1e-5, 2.1544e-5, 4.6416e-5, 1e-4, 2.1544e-4, 4.6416e-4, 1e-3, 2.1544e-3]


def test_runs_share_a_folder_exactly_when_they_train_alike():
    one = ["--seeds", 1, "--game", "asterix"]
    paper = {"Asterix-v0__plain__seed1", "Asterix-v0__oni-2_T1__seed1"}
    assert folders("minatar", *one) == paper < folders("minatar-ablation", "--seed", 1)
    alike = ["--total-timesteps", "1M", "--batch-size", 32, "--capture-video", "--device", "cpu"]
    assert folders("minatar", *one, *alike) == paper
    others = [folders("minatar", *one, "--buffer-size", size) for size in ("1e5", "100k", "200k")]
    assert others[0] == others[1] and not others[0] & (others[2] | paper)
    walker = ["dmc", "--games", "Walker Run", "--dry-run"]
    assert folders(*walker, "--n-step", 1) == folders(*walker) != folders(*walker, "--n-step", 3)


def test_seeds_and_games_as_people_type_them():
    wanted = folders("control", "--games", "seaquest", "invaders")
    assert len(wanted) == 6
    for seeds in (["1,2,3"], ["1-3"], ["1,", "2,", "3", "3"]):
        assert (
            folders("control", "--seeds", *seeds, "--env-id", "Space Invaders,Seaquest") == wanted
        )


@pytest.mark.parametrize(
    "words, message",
    [
        ("mintar", "choose from minatar-ablation"),
        ("minatar --seeds one", "--seeds takes"),
        ("minatar --seeds 1-99999999", "--seeds takes"),
        ("minatar --games breakout", "games are MinAtar Asterix"),
        ("humanoid --games cheetah", "games are humanoid-stand"),
        ("minatar --no_oni", "sets --no-oni"),
        ("learning-rate --learning-rate=0.1", "sets --learning-rate"),
        ("minatar --gamma 2", "--gamma takes"),
        ("minatar --jobs 0", "at least 1"),
        ("minatar --partition gpu", "add --slurm"),
    ],
)
def test_a_bad_command_is_refused_before_any_folder_is_made(words, message):
    with pytest.raises(SystemExit, match=message):
        launch.launch(*parse(*words.split()))
    assert not os.listdir()


def test_the_disk_that_is_needed_is_said_first(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(10**10))
    for flags, needed in [([], "1,431.0 GB"), (["--drop-checkpoints"], "42.3 GB")]:
        with pytest.raises(SystemExit, match=f"{needed} more, and 10.0 GB is free"):
            launch.launch(*parse("dmc", "--slurm", "--jobs", 1, *flags))


def test_a_dry_run_needs_no_more_than_the_scripts_and_its_command_can_be_pasted(reference):
    blocked = "import runpy, sys; sys.modules |= dict.fromkeys(['submitit', 'stable_baselines3'])"
    code = f"{blocked}; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    words = ["minatar", "--dry-run", "--runs", "my $(touch x) 'runs'", "--exp-name", "a; b"]
    command = [sys.executable, "-c", code, ROOT / "experiments/launch.py", *words]
    lines = subprocess.check_output(list(map(str, command + short_flags(dqn))), text=True)
    assert len(lines.splitlines()) == 18 and not os.listdir()
    subprocess.run(lines.splitlines()[1], shell=True, check=True)
    assert os.listdir() == ["my $(touch x) 'runs'"]
    [folder] = Path().glob("*/a_b__Asterix-v0__oni-2_T1__seed1__*")
    assert_same_run(folder, reference)


def test_stopping_failing_and_launching_again(reference, capsys):
    words = ["--games", "asterix", "--seeds", 1]
    plain, oni = (run.folder for run in plan("minatar", *words, *short_flags(dqn)))

    process = experiment("minatar", *words, "--jobs", 2, "--total-timesteps", 10**6)
    for folder in plain, oni:
        wait_for((folder / "checkpoint.pt").exists, process)
    children = psutil.Process(process.pid).children()
    process.send_signal(signal.SIGINT)  # to it alone, which is harder than Ctrl-C's whole group
    assert "Interrupted" in process.communicate()[0] and process.returncode == 130
    assert len(children) == 2 and not any(child.is_running() for child in children)

    # One run now fails, as it was begun with more steps. The other goes on all the same.
    shutil.rmtree(oni)
    with pytest.raises(SystemExit) as failure:
        launch.launch(*parse("minatar", *words, *short_flags(dqn)))
    log = plain.absolute() / "log.txt"
    assert failure.value.code == f"1 of 2 runs failed:\n  {plain.name}: see {log}"
    assert "--total-timesteps was 1000000" in log.read_text()
    assert_same_run(oni, reference)

    # An unfinished run resumes, a finished one is skipped, and so is one that is longer than asked.
    shutil.rmtree(plain)
    shutil.copytree(oni, plain)
    (oni / "model.pt").unlink()
    before = contents(plain)
    launch.launch(*parse("minatar", *words, *short_flags(dqn), "--drop-checkpoints"))
    log = (oni / "log.txt").read_text()
    assert log.count(" to 1,230, logged in") == 2 and log.count("Steps 0 to") == 1
    assert_same_run(oni, reference)
    assert not list(Path().rglob("checkpoint.pt"))
    capsys.readouterr()
    launch.launch(*parse("minatar", *words, *short_flags(dqn), "--total-timesteps", 1000))
    assert "2 of them finished" in capsys.readouterr().out
    assert contents(plain) == {name: x for name, x in before.items() if name != "checkpoint.pt"}


def test_a_run_that_is_being_extended_keeps_its_checkpoint(reference):
    words = ["--games", "asterix", "--seeds", 1, "--drop-checkpoints", *short_flags(dqn)]
    run = plan("minatar", *words)[1]
    shutil.copytree(reference, run.folder)
    dqn.write(run.folder / "args.json", dqn.Args(total_timesteps=5000))
    run.tidy()
    assert run.is_finished() and (run.folder / "checkpoint.pt").exists()


def test_two_launches_at_once_train_a_run_once():
    processes = [experiment("control", "--games", "asterix", "--seeds", 1) for _ in range(2)]
    for process in processes:
        output = process.communicate()[0]
        assert process.returncode == 0, output
    [log] = Path().glob("runs/*/log.txt")
    assert log.read_text().count("Steps 0 to") == 1
