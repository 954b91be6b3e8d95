"""Real Atari games: their names, frames, lives, rewards and scores."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from helpers import curves, load, rows, short
from PIL import Image

import dqn_oni_atari as atari

PAPER = {  # the number of actions, and the random and human scores
    "asterix": (9, 210.0, 8503.3),
    "battle zone": (18, 2360.0, 37187.5),
    "boxing": (18, 0.1, 12.1),
    "breakout": (4, 1.7, 30.5),
    "gopher": (8, 257.6, 2412.5),
    "name this game": (6, 2292.3, 8049.0),
    "robotank": (18, 2.2, 11.9),
    "seaquest": (18, 68.4, 42054.7),
}


# Names


def resolved(typed):
    return atari.resolve(atari.Args(typed)).env_id


@pytest.mark.parametrize(
    "env_id, spellings",
    [
        ("BattleZoneNoFrameskip-v4", ["battle_zone", "Battle Zone", " battlezone", "BATTLE-ZONE"]),
        ("ALE/BattleZone-v5", ["ale/battle_zone-v5", "ale_py:ALE/BattleZone", "BattleZone-v5"]),
        ("AsterixNoFrameskip-v4", ["Atari-asterix", "AsterixNoFrameskip"]),
        ("MsPacmanNoFrameskip-v4", ["Ms. Pac-Man"]),
        ("QbertNoFrameskip-v4", ["Q*bert"]),
        ("MontezumaRevengeNoFrameskip-v4", ["Montezuma's Revenge", "Montezuma’s Revenge"]),
        ("YarsRevengeNoFrameskip-v4", ["Yars' Revenge", "Yar's Revenge"]),
        ("UpNDownNoFrameskip-v4", ["Up'n Down", "Up and Down"]),
    ],
)
def test_names_of_a_game(env_id, spellings):
    assert {resolved(typed) for typed in spellings} == {env_id}


def test_every_game_of_gymnasium_is_known_by_each_of_its_names():
    specs = {i: s for i, s in gym.registry.items() if s.entry_point == "ale_py.env:AtariEnv"}
    assert sorted({spec.kwargs["game"] for spec in specs.values()}) == atari.GAMES
    for env_id, spec in specs.items():
        game = spec.kwargs["game"]
        if env_id.endswith(("NoFrameskip-v4", "-v5")):
            assert resolved(env_id) == env_id and atari.IDS[env_id] == game
            assert atari.IDS[resolved(game)] == game
    assert len(atari.REFERENCE_SCORES) == 57 and set(atari.REFERENCE_SCORES) < set(atari.GAMES)


@pytest.mark.parametrize(
    "typed, hint",
    [
        ("brakeout", "breakout"),
        ("montezuma", "montezuma_revenge"),
        ("ALE/Seequest-v5", "ALE/Seaquest-v5"),
        ("MinAtar/Asterix-v0", "ALE/Asterix-v5"),
        ("Breakout-v4", "ALE/Breakout-v5"),  # it skips 2 to 4 frames
        ("PongDeterministic-v4", "PongNoFrameskip-v4"),
        ("combat", "one-player"),  # loading it would end the process
    ],
)
def test_an_unknown_name_gets_near_matches(typed, hint):
    with pytest.raises(SystemExit) as refusal:
        resolved(typed)
    message = refusal.value.code
    assert message.startswith("--env-id") and hint in message and len(message) < 200


# Frames, lives and rewards


@pytest.mark.parametrize("env_id", ["BreakoutNoFrameskip-v4", "ALE/Asterix-v5"])
def test_a_game_is_gymnasiums_with_its_wrappers(env_id):
    game = atari.Game(atari.Args(env_id), seed=3)
    env = gym.wrappers.AtariPreprocessing(gym.make(env_id, frameskip=1))
    env = gym.wrappers.FrameStackObservation(env, 4)
    env.unwrapped.np_random = copy.deepcopy(game.rng)
    assert game.num_actions == env.action_space.n
    rng, rewards = np.random.default_rng(0), []
    for _ in range(2):
        env.unwrapped.ale.restoreState(game.ale.cloneState(include_rng=True))
        game.reset()
        obs, info = env.reset()
        first_lives, score, lives_lost = info["lives"], 0, 0
        assert 1 <= game.ale.getEpisodeFrameNumber() <= 30
        while not game.over:
            assert (game.obs[:, 0] == obs).all()
            action, lives = rng.integers(game.num_actions), info["lives"]
            frame = game.ale.getEpisodeFrameNumber()
            obs, reward, terminated, _, info = env.step(action)
            assert game.step(action) == (np.sign(reward), terminated or info["lives"] < lives)
            assert game.over == terminated  # so a lost life does not end the game
            assert terminated or game.ale.getEpisodeFrameNumber() == frame + 4
            score, lives_lost = score + reward, lives_lost + (info["lives"] < lives)
            rewards.append(reward)
        assert game.score == score and lives_lost >= first_lives - 1 > 1
    assert max(rewards) == (50 if "Asterix" in env_id else 1)


def test_a_penalty_is_clipped_too():
    game = atari.Game(atari.Args("SkiingNoFrameskip-v4"), 0)
    game.reset()
    assert [game.step(0) for _ in range(10)] == [(-1, False)] * 10 and game.score < -60


def test_a_real_run_learns_from_what_it_acted_on(monkeypatch):
    acted_on, played, learned, scores, lives_lost, limits = [], set(), set(), [], [], []
    act, step = atari.Agent.act, atari.Game.step

    def recording_act(agent, obs, *rest):
        acted_on.append(obs[0].tobytes())
        return act(agent, obs, *rest)

    def recording_step(game, action):
        reward, terminated = step(game, action)
        played.add(row := (acted_on[-1], action, reward, game.obs.tobytes(), terminated))
        if terminated and not game.over:
            lives_lost.append(row)
        if game.over:
            scores.append(game.score)
            limits.append(not terminated)
        return reward, terminated

    monkeypatch.setattr(atari.Agent, "act", recording_act)
    monkeypatch.setattr(atari.Game, "step", recording_step)
    monkeypatch.setattr(atari.Agent, "update", lambda _, batch: learned.update(rows(batch)))
    settings = {"total_timesteps": 900, "max_episode_steps": 230, "batch_size": 32, "end_e": 1}
    logged = curves(atari.train(short("run", atari, eval_frequency=0, **settings)))
    assert learned <= played and learned & set(lives_lost) and any(limits)
    assert {row[2] for row in learned} == {0, 1}
    assert [score for _, score in logged["charts/episodic_return"]] == scores and max(scores) > 50
    frames, lengths = zip(*logged["charts/episodic_length"], strict=True)
    assert list(frames) == list(4 * np.cumsum(lengths))


@pytest.mark.parametrize("env_id", ["ALE/Breakout-v5", "SeaquestNoFrameskip-v4"])
def test_a_checkpoint_holds_all_that_outlives_a_game(env_id):
    def play(game, seed):
        game.reset()
        actions = np.random.default_rng(seed).integers(game.num_actions, size=60)
        return [(game.step(action), game.obs.tobytes()) for action in actions]

    game, restored = atari.Game(atari.Args(env_id), 0), atari.Game(atari.Args(env_id), 1)
    for seed in range(3):
        assert play(game, seed) != play(restored, seed + 10)
        restored.load_state_dict(game.state_dict())
        assert play(game, seed) == play(restored, seed)


# Evaluation and scores


class Policy:
    def __init__(self, choose):
        self.choose, self.calls = choose, 0

    def act(self, obs, epsilon, rng):
        self.calls += 1
        return [self.choose(rng) for _ in obs]


def test_an_evaluation_that_never_presses_fire_ends():
    args = atari.Args("BreakoutNoFrameskip-v4", eval_steps=1, max_episode_steps=300)
    idle = Policy(lambda _: 0)
    assert atari.evaluate(idle, args, np.random.default_rng(0)) == [0] * atari.EVAL_GAMES
    assert idle.calls == 300


def test_random_play_scores_the_reference_over_all_lives():
    args = atari.Args("AsterixNoFrameskip-v4", eval_steps=4_000)
    scores = atari.evaluate(Policy(lambda rng: rng.integers(9)), args, np.random.default_rng(0))
    assert np.mean(scores) == pytest.approx(210, abs=3 * np.std(scores) / len(scores) ** 0.5)


@pytest.mark.parametrize("name", [*PAPER, "tetris"])
def test_each_game_trains_and_is_filmed(name, monkeypatch):
    monkeypatch.setattr(atari, "EVAL_GAMES", 1)
    monkeypatch.setattr(atari, "STATISTICS_BATCH", 8)
    args = short("run", atari, env_id=name, total_timesteps=40, capture_video=True)
    logged = curves(folder := atari.train(args))
    assert np.isfinite(logged["losses/td_loss"]).all()
    assert ("eval/normalized_score" in logged) == (name in PAPER)
    with Image.open(folder / "eval-000000040.gif") as video:
        assert video.width == 160 and video.n_frames <= 20
    if name in PAPER:
        actions, random, human = PAPER[name]
        [(_, score)] = logged["eval/episodic_return"]
        [(_, percent)] = logged["eval/normalized_score"]
        assert percent == pytest.approx(100 * (score - random) / (human - random))
        assert len(load(folder / "model.pt")["weights"]["output.bias"]) == actions
