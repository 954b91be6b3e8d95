"""The port to CartPole in docs/editing.md."""

import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import ROOT, assert_same_run, curves, documented, edited, interrupted, load, short

PORT = documented("Your own environment")
COMMAND = re.search(r"python my_cartpole.py (.*?)```", (ROOT / "docs/editing.md").read_text(), re.S)
FLAGS = shlex.split(COMMAND[1].replace("\\\n", ""))


def test_it_learns_with_the_documented_flags():
    script = edited(*PORT)
    returns = curves(script.train(script.parse_flags(FLAGS)))["eval/episodic_return"]
    assert max(score for _, score in returns) > 100  # random play scores 22


def test_it_stores_floats_and_resumes_exactly():
    script = edited(*PORT)
    args = short("parts", script, resume=True)
    interrupted(args, 700, script)
    assert_same_run(script.train(args), script.train(replace(args, run_dir="whole")))
    assert len(load("parts/checkpoint.pt")["replay"]["frame"].unique(dim=0)) == args.buffer_size


def test_a_replay_left_as_bytes_refuses_the_first_frame():
    script = edited(*(edit for edit in PORT if "np.uint8)\n" not in edit[0][-12:]))
    with pytest.raises(TypeError, match="uint8"):
        script.train(short(None, script, total_timesteps=1))


def test_it_goes_through_the_launcher_the_report_and_play():
    edited(*PORT, name="my_cartpole")
    brief = [*FLAGS, "--total-timesteps", "1100", "--seeds", "1", "--vary", "oni=true,false"]
    for name, *words in (["launch", "my_cartpole.py", *brief], ["report", "runs"]):
        subprocess.run([sys.executable, ROOT / f"experiments/{name}.py", *words], check=True)
    page = Path("report/report.md").read_text("utf-8")
    assert "CartPole-v1" in page and page.count("1,100 frames") >= 2
    words = [min(Path("runs").glob("*/model.pt")), "--script", "my_cartpole.py"]
    subprocess.run([sys.executable, ROOT / "experiments/play.py", *words], check=True)
