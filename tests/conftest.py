import os
import shutil

import pytest
import torch
from helpers import short

import dqn_oni_atari as atari
import dqn_oni_minatar as dqn
import drqv2_oni_dmc as drq

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def renderer():
    """For tests that render. Without Mesa they are skipped, but never in CI."""
    try:
        return drq.renderer()
    except SystemExit as refusal:
        (pytest.fail if os.getenv("CI") else pytest.skip)(refusal.code)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """A short run that was never stopped."""
    return dqn.train(short(tmp_path_factory.mktemp("reference")))


@pytest.fixture(scope="session")
def atari_reference(tmp_path_factory):
    return atari.train(short(tmp_path_factory.mktemp("atari_reference"), atari))


@pytest.fixture(scope="session")
def drq_reference(tmp_path_factory, renderer):
    return drq.train(short(tmp_path_factory.mktemp("drq_reference"), drq))


@pytest.fixture
def finished(reference, tmp_path):
    """A copy of it to change."""
    return shutil.copytree(reference, tmp_path / "finished")


@pytest.fixture
def unfinished(finished):
    """As if it had been killed just before it wrote model.pt."""
    (finished / "model.pt").unlink()
    return finished
