"""The games, Eq. 11, and evaluation that is fair and ends."""

import gymnasium as gym
import minatar.gym
import numpy as np
import pytest
from helpers import curves, short
from PIL import Image

import dqn_oni_minatar as dqn

minatar.gym.register_envs()


class Random:
    def act(self, obs, epsilon, rng):
        return rng.integers(6, size=len(obs)).tolist()


class Idle:
    calls = 0

    def act(self, obs, epsilon, rng):
        self.calls += 1
        return [0] * len(obs)


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize("env_id", [f"MinAtar/{g}-v{v}" for g in dqn.GAMES for v in (0, 1)])
def test_a_game_is_gymnasiums_with_its_wrappers(env_id):
    game = dqn.Game(dqn.Args(env_id, max_episode_steps=30), seed=3)
    env = gym.make(env_id, max_episode_steps=30, disable_env_checker=True)
    env = gym.wrappers.FrameStackObservation(env, 4)
    assert game.num_actions == env.action_space.n
    for i, action in enumerate(np.random.default_rng(0).integers(game.num_actions, size=200)):
        if game.over:
            game.reset()
            obs, _ = env.reset(seed=None if i else 3)
        assert (game.obs == obs.transpose(0, 3, 1, 2)).all()
        obs, reward, terminated, truncated, _ = env.step(action)
        assert game.step(action) == (reward, terminated)
        assert game.over == (terminated or truncated)


@pytest.mark.parametrize(
    "game, random, best",
    [("Asterix", 0.49, 78.90), ("SpaceInvaders", 2.86, 360.92), ("Seaquest", 0.09, 93.91)],
)
def test_random_play_scores_the_papers_reference(game, random, best):
    args = dqn.Args(f"MinAtar/{game}-v0", eval_steps=40_000)
    scores = dqn.evaluate(Random(), args, np.random.default_rng(0))
    assert np.mean(scores) == pytest.approx(random, abs=4 * np.std(scores) / len(scores) ** 0.5)
    normalized = [dqn.normalized_score(args.env_id, s) for s in (random, (random + best) / 2, best)]
    assert normalized == pytest.approx([0, 50, 100])


@pytest.mark.parametrize("budget", [1, 5_000])
def test_every_game_that_starts_is_played_out_and_counted(budget, monkeypatch):
    starts, ends, steps = [], [], []
    reset, step = dqn.Game.reset, dqn.Game.step

    def recording_step(game, action):
        steps.append(step(game, action)[0])
        if game.over:
            ends.append(game.score)

    monkeypatch.setattr(dqn.Game, "reset", lambda game: (starts.append(len(steps)), reset(game)))
    monkeypatch.setattr(dqn.Game, "step", recording_step)
    scores = dqn.evaluate(Random(), dqn.Args(eval_steps=budget), np.random.default_rng(0))
    assert scores == ends and len(starts) == len(ends)
    assert sum(scores) == sum(steps)
    assert max(starts) < budget < len(steps)


def test_a_game_that_would_never_end_stops_at_the_limit():
    args, agent = dqn.Args("MinAtar/Seaquest-v0", eval_steps=1, max_episode_steps=300), Idle()
    assert dqn.evaluate(agent, args, np.random.default_rng(0)) == [0] * dqn.EVAL_GAMES
    assert agent.calls == 300


@pytest.mark.parametrize("name", dqn.GAMES.values())
def test_each_game_trains_and_is_filmed(name):
    folder = dqn.train(short("run", env_id=name, total_timesteps=150, capture_video=True))
    logged = curves(folder)
    in_the_paper = name not in ("breakout", "freeway")
    assert ("eval/normalized_score" in logged) == in_the_paper
    assert np.isfinite(logged["losses/td_loss"]).all()
    with Image.open(folder / "eval-000000150.gif") as video:
        assert video.size == (240, 240) and 1 < video.n_frames <= 40
