"""The table of experiments, and launching them on this machine."""

import io
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import psutil
import pytest
import torch
import tyro
from helpers import (
    ROOT,
    assert_same_run,
    contents,
    curves,
    edited,
    experiment,
    load,
    short_flags,
    wait_for,
)

import dqn_oni_minatar as dqn
from experiments import games, grid, launch, report, scripts
from experiments import load as load_table


def parse(*words):
    return tyro.cli(launch.Options, args=list(map(str, words)), return_unknown_args=True)


def plan(*words):
    return launch.plan(*parse(*words))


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
        3,
        3,
    ]

    def agents(name):
        parsed = [games.ours(x.script.name).parse_flags(x.flags) for x in runs[name]]
        return {(args.oni_layers, args.oni_iterations) if args.oni else None for args in parsed}

    each_T = {None, *(((-2,), T) for T in range(1, 6))}
    assert agents("atari-ablation") == each_T | {((-3,), 2), ((-2, -3), 2)}
    assert agents("minatar-ablation") == agents("atari-ablation") | {((-3,), 1), ((-2, -3), 1)}
    assert agents("minatar") == agents("learning-rate") == {None, ((-2,), 1)}
    assert agents("humanoid") == agents("activations") == {None, ((-2,), 2)}
    assert agents("control") == {((-2,), 0)}
    rates = [dqn.parse_flags(run.flags).learning_rate for run in runs["learning-rate"]]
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
    assert (
        len(wanted) == 6
        and folders("control", "--game", "seaquest", "--game", "invaders") == wanted
    )
    for seeds in (["1,2,3"], ["1-3"], ["1,", "2,", "3", "3"], ["1", "--seeds", "2-3"]):
        assert (
            folders("control", "--seeds", *seeds, "--env-id", "Space Invaders,Seaquest") == wanted
        )


@pytest.mark.parametrize(
    "words, message",
    [
        ("mintar", "choose from minatar-ablation"),
        ("minatar --seeds one", "--seeds takes"),
        ("minatar --seeds 1-99999999", "--seeds takes"),
        ("minatar --games breakout", "are MinAtar Asterix"),
        ("humanoid --games cheetah-run", "are humanoid-stand"),
        ("minatar --no_oni", "--oni is set twice"),
        ("learning-rate --learning-rate=0.1", "--learning-rate is set twice"),
        ("minatar --gamma 2", "--gamma takes"),
        ("missing.py", "no script"),
        ("{script} --games pong", "a MinAtar game"),
        ("{script} --vary gama=0.9", "the names are .*gamma"),
        ("{script} --vary gamma", "name=value"),
        ("{script} --vary seed=1,2", "the names are"),
        ("{script} --vary gamma=0.9,2 --slurm", "--gamma takes"),
        ("{script} --vary oni=maybe", "true or false"),
        ("{script} --vary buffer_size=100,000", "100k"),
        ("{script} --vary gamma=0.9 --gamma 0.5", "set twice"),
        ("{script} --run-dir x", "--runs"),
        ("{script} --no-such-flag", "2"),
        ("dmc --slurm --n-step 0", "--n-step takes"),
        ("minatar --jobs 0", "at least 1"),
        ("minatar --partition gpu", "add --slurm"),
    ],
)
def test_a_bad_command_is_refused_before_any_folder_is_made(words, message):
    with pytest.raises(SystemExit, match=message):
        launch.launch(*parse(*(word.format(script=dqn.__file__) for word in words.split())))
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

    # One run now fails, as its checkpoint is damaged. The other goes on all the same.
    shutil.rmtree(oni)
    (plain / "checkpoint.pt").write_text("")
    with pytest.raises(SystemExit) as failure:
        launch.launch(*parse("minatar", *words, *short_flags(dqn)))
    log = plain.absolute() / "log.txt"
    assert failure.value.code == f"1 of 2 runs failed:\n  {plain.name}: see {log}"
    assert "Cannot read" in log.read_text()
    assert_same_run(oni, reference)

    # An unfinished run resumes, a finished one is skipped, and so is one that is longer than asked.
    shutil.copy(oni / "model.pt", plain)
    (oni / "model.pt").unlink()
    launch.launch(*parse("minatar", *words, *short_flags(dqn), "--drop-checkpoints"))
    log = (oni / "log.txt").read_text()
    assert log.count("logged in") == 2 and log.count("the beginning") == 1
    assert_same_run(oni, reference)
    assert not (oni / "checkpoint.pt").exists()
    before = contents(oni)
    launch.launch(*parse("minatar", *words, *short_flags(dqn), "--total-timesteps", 1000))
    assert "2 of them finished" in capsys.readouterr().out and contents(oni) == before


def test_varied_flags_give_their_product_as_people_type_them():
    def settings(*words):
        parsed = [dqn.parse_flags(x.flags) for x in plan(dqn.__file__, "--seeds", 1, *words)]
        return [(x.gamma, x.oni and (x.oni_layers, x.oni_iterations)) for x in parsed]

    usual = ((-2,), 1)
    wanted = [(0.9, usual), (0.9, False), (0.99, usual), (0.99, False)]
    assert settings("--vary", "gamma=0.9,0.99", "--vary", "oni=true,false") == wanted
    assert settings("--vary=--gamma = .9, 9.9e-1, 0.90", "--vary", "oni=True,no") == wanted
    found = settings("--vary", "oni-layers=-3,-2&-3", "--vary", "oni=1,0")
    assert [x for _, x in found] == [((-3,), 1), False, ((-2, -3), 1)]


MINE = ["my dqn.py", *short_flags(dqn), "--games", "breakout", "--seeds", 1, "--jobs", 2]
NEW_FLAG = "    # DQN\n", "    # DQN\n    negate: bool = True\n"


def launch_mine(*words, steps=200):
    launch.launch(*parse(*MINE, "--total-timesteps", steps, *words))
    return sorted(Path("runs").glob("[!.]*"))


def test_an_edited_copy_is_launched_skipped_extended_and_reported(capsys):
    edited(name="my dqn")
    folders = launch_mine("--vary", "gamma=0.9,0.99")
    assert [load(x / "model.pt")["args"]["gamma"] for x in folders] == [0.99, 0.9]
    assert folders[1].name.startswith("my_dqn__Breakout-v0__oni-2_T1__seed1__gamma=0.9__")
    assert launch_mine("--gamma", 0.9) == folders
    assert "1 of them finished" in capsys.readouterr().out

    before = contents(folders[1])
    with pytest.raises(SystemExit, match="begun for 200 steps.*--extend"):
        launch_mine("--gamma", 0.9, steps=300)
    assert contents(folders[1]) == before

    backup = shutil.copytree(folders[1], f"{folders[1]}.bak")
    launch_mine("--gamma", 0.9, "--extend", steps=300)
    assert [x for x, _ in curves(folders[1])["eval/episodic_return"]] == [200, 300]
    assert contents(backup) == before
    report.report()
    page = Path("report/report.md").read_text()
    assert page.count("seeds: 1, ") == 2 and "my dqn.py' gamma=0.9 |" in page


def test_runs_of_other_code_stop_a_launch_unless_it_is_the_same_code():
    edited(name="my dqn")
    [first] = launch_mine()
    before = contents(first)
    edited(NEW_FLAG, name="my dqn")
    for words in (["--vary", "negate=true,false"], ["--seeds", 2], ["--games", "freeway"]):
        with pytest.raises(SystemExit, match="other code.*--exp-name.*--same-code"):
            launch_mine(*words)
    assert sorted(Path("runs").glob("[!.]*")) == [first]
    assert len(plan(*MINE, "--exp-name", "new")) == 1

    assert len(launch_mine("--seeds", 2, "--same-code")) == 2 and contents(first) == before
    assert load_table("runs").variant.nunique() == 2
    assert load_table("runs", same_code=True).variant.nunique() == 1


def test_every_run_trains_the_code_as_it_was_launched(reference, monkeypatch):
    Path("my_rate.py").write_text("RATE = 2.5e-4")
    monkeypatch.syspath_prepend(Path.cwd())
    edited(("import oni\n", "import oni\nfrom my_rate import RATE\n"), ("2.5e-4", "RATE"))
    shutil.copy(ROOT / "oni.py", "oni.py")
    process = experiment("mine.py", "--seeds", 2, 1)
    wait_for(lambda: any(Path().glob("runs/*/log.txt")), process)
    texts = {path: path.read_text("utf-8") for path in Path().glob("*.py")}
    for path in texts:
        path.write_text("raise ZeroDivisionError")
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert_same_run(*Path().glob("runs/*seed1*"), reference)
    for path, text in texts.items():
        path.write_text(text, "utf-8")
    assert all(job.is_finished() for job in plan("mine.py", *short_flags(dqn), "--seeds", "1-2"))


def test_the_rivals_are_launched_from_a_copy_of_both_files():
    words = ["rivals", *short_flags(dqn), "--seeds", 1, "--total-timesteps", 110, "--jobs", 2]
    launch.launch(*parse(*words))
    [frozen] = Path("runs/.code").iterdir()
    assert {x.name for x in frozen.glob("*.py")} == {"rivals.py", "oni.py", "dqn_oni_minatar.py"}
    assert set(load_table("runs").code) == {frozen.name}


def test_the_commands_run_where_the_output_is_a_notebooks(finished, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for name, *words in (["launch", "control", "--dry-run"], ["report", str(finished)]):
        monkeypatch.setattr(sys, "argv", [name, *words])
        runpy.run_path(str(scripts.ROOT / f"experiments/{name}.py"), run_name="__main__")
    assert "--run-dir" in sys.stdout.getvalue() and Path("report/report.md").exists()


@pytest.mark.parametrize(
    "words, gpus",
    [
        ("minatar", None),
        ("minatar --compile", 1),
        ("minatar --device cuda", 1),
        ("atari", 1),
        ("atari --device CPU", None),
    ],
)
def test_slurm_is_asked_for_a_gpu_where_the_runs_use_one(words, gpus):
    options, flags = parse(*words.split(), "--slurm", "--games", "asterix")
    sent = launch.slurm_options(options, launch.plan(options, flags))["additional_parameters"]
    assert sent.get("gpus_per_node") == gpus


def test_a_sweep_that_format_1_named_is_found():
    old = Path("runs/Seaquest-v0__plain_lr0.001__seed1")
    old.mkdir(parents=True)
    args = games.stored_form(dqn.Args(grid.SEAQUEST, oni=False, learning_rate=0.001))
    (old / "args.json").write_text(json.dumps({"format_version": 1, "args": args}))
    (old / "log.txt").touch()
    assert old.name in folders("learning-rate", "--same-code")


def test_local_jobs_are_spread_over_the_gpus(monkeypatch):
    Path("fake.py").write_text(
        "import os, sys\n"
        "if __name__ == '__main__': sys.exit(sys.argv[-1] + os.getenv('MUJOCO_EGL_DEVICE_ID'))\n"
        "from dqn_oni_minatar import Args, Game, parse_flags, resolve"
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7,6")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    with pytest.raises(SystemExit, match="8 of 8 runs failed"):
        launch.launch(*parse("fake.py", "--seeds", "1-8", "--jobs", 8, "--buffer-size", 100))
    used = sorted(path.read_text().strip() for path in Path().glob("runs/*/log.txt"))
    assert used == sorted(2 * ["cuda:04", "cuda:15", "cuda:27", "cuda:36"])


def test_a_run_whose_launcher_was_killed_is_waited_for():
    words = ["control", "--games", "asterix", "--seeds", 1]
    first = experiment(*words, stdout=subprocess.DEVNULL)
    wait_for(lambda: any(Path().glob("runs/*/checkpoint.pt")), first)
    [orphan] = psutil.Process(first.pid).children()
    orphan.suspend()
    first.kill()
    first.wait()
    try:
        second = experiment(*words)
        assert any("Checkpoints need" in line for line in second.stdout)
        with pytest.raises(subprocess.TimeoutExpired):
            second.wait(2)
        assert not psutil.Process(second.pid).children()
    finally:
        orphan.resume()
    assert "Finished" in second.communicate()[0] and second.returncode == 0


def test_a_path_that_the_output_cannot_encode_is_printed_as_it_is(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    name = os.fsdecode("η".encode() + b"\xff")
    process = experiment("control", "--dry-run", "--runs", name, text=False)
    assert os.fsencode(name) in process.communicate()[0] and process.returncode == 0


@pytest.mark.parametrize(
    "option, kept, gone",
    [
        ("gres=lscratch:50", {"gres": "lscratch:50", "gpus_per_node": 1}, ""),
        ("gres-flags=enforce-binding", {"gpus_per_node": 1}, ""),
        ("gres=gpu:a100:1", {"gres": "gpu:a100:1"}, "gpus_per_node"),
        ("gpus=2", {"gpus": "2"}, "gpus_per_node"),
        ("mem-per-gpu=4G", {"mem_per_gpu": "4G"}, "mem"),
    ],
)
def test_an_sbatch_option_replaces_only_ours_of_its_kind(option, kept, gone):
    options, flags = parse("atari", "--slurm", "--sbatch", option, "--games", "boxing")
    sent = launch.slurm_options(options, launch.plan(options, flags))["additional_parameters"]
    assert kept.items() <= sent.items() and gone not in sent


def test_a_run_that_is_being_extended_keeps_its_checkpoint(reference):
    words = ["--games", "asterix", "--seeds", 1, "--drop-checkpoints", *short_flags(dqn)]
    run = plan("minatar", *words)[1]
    shutil.copytree(reference, run.folder)
    stored = run.folder / "args.json"
    stored.write_text(stored.read_text().replace("1230", "5000"))
    run.tidy()
    assert run.is_finished() and (run.folder / "checkpoint.pt").exists()


def test_two_launches_at_once_train_a_run_once():
    processes = [experiment("control", "--games", "asterix", "--seeds", 1) for _ in range(2)]
    for process in processes:
        output = process.communicate()[0]
        assert process.returncode == 0, output
    [log] = Path().glob("runs/*/log.txt")
    assert log.read_text().count("logged in") == 1
