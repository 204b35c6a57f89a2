import json
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium.spaces import Box
from helpers import TINY, noise, same_weights, table

import loopdt
from loopdt import Episodes, InputError, LoopdtWarning, Policy
from loopdt.data.windows import Windows


@pytest.mark.parametrize("delayed_reward", [False, True])
@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_acting_sees_the_windows_that_training_would(env, delayed_reward):
    """Replays one episode to the actor, which must build the windows that its log gives."""
    data = loopdt.collect(env, episodes=3)
    policy = loopdt.train(data, **TINY, delayed_reward=delayed_reward)
    seen, embed = [], policy.network.embed
    policy.network.embed = lambda *inputs: seen.append(inputs) or embed(*inputs)
    length, actor = data.lengths[0], policy.actor(target_return=data.returns[0])
    previous_rewards = [99, *data.rewards]  # the first is not read
    actions = [actor.act(data.observations[t], previous_rewards[t]) for t in range(length)]

    log = Episodes.from_arrays(
        data.observations[:length], actions, data.rewards[:length], step_limit=length
    )
    windows = Windows(log.with_delayed_reward() if delayed_reward else log, context_length=4)
    assert len(seen) == length > 4
    for step, (returns, observations, taken, timesteps) in enumerate(seen):
        start = max(step - 3, 0)
        batch = policy.scaling(windows.gather(np.array([0]), np.array([start])))
        expected = [part[:, : step - start + 1] for part in batch]
        torch.testing.assert_close(returns, expected[0])
        assert torch.equal(observations, expected[1])
        assert torch.equal(taken[:, :-1], expected[2][:, :-1])
        assert torch.equal(timesteps, expected[3])


def test_reset_forgets_the_episode():
    episodes = noise()
    actor = loopdt.train(episodes, **TINY).actor()

    def play():
        return np.array([actor.act(observation, 0.5) for observation in episodes.observations])

    first, continued = play(), play()
    actor.reset()
    assert (play() == first).all()
    assert (continued != first).any()


def test_episodes_may_outlast_the_timestep_table():
    actor = loopdt.train(noise([5000]), **TINY, max_timesteps=10).actor()
    assert np.isfinite([actor.act(np.ones(3)) for _ in range(30)]).all()


@pytest.mark.parametrize("squash", [False, True])
@pytest.mark.parametrize(
    "space", [None, Box(-2, 50, (2,)), Box(-np.inf, np.inf, (2,))], ids=["data", "box", "open"]
)
def test_actions_reach_beyond_1_and_stay_in_bounds(space, squash):
    arrays = table([10] * 80)
    arrays["actions"] = np.where(arrays["observations"][:, :2] > 0, 40.0, -2.0)
    episodes = Episodes.from_arrays(**arrays, action_space=space)
    settings = TINY | {"steps": 300, "learning_rate": 0.01, "context_length": 1, "dropout": 0}
    actor = loopdt.train(episodes, **settings, squash_actions=squash).actor()
    action = actor.act([1.5, -1.5, 0])
    assert action == pytest.approx([40, -2], abs=4)
    assert action in (space or Box(-2, 40, (2,)))
    assert actor.act([1e4, -1e4, 0]) in (space or Box(-2, 40, (2,)))


def test_statistics_come_from_training_episodes_and_spare_constant_columns():
    arrays = table([4] * 10) | {"rewards": np.zeros(40)}
    arrays["observations"][:, 0] = np.repeat(2 ** np.arange(10), 4)
    arrays["observations"][:, 1] = 7
    scaling = loopdt.train(Episodes.from_arrays(**arrays), **TINY, validation_fraction=0.1).scaling
    held_out = round(1023 - 9 * scaling.observation_mean[0].item())
    assert held_out in 2 ** np.arange(10)
    assert (scaling.observation_mean[1], scaling.observation_deviation[1]) == (7, 1)


def test_one_file_holds_all_that_a_policy_needs(tmp_path):
    episodes = loopdt.collect("Pendulum-v1", episodes=3)
    trained = loopdt.train(episodes, **TINY, loops=2, delayed_reward=True)
    trained.save(tmp_path / "policy.safetensors")
    loaded = Policy.load(tmp_path / "policy.safetensors")
    assert same_weights(loaded, trained)
    assert (loaded.info, loaded.action_space) == (trained.info, Box(-2, 2, (1,)))
    assert loopdt.evaluate(loaded, episodes=2) == loopdt.evaluate(trained, episodes=2)


def test_a_damaged_or_foreign_policy_file_is_refused(tmp_path, untrained):
    path = tmp_path / "policy.safetensors"
    untrained.save(path)
    whole = path.read_bytes()
    flipped = whole[:-1] + bytes([whole[-1] ^ 1])
    foreign = safetensors.torch.save({"weight": torch.ones(1)})
    for content in (b"", whole[:-9], flipped, whole.replace(b"gelu", b"relu"), foreign):
        path.write_bytes(content)
        with pytest.raises(InputError, match="damaged"):
            Policy.load(tmp_path)
    later = json.dumps({"format": "loopdt policy", "version": 3})
    path.write_bytes(safetensors.torch.save({}, {"loopdt": later}))
    with pytest.raises(InputError, match="Upgrade loopdt"):
        Policy.load(tmp_path)


def test_the_default_target_is_the_best_return_and_a_far_one_draws_the_range():
    policy = loopdt.train(Episodes.from_arrays(**table() | {"rewards": np.ones(16)}), **TINY)
    assert policy.info.target_return == 8
    with warnings.catch_warnings(action="error"):
        policy.actor(target_return=8.3)
    with pytest.warns(LoopdtWarning, match="80 is outside the data's range, 3 to 8"):
        policy.actor(target_return=80)


def test_an_actor_refuses_bad_input_and_keeps_its_history():
    policy = loopdt.train(noise(), **TINY)
    actor, undisturbed = policy.actor(), policy.actor()
    for each in (actor, undisturbed):
        each.act(np.ones(3))
    for observation, reward, cause in [
        ([1, np.nan, 1], 0, "step 1 is NaN"),
        ([1, 1, 1], np.inf, "step 1 is NaN or infinite"),
        ([1, 1], 0, r"shape \(2,\)"),
    ]:
        with pytest.raises(InputError, match=cause):
            actor.act(observation, reward)
    assert (actor.act(np.zeros(3)) == undisturbed.act(np.zeros(3))).all()
    for options in ({"loops": 0}, {"sample": True}, {"target_return": np.nan}):
        with pytest.raises(InputError):
            policy.actor(**options)


def test_sampled_actions_follow_the_softmax_and_the_seed(untrained):
    policy = Policy(
        untrained.network.config, untrained.layout, untrained.action_space, untrained.info
    )
    chances = torch.tensor([0.1, 0.2, 0.3, 0.4])
    head = {"weight": torch.zeros(4, 16), "bias": chances.log()}
    policy.network.action_head.load_state_dict(head)
    count, options = 20_000, policy.actor_options(sample=True)
    actor = policy.batch_actor(1.0, np.arange(count), options)
    first, second = (
        actor.act(np.arange(count), np.zeros((count, 7)), np.zeros(count)) for _ in range(2)
    )
    pairs = np.bincount(4 * first + second).reshape(4, 4) / count
    np.testing.assert_allclose(pairs, chances.outer(chances), atol=0.008)

    def play(seed):
        actor = policy.actor(sample=True, seed=seed)
        return [actor.act(np.zeros(7)) for _ in range(20)]

    assert play(1) == play(1) != play(2)
