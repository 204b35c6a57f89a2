"""Tasks that a model must really learn, from random play."""

import pytest

import loopdt

SMALL = {"width": 64, "dropout": 0.0, "steps": 400, "rollouts": 0}


@pytest.mark.parametrize(
    "settings",
    [
        {"loops": 1},
        {"loops": 2, "loop_loss": "rising"},
        {"loops": 3, "loop_loss": "fixed-last", "input_injection": False},
    ],
    ids=["stacked", "rising", "fixed-last"],
)
def test_key_to_door(random_play, settings):
    policy = loopdt.train(random_play, **SMALL, **settings, context_length=5)
    assert loopdt.evaluate(policy).results[0].success_rate == 1
    # Sampled, because failed play is nearly uniform and so its likeliest action is arbitrary.
    sampled = loopdt.evaluate(policy, target_return=[0, 1], sample=True, episodes=640)
    failing, winning = sampled.results
    assert failing.success_rate < 0.1
    assert winning.success_rate > 0.25


@pytest.mark.parametrize(("context_length", "low", "high"), [(6, 0.9, 1), (5, 0.2, 0.5)])
def test_a_cue_is_recalled_only_while_it_is_in_the_context(context_length, low, high):
    episodes = loopdt.collect("Recall-v0", episodes=3000, env_kwargs={"first_action": -1})
    policy = loopdt.train(episodes, **SMALL, blocks=1, context_length=context_length)
    # Sampled, because its likeliest actions would carry the cue along.
    assert low <= loopdt.evaluate(policy, sample=True).results[0].success_rate <= high


@pytest.mark.parametrize("delayed_reward", [False, True])
def test_continuous_actions_earn_the_return_that_is_asked_for(delayed_reward):
    episodes = loopdt.collect("Throttle-v0", episodes=2000)
    policy = loopdt.train(episodes, **SMALL, loops=2, delayed_reward=delayed_reward)
    for result in loopdt.evaluate(policy, target_return=[62, 80, 98], episodes=10).results:
        assert result.return_mean == pytest.approx(result.target_return, abs=4)
