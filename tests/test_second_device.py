"""Each script trains, resumes across devices and plays on second_device.py's pretend device."""

import subprocess
import sys

import pytest
from helpers import ROOT


@pytest.mark.parametrize("words", ["dqn", "atari", "drq", "edit", "edit toy toy cpu"])
def test_a_run_that_moves_between_devices_equals_the_cpus(words, request):
    if words == "drq":
        request.getfixturevalue("renderer")
    command = [sys.executable, ROOT / "tests/second_device.py", *words.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
