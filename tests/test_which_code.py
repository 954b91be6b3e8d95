"""A run is one code: what its digest covers, and which run a resume takes."""

import importlib
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, after, assert_same_run, contents, edited, experiment, interrupted, short

import dqn_oni_minatar as dqn
from experiments import scripts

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


@pytest.fixture
def helpers_beside(monkeypatch):
    """Writes them, as a new process would find them."""
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # an edit within a second looks like none

    def write(**texts):
        for name, text in texts.items():
            Path(f"{name}.py").write_text(text)
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    yield write
    for name in ("my_net", "my_scale"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "line", ["from my_scale import SCALE", "import math, my_scale", "from my_net import SCALE"]
)
def test_the_digest_covers_what_the_script_imports_from_beside_itself(helpers_beside, line):
    found = []
    for scale, unused in (1, 1), (2, 1), (1, 2):
        helpers_beside(my_net="from my_scale import SCALE", my_scale=f"SCALE = {scale}")
        helpers_beside(unused=str(unused))
        script = edited(after("import oni", line))
        found.append(digest(script))
        assert scripts.code_of(Path(script.__file__), script) == script.CODE  # the launcher's copy
    assert found[0] == found[2] != found[1]


def test_helpers_that_import_each_other_are_read_once(helpers_beside):
    helpers_beside(my_net="import my_scale", my_scale="import my_net")
    script = edited(after("import oni", "import my_net"))
    assert list(script.CODE) == ["mine.py", "oni.py", "my_net.py", "my_scale.py"]


def test_a_notebook_cannot_run_a_helpers_old_code_under_its_new_digest(helpers_beside):
    helpers_beside(my_scale="SCALE = 1")
    edit = after("import oni", "from my_scale import SCALE")
    first = edited(edit).DIGEST
    assert first == edited(edit).DIGEST  # a second %run
    Path("my_scale.py").write_text("SCALE = 2")
    with pytest.raises(SystemExit, match="my_scale.py"):
        edited(edit)
    importlib.reload(sys.modules["my_scale"])
    script = edited(edit)
    assert script.SCALE == 2 and first != script.DIGEST


def test_a_notebook_cannot_run_the_old_oni_under_the_new_digest():
    edited(), shutil.copy(ROOT / "oni.py", ".")
    run = "runpy.run_path('mine.py')"
    cells = f"import runpy, mine; open('mine.py', 'a').write('#'); {run}; print('ran')"
    cells += f"; open('oni.py', 'a').write('#'); {run}"
    ended = subprocess.run([sys.executable, "-c", cells], capture_output=True, text=True)
    assert ended.stdout == "ran\n" and ended.returncode == 1 and "oni.py" in ended.stderr


def test_nor_can_a_file_that_builds_on_a_script(helpers_beside):
    helpers_beside(my_scale="SCALE = 1")
    top = "import experiments, my_scale\nexperiments.build_on('dqn_oni_minatar.py', __file__)"
    Path("top.py").write_text(top)
    runpy.run_path("top.py")
    Path("my_scale.py").write_text("SCALE = 2")
    with pytest.raises(SystemExit, match="my_scale.py"):
        runpy.run_path("top.py")


def test_a_script_with_an_oni_of_its_own_is_launched_with_it():
    edited(), Path("oni.py").write_text((ROOT / "oni.py").read_text("utf-8") + "#", "utf-8")
    launcher = experiment("mine.py", "--seeds", 1, "--total-timesteps", 5)
    output = launcher.communicate()[0]
    assert launcher.returncode == 0, output
    [frozen], [stored] = Path().glob("runs/.code/*/oni.py"), Path().glob("runs/*/args.json")
    assert frozen.read_text("utf-8").endswith("#")
    assert json.loads(stored.read_text())["digest"] == frozen.parent.name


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
