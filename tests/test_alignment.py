from dataclasses import replace
from functools import cache

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import MultiDiscrete
from helpers import KEY_TO_DOOR, TINY, flags
from hypothesis import given, settings
from hypothesis import strategies as st

import loopdt
from loopdt.data.alignment import check_action_alignment
from loopdt.envs.initial_states import detect_post_action_starts
from loopdt.envs.task import Task
from loopdt.specs.environment import Environment
from loopdt.specs.errors import InputError

EXPERTS = {
    "CartPole-v1": lambda state: int(state @ [0.02, 0.1, 1, 0.5] > 0),
    "Acrobot-v1": lambda state: 2 * int(state[5] > 0),
    "CliffWalking-v1": lambda cell: 0 if cell == 36 else 2 if cell == 35 else 1,
}


@cache
def collect_episodes(env_id, policy="random", episode_count=20, step_limit=60, **reset_options):
    env = gymnasium.make(env_id, max_episode_steps=step_limit)
    env.action_space.seed(0)
    rows = []
    for seed in range(episode_count):
        observation, done = env.reset(seed=seed, options=reset_options)[0], False
        while not done:
            is_expert = policy == "expert"
            action = EXPERTS[env_id](observation) if is_expert else env.action_space.sample()
            next_observation, reward, terminated, truncated, _ = env.step(action)
            done = terminated or truncated
            rows.append((observation, action, reward, done, next_observation))
            observation = next_observation
    *arrays, next_observations = map(np.array, zip(*rows, strict=True))
    return loopdt.Episodes.from_arrays(
        *arrays,
        next_observations=next_observations,
        observation_space=env.observation_space,
        action_space=env.action_space,
    )


def make_shifted_log(episodes):
    """The log of `obs, reward, ... = env.step(action); log(obs, action, reward)`."""
    observations = np.roll(episodes.observations, -1, axis=0)
    observations[episodes.offsets[1:] - 1] = episodes.final_observations
    return replace(episodes, observations=observations, final_observations=None)


def shift_observations(episodes):
    """Leaves the timing unknown, so that the result is checked like any other log."""
    return replace(episodes.with_observation_timing("after-action"), logged_timing=None)


def make_episodes(observations, actions, step_limit=100, **keywords):
    rewards = np.zeros(len(actions))
    return loopdt.Episodes.from_arrays(
        observations, actions, rewards, step_limit=step_limit, **keywords
    )


def assert_refused(episodes):
    with pytest.raises(InputError, match=r"after the action.*after-action.*before-action"):
        check_action_alignment(episodes)


def detect_shift_in_task(env_id, episodes):
    task = Task(Environment(env_id))
    return detect_post_action_starts(
        task, episodes.observations, episodes.actions, episodes.offsets
    )


@pytest.mark.parametrize(
    ("env_id", "policy"),
    [
        ("CartPole-v1", "random"),
        ("CartPole-v1", "expert"),
        ("Pendulum-v1", "random"),
        ("MountainCarContinuous-v0", "random"),
        ("CliffWalking-v1", "random"),
        (KEY_TO_DOOR, "random"),
    ],
)
def test_shifted_log_is_refused_and_aligned_log_is_accepted(env_id, policy):
    episodes = collect_episodes(env_id, policy)
    shifted = make_shifted_log(episodes)
    check_action_alignment(episodes)
    assert_refused(shifted)
    check_action_alignment(shift_observations(shifted))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (-1e4, 1e6)])
def test_result_is_invariant_to_units_and_sentinels(env_id, scale, offset):
    def corrupt_observations(episodes):
        observations = episodes.observations * scale + offset
        observations[[5, 100, 301]] = -9999
        return replace(episodes, observations=observations)

    episodes = collect_episodes(env_id)
    check_action_alignment(corrupt_observations(episodes))
    assert_refused(corrupt_observations(make_shifted_log(episodes)))


def test_shift_is_detected_with_multi_discrete_actions_and_dict_observations_with_an_image():
    rng = np.random.default_rng(0)
    actions = rng.integers(3, size=(600, 2))
    positions = np.cumsum(actions - 1 + 0.01 * rng.normal(size=actions.shape), axis=0)
    parts = {"camera": rng.integers(256, size=(600, 16, 16, 3), dtype=np.uint8)}
    space = MultiDiscrete([3, 3])
    shifted = make_episodes(parts | {"position": positions}, actions, action_space=space)
    assert shifted.layout.images
    assert_refused(shifted)
    check_action_alignment(shift_observations(shifted))
    check_action_alignment(make_episodes(parts["camera"], actions, action_space=space))


def test_shift_is_detected_among_many_irrelevant_features():
    episodes = make_shifted_log(collect_episodes("CartPole-v1", "expert"))
    noise = np.random.default_rng(0).normal(size=(episodes.steps, 1000))
    shifted = make_episodes(np.hstack([noise, episodes.observations]), episodes.actions, 60)
    assert_refused(shifted)
    check_action_alignment(shift_observations(shifted))


@pytest.mark.parametrize("row_count", [1, 2, 5, 500])
def test_short_or_constant_log_is_accepted(row_count):
    ramp, constant = np.arange(row_count, dtype=float), np.zeros(row_count)
    for observations, actions in [(ramp, constant), (constant, ramp), (constant, constant)]:
        for step_limit in (1, 100):
            check_action_alignment(make_episodes(observations, actions, step_limit))


def test_delayed_actuator_with_alternating_actions_is_accepted():
    """Action t+1 equals action t-1, which causes the change from observation t to t+1."""
    rng = np.random.default_rng(0)
    actions = np.arange(1000) % 2 * rng.choice([1, 2], 10).repeat(100)
    actions[actions == 0] = rng.choice([0, 3], 10).repeat(50)
    positions = np.cumsum(np.roll(actions, 2) - 1.5) + 1e-3 * rng.normal(size=1000)
    check_action_alignment(make_episodes(positions, actions))


def test_reaction_to_the_change_of_a_quantized_sensor_is_accepted():
    celsius = np.random.default_rng(0).normal(size=2000).round()
    actions = np.diff(celsius, prepend=0).clip(-2, 2).astype(int) + 2
    check_action_alignment(make_episodes(np.c_[celsius, 1.8 * celsius + 32], actions))


@settings(max_examples=100)
@given(
    seed=st.integers(0, 2**32),
    episode_count=st.sampled_from([3, 10, 40]),
    effect=st.sampled_from([0, 0.1, 1]),  # 0 is a contextual bandit
    persistence=st.sampled_from([0, 0.9, 1]),
    actuator_lag=st.sampled_from([0, 0.8]),
    delay=st.sampled_from([0, 1, 3, 6]),
    noise=st.tuples(*[st.sampled_from([0, 0.02, 0.3])] * 2),
    gains=st.tuples(
        st.sampled_from([0.1, 1]), st.sampled_from([0, 0.02]), st.sampled_from([0, 0.3, 2])
    ),
    epsilon=st.sampled_from([0, 0.05, 1]),
    repeat_probability=st.sampled_from([0, 0.5, 0.9]),
    action_count=st.sampled_from([None, 2, 5]),
    feature_count=st.integers(1, 3),
    decimals=st.sampled_from([0, 6]),
)
def test_aligned_control_log_is_never_refused(
    seed,
    episode_count,
    effect,
    persistence,
    actuator_lag,
    delay,
    noise,
    gains,
    epsilon,
    repeat_probability,
    action_count,
    feature_count,
    decimals,
):
    """A PID controller regulates a thermostat or an inventory. All episodes run in parallel."""
    rng, step_limit = np.random.default_rng(seed), 50
    process_noise, sensor_noise = noise
    state = 2 * rng.normal(size=episode_count)
    actuator = integral = previous_reading = np.zeros(episode_count)
    observations, actions = [], [np.zeros(episode_count)] * (delay + 1)
    for _ in range(step_limit):
        reading, second_reading = (
            state + sensor_noise * rng.normal(size=(2, episode_count))
        ).round(decimals)
        observations.append([reading, second_reading, actions[-1]][:feature_count])
        integral = integral + reading
        action = -np.dot(gains, [reading, integral, reading - previous_reading]).clip(-1, 1)
        explores, repeats = rng.random((2, episode_count)) < [[epsilon], [repeat_probability]]
        action = np.where(explores, rng.uniform(-1, 1, episode_count), action)
        if action_count:
            action = np.round((action + 1) / 2 * (action_count - 1)) / (action_count - 1) * 2 - 1
        actions.append(np.where(repeats, actions[-1], action))
        actuator = actuator_lag * actuator + (1 - actuator_lag) * actions[-1 - delay]
        state = persistence * state + effect * actuator + rng.normal(0, process_noise, len(state))
        previous_reading = reading
    actions = np.ravel(actions[delay + 1 :], order="F")
    if action_count:
        actions = np.unique(actions, return_inverse=True)[1]
    observations = np.transpose(observations, (2, 0, 1)).reshape(-1, feature_count)
    check_action_alignment(make_episodes(observations, actions, step_limit))


@pytest.mark.parametrize("name", ["imitation/cartpole_final.npz", "d3rlpy/pendulum_v1.1.0.h5"])
def test_real_log_is_refused_only_when_shifted(real_data, name):
    episodes = loopdt.load_episodes(real_data / name)
    check_action_alignment(episodes)
    last_observations = episodes.observations[episodes.offsets[1:] - 1]
    assert_refused(make_shifted_log(replace(episodes, final_observations=last_observations)))


def test_shift_observations_drops_first_steps_and_keeps_final_observations():
    steps = np.arange(6)
    shifted = loopdt.Episodes.from_arrays(
        steps + 10.0, steps, steps + 20, terminals=np.isin(steps, [2, 3]), timeouts=steps == 5
    )
    aligned = shift_observations(shifted)
    assert aligned.observations.ravel().tolist() == [10, 11, 14]
    assert aligned.actions.tolist() == [1, 2, 5]
    assert aligned.rewards.tolist() == [21, 22, 25]
    assert aligned.offsets.tolist() == [0, 2, 3]
    assert aligned.terminated.tolist() == [True, False]
    assert aligned.truncated.tolist() == [False, True]
    assert aligned.final_observations.ravel().tolist() == [12, 15]
    with pytest.raises(InputError, match="no episode has a second"):
        shift_observations(shifted.cut(1))


@pytest.mark.parametrize(
    ("env_id", "policy"),
    [
        ("Acrobot-v1", "expert"),
        ("CliffWalking-v1", "expert"),
        ("CartPole-v1", "random"),
        ("MountainCarContinuous-v0", "random"),
        (KEY_TO_DOOR, "random"),
    ],
)
def test_environment_detects_only_the_shifted_log(env_id, policy):
    episodes = collect_episodes(env_id, policy)
    shifted = make_shifted_log(episodes)
    assert detect_shift_in_task(env_id, shifted)
    aligned_logs = {
        "complete": episodes,
        "without first steps": shift_observations(shifted),
        "short chunks": episodes.cut(2),
        "long chunks": episodes.cut(7),
        "other units": replace(episodes, observations=episodes.observations * 3 + 1),
    }
    assert [name for name, log in aligned_logs.items() if detect_shift_in_task(env_id, log)] == []


@pytest.mark.parametrize("bound", [0.001, 0.08, 0.2])
def test_environment_accepts_another_initial_state_distribution(bound):
    episodes = collect_episodes("CartPole-v1", "expert", low=-bound, high=bound)
    assert not detect_shift_in_task("CartPole-v1", episodes)


def save_log(path, episodes):
    ends = np.isin(np.arange(episodes.steps), episodes.offsets[1:] - 1)
    arrays = {name: getattr(episodes, name) for name in ("observations", "actions", "rewards")}
    np.savez(path, **arrays, done=ends)


def test_shifted_file_is_refused_until_its_timing_is_given(cli):
    episodes = collect_episodes("CartPole-v1")
    save_log("log.npz", make_shifted_log(episodes))
    status, _, error = cli("inspect", "log.npz")
    assert (status, "--observation-timing after-action" in error) == (2, True)

    command = "train", "log.npz", "--env", "CartPole-v1", *flags(TINY), "--observation-timing"
    assert "drops 20 first steps" in cli(*command, "after-action", "--out", "aligned").err
    assert cli(*command, "before-action", "--out", "unchanged").status == 0
    aligned = loopdt.load_episodes("log.npz", observation_timing="after-action")
    for name in ("observations", "actions"):
        expected = np.delete(getattr(episodes, name), episodes.offsets[:-1], axis=0)
        np.testing.assert_array_equal(getattr(aligned, name), expected)

    aligned.save("data")  # it records the timing, and is not shifted twice
    assert loopdt.load_episodes("data", observation_timing="after-action").steps == aligned.steps


@pytest.mark.parametrize(
    ("env_id", "policy", "evidence"),
    [
        ("CartPole-v1", "random", "explains the change"),
        ("CliffWalking-v1", "expert", "after a reset"),
    ],
)
def test_train_refuses_shifted_arrays(env_id, policy, evidence):
    with pytest.raises(InputError, match=evidence):
        loopdt.train(make_shifted_log(collect_episodes(env_id, policy)), env=env_id, **TINY)
