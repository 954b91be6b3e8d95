"""n-step windows against a naive list of whole transitions."""

import numpy as np
import pytest
from helpers import curves, short
from hypothesis import example, given, settings
from hypothesis import strategies as st

import drqv2_oni_dmc as drq


def rows(batch):
    return {
        (obs.tobytes(), action.tobytes(), float(total), next_obs.tobytes(), float(discount))
        for obs, action, total, next_obs, discount in zip(*batch, strict=True)
    }


def window(steps):
    """One n-step transition from n whole ones, at a discount of 0.5."""
    total, discount = 0, 1
    for _, _, reward, _, terminated in steps:
        total += discount * reward
        discount *= 0 if terminated else 0.5
    return steps[0][0], steps[0][1], total, steps[-1][3], discount


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    history=st.integers(1, 3),
    n=st.integers(1, 4),
    spare=st.integers(1, 8),
    games=st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1, max_size=12),
)
@example(history=3, n=3, spare=1, games=[(1, True), (2, False), (3, True), (7, False)] * 3)
def test_samples_equal_a_naive_list(history, n, spare, games):
    size, rng = history + 2 * n + spare, np.random.default_rng(0)
    args = drq.Args(
        total_timesteps=999, buffer_size=size, history_length=history, n_step=n, gamma=0.5
    )
    replay, naive, frame = drq.Replay(args, (1,), 2), {}, 0  # a frame holds its own number
    for length, terminates in games:
        frame += 1
        obs, steps = bytes([frame] * history), []
        replay.add_first(np.uint8([frame]))
        for t in range(length):
            frame += 1
            next_obs, terminated = obs[1:] + bytes([frame]), terminates and t == length - 1
            action = np.float32([frame, -frame])
            steps.append((obs, action.tobytes(), frame, next_obs, terminated))
            replay.add(action, frame, np.uint8([frame]), terminated)
            obs = next_obs
            if len(steps) >= n:
                naive[frame] = window(steps[-n:])
            oldest = 0 if frame <= size else frame - size + history + n
            if kept := {row for i, row in naive.items() if i >= oldest}:
                assert rows(replay.sample(300, rng)) == kept


def test_a_real_run_learns_from_what_it_acted_on(monkeypatch, renderer):
    games, learned, updated_at, scores, acted_on = [], set(), [], [], []
    act, step = drq.Agent.act, drq.Game.step

    def recording_act(agent, obs, *rest):
        acted_on.append((sum(map(len, games)) + 1, obs.tobytes()))
        return act(agent, obs, *rest)

    def recording_step(game, action):
        if game.length == 0:
            games.append([])
        obs = game.obs.tobytes()
        reward, terminated = step(game, action)
        games[-1].append((obs, action.tobytes(), reward, game.obs.tobytes(), terminated))
        if game.over:
            scores.append(game.score)
        return reward, terminated

    def recording_update(agent, batch, stddev, rng):
        updated_at.append(sum(map(len, games)))
        learned.update(rows(batch))

    monkeypatch.setattr(drq, "STATISTICS_BATCH", 2)
    monkeypatch.setattr(drq.Agent, "act", recording_act)
    monkeypatch.setattr(drq.Game, "step", recording_step)
    monkeypatch.setattr(drq.Agent, "update", recording_update)
    args = short("run", drq, env_id="cartpole-balance", gamma=0.5, eval_frequency=0, batch_size=8)
    logged = curves(drq.train(args))
    assert updated_at == list(range(6, 43, 2))  # from the 12th frame
    observed = [transition[0] for game in games for transition in game]
    assert acted_on == list(enumerate(observed, 1))[8:]  # after the uniform steps
    played = {w[:2]: w for g in games for i in range(len(g) - 2) for w in [window(g[i : i + 3])]}
    assert len(learned) > 15
    for obs, action, total, next_obs, discount in learned:
        assert (pytest.approx(total), next_obs, discount) == played[obs, action][2:]
        assert discount == 0.125  # a time limit bootstraps
    assert [score for _, score in logged["charts/episodic_return"]] == pytest.approx(scores)
