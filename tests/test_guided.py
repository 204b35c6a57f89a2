"""The transformer that a critic guides."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import TINY, noise, table

import loopdt
from loopdt import LoopdtWarning
from loopdt.baselines.rewards import for_critic
from loopdt.runs.train import Run

SMALL = {"method": "guided", "blocks": 1, "width": 32, "hidden_width": 32, "rollouts": 0}


def prepared(episodes, **settings):
    run = Run.prepare(episodes, settings=TINY | SMALL | {"device": "cpu"} | settings)
    return run.learner, run.policy.scaling(run.learner.sampler.sample(0))


@pytest.mark.parametrize(
    ("discrete", "settings"),
    [(False, {}), (False, {"loops": 2, "delayed_reward": True}), (True, {"loops": 2})],
)
def test_it_beats_the_best_episode_of_random_play(discrete, settings):
    kwargs = {"discrete": discrete, "max_episode_steps": 20}
    episodes = loopdt.collect("Climb-v0", episodes=300, env_kwargs=kwargs)
    policy = loopdt.train(episodes, steps=200, context_length=2, **SMALL, **settings)
    assert loopdt.evaluate(policy, episodes=10).results[0].return_mean > episodes.returns.max()


def test_its_gradient_is_that_of_squared_error_minus_a_multiple_of_q():
    learner, batch = prepared(noise([2, 6, 9] * 4))
    predicted = (torch.rand_like(batch.actions) - 0.5).requires_grad_()

    def gradient(losses):
        return torch.autograd.grad(losses.sum(), predicted)[0][batch.mask]

    errors = (predicted - batch.actions).square().mean(-1)
    slopes = gradient(learner.guide.target_critics(batch.observations, predicted).amin(0))
    weight = 0.8 * errors[batch.mask].mean().sqrt() / (slopes.norm(dim=1) / 2**0.5).mean()
    expected = gradient(errors) - weight * slopes  # 2 / (the 2 numbers of an action) is 1
    torch.testing.assert_close(gradient(learner.action_losses(predicted, batch)), expected)


@pytest.mark.parametrize("span", [1, 3, 9])
def test_a_backup_adds_up_rewards_until_its_span_or_its_episode_ends(span):
    arrays = table([4, 2, 6])
    arrays["terminals"][5], arrays["timeouts"][5] = False, True
    arrays["next_observations"] = np.roll(arrays["observations"], -1, 0)
    arrays["next_observations"][[3, 5, 11]] = table([3], seed=1)["observations"]
    raw = {"normalize_observations": False, "validation_fraction": 0}
    episodes = loopdt.Episodes.from_arrays(**arrays)
    learner, _ = prepared(episodes, backup_steps=span, discount=0.5, **raw)
    guide, scale = learner.guide, learner.policy.scaling.return_scale.item()
    batch, rewards = guide.data.gather(np.arange(12)), guide.data.episodes.rewards / scale
    targets = guide.backup(batch, torch.full((12,), 100))
    for row, end in enumerate([3] * 4 + [5] * 2 + [11] * 6):
        last = min(row + span - 1, end)
        expected = 0 if arrays["terminals"][last] else 100
        for reward in rewards[row : last + 1][::-1]:
            expected = reward + 0.5 * expected
        assert targets[row] == pytest.approx(expected, abs=1e-4)
        assert batch.next_observations[row].tolist() == arrays["next_observations"][last].tolist()


@pytest.mark.parametrize("discrete", [False, True])
def test_it_declines_a_gamble_that_the_best_episodes_won(discrete):
    random = np.random.default_rng(0)
    bets = random.integers(2, size=2000)
    rewards = np.where(bets, 10 * (random.random(2000) < 0.1), 3).astype(np.float32)
    episodes = loopdt.Episodes.from_arrays(
        observations=random.random((2000, 1), np.float32),
        actions=bets if discrete else np.float32(bets + random.normal(0, 0.3, 2000))[:, None],
        rewards=rewards,
        terminals=np.ones(2000, bool),
        timeouts=np.zeros(2000, bool),
    )
    assert loopdt.train(episodes, steps=200, **SMALL).actor().act([0.5]) < 0.5


@pytest.mark.parametrize(
    ("returns", "expected"),
    [
        ((2, 8), [0.5, 0.5, 1, 1, 1, 1]),
        ((-2, -4), [-1] * 6),
        ((8, 2), [0, 4, 0, 0, 0, 1]),
        ((1, 1), [0, 4, 0, 0, 0, 4]),
    ],
    ids=["lasting pays", "lasting costs", "haste pays", "the goal pays"],
)
def test_a_return_paid_at_the_end_is_spread_if_it_built_up_with_time(returns, expected):
    rewards = np.float32([0, returns[0], 0, 0, 0, returns[1]])
    episodes = loopdt.Episodes.from_arrays(**table([2, 4]) | {"rewards": rewards})
    learner, _ = prepared(episodes, validation_fraction=0)
    assert learner.guide.data.gather(np.arange(6)).rewards.tolist() == pytest.approx(expected)


@pytest.mark.parametrize("env", ["Throttle-v0", "Orders-v0"])
def test_it_needs_no_target_and_no_rewards(tmp_path, env):
    loopdt.train(loopdt.collect(env, episodes=30), tmp_path, **TINY | SMALL)
    with pytest.warns(LoopdtWarning, match="the same for every target"):
        low, high, auto = loopdt.evaluate(tmp_path, target_return=[0, 99, "auto"]).results
    assert low.returns == high.returns == auto.returns


def even_log(rewards, actions, observations, length=1):
    return loopdt.Episodes.from_arrays(
        observations=np.float32(observations),
        actions=np.float32(actions),
        rewards=np.float32(rewards),
        terminals=np.arange(len(actions)) % length == length - 1,
        timeouts=np.zeros(len(actions), bool),
        action_space=Box(-1, 1, (1,)),
    )


def test_with_enough_episodes_a_late_return_goes_to_the_steps_that_earned_it():
    actions, observations = np.random.default_rng(0).uniform(-1, 1, (2, 500, 1))
    dense = even_log(1 + 3 * observations[:, 0], actions, observations, length=5)
    shared = for_critic(dense.with_delayed_reward(), return_scale=1).rewards
    np.testing.assert_allclose(
        shared * dense.rewards.sum() / shared.sum(), dense.rewards, atol=1e-4
    )


def test_the_stand_in_learns_every_step_of_a_short_episode():
    steps, signs = np.tile(np.arange(6), 100), np.float32([1, -1, -1, 1, -1, -1])
    actions = signs[steps, None] * 0.9
    episodes = even_log(steps, actions, np.eye(6)[steps], 6)
    learner, _ = prepared(episodes, context_length=6, steps=60, critic_learning_rate=0.01)
    for step in range(60):
        learner.update(step)
    chosen = learner.guide.stand_in(learner.policy.scaling.scale_observations(torch.eye(6), 1))
    assert chosen[:, 0].sign().tolist() == signs.tolist()


def test_fine_tuning_reaches_past_the_actions_of_its_parent():
    actions, observations = np.random.default_rng(0).uniform(-1, 1, (2, 1000, 1))
    narrow, wide = (even_log(actions[:, 0], each * actions, observations) for each in (0.3, 1))
    parent = loopdt.train(narrow, steps=1, **SMALL)
    policy = loopdt.train(wide, init=parent, steps=200, learning_rate=3e-3, **SMALL)
    assert policy.actor().act([0.0]) > 0.5


def test_an_expectile_is_refused_where_no_critic_reads_it():
    with pytest.raises(loopdt.InputError, match="expectile only with discrete"):
        prepared(noise(), expectile=0.5)
    assert prepared(noise(discrete=True), expectile=0.5)[0].guide.config.expectile == 0.5


def test_fine_tuning_keeps_the_method_unless_it_is_given():
    guided = loopdt.train(noise(), init=loopdt.train(noise(), **TINY), method="guided", steps=1)
    assert guided.network.return_head is None
    assert loopdt.train(noise(), init=guided, steps=1).info.method == "guided"
