from importlib.util import find_spec

import gymnasium
import numpy as np
import pytest

import loopdt
from loopdt.envs.task import Task
from loopdt.specs.environment import Environment

pytestmark = pytest.mark.skipif(not find_spec("mujoco"), reason="needs the mujoco extra")


@pytest.mark.parametrize(
    "name",
    [
        "hopper-medium",
        "hopper-medium-replay",
        "walker2d-expert",
        "walker2d-medium-replay",
        "halfcheetah-medium",
        "halfcheetah-medium-replay",
    ],
)
def test_logged_transitions_replay(d4rl_folder, name):
    """`pytest -k replay -rP` prints the errors."""
    path = d4rl_folder / f"{name}-v2.npz"
    env = gymnasium.make(loopdt.load_episodes(path).environment.id).unwrapped
    env.reset(seed=0)
    log, positions = dict(np.load(path)), env.model.nq - 1
    # Hopper and Walker2d clip observed velocities at 10, so such a row does not give the state.
    known = (abs(log["observations"][:, positions:]) < 10).all(1) | ("cheetah" in name)
    errors, reward_errors = [], []
    for row in np.flatnonzero(known):
        observation = log["observations"][row]
        env.set_state(np.r_[0, observation[:positions]], observation[positions:])
        reached, reward, terminated, _, _ = env.step(log["actions"][row])
        errors.append(abs(reached - log["next_observations"][row]).max())
        reward_errors.append(abs(reward - log["rewards"][row]))
        assert terminated == log["terminals"][row]
        if terminated:
            assert reward_errors[-1] < 0.01  # the alive bonus is paid on the falling step
    print(f"{name}: {len(errors)} rows, 95th percentile {np.percentile(errors, 95):.1e}")
    assert np.percentile(errors, 95) < 1e-4
    assert np.percentile(reward_errors, 95) < 1e-4


def test_the_masses_are_those_of_old_mujoco():
    masses = gymnasium.make("loopdt/Hopper-D4RL-v0").unwrapped.model.body_mass[1:]
    assert masses == pytest.approx([3.534, 3.927, 2.714, 5.089], abs=1e-3)
    cheetah = gymnasium.make("loopdt/HalfCheetah-D4RL-v0").unwrapped.model
    assert cheetah.body_mass.sum() == pytest.approx(14)


@pytest.mark.parametrize(
    ("body", "random", "expert"),
    [("Hopper", -20.27, 3234.3), ("Walker2d", 1.63, 4592.3), ("HalfCheetah", -280.18, 12135)],
)
def test_scores_run_from_0_to_100_and_no_file_is_left(tmp_path, monkeypatch, body, random, expert):
    monkeypatch.chdir(tmp_path)
    task = Task(Environment(f"loopdt/{body}-D4RL-v0"))
    assert [task.normalize(random), task.normalize(expert)] == pytest.approx([0, 100], abs=1e-3)
    assert task.step_limit == 1000
    assert not list(tmp_path.iterdir())


def test_other_physics_gets_no_d4rl_score():
    assert Task(Environment("Hopper-v5")).normalize is None
    assert Task(Environment("loopdt/Hopper-D4RL-v0", {"frame_skip": 2})).normalize is None


def test_mujocos_own_warnings_become_pythons_and_leave_no_file(cli, tmp_path):
    outcome = cli("collect", "HalfCheetah-v5", "--episodes=3", "--out=data")
    assert outcome.err.count("warning: MuJoCo") >= 1
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
