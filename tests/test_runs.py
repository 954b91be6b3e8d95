"""What a run leaves, and that it repeats, resumes and overwrites nothing."""

import hashlib
import json
import os
import resource
import shutil
import signal
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
from helpers import (
    DEVICES,
    ROOT,
    assert_same_run,
    contents,
    curves,
    flag,
    interrupted,
    launch,
    load,
    short,
    wait_for,
    weights,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close
from torch.utils.tensorboard import SummaryWriter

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
    text = "".join((ROOT / x).read_text("utf-8") for x in ("dqn_oni_minatar.py", "oni.py")).encode()
    assert stored["script"] == "dqn_oni_minatar.py"
    assert stored["digest"] == hashlib.sha256(text).hexdigest()[:12]
    [event] = EventAccumulator(str(reference)).Reload().Tensors("hyperparameters/text_summary")
    assert json.loads(event.tensor_proto.string_val[0]) == stored["args"]
    assert stored["versions"]["torch"].startswith(torch.__version__[:4])
    for name in ("checkpoint.pt", "model.pt"):
        content = torch.load(reference / name, weights_only=True)
        assert (
            content["format_version"] == 3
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
    assert process.returncode == 0 and len(output.splitlines()) == 2 + 3, output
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
    for moment in ("events.*", "checkpoint.partial", "eval-000001000.gif"):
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
            refused(short("run", resume=resume), "live run.*run/.lock")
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
    whole = dqn.train(short("whole", total_timesteps=610, **settings))
    assert_same_run("parts", whole, stops=(150, 333, 480))
    assert [x for x, _ in curves("parts")["eval/episodic_return"]] == [150, 300, 333, 480, 600, 610]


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
        saved = load(finished / "checkpoint.pt")
        assert saved["args"]["device"] == device
        assert saved["agent"]["optimizer"]["state"][0]["step"] == (saved["step"] - 100) // 4


def test_resume_leaves_a_finished_run_alone(finished, capsys):
    before = contents(finished)
    for steps in (1230, 1000):
        dqn.train(short(finished, resume=True, total_timesteps=steps))
    assert contents(finished) == before and "finished" in capsys.readouterr().out


def test_resume_takes_the_furthest_run_with_these_settings(capsys):
    args = short(total_timesteps=500, exp_name="a [b] $(c)", eval_frequency=0)
    interrupted(args, after=300)
    [furthest] = Path("runs").iterdir()
    interrupted(args, after=0)
    other = dqn.train(replace(args, gamma=0.5))
    assert furthest.name.startswith("a [b] $(c)__")
    capsys.readouterr()
    assert dqn.train(replace(args, resume=True)) == furthest
    assert dqn.train(replace(args, resume=True, gamma=0.5)) == other
    assert "beginning" not in capsys.readouterr().out
    dqn.train(replace(args, resume=True, gamma=0.7))  # as in a sweep
    assert "the beginning" in capsys.readouterr().out and len(os.listdir("runs")) == 4


def test_an_interrupted_extension_leaves_the_shorter_run_whole(finished, reference, capsys):
    interrupted(short(finished, resume=True, total_timesteps=30_000), after=0)
    assert_same_run(finished, reference)
    dqn.train(short(finished, resume=True))
    assert "is finished" in capsys.readouterr().out


def test_a_run_may_be_shortened_as_far_as_its_checkpoint(reference):
    interrupted(short("run", total_timesteps=30_000, eval_frequency=0), after=700)
    refused(short("run", resume=True, total_timesteps=100), "--total-timesteps must be at least 6")
    dqn.train(short("run", resume=True))
    assert_close(weights("run"), weights(reference), atol=0, rtol=0)


@pytest.mark.parametrize(
    "name, value",
    [
        ("seed", 2),
        ("oni", False),
        ("oni_layers", (-3,)),
        ("max_episode_steps", 9),
        ("eval_epsilon", 0.5),
    ],
)
def test_other_changes_are_refused_by_name(unfinished, name, value):
    refused(short(unfinished, resume=True, **{name: value}), f"{flag(name)} was")


def test_evaluation_and_checkpoint_flags_may_change(unfinished, reference):
    changes = {"eval_steps": 7, "eval_frequency": 9, "checkpoint_frequency": 0}
    dqn.train(short(unfinished, resume=True, capture_video=True, **changes))
    assert_close(weights(unfinished), weights(reference), atol=0, rtol=0)


# Nothing is overwritten


def test_a_folder_with_a_run_is_refused(finished):
    refused(short(finished), "holds a run")


def test_with_no_checkpoint_the_curves_stay_and_only_grow(finished, capsys):
    (finished / "checkpoint.pt").unlink()
    before, args = curves(finished), short(finished, resume=True, total_timesteps=1600)
    interrupted(replace(args, checkpoint_frequency=0), after=300)
    assert curves(finished) == before and "the beginning" in capsys.readouterr().out
    assert_same_run(dqn.train(args), dqn.train(short(total_timesteps=1600)), stops=[1230])
    assert all(curves(finished)[tag][: len(points)] == points for tag, points in before.items())


def test_a_torn_record_and_a_users_own_files_are_left_as_they_are(reference):
    interrupted(short("run"), after=900)
    [events] = Path("run").glob("events.*")
    events.write_bytes(events.read_bytes()[:-7])
    Path(f"{events}.bak").write_bytes(
        events.read_bytes()[:1500]
    )  # an earlier copy, which sorts last
    with SummaryWriter("run", filename_suffix=".mine") as writer:
        writer.add_scalar("mine", 1, 10**6)
    before = {name: x for name, x in contents("run").items() if name.startswith("events")}
    dqn.train(short("run", resume=True))
    assert len(before) == 3 and before.items() <= contents("run").items()
    for path in [f"{events}.bak", *Path("run").glob("*.mine")]:
        os.remove(path)
    assert_same_run("run", reference)


def test_another_programs_curves_are_kept():
    Path("theirs").mkdir()
    Path("theirs/events.out.tfevents.1").write_text("curves")
    refused(short("theirs"), "holds a run")
    refused(short("theirs", resume=True), "args.json")


def flip_a_weight(path):
    data = path.read_bytes()
    weight = load(path)["agent"]["online"]["output.weight"].numpy().tobytes()
    path.write_bytes(data.replace(weight, weight[::-1]))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-100]),
        lambda path: path.write_bytes(b""),
        lambda path: torch.save({"format_version": 99}, path),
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
    assert_same_run(finished, dqn.train(short(total_timesteps=1500)), stops=[1230])


def test_ctrl_c_inside_a_write_stays_a_ctrl_c(finished, monkeypatch):
    class Interrupted:
        def __init__(self, file):
            self.file, self.flush = file, file.flush

        def write(self, data):
            if len(data) > 10_000:
                raise KeyboardInterrupt
            return self.file.write(data)

    good, save = (finished / "checkpoint.pt").read_bytes(), torch.save
    monkeypatch.setattr(torch, "save", lambda content, file: save(content, Interrupted(file)))
    with pytest.raises(SystemExit, match="130"):
        dqn.train(short(finished, resume=True, total_timesteps=1500))
    assert (finished / "checkpoint.pt").read_bytes() == good and not list(
        finished.glob("*.partial")
    )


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
        dqn.train(short("run", learning_rate=1e20, oni=with_oni, checkpoint_frequency=0))
    assert not Path("run/model.pt").exists()


@pytest.mark.parametrize("starts", [399, 410], ids=["huge", "not finite"])
def test_diverged_weights_do_not_replace_a_good_checkpoint(starts):
    settings = {"learning_rate": 1e30, "learning_starts": starts, "max_episode_steps": 1}
    with pytest.raises(SystemExit, match="diverged"):
        dqn.train(short("run", eval_frequency=0, **settings))
    saved = load("run/checkpoint.pt")
    assert saved["step"] == starts // 200 * 200
    assert all(x.abs().max() <= 1 for name, x in saved["agent"]["online"].items() if name)
