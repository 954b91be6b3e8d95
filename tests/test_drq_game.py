"""Real DeepMind Control tasks: their names, settings, pixels and actions."""

from dataclasses import asdict

import numpy as np
import pytest
from helpers import curves, short
from PIL import Image

import drqv2_oni_dmc as drq

pytestmark = pytest.mark.usefixtures("renderer")


def parse(*words):
    return drq.resolve(drq.parse_flags(list(words)))


@pytest.mark.parametrize(
    "env_id, spellings",
    [
        ("cartpole-balance-sparse", ["cartpole_balance_sparse", " Cartpole Balance Sparse"]),
        ("cheetah-run", ["CheetahRun", "dm_control/cheetah-run-v0", "dmc_cheetah_run"]),
        ("cup-catch", ["ball_in_cup-catch", "Ball in cup, catch", "cup_catch"]),
        ("reach-duplo", ["reach_duplo_vision", "Reach Duplo"]),
    ],
)
def test_names_of_a_task(env_id, spellings):
    assert {parse("--env-id", typed).env_id for typed in spellings} == {env_id}


@pytest.mark.filterwarnings("error::UserWarning")
def test_defaults_are_table_2_and_a_flag_wins_over_the_task():
    table_2 = {
        **{"buffer_size": 10**6, "action_repeat": 2, "seed_frames": 4000, "n_step": 3},
        **{"exploration_steps": 2000, "batch_size": 256, "gamma": 0.99, "learning_rate": 1e-4},
        **{"train_frequency": 2, "tau": 0.01, "feature_dim": 50, "hidden_dim": 1024},
        **{"stddev_clip": 0.3, "oni_layers": (-2,), "oni_iterations": 2},
        **{"total_timesteps": 1_550_000, "stddev_steps": 500_000},
    }
    easy = {"total_timesteps": 550_000, "stddev_steps": 100_000}
    hard = {"total_timesteps": 15_050_000, "stddev_steps": 2_000_000}
    for flags, departures in {
        "hopper-hop": {},
        "quadruped-walk": {},
        "dog-run": {},
        "humanoid_CMU-stand": {},
        "humanoid-run-pure-state": {},
        "quadruped-run": {"buffer_size": 100_000},
        "walker-run": {"n_step": 1, "batch_size": 512},
        "walker-walk": {"n_step": 1, "batch_size": 512} | easy,
        "cup-catch": easy,
        "humanoid-run": {"learning_rate": 8e-5, "feature_dim": 100} | hard,
        "walker-run --n-step 3 --batch-size 256": {},
        "humanoid-run --learning-rate 1e-4 --feature-dim 50 --stddev-steps 0": hard
        | {"stddev_steps": 0},
        "hopper-hop --action-repeat 4": {"action_repeat": 4, "total_timesteps": 775_000},
        "hopper-hop --total-timesteps 1.5M": {"total_timesteps": 1_500_000},
    }.items():
        args = asdict(parse("--env-id", *flags.split()))
        assert {name: args[name] for name in table_2} == table_2 | departures, flags


@pytest.mark.parametrize("env_id", ["cheetah-run", "quadruped-walk", "reach-duplo"])
def test_a_game_is_dm_controls_with_its_wrappers(env_id, monkeypatch):
    game = drq.Game(drq.Args(env_id), seed=3)
    from dm_control import manipulation, mujoco, suite  # now that the renderer is chosen
    from dm_control.suite.wrappers import action_scale, pixels

    if env_id == "reach-duplo":
        env, key = manipulation.load("reach_duplo_vision", seed=3), "front_close"
    else:
        env, key = suite.load(*env_id.split("-"), {"random": 3}), "pixels"
        camera = {"camera_id": 2 if "quadruped" in env_id else 0}
        env = pixels.Wrapper(env, render_kwargs={"height": 84, "width": 84} | camera)
    env = action_scale.Wrapper(env, minimum=-1, maximum=1)
    renders, render = [], mujoco.Physics.render
    monkeypatch.setattr(
        mujoco.Physics, "render", lambda *a, **k: renders.append(1) or render(*a, **k)
    )
    rng = np.random.default_rng(0)
    for _ in range(2):
        game.reset()
        frames = [env.reset().observation[key].squeeze()] * 3
        for action in [-np.ones(game.action_dim), *rng.uniform(-1, 1, (2, game.action_dim))]:
            assert (game.obs.transpose(0, 2, 3, 1) == frames[-3:]).all()
            first, second = env.step(action), env.step(action)
            frames.append(second.observation[key].squeeze())
            renders.clear()
            assert game.step(action) == (pytest.approx(first.reward + second.reward), False)
            assert len(renders) == 1
    env.physics.free()


def test_every_task_of_the_suite_is_known():
    from dm_control import suite

    names = {parse("--env-id", f"{domain} {task}").env_id for domain, task in suite.ALL_TASKS}
    assert len(names) == len(suite.ALL_TASKS) and names | {"reach-duplo"} == set(drq.TASKS)


@pytest.mark.parametrize("env_id", drq.TASKS)
def test_each_task_reaches_its_bounds_resumes_and_updates(env_id, monkeypatch):
    args, rng = drq.resolve(short(None, drq, env_id=env_id)), np.random.default_rng(0)
    game = drq.Game(args, 1)
    agent = drq.Agent(args, game.frame_shape, game.action_dim)
    replay = drq.Replay(args, game.frame_shape, game.action_dim)
    sent, step = [], game.env.step
    monkeypatch.setattr(game.env, "step", lambda control: sent.append(control) or step(control))
    saved, plays = game.state_dict(), []
    for _ in range(2):  # the second follows the first, with only the generator put back
        game.load_state_dict(saved)
        game.reset()
        replay.add_first(game.obs[-1])
        for level in (-1, 1, 0):
            action = np.full(game.action_dim, level, np.float32)
            reward, terminated = game.step(action)
            replay.add(action, reward, game.obs[-1], terminated)
        plays.append((game.obs.tobytes(), game.env.physics.get_state().tolist()))
    assert plays[0] == plays[1] and game.obs.std() > 10
    spec = game.env.action_spec()
    low, high = (-1, 1) if "lqr" in env_id else (spec.minimum, spec.maximum)  # lqr's are 1e10
    assert sent[0] == pytest.approx(low) and sent[2] == pytest.approx(high)
    before = agent.online.critic.q2.hidden.weight.clone()
    agent.update(replay.sample(args.batch_size, rng), 1.0, rng)
    after = agent.online.critic.q2.hidden.weight
    assert after.isfinite().all() and not after.equal(before)


def test_lqr_is_evaluated_on_the_system_that_it_trains_on():
    first, second = (drq.Game(drq.Args("lqr-lqr-2-1"), seed) for seed in (1, 2))
    assert (first.env.physics.model.jnt_stiffness == second.env.physics.model.jnt_stiffness).all()


@pytest.mark.parametrize("env_id, steps", [("cartpole-balance", 4), ("reach-duplo", 1)])
def test_a_game_ends_at_the_tasks_limit_even_within_a_step(env_id, steps):
    game = drq.Game(drq.Args(env_id, action_repeat=300), 0)
    game.reset()
    while not game.over:
        assert not game.step(np.zeros(game.action_dim))[1]
    assert game.length == steps and game.env.physics.time() == pytest.approx(10, abs=0.05)


def test_an_evaluation_plays_each_of_its_games_once_with_the_mean_action(monkeypatch):
    class Idle:
        calls = []

        def act(self, obs, stddev, rng):
            self.calls.append((len(obs), stddev))
            return np.zeros((len(obs), 1), np.float32)

    monkeypatch.setattr(drq, "EVAL_GAMES", 2)
    args = drq.Args("cartpole-balance", eval_episodes=3, max_episode_steps=2)
    scores = drq.evaluate(Idle(), args, np.random.default_rng(0))
    assert scores == pytest.approx([4] * 3, abs=0.1) and len(set(scores)) == 3
    assert Idle.calls == [(2, 0), (2, 0), (1, 0), (1, 0)]


def test_the_tasks_settings_are_printed_and_a_game_is_filmed(capsys, monkeypatch):
    monkeypatch.setattr(drq, "STATISTICS_BATCH", 2)
    settings = {"total_timesteps": 3, "seed_frames": 0, "action_repeat": 3, "capture_video": True}
    folder = drq.train(short("run", drq, env_id="walker-walk", **settings))
    assert "stddev_steps=30, n_step=1, batch_size=2" in capsys.readouterr().out
    assert [frames for frames, _ in curves(folder)["eval/episodic_return"]] == [0, 9]
    with Image.open(folder / "eval-000000003.gif") as video:
        assert video.size == (240, 240) and video.n_frames == 5
