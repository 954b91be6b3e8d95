"""The ways in which the project reaches a user."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import distributions
from pathlib import Path

import pytest
from helpers import ROOT, SHORT, short_flags, weights
from torch.testing import assert_close

import dqn_oni_atari as atari
import dqn_oni_minatar as dqn


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("route, script", [("wheel", atari), ("git", dqn)])
def test_an_install_trains_outside_the_checkout(
    route, script, reference, atari_reference, tmp_path
):
    source = tmp_path / "source"
    source.mkdir()
    for path in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md", ROOT / "LICENSE"]:
        shutil.copy(path, source)
    pip, offline = (
        [sys.executable, "-m", "pip"],
        ["--no-deps", "--no-index", "--no-build-isolation"],
    )
    if route == "wheel":
        run(*pip, "wheel", *offline, source)
        [package] = Path().glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
            run(*git, *command)
        package = f"git+{source.as_uri()}"
    run(*pip, "install", *offline, "--target", "site", package)
    assert {p.stem for p in Path("site").glob("*.py")} == {"oni", *(s.__name__ for s in SHORT)}
    [installed] = distributions(path=["site"])
    assert [r for r in installed.requires if "extra" not in r] == ["torch>=2.11"]

    path = os.pathsep.join(["site", *filter(None, [os.getenv("PYTHONPATH")])])
    env = os.environ | {"PYTHONPATH": path}
    run(sys.executable, "-m", script.__name__, *short_flags(script), "--run-dir", "run", env=env)
    wanted = weights(reference if script is dqn else atari_reference)
    assert_close(weights("run"), wanted, atol=0, rtol=0)


def test_oni_imports_only_torch_and_the_standard_library():
    imported = re.findall(r"^\s*(?:from|import) (\w+)", (ROOT / "oni.py").read_text("utf-8"), re.M)
    assert set(imported) - sys.stdlib_module_names == {"torch"}


def test_the_three_lists_of_dependencies_agree():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = set()
    for script in SHORT:
        header = Path(script.__file__).read_text("utf-8").split("# ///")[1].removeprefix(" script")
        pinned = tomllib.loads(header.replace("\n#", "\n"))["dependencies"]
        extra = project["optional-dependencies"][script.__name__.split("_")[-1]]
        ranges = project["dependencies"] + extra
        assert sorted(r.split(">=")[0] for r in ranges) == [pin.split("==")[0] for pin in pinned]
        needed.update(pinned)
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    assert sorted(needed) == [line.split(";")[0] for line in lines]


def test_the_readmes_example_runs():
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    exec(code, names := {})
    assert names["model"][2].T == 1 and names["model"][2].weight.grad.any()
