"""One row or one episode does not move the statistics that training fits."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import TINY, table
from hypothesis import given
from hypothesis import strategies as st

import loopdt
from loopdt import Episodes, LoopdtWarning, Policy
from loopdt.data.summary import summarize
from loopdt.runs.train import Run

pytestmark = pytest.mark.filterwarnings("ignore::loopdt.LoopdtWarning")

SETTINGS = {"blocks": 1, "width": 8, "validation_fraction": 0}


class FittedValues(NamedTuple):
    observations: np.ndarray  # as the network receives them
    action_bounds: np.ndarray
    action_radius: np.ndarray
    return_range: tuple
    return_scale: float
    probabilities: np.ndarray  # of drawing each episode
    hyperparameters: dict


def fit_statistics(arrays, probe=None, **settings):
    episodes = arrays if isinstance(arrays, Episodes) else Episodes.from_arrays(**arrays)
    run = Run.prepare(episodes, settings=SETTINGS | settings)
    policy, hyperparameters = run.policy, run.config.settings()
    assert policy.info.target_return == policy.info.return_range[1]
    observations = torch.tensor(episodes.observations[:20] if probe is None else probe)
    weights = np.diff(run.learner.sampler.cumulative_weights, prepend=0)
    return FittedValues(
        policy.scaling.scale_observations(observations, 1).numpy(),
        np.stack([policy.scaling.action_low, policy.scaling.action_high]),
        np.asarray(getattr(policy.scaling, "action_radius", 1)),
        policy.info.return_range,
        hyperparameters.pop("return_scale"),
        weights / weights.sum(),
        hyperparameters,
    )


def assert_nearly_equal(actual, expected):
    np.testing.assert_allclose(actual.observations, expected.observations, atol=0.1, rtol=0.05)
    np.testing.assert_allclose(actual.action_bounds, expected.action_bounds, rtol=0.02)
    np.testing.assert_allclose(actual.action_radius, expected.action_radius, rtol=0.02)
    width = np.ptp(expected.return_range)
    assert actual.return_range == pytest.approx(expected.return_range, abs=0.05 * width)
    assert actual.return_scale == pytest.approx(expected.return_scale, rel=0.05)
    assert abs(actual.probabilities - expected.probabilities).sum() / 2 < 0.05
    assert actual.hyperparameters == expected.hyperparameters


def make_log(episode_count=120, length=30, seed=0, discrete=False):
    """Returns arrays of truncated episodes with negative rewards and evenly spread returns."""
    arrays, rng = table([length] * episode_count, discrete, seed=seed), np.random.default_rng(seed)
    costs = rng.permutation(np.linspace(4, 8, episode_count)).repeat(length)
    arrays["rewards"] = -costs + 0.1 * arrays["rewards"]
    arrays["observations"] = arrays["observations"].astype(np.float64)
    return arrays | {"terminals": arrays["timeouts"], "timeouts": arrays["terminals"]}


def delete_rows(arrays, rows):
    return {name: None if a is None else np.delete(a, rows, 0) for name, a in arrays.items()}


logs = st.builds(make_log, st.integers(100, 200), st.integers(20, 120), st.integers(0, 999))
signs = st.sampled_from([-1, 1])


@given(
    logs, st.lists(st.tuples(st.integers(-9, 9), signs, st.floats(0, 9)), min_size=3, max_size=3)
)
def test_affine_change_of_observation_units_changes_nothing(log, changes):
    scale_exponents, directions, offset_exponents = np.transpose(changes)
    observations = (log["observations"] + directions * 10**offset_exponents) * 10**scale_exponents
    expected, actual = fit_statistics(log), fit_statistics(log | {"observations": observations})
    assert_nearly_equal(actual, expected)
    np.testing.assert_allclose(actual.observations, expected.observations, atol=5e-3)


@given(
    logs,
    st.sampled_from(["observations", "actions", "rewards"]),
    st.floats(0, 0.999),
    signs,
    st.floats(2, 30),
)
def test_one_outlier_row_changes_nothing_and_is_reported(log, field, position, sign, exponent):
    row, values = int(position * len(log[field])), log[field].copy()
    values[row] = sign * 10**exponent
    probe, corrupted = log["observations"][:20], log | {field: values}
    assert_nearly_equal(fit_statistics(corrupted, probe), fit_statistics(log, probe))
    (outliers,) = summarize(Episodes.from_arrays(**corrupted))["outliers"]
    assert (outliers["field"] + "s", outliers["row"], outliers["row_count"]) == (field, row, 1)


@given(logs, st.sampled_from(["observations", "actions", "rewards"]), st.integers(1, 99))
def test_one_diverging_episode_changes_nothing(log, field, episode):
    length, values = log["timeouts"].argmax() + 1, log[field].copy()
    rows = slice(episode * length, (episode + 1) * length)
    values[rows] = (values[rows].T * np.geomspace(1, 1e4, length)).T
    assert_nearly_equal(fit_statistics(log | {field: values}), fit_statistics(log))


@given(
    logs,
    st.sampled_from([0, 50, -1]),
    st.floats(0.1, 0.9),
    st.sampled_from(["timeouts", "terminals"]),
)
def test_one_partial_episode_changes_nothing(log, episode, fraction, flag):
    log |= {"timeouts": None, "terminals": None, flag: log["timeouts"]}
    length = log[flag].argmax() + 1
    partial = delete_rows(log, episode * length + np.arange(int(fraction * length)))
    probe = log["observations"][:20]
    assert_nearly_equal(fit_statistics(partial, probe), fit_statistics(log, probe))
    assert summarize(Episodes.from_arrays(**partial))["partial"] == 1


@given(logs, st.sampled_from(["normal", "laplace", "exponential"]), st.floats(0.001, 0.2))
def test_ordinary_distributions_have_no_outliers(log, distribution, density):
    rng, count = np.random.default_rng(len(log["rewards"])), len(log["rewards"])
    is_active = rng.random(count) < density
    values = getattr(rng, distribution)(size=count)
    observations = np.stack([values, is_active, is_active * rng.random(count)], 1)
    episodes = Episodes.from_arrays(**log | {"observations": observations})
    assert summarize(episodes)["outliers"] == []


@pytest.fixture(scope="module")
def pendulum_log():
    episodes = loopdt.collect("Pendulum-v1", episodes=100)
    arrays = {name: getattr(episodes, name) for name in ("observations", "actions", "rewards")}
    return arrays | {"timeouts": np.arange(20_000) % 200 == 199}


@pytest.mark.parametrize("rows", [np.arange(190), np.arange(19_809, 19_999)], ids=["start", "end"])
def test_partial_pendulum_episode_sets_no_target(pendulum_log, rows):
    fitted = fit_statistics(delete_rows(pendulum_log, rows))
    assert fitted.return_range[1] == pytest.approx(-757, abs=1)
    assert fitted.probabilities.max() < 0.015


@pytest.mark.parametrize("column", ["obs", "next_obs"])
def test_sentinel_in_one_observation_column_splits_no_episode(tmp_path, pendulum_log, column):
    observations = pendulum_log["observations"]
    arrays = {"obs": observations.copy(), "next_obs": np.roll(observations, -1, axis=0)}
    arrays[column][5190] = -9999
    arrays |= {name: pendulum_log[name] for name in ("actions", "rewards")}
    np.savez(tmp_path / "log.npz", **arrays, done=pendulum_log["timeouts"])
    assert loopdt.load_episodes(tmp_path / "log.npz").lengths.tolist() == [200] * 100


def test_several_streams_cut_at_the_end_of_a_log_are_partial():
    rows = np.concatenate([30 * episode + np.arange(20) for episode in range(10, 120, 14)])
    episodes = Episodes.from_arrays(**delete_rows(make_log(), rows))
    assert np.flatnonzero(episodes.is_partial).tolist() == list(range(10, 120, 14))


def test_step_limit_shows_partial_episodes_of_varied_lengths():
    arrays = table([150, 170, 200, 20, 190, 120]) | {"rewards": -np.ones(850)}
    arrays |= {"terminals": None, "timeouts": arrays["terminals"], "actions": np.zeros(850)}
    run = Run.prepare(Episodes.from_arrays(**arrays), env="Pendulum-v1")
    assert run.policy.info.target_return == -200


def test_first_episode_that_starts_far_from_every_initial_state_is_partial():
    lengths = [5, *range(40, 70)]
    arrays = table(lengths) | {"rewards": -np.ones(sum(lengths))}
    arrays["observations"][np.cumsum(lengths)[:-1]] *= 0.01
    assert Episodes.from_arrays(**arrays).return_range == (-69, -40)


@pytest.mark.parametrize("boundary", ["episode", "done"])
def test_short_episodes_that_reach_a_goal_set_the_target(tmp_path, boundary):
    lengths = [50] * 20 + [31] + [50] * 20 + [37] + [50] * 20
    arrays = table(lengths) | {"rewards": -np.ones(sum(lengths))}
    ends, _ = arrays.pop("terminals"), arrays.pop("timeouts")
    marks = {"episode": np.arange(len(lengths)).repeat(lengths), "done": ends}[boundary]
    np.savez(tmp_path / "log.npz", **arrays, **{boundary: marks})
    assert loopdt.load_episodes(tmp_path / "log.npz").return_range == (-50, -31)


def test_log_with_a_lower_limit_than_the_environment_keeps_its_best_episodes():
    episodes = loopdt.collect("CartPole-v1", episodes=60, env_kwargs={"max_episode_steps": 25})
    run = Run.prepare(episodes, env_kwargs={"max_episode_steps": 500})
    assert run.policy.info.target_return == 25


def test_one_large_reward_changes_neither_hyperparameters_nor_draws():
    log = make_log(2000, 20, discrete=True)
    rewards = log["rewards"].copy()
    rewards[777] = 150
    assert_nearly_equal(fit_statistics(log | {"rewards": rewards}), fit_statistics(log))


@pytest.mark.parametrize("base_reward", [0, 1])
@pytest.mark.parametrize("balance_level", [None, 0.5])
def test_single_success_is_not_oversampled(base_reward, balance_level):
    log = make_log(2000, 20, discrete=True) | {"rewards": np.full(40_000, base_reward)}
    expected = fit_statistics(log, balance_level=balance_level)
    log["rewards"][777] = 150
    actual = fit_statistics(log, balance_level=balance_level)
    assert actual.hyperparameters == expected.hyperparameters
    assert actual.probabilities.max() < 0.04


def test_random_cartpole_gets_the_ordinary_recipe():
    fitted = fit_statistics(loopdt.collect("CartPole-v1", episodes=2000))
    assert (fitted.hyperparameters["steps"], fitted.hyperparameters["dropout"]) == (3000, 0.1)
    assert fitted.probabilities.max() < 0.03


def test_a_few_demonstrations_among_random_episodes_set_the_target():
    log = make_log(500)
    log["rewards"][300:390] = 50
    assert fit_statistics(log).return_range[1] == 1500


def test_recurring_large_action_is_kept():
    log = make_log()
    log["actions"][::40] = 50
    assert fit_statistics(log).action_bounds[1].tolist() == [50, 50]


@pytest.mark.parametrize("returns", [(5, 6), (-20, -19), (0, 1, 2)])
def test_graded_returns_define_no_success(returns):
    rewards = np.full(200, returns[0])
    rewards[:6], rewards[6] = returns[-1], returns[1]
    summary = summarize(Episodes.from_arrays(**table([1] * 200) | {"rewards": rewards}))
    assert (summary["successes"], summary["problems"]) == (None, [])


def test_environment_reports_successes_and_a_dataset_stores_them(tmp_path):
    episodes = loopdt.collect("loopdt/KeyChain-v0", episodes=200, success_rate=0.25)
    episodes.save(tmp_path)
    assert len(np.unique(episodes.returns)) > 2
    assert summarize(loopdt.load_episodes(tmp_path))["successes"] == 50


@pytest.mark.parametrize("space", [None, Box(-np.inf, np.inf, (2,))], ids=["inferred", "open"])
def test_outlier_action_is_reported_and_does_not_spoil_the_policy(space):
    log = make_log(100, 20)
    log["actions"] = np.tanh(log["observations"][:, :2])
    expected = log["actions"][:100].copy()
    log["actions"][1234, 1] = 100
    settings = TINY | {"steps": 200, "learning_rate": 0.01, "context_length": 1, "dropout": 0}
    with pytest.warns(LoopdtWarning, match=r"100 at row 1234 \(episode 61, step 14, column 1\)"):
        policy = loopdt.train(Episodes.from_arrays(**log, action_space=space), **settings)
    actor = policy.actor()
    actions = np.array([actor.act(observation, -4) for observation in log["observations"][:30]])
    assert np.sqrt(np.square(actions - expected[:30]).mean()) < 0.15


def test_two_outlier_actions_in_a_small_csv_do_not_set_the_bounds(cli):
    actions = np.random.default_rng(0).uniform(-2, 2, 100)
    actions[[7, 60]] = 4000, -3500
    rows = [f"{row // 25},{row % 7},{action},-1" for row, action in enumerate(actions)]
    Path("log.csv").write_text("\n".join(["episode,obs,action,reward", *rows]))
    space = loopdt.load_episodes("log.csv").action_space
    assert -2 < space.low[0] < space.high[0] < 2
    assert "outliers in 2 row(s), first 4000 at row 7" in cli("inspect", "log.csv").out


def test_sentinel_observation_is_clamped_also_after_loading(tmp_path):
    log = make_log(20)
    log["observations"][::50, 0] = -9999
    loopdt.train(Episodes.from_arrays(**log), tmp_path, **TINY)
    observations = torch.tensor([[-9999.0] * 3, [1.0] * 3])
    scaled = Policy.load(tmp_path).scaling.scale_observations(observations, 1)
    assert scaled[1].tolist() == pytest.approx([1, 1, 1], abs=0.2)
    assert -12 < scaled[0, 0] < -6
    assert scaled[0, 1] < -9000  # a feature with no outlier is unbounded


def test_clip_outliers_off_keeps_every_value():
    log = make_log(20)
    log["actions"][5], log["observations"][5] = 100, 1e4
    with warnings.catch_warnings(action="error"):
        fitted = fit_statistics(log, clip_outliers=False)
    assert fitted.action_bounds[1].tolist() == [100, 100]
    assert abs(fitted.observations[0]).max() < 0.1


@pytest.mark.parametrize("rows", [slice(70, 71), slice(60, 90)], ids=["row", "episode"])
def test_critic_does_not_train_on_outlier_rewards(rows):
    log = make_log(20)
    log["rewards"][rows] *= 1000
    run = Run.prepare(Episodes.from_arrays(**log), settings={"method": "iql", "hidden_width": 8})
    transitions = run.learner.method.data
    magnitudes = abs(transitions.gather(np.arange(len(transitions))).rewards)
    assert 0.4 < magnitudes.min() < magnitudes.max() < 1.1


@pytest.mark.parametrize(("method", "expected"), [("iql", 1), ("cql", 4)])
def test_sparse_reward_keeps_the_reference_scale(method, expected):
    log = make_log(10, 1000) | {"rewards": np.isin(np.arange(10_000), [1999, 4999, 7999])}
    run = Run.prepare(Episodes.from_arrays(**log), settings={"method": method, "hidden_width": 8})
    transitions = run.learner.method.data
    assert transitions.gather(np.arange(len(transitions))).rewards.max() == expected


def test_action_name_that_occurs_once_is_reported(tmp_path):
    names = ["left", "right"] * 50
    names[7] = "<b>right</b>"
    rows = [f"{row // 25},{row % 7},{name},{row}" for row, name in enumerate(names)]
    (tmp_path / "log.csv").write_text("\n".join(["episode,obs,action,reward", *rows]))
    (problem,) = summarize(loopdt.load_episodes(tmp_path / "log.csv"))["problems"]
    assert "'<b>right</b>' occur in only one row" in problem
