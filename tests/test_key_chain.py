from collections import Counter

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import KEY_CHAIN, TINY
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import loopdt


def follow(links, key):
    """The door at the end of a key's chain, and the hops to it."""
    hops = 0
    while key < 24:
        key, hops = links[key], hops + 1
    return key - 24, hops


def read(observations):
    """An episode's clues, in order, and the keys that it asks about."""
    shown = [np.flatnonzero(each) for each in observations]
    links = {int(each[0]): int(each[1]) - 24 for each in shown[:-3]}
    return links, [each.item() - 24 for each in shown[-3:]]


def test_it_keeps_gymnasiums_contract():
    check_env(gymnasium.make(KEY_CHAIN).unwrapped, skip_render_check=True)


@given(st.integers(0, 2**70), st.integers(1, 8), st.lists(st.booleans(), min_size=3, max_size=3))
def test_an_episode_follows_the_rules(seed, hops, answer_right):
    env = gymnasium.make(KEY_CHAIN, min_hops=hops, max_hops=hops)
    (observation, info), links = env.reset(seed=seed), {}
    for step in range(3 * hops):
        key, leads_to = np.flatnonzero(observation) - [0, 24]
        assert key < 24
        assert key not in links
        assert leads_to >= 24 or leads_to not in links.values()
        links[key] = leads_to
        assert follow(links, key)[1] == step // 3 + 1
        observation, reward, over, _, _ = env.step(step % 4)
        assert (reward, over) == (0, False)
    for turn, right in enumerate(answer_right):
        door, _ = follow(links, np.flatnonzero(observation).item() - 24)
        observation, reward, over, _, info = env.step((door + (not right)) % 4)
        assert (reward, over) == (right, turn == 2)
    assert info == {"is_success": all(answer_right), "hops": hops}


def test_order_and_place_give_no_answer_away():
    episodes = loopdt.collect(KEY_CHAIN, episodes=3000, env_kwargs={"min_hops": 4})
    doors, hops, places = Counter(), Counter(), Counter()
    for observations in episodes.observations.reshape(3000, 15, -1):
        links, questions = read(observations)
        chain_of = {}
        for key, leads_to in links.items():
            chain_of[key] = chain_of.get(leads_to, key)
        chains = list(chain_of.values())
        assert sorted(chain_of[key] for key in questions) == sorted(chains[:3])
        doors[tuple(links[key] for key in chains[:3])] += 1
        hops[follow(links, questions[0])[1]] += 1
        asked = chain_of[questions[0]]
        places[chains[:3].index(asked), chains[9:].index(asked)] += 1
    for counts, kinds in (doors, 64), (hops, 4), (places, 9):
        assert len(counts) == kinds
        assert stats.chisquare(list(counts.values())).pvalue > 0.001


def test_the_solver_always_wins_and_random_play_guesses():
    solved = loopdt.collect(KEY_CHAIN, episodes=2000, policy="scripted", env_kwargs={"max_hops": 8})
    assert (solved.returns == 3).all()
    assert set(solved.lengths) == set(range(6, 28, 3))
    guessed = loopdt.collect(KEY_CHAIN, episodes=20_000)
    assert set(guessed.lengths) == {6, 9, 12, 15}
    assert stats.binomtest(int((guessed.returns == 3).sum()), 20_000, 1 / 64).pvalue > 0.01


def test_batched_play_equals_play_through_gymnasium():
    options = {"episodes": 200, "success_rate": 0.5}
    single = loopdt.collect(KEY_CHAIN, **options, env_kwargs={"max_episode_steps": 99})
    assert loopdt.collect(KEY_CHAIN, **options).fingerprint == single.fingerprint


def test_results_break_down_by_hops():
    policy = loopdt.train(loopdt.collect(KEY_CHAIN, episodes=300), **TINY)
    env = gymnasium.make(KEY_CHAIN)
    for result in loopdt.evaluate(policy, episodes=60, target_return=[1, 3]).results:
        hops = np.array([env.reset(seed=seed)[1]["hops"] for seed in result.seeds])
        assert list(result.breakdown["hops"]) == [1, 2, 3, 4]
        for count, scores in result.breakdown["hops"].items():
            returns = np.array(result.returns)[hops == count]
            assert scores.return_mean == pytest.approx(returns.mean())
            assert scores.success_rate == pytest.approx((returns == 3).mean())
            assert scores.steps == len(returns) * 3 * (count + 1)


@pytest.mark.parametrize("kwargs", [{"min_hops": 0}, {"max_hops": 9}, {"max_hops": 2.5}])
def test_impossible_chains_are_refused(kwargs):
    with pytest.raises(loopdt.InputError, match="min_hops <= max_hops"):
        loopdt.collect(KEY_CHAIN, env_kwargs=kwargs)
