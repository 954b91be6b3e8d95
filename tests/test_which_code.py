"""A run is one code: what its digest covers, and which run a resume takes."""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, after, assert_same_run, contents, edited, interrupted, short

import dqn_oni_minatar as dqn

HUBER = "F.mse_loss(q", "F.huber_loss(q"


def digest(script):
    folder = script.train(short(None, script, total_timesteps=1, eval_frequency=0))
    return json.loads((folder / "args.json").read_text())["digest"]


def test_resume_takes_the_run_of_this_code_although_another_is_further():
    script = edited()
    first = script.train(short(None, script, total_timesteps=600))
    before, script = contents(first), edited(HUBER)
    interrupted(short(None, script), 300, script)
    second = script.train(short(None, script, resume=True))
    assert contents(first) == before and len(os.listdir("runs")) == 2
    assert_same_run(second, script.train(short("whole", script)))


def test_a_run_of_other_code_goes_on_only_if_it_is_named():
    script = edited()
    folder = script.train(short(None, script, total_timesteps=300))
    before, script = contents(folder), edited(HUBER)
    with pytest.raises(SystemExit, match=f"--run-dir {folder}"):
        script.train(short(None, script, total_timesteps=400, resume=True))
    assert contents(folder) == before and len(os.listdir("runs")) == 1
    assert script.train(short(folder, script, total_timesteps=400, resume=True)) == folder
    assert script.train(short(None, script, total_timesteps=500, resume=True)) == folder


def test_every_run_of_other_code_that_fits_is_named():
    script = edited()
    folders = [
        script.train(short(None, script, total_timesteps=x, eval_frequency=0)) for x in (9, 5)
    ]
    script = edited(HUBER)
    with pytest.raises(SystemExit, match=f"--run-dir {folders[0]} or {folders[1]}$"):
        script.train(short(None, script, resume=True))


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_of_an_earlier_release_is_of_other_code(version):
    folder = Path("runs/Asterix-v0__oni-2_T1__seed1__then")
    shutil.copytree(ROOT / f"tests/data/format-{version}", folder)
    stored = json.loads((folder / "args.json").read_text())["args"]
    with pytest.raises(SystemExit, match=f"--run-dir {folder}"):
        dqn.train(dqn.Args(**stored | {"run_dir": None, "resume": True, "total_timesteps": 200}))


def test_the_digest_is_of_the_text_that_was_imported():
    script = edited()
    before, changed = digest(script), edited(HUBER)
    assert digest(script) == before != digest(changed)


def test_the_digest_covers_a_file_that_the_script_imports_from_beside_itself(monkeypatch):
    monkeypatch.syspath_prepend(".")
    found = []
    for scale in (1, 2, 1):
        Path("my_scale.py").write_text(f"SCALE = {scale}")
        found.append(digest(edited(after("import oni", "from my_scale import SCALE"))))
    assert found[0] == found[2] != found[1]


def test_no_model_is_written_if_its_evaluation_cannot_be(monkeypatch):
    from tensorboard.summary.writer.record_writer import RecordWriter

    write = RecordWriter.write

    def filling(writer, data):
        if b"eval/episodic_return" in data:
            raise OSError("No space left on device")
        write(writer, data)

    args = short("run", total_timesteps=150, resume=True)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="No space"):
        patch.setattr(RecordWriter, "write", filling)
        patch.setattr("threading.excepthook", lambda _: None)
        dqn.train(args)
    assert not Path("run/model.pt").exists()
    assert_same_run(dqn.train(args), dqn.train(short("whole", total_timesteps=150)))
