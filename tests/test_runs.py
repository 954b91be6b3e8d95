"""What a run leaves, and that it repeats, resumes and overwrites nothing."""

import json
import os
import resource
import shutil
import signal
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from helpers import (
    DEVICES,
    ROOT,
    assert_same_run,
    contents,
    curves,
    launch,
    short,
    wait_for,
    weights,
)
from torch.testing import assert_close

import dqn_oni_minatar as dqn


def refused(args, pattern):
    before = contents(args.run_dir)
    with pytest.raises(SystemExit, match=pattern):
        dqn.train(args)
    assert contents(args.run_dir) == before


def test_what_a_run_leaves(reference):
    steps = {tag: [step for step, _ in points] for tag, points in curves(reference).items()}
    assert steps.pop("charts/episodic_return") == steps.pop("charts/episodic_length")
    tags = "charts/epsilon losses/td_loss losses/q_values eval/episodic_return"
    tags += " eval/normalized_score diagnostics/activation_mean_l1 diagnostics/activation_var_l1"
    tags += " diagnostics/singular_value_max diagnostics/stable_rank"
    assert steps == dict.fromkeys(tags.split(), [500, 1000, 1230])
    stored = json.loads((reference / "args.json").read_text())
    assert stored["args"].keys() == asdict(dqn.Args()).keys()
    assert stored["versions"]["torch"].startswith(torch.__version__[:4])
    for name in ("checkpoint.pt", "model.pt"):
        content = torch.load(reference / name, weights_only=True)
        assert (
            content["format_version"] == 2
            and json.loads(json.dumps(content["args"])) == stored["args"]
        )


def test_the_target_is_copied_on_agent_steps(monkeypatch):
    updates, copies = [], []
    monkeypatch.setattr(dqn.Agent, "update", lambda *_: updates.append(1))
    monkeypatch.setattr(dqn.Agent, "update_target", lambda _: copies.append(len(updates)))
    dqn.train(short(total_timesteps=400, target_network_frequency=80))
    assert copies == [(step - 100) // 4 for step in (160, 240, 320, 400)]


# Same seed, same run


def test_a_bare_copy_of_the_two_files_gives_the_same_run(reference):
    for name in ("oni.py", "dqn_oni_minatar.py"):
        shutil.copy(ROOT / name, name)
    process = launch(source=".")
    output = process.communicate()[0]
    assert process.returncode == 0 and len(output.splitlines()) == 3 + 3, output
    [folder] = Path("runs").iterdir()
    assert folder.name.startswith("Asterix-v0__oni-2_T1__seed1__")
    assert_same_run(folder, reference)


def test_another_seed_is_another_run(reference):
    folder = dqn.train(short(seed=2))
    assert curves(folder)["charts/episodic_return"] != curves(reference)["charts/episodic_return"]
    assert not torch.allclose(weights(folder)["hidden.weight"], weights(reference)["hidden.weight"])


@pytest.mark.parametrize(
    "changes",
    [
        {"eval_frequency": 0, "checkpoint_frequency": 0},
        {"eval_frequency": 170, "capture_video": True, "checkpoint_frequency": 1},
    ],
    ids=str,
)
def test_watching_does_not_change_training(changes, reference, monkeypatch):
    monkeypatch.setattr(dqn, "LOG_FREQUENCY", 77)
    folder = dqn.train(short(**changes))
    assert_close(weights(folder), weights(reference), atol=0, rtol=0)
    assert curves(folder)["charts/episodic_return"] == curves(reference)["charts/episodic_return"]
    assert ("eval/episodic_return" in curves(folder)) == bool(changes["eval_frequency"])
    assert (folder / "checkpoint.pt").exists() == bool(changes["checkpoint_frequency"])


# Resume


def test_kill_9_and_resume(reference):
    """Killed before any checkpoint, in the middle of writing one, and between two."""
    flags = ["--checkpoint-frequency", 20, "--resume"]
    for moment in (dqn.EVENTS, "checkpoint.partial", "eval-000001000.gif"):
        process = launch(*flags, "--capture-video")
        wait_for(lambda pattern=moment: any(Path().glob(f"runs/*/{pattern}")), process)
        process.kill()
        process.communicate()
        assert process.returncode == -signal.SIGKILL
    [folder] = Path("runs").iterdir()
    assert dqn.train(short(resume=True)) == folder
    assert_same_run(folder, reference)


def test_ctrl_c_says_how_to_continue_and_a_live_run_is_refused(reference):
    process = launch("--run-dir", "run")
    wait_for(Path("run/checkpoint.pt").exists, process)
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    try:
        for resume in (False, True):
            refused(short("run", resume=resume), "live run")
    finally:
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGCONT)
    output = process.communicate()[0]
    assert process.returncode == 130 and "--resume" in output and "Traceback" not in output
    assert_same_run(dqn.train(short("run", resume=True)), reference)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("game", dqn.GAMES.values())
def test_extending_equals_one_longer_run(game, device):
    settings = {"env_id": game, "device": device, "oni_layers": (-2, -3), "eval_frequency": 300}
    for steps in (150, 333, 480, 610):  # the first ends before any checkpoint
        dqn.train(short("parts", total_timesteps=steps, resume=True, **settings))
    assert_same_run("parts", dqn.train(short("whole", total_timesteps=610, **settings)))


def test_the_sticky_action_outlives_a_checkpoint():
    args = dqn.Args("MinAtar/Breakout-v0")
    game = dqn.Game(args, 0)
    for _ in range(100):
        restored = dqn.Game(args, 1)
        restored.load_state_dict(game.state_dict())
        for each in (game, restored):
            each.reset()
            each.step(1)
        assert (game.obs == restored.obs).all()
        game.step(3)


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs CUDA")
def test_a_run_moves_between_devices(finished):
    for steps, device in [(1700, "cuda"), (2100, "cpu")]:
        dqn.train(short(finished, total_timesteps=steps, device=device, resume=True))
        saved = dqn.read(finished / "checkpoint.pt")
        assert saved["args"]["device"] == device
        assert saved["agent"]["adam"]["state"][0]["step"] == (saved["step"] - 100) // 4


def test_resume_leaves_a_finished_run_alone(finished, capsys):
    before = contents(finished)
    dqn.train(short(finished, resume=True))
    assert contents(finished) == before and "finished" in capsys.readouterr().out


def test_resume_finds_its_own_default_folder():
    def run(**changes):
        return dqn.train(
            short(total_timesteps=5, exp_name="a [b] $(c)", eval_frequency=0, **changes)
        )

    first, second, other = run(), run(), run(gamma=0.5)
    assert len({first, second, other}) == 3 and first.name.startswith("a [b] $(c)__")
    assert (run(resume=True), run(gamma=0.5, resume=True)) == (second, other)
    with pytest.raises(SystemExit, match="--gamma was 0.5, not 0.7"):
        run(gamma=0.7, resume=True)


@pytest.mark.parametrize(
    "name, value",
    [
        ("seed", 2),
        ("oni", False),
        ("oni_layers", (-3,)),
        ("total_timesteps", 1000),
        ("max_episode_steps", 9),
    ],
)
def test_other_changes_are_refused_by_name(unfinished, name, value):
    refused(short(unfinished, resume=True, **{name: value}), f"{dqn.flag(name)} was")


def test_evaluation_and_checkpoint_flags_may_change(unfinished, reference):
    changes = {"eval_steps": 7, "eval_epsilon": 1, "eval_frequency": 9, "checkpoint_frequency": 0}
    dqn.train(short(unfinished, resume=True, capture_video=True, **changes))
    assert_close(weights(unfinished), weights(reference), atol=0, rtol=0)


# Nothing is overwritten


def test_a_folder_with_a_run_is_refused(finished):
    refused(short(finished), "holds a run")


def test_a_run_without_its_checkpoint_is_not_trained_over(finished):
    (finished / "checkpoint.pt").unlink()
    refused(short(finished, resume=True, total_timesteps=2000), "no checkpoint.pt")
    assert dqn.train(short(finished, resume=True)) == finished


def test_another_programs_curves_are_kept():
    Path("theirs").mkdir()
    Path("theirs/events.out.tfevents.1").write_text("curves")
    refused(short("theirs"), "holds a run")
    refused(short("theirs", resume=True), "args.json")


def flip_a_weight(path):
    data = path.read_bytes()
    weight = dqn.read(path)["agent"]["online"]["output.weight"].numpy().tobytes()
    path.write_bytes(data.replace(weight, weight[::-1]))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-100]),
        lambda path: path.write_bytes(b""),
        lambda path: torch.save({"format_version": 99}, path),
        lambda path: torch.save({"other": 1}, path),
        flip_a_weight,
    ],
)
def test_a_damaged_checkpoint_is_refused(unfinished, damage):
    damage(unfinished / "checkpoint.pt")
    refused(short(unfinished, resume=True), "Cannot read .*checkpoint.pt")


def test_a_failed_write_keeps_the_last_checkpoint(finished):
    good = (finished / "checkpoint.pt").read_bytes()
    limit = (len(good) // 2,) * 2  # writes fail past this size, as they do on a full disk
    flags = ["--run-dir", finished, "--resume", "--total-timesteps", 1500]
    process = launch(*flags, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit))
    output = process.communicate()[0]
    assert process.returncode == 1 and "Traceback" not in output
    assert "File too large" in output.splitlines()[-1]
    assert (finished / "checkpoint.pt").read_bytes() == good
    assert not list(finished.glob("*.partial"))
    dqn.train(short(finished, resume=True, total_timesteps=1500))
    assert_same_run(finished, dqn.train(short(total_timesteps=1500)))


def test_ctrl_c_inside_a_write_stays_a_ctrl_c():
    class Interrupted:
        def __init__(self, file):
            self.file, self.flush = file, file.flush

        def write(self, data):
            if len(data) > 1000:
                raise KeyboardInterrupt
            return self.file.write(data)

    with pytest.raises(KeyboardInterrupt), dqn.replacing(Path("checkpoint.pt")) as file:
        torch.save(torch.zeros(1000), Interrupted(file))
    assert not os.listdir()


def test_a_log_that_cannot_grow_ends_the_run_in_one_line(reference):
    flags = ["--run-dir", "run", "--checkpoint-frequency", 0]
    process = launch(
        *flags, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
    )
    output = process.communicate()[0]
    assert process.returncode == 1 and "Traceback" not in output
    assert "File too large" in output.splitlines()[-1]
    assert_same_run(dqn.train(short("run", resume=True)), reference)


@pytest.mark.parametrize("with_oni", [False, True])
def test_a_diverged_run_ends_with_its_step(with_oni):
    with pytest.raises(SystemExit, match=r"loss is (nan|inf) at step 500"):
        dqn.train(short("run", learning_rate=1e20, oni=with_oni))
    assert not Path("run/model.pt").exists()
