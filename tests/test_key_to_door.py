import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import KEY_TO_DOOR
from scipy import stats

import loopdt
from loopdt.envs.key_to_door import walks


def play(env, layout, actions):
    observations, rewards = [env.reset(seed=layout)[0]], []
    for action in actions:
        observation, reward, terminated, _, _ = env.step(action)
        observations.append(observation)
        rewards.append(reward)
    assert terminated
    return np.array(observations), rewards


@pytest.mark.parametrize(("size", "rate"), [("3x3", 0.036095), ("4x4", 0.000984)])
def test_random_play_succeeds_at_the_exact_rate(size, rate):
    """Plays every sequence of moves in one room, with the other room solved."""
    batch = gymnasium.make(f"loopdt/KeyToDoor-{size}-v0").unwrapped.make_batch()
    every = np.array(list(itertools.product(range(4), repeat=9)))
    solved = np.tile([0, 1] * 4 + [0], (len(every), 1))  # from the corner that layout 0 starts in
    episodes, chance = np.arange(len(every)), 1.0
    for rooms in ([every, solved, solved], [solved, solved, every]):
        batch.reset(np.zeros_like(episodes))
        for actions in np.hstack(rooms).T:
            step = batch.step(episodes, actions)
        chance *= step.rewards.mean()
    assert round(chance, 6) == rate


@pytest.mark.parametrize(("size", "rate"), [("3x3", 0.036095), ("4x4", 0.000984)])
def test_collected_random_play_agrees_with_that_rate(size, rate):
    episodes = loopdt.collect(f"loopdt/KeyToDoor-{size}-v0", episodes=100_000)
    assert stats.binomtest(int(episodes.returns.sum()), len(episodes), rate).pvalue > 0.01


def test_it_keeps_gymnasiums_contract():
    check_env(gymnasium.make(KEY_TO_DOOR).unwrapped, skip_render_check=True)


def test_there_are_64_layouts_with_the_target_in_the_opposite_corner():
    env = gymnasium.make(KEY_TO_DOOR)
    starts = np.array([play(env, layout, [0] * 27)[0][:27:9] for layout in range(64)])
    assert len(np.unique(starts, axis=0)) == 64
    assert (starts[:, :, 2:5] == np.eye(3)).all()
    assert (starts[:, ::2, 5:] == 1 - starts[:, ::2, :2]).all()
    assert (starts[:, 1, 5:] == 0).all()


def test_only_the_last_step_pays_and_only_for_key_and_door():
    env = gymnasium.make(KEY_TO_DOOR)
    touch_and_leave, miss = [0, 0, 1, 1, 2, 2, 3, 3, 3], [2] * 9
    for key, door in itertools.product([touch_and_leave, miss], repeat=2):
        observations, rewards = play(env, 0, key + miss + door)
        assert rewards == [0] * 26 + [key is door is touch_and_leave]
        # Nothing after the first room tells whether the key is held.
        np.testing.assert_array_equal(observations[9:], play(env, 0, miss + miss + door)[0][9:])


def test_batched_play_equals_play_through_gymnasium():
    batched = loopdt.collect(KEY_TO_DOOR, episodes=150)
    single = loopdt.collect(KEY_TO_DOOR, episodes=150, env_kwargs={"max_episode_steps": 99})
    assert batched.returns.any()
    assert batched.fingerprint == single.fingerprint


@pytest.mark.parametrize(("room_size", "phase_length"), [(2, 2), (3, 9), (4, 9), (6, 10)])
def test_the_solver_wins_every_layout(room_size, phase_length):
    kwargs = {"room_size": room_size, "phase_length": phase_length}
    episodes = loopdt.collect(KEY_TO_DOOR, episodes=1000, policy="scripted", env_kwargs=kwargs)
    assert (episodes.returns == 1).all()
    assert (episodes.lengths == 3 * phase_length).all()


def test_drawn_walks_meet_both_targets_exactly_when_the_episode_won(random_play):
    cells, targets = walks(random_play.observations, random_play.actions, len(random_play), 3)
    touched = (cells == targets[:, :, None]).all(-1).any(-1)
    np.testing.assert_array_equal(touched[:, 0] & touched[:, 2], random_play.returns)


def test_a_corner_that_is_held_out_never_starts_a_room():
    episodes = loopdt.collect(KEY_TO_DOOR, episodes=500, env_kwargs={"corners": [0, 1, 2]})
    starts = episodes.observations.reshape(500, 3, 9, 7)[:, :, 0, :2]
    assert len(np.unique(starts, axis=0)) == 27
    assert not (starts == 1).all(-1).any()


@pytest.mark.parametrize("corners", [[], [4], [1, 1], 3, "01"])
def test_other_corners_are_refused(corners):
    with pytest.raises(loopdt.InputError, match="corners must be"):
        loopdt.collect(KEY_TO_DOOR, env_kwargs={"corners": corners})
