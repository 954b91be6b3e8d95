"""The replay against a naive list of whole transitions."""

import tracemalloc

import numpy as np
import pytest
from helpers import curves, rows, short
from hypothesis import example, given, settings
from hypothesis import strategies as st

import dqn_oni_atari as atari
import dqn_oni_minatar as dqn


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    history=st.integers(1, 4),
    spare=st.integers(2, 12),
    games=st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1, max_size=12),
)
@example(history=4, spare=2, games=[(1, True), (2, False), (3, True)] * 3)
def test_samples_equal_a_naive_list(history, spare, games):
    size, rng = history + spare, np.random.default_rng(0)
    args = dqn.Args(buffer_size=size, history_length=history)
    replay, naive, frame = dqn.Replay(args, (1,)), {}, 0  # a frame holds its own number
    for length, terminates in games:
        frame += 1
        obs = bytes([frame] * history)
        replay.add_first(np.uint8([frame]))
        for t in range(length):
            frame += 1
            next_obs, terminated = obs[1:] + bytes([frame]), terminates and t == length - 1
            naive[frame] = (obs, frame % 6, frame / 2, next_obs, terminated)
            replay.add(frame % 6, frame / 2, np.uint8([frame]), terminated)
            obs = next_obs
            kept = {row for i, row in naive.items() if frame <= size or i > frame - spare}
            assert set(rows(replay.sample(300, rng))) == kept


def test_sampling_is_uniform():
    replay = dqn.Replay(dqn.Args(buffer_size=12, history_length=2), (1,))
    for number, length in enumerate([5, 1, 1, 2, 4]):
        replay.add_first(np.uint8([0]))
        for t in range(length):
            replay.add(10 * number + t, 0, np.uint8([0]), t == length - 1)
    _, counts = np.unique(replay.sample(70_000, np.random.default_rng(0))[1], return_counts=True)
    assert counts == pytest.approx([10_000] * 7, rel=0.04)


@pytest.mark.parametrize("history", [1, 4])
def test_a_real_run_learns_from_what_it_acted_on(history, monkeypatch):
    played, learned, scores = set(), [], []
    step, update = dqn.Game.step, dqn.Agent.update

    def recording_step(game, action):
        obs = game.obs.tobytes()
        reward, terminated = step(game, action)
        assert terminated == game.env.unwrapped.game.env.terminal  # so a time limit bootstraps
        assert (game.obs[-1] == game.env.unwrapped.game.state().transpose(2, 0, 1)).all()
        played.add((obs, action, reward, game.obs.tobytes(), terminated))
        if game.over:
            scores.append(game.score)
        return reward, terminated

    def recording_update(agent, batch):
        learned.append(rows(batch))
        update(agent, batch)

    monkeypatch.setattr(dqn.Game, "step", recording_step)
    monkeypatch.setattr(dqn.Agent, "update", recording_update)
    args = short("run", env_id="invaders", history_length=history, eval_frequency=0)
    logged = curves(dqn.train(args))
    assert len(learned) == (1230 - 100) // 4
    assert {row for batch in learned for row in batch} <= played
    assert [score for _, score in logged["charts/episodic_return"]] == scores
    lengths = [length for _, length in logged["charts/episodic_length"]]
    assert min(lengths) < max(lengths) == 40  # both kinds of ending took place


def test_each_frame_is_stored_once_and_saving_and_loading_copy_none():
    def run(steps):
        """Peak memory and the checkpoint's size, in full replays."""
        settings = {"buffer_size": 5_000, "learning_starts": 10**6, "eval_frequency": 0}
        settings |= {"total_timesteps": steps, "checkpoint_frequency": steps, "hidden_dim": 1}
        tracemalloc.start()
        folder = atari.train(short("run", atari, resume=True, max_episode_steps=100, **settings))
        sizes = tracemalloc.get_traced_memory()[1], (folder / "checkpoint.pt").stat().st_size
        tracemalloc.stop()
        return np.array(sizes) / (5_000 * 84 * 84)

    assert run(4_000)[1] == pytest.approx(0.85, abs=0.03)  # only what is filled
    memory, disk = run(5_000)
    assert 1 < disk < 1.1 and 1 < memory < 1.6  # half a replay is TensorBoard's read buffer
