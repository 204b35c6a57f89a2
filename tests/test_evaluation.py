import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from helpers import KEY_TO_DOOR, TINY, Throttle, noise
from scipy import stats

import loopdt
from loopdt import InputError
from loopdt.stats import mean_interval, rate_interval


@pytest.fixture(scope="module")
def cartpole():
    return loopdt.train(loopdt.collect("CartPole-v1", episodes=20), **TINY)


@pytest.fixture(scope="module")
def throttle():
    return loopdt.train(loopdt.collect("Throttle-v0", episodes=20), **TINY, loops=2)


def play_alone(policy, seed, target):
    env, actor = gymnasium.make(policy.info.environment.id), policy.actor(target)
    observation, reward, total, over = env.reset(seed=seed)[0], 0.0, 0.0, False
    while not over:
        observation, reward, terminated, truncated, _ = env.step(actor.act(observation, reward))
        total, over = total + reward, terminated or truncated
    return total


@pytest.mark.parametrize("name", ["cartpole", "throttle"])
def test_batched_evaluation_equals_one_episode_at_a_time(request, name):
    policy = request.getfixturevalue(name)
    targets = policy.info.return_range
    results = loopdt.evaluate(policy, episodes=140, target_return=targets).results
    assert results[0].seeds == results[1].seeds
    for result, target in zip(results, targets, strict=True):
        assert len(set(result.returns)) > 2
        alone = [play_alone(policy, seed, target) for seed in result.seeds[::5]]
        assert result.returns[::5] == pytest.approx(alone, rel=1e-5)


def test_one_seed_fixes_a_sampled_evaluation_and_two_share_no_start(cartpole):
    def play(seed, episodes=40):
        return loopdt.evaluate(cartpole, episodes=episodes, seed=seed, sample=True).results[0]

    assert play(0) == play(0)
    assert play(0, episodes=5).returns == play(0).returns[:5]
    assert not set(play(0).seeds) & set(play(1).seeds)


def test_threads_change_no_episode(request):
    pytest.importorskip("mujoco")
    policy = loopdt.train(loopdt.collect("InvertedPendulum-v5", episodes=20), **TINY, seed=1)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    few, many = (loopdt.evaluate(policy, episodes=count).results[0] for count in (15, 40))
    assert torch.get_num_threads() == 2
    assert len(set(many.returns)) > 2
    assert many.returns[:15] == few.returns
    assert many.returns[-3:] == [play_alone(policy, seed, None) for seed in many.seeds[-3:]]


def test_a_users_environment_stays_on_the_calling_thread(throttle, monkeypatch):
    threads = set()

    def step(env, action, real=Throttle.step):
        threads.add(threading.current_thread())
        return real(env, action)

    monkeypatch.setattr(Throttle, "step", step)
    loopdt.evaluate(throttle)
    assert threads == {threading.current_thread()}


def test_the_loop_count_can_change(throttle):
    default, two, five = (loopdt.evaluate(throttle, episodes=2, loops=n) for n in (None, 2, 5))
    assert default == two
    assert (five.loops, two.loops) == (5, 2)
    assert five.results[0].returns != two.results[0].returns


def test_key_to_door_is_a_census_unless_it_is_sampled(untrained):
    result = loopdt.evaluate(untrained).results[0]
    assert sorted(seed % 64 for seed in result.seeds) == list(range(64))
    assert (result.census, result.success_interval, result.steps) == (True, None, 64 * 27)
    for options in ({"sample": True}, {"episodes": 100}):
        assert loopdt.evaluate(untrained, **options).results[0].success_interval is not None


def test_results_give_raw_and_normalized_scores_and_their_origin():
    pytest.importorskip("mujoco")
    episodes = loopdt.collect("loopdt/Hopper-D4RL-v0", episodes=5)
    evaluation = loopdt.evaluate(loopdt.train(episodes, **TINY), episodes=3)
    result = evaluation.results[0]
    assert result.normalized_score == pytest.approx((result.return_mean + 20.2723) / 32.545723)
    assert f"return {result.return_mean:.3g} [" in str(evaluation)
    assert f"normalized score {result.normalized_score:.1f} [" in str(evaluation)
    assert evaluation.data_fingerprint == episodes.fingerprint
    assert evaluation.environment == "loopdt/Hopper-D4RL-v0"
    assert {"loopdt", "gymnasium", "mujoco"} <= evaluation.versions.keys()


def test_intervals_agree_with_scipys():
    values = np.array([1.0, 4.0, 2.5])
    assert mean_interval(values) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )
    assert mean_interval(values[:1]) is None
    for wins in (0, 3, 20):
        assert rate_interval(wins, 20) == pytest.approx(stats.binomtest(wins, 20).proportion_ci())


def test_an_environment_that_does_not_fit_is_refused(untrained, throttle):
    with pytest.raises(InputError, match=r"shape \(4,\), but the policy has shape \(7,\)"):
        loopdt.evaluate(untrained, "CartPole-v1")
    anonymous = loopdt.train(noise(), **TINY)
    with pytest.raises(InputError, match="Give --env"):
        loopdt.evaluate(anonymous)
    for env in ("Pendulum-v1", "Recall-v0"):
        with pytest.raises(InputError, match=f"The actions of {env} are"):
            loopdt.evaluate(anonymous, env)
    with pytest.raises(InputError, match="NaN or infinite observation or reward at step 0"):
        loopdt.evaluate(throttle, env_kwargs={"broken": True})


def test_a_stored_environment_cannot_import_a_module_that_came_with_it(tmp_path, monkeypatch):
    (tmp_path / "stowaway.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    data = loopdt.collect(KEY_TO_DOOR, episodes=2)
    steps = data.observations, data.actions, data.rewards
    env = f"stowaway:{KEY_TO_DOOR}"
    with pytest.warns(loopdt.LoopdtWarning, match="without rollouts"):
        policy = loopdt.train(loopdt.Episodes.from_arrays(*steps, step_limit=27, env=env), **TINY)
    with pytest.raises(InputError, match="would import the module 'stowaway'"):
        loopdt.evaluate(policy)
    assert not (tmp_path / "ran").exists()
    assert loopdt.evaluate(policy, env).results[0].episodes == 64
    assert (tmp_path / "ran").exists()
