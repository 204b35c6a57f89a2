"""The return head, as a chooser of targets and as a critic, and the next-state head."""

from itertools import product

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import KEY_TO_DOOR, TINY, metrics_of, noise

import loopdt
from loopdt import InputError
from loopdt.envs.key_to_door import KeyToDoorEnv, chances_of_random_play, touches
from loopdt.models.heads import ReturnHead

SMALL = {"blocks": 1, "width": 32, "dropout": 0, "rollouts": 0, "learning_rate": 5e-3}
SMALL_ROOMS = {"room_size": 2, "phase_length": 3, "corners": [0]}


class Wager(gymnasium.Env):
    """Shows a stake of 1 or 5, and pays it in proportion to the one action."""

    observation_space, action_space = Box(0, 5, (1,)), Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stake = np.float32([self.np_random.choice([1, 5])])
        return self.stake, {}

    def step(self, action):
        return self.stake, float(self.stake[0] * action[0]), True, False, {}


gymnasium.register("Wager-v0", Wager)


def test_a_return_is_shared_between_the_two_values_around_it():
    head = ReturnHead(4)
    head.span(-63, 0)
    logits = torch.randn(3, 64)
    minus_log = -logits.log_softmax(-1)
    expected = [0.75 * minus_log[0, 2] + 0.25 * minus_log[0, 3], minus_log[1, 63], minus_log[2, 0]]
    losses = head.losses(logits, torch.tensor([-60.75, 0, -99]))
    torch.testing.assert_close(losses, torch.stack(expected))


@pytest.mark.parametrize(
    "more", [{}, {"loops": 2, "precision": "bfloat16", "next_state_head": True}]
)
def test_by_default_the_return_head_leaves_the_policy_as_it_would_be(more):
    settings = TINY | {"gradient_clip": 0.01} | more
    with_head, without = (
        loopdt.train(noise(), return_head=head, **settings).state_dict() for head in (True, False)
    )
    assert with_head.keys() > without.keys()
    assert all(torch.equal(with_head[name], without[name]) for name in without)


@pytest.mark.parametrize("added_later", [False, True])
def test_auto_asks_for_the_best_that_each_state_allows(added_later):
    episodes, effort = loopdt.collect("Wager-v0", episodes=2000), {"steps": 900, "batch_size": 128}
    policy = loopdt.train(episodes, loops=2, return_head=not added_later, **effort, **SMALL)
    if added_later:
        with pytest.raises(InputError, match="train with --return-head"):
            policy.actor("auto")
        policy = loopdt.train(episodes, init=policy, return_head=True, **effort)
    for stake in (1, 5):
        actor = policy.batch_actor(np.nan, np.zeros(1, int), policy.actor_options())
        action = actor.act(np.zeros(1, int), np.float32([[stake]]), np.zeros(1))
        assert actor.history.returns_to_go[0, 0] == pytest.approx(stake, abs=0.3)
        assert action > 0.85


@pytest.mark.parametrize("local_attention", [False, True])
def test_auto_reads_no_rewards_and_shares_a_batch_with_numbers(local_attention):
    episodes = loopdt.collect("Throttle-v0", episodes=20, env_kwargs={"length": 9})
    policy = loopdt.train(episodes, **TINY, local_attention=local_attention)
    random, actors = np.random.default_rng(0), [policy.actor("auto") for _ in range(2)]
    for observation in random.random((9, 1)):
        first, second = (actor.act(observation, 100 * random.random()) for actor in actors)
        assert first == second

    targets = [170, "auto", 190]
    together = loopdt.evaluate(policy, target_return=targets, episodes=3).results
    for target, result in zip(targets, together, strict=True):
        (alone,) = loopdt.evaluate(policy, target_return=target, episodes=3).results
        assert result.target_return == target
        assert result.returns == pytest.approx(alone.returns)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"return_head": False, "return_weight": 1}, "turn return_head on"),
        ({"next_state_weight": 2}, "turn next_state_head on"),
        ({"next_state_head": True, "context_length": 1}, "context_length of 2"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        loopdt.train(noise(), **TINY | settings)


def test_the_exact_chances_are_those_of_every_possible_episode():
    batch = KeyToDoorEnv(room_size=2, phase_length=3, corners=[1]).make_batch()
    moves = np.array(list(product(range(4), repeat=6)))
    actions = np.insert(moves, [3, 3, 3], 0, axis=1)  # the empty room decides nothing
    every = np.arange(len(actions))
    observations = [batch.reset(every)]
    for taken in actions.T:
        step = batch.step(every, taken)
        observations.append(step.observations)
    record = np.stack(observations[:-1], 1).reshape(-1, 7), actions.ravel(), len(actions), 2
    chances = chances_of_random_play(*record)
    for timestep in range(9):
        _, same_past = np.unique(actions[:, :timestep], axis=0, return_inverse=True)
        wins = np.bincount(same_past, step.rewards) / np.bincount(same_past)
        np.testing.assert_allclose(chances[:, timestep], wins[same_past])
    assert ((touches(*record) >= 0).all(1) == step.rewards).all()


def test_the_critic_knows_the_chances_of_random_play_though_training_favours_wins(tmp_path):
    episodes = loopdt.collect(KEY_TO_DOOR, episodes=8000, env_kwargs=SMALL_ROOMS)
    policy = loopdt.train(episodes, steps=700, return_weight=1, **SMALL | {"blocks": 2})
    assert policy.info.success_oversampling > 5
    findings = loopdt.probe(policy)
    cases = findings.critic.cases
    assert list(cases) == ["no key", "key but no door", "key and door"]
    assert findings.critic.error < 0.05
    # Step t is seen by 9 - t predictions, and the weights of each sum to 1.
    assert np.dot(cases["no key"].attention, np.arange(9, 0, -1)) == pytest.approx(9)
    loopdt.save_probe(findings, tmp_path / "probe")
    assert (tmp_path / "probe" / "critic.png").exists()


def test_the_next_state_head_learns_what_actions_do(tmp_path):
    random = np.random.default_rng(0)
    actions = random.uniform(-1, 1, (200, 5, 1))
    arrays = {
        "observations": (actions.cumsum(1) - actions).reshape(-1, 1),
        "actions": actions.reshape(-1, 1),
        "rewards": np.zeros(1000),
        "terminals": np.arange(1000) % 5 == 4,
    }
    episodes = loopdt.Episodes.from_arrays(**arrays)
    loopdt.train(episodes, tmp_path, next_state_head=True, loops=2, steps=150, **SMALL)
    last = metrics_of(tmp_path)[-1]
    assert last["validation_next_state_loss"] < 0.05 * last["validation_next_state_change"]
