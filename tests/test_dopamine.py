"""What the comparison with Dopamine rests on: its games, and training returns by the million."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
from ale_py.env import AtariEnv
from helpers import curves, short, short_flags
from made_up import store

import dqn_oni_atari as atari
from experiments import dopamine, publish, training_returns


def test_a_game_starts_with_no_no_ops():
    game, env = dopamine.Game(short(script=atari), 0), AtariEnv("asterix", obs_type="grayscale")
    game.reset()
    assert game.ale.getEpisodeFrameNumber() == 0 and game.obs.shape == (4, 1, 84, 84)
    assert (game.obs == game.shrink(env.reset(seed=0)[0])).all()


def test_only_the_last_life_ends_the_bootstrap():
    game = dopamine.Game(atari.Args("ALE/Breakout-v5"), 0)
    game.reset()
    rng, lives, ends = np.random.default_rng(0), set(), []
    while not game.over:
        ends.append(game.step(rng.integers(4))[1])
        lives.add(game.ale.lives())
    assert lives == set(range(6)) and ends[-1] and sum(ends) == 1


def test_it_trains_on_those_games():
    args = dopamine.dqn.parse_flags([*short_flags(atari), "--total-timesteps", "40", "--no-oni"])
    folder = dopamine.dqn.train(args)
    assert dopamine.dqn.Game is dopamine.Game is not atari.Game
    assert folder.name.startswith("dopamine__") and curves(folder)["losses/td_loss"]


@pytest.fixture
def file():
    """Only Dopamine's returns, as our published runs would be averaged with a test's."""
    training_returns.read().query("published_by == 'Dopamine'").to_csv("returns.csv", index=False)
    return Path("returns.csv")


def stored(name, scores):
    tags = {"charts/episodic_return": scores, "eval/episodic_return": {2_500_000: 0}}
    store(name, [], tags=tags, total_timesteps=5_000_000, seed=77)
    return [Path("runs", name)]


def test_games_are_averaged_over_each_whole_million_of_frames(file):
    before = training_returns.read(file)
    runs = stored("a", {10: 1, 1_000_000: 2, 1_000_001: 4, 1_900_000: 9, 2_400_000: 50})
    for _ in "12":
        training_returns.add(runs, file)
        after = training_returns.read(file)
        new = after[after.seed == 77]
        assert dict(zip(new.frames, new.train_return, strict=True)) == {1e6: 1.5, 2e6: 6.5}
        assert after[after.seed != 77].reset_index(drop=True).equals(before)


def test_other_returns_of_a_stored_run_are_refused(file):
    training_returns.add(stored("a", {10: 1}), file)
    before = file.read_bytes()
    with pytest.raises(SystemExit, match="seed 77"):
        training_returns.add(stored("b", {10: 2}), file)
    assert file.read_bytes() == before


def test_only_the_documented_command_is_published_as_dopamines_setup(file, monkeypatch):
    flags = dopamine.__doc__.split("dopamine.py")[1].replace("\\", "").split()
    args = vars(dopamine.dqn.resolve(dopamine.dqn.parse_flags(flags)))
    tags = {"charts/episodic_return": {10: 7}, "eval/episodic_return": {1_000_000: 0}}
    for name, other in [("a", {}), ("b", {"oni": True}), ("c", {"gamma": 0.9})]:
        store(name, [], {"script": "dopamine.py", "args": args | other}, tags=tags)
    training_returns.add([Path("runs")], file)
    monkeypatch.setattr(training_returns, "read", partial(training_returns.read, file))
    table = publish.training(None)
    names = set(table.Agent[table["0 to 1M"] == "7.0"])
    assert len(names) == 3 and "Plain, set up as Dopamine" in names


def test_dopamines_returns_are_those_that_it_published():
    theirs = training_returns.read().query("published_by == 'Dopamine'")
    means = theirs.groupby("frames").train_return.mean().round(1)
    assert means[[1e6, 2e6, 3e6, 10e6]].tolist() == [1.8, 6.5, 15.2, 46.9]
