import numpy as np
import pytest
import torch
from helpers import noise, table
from hypothesis import given
from hypothesis import strategies as st

from loopdt import Episodes
from loopdt.data.config import DataConfig
from loopdt.data.split import split_episodes
from loopdt.data.windows import Sampler, Windows

lengths = st.lists(st.integers(1, 15), min_size=1, max_size=20)


def labelled(lengths):
    """Episodes whose observation is (episode, step)."""
    places = [(episode, step) for episode, count in enumerate(lengths) for step in range(count)]
    return Episodes.from_arrays(**table(lengths) | {"observations": places})


def sampler_of(episodes, context_length, chosen=None, **config):
    chosen = np.arange(len(episodes)) if chosen is None else chosen
    return Sampler(Windows(episodes, context_length), chosen, DataConfig(**config), seed=0)


@given(lengths, st.integers(1, 8), st.sampled_from(["full", "forward", "epochs"]))
def test_a_window_is_consecutive_steps_of_one_chosen_episode(lengths, context_length, windows):
    episodes, chosen = labelled(lengths), np.arange(0, len(lengths), 2)
    batch = sampler_of(episodes, context_length, chosen, windows=windows, balance_returns=False)
    for returns, places, actions, timesteps, mask in zip(*batch.sample(3), strict=True):
        episode, start = places[0].int().tolist()
        steps = np.arange(start, min(start + context_length, lengths[episode]))
        rows = episodes.offsets[episode] + steps
        assert episode in chosen
        assert mask.tolist() == sorted(mask.tolist(), reverse=True)
        assert timesteps[mask].tolist() == steps.tolist()
        np.testing.assert_array_equal(places[mask], episodes.observations[rows])
        np.testing.assert_array_equal(actions[mask], episodes.actions[rows])
        np.testing.assert_array_equal(returns[mask], episodes.returns_to_go()[rows])


def test_full_windows_do_not_neglect_an_episodes_first_steps():
    batch = sampler_of(labelled([50]), 10, batch_size=20_000).sample(0)
    counts = batch.timesteps.flatten().bincount()
    assert batch.mask.all()
    assert counts.min() > 0.5 * counts.median()


def test_forward_windows_start_uniformly_over_all_steps():
    sampler = sampler_of(
        labelled([2, 8]), 5, batch_size=50_000, windows="forward", balance_returns=False
    )
    _, counts = sampler.sample(0).observations[:, 0].unique(dim=0, return_counts=True)
    assert counts.tolist() == pytest.approx([5000] * 10, rel=0.05)


def test_an_epoch_visits_each_episode_once_in_a_new_order():
    sampler = sampler_of(
        labelled([3] * 10), 3, batch_size=4, windows="epochs", balance_returns=False
    )
    visits = torch.cat([sampler.sample(step).observations[:, 0, 0] for step in range(6)]).tolist()
    assert sorted(visits[:10]) == sorted(visits[10:]) == list(range(10))
    assert visits[:10] != visits[10:]


@pytest.mark.parametrize("balance", [True, False])
def test_balancing_draws_rare_successes_half_of_the_time(random_play, balance):
    batch = sampler_of(random_play, 2, batch_size=20_000, balance_returns=balance).sample(0)
    expected = 0.5 if balance else random_play.returns.mean()
    assert batch.returns_to_go.mean() == pytest.approx(expected, abs=0.01)


def graded(returns, lengths, **flags):
    rewards = np.repeat(np.divide(returns, lengths), lengths)
    arrays = table(lengths) | {"rewards": rewards, **flags}
    arrays["observations"][:, 0] = np.repeat(np.arange(len(lengths)), lengths)
    return Episodes.from_arrays(**arrays)


def drawn_shares(episodes, **settings):
    batch = sampler_of(episodes, 1, batch_size=60_000, **settings).sample(0)
    return batch.observations[:, 0, 0].long().bincount().numpy() / 60_000


@pytest.mark.parametrize("level", [0.5, 0.7])
def test_balancing_lifts_the_mean_return_by_an_exponential_tilt(level):
    returns, lengths = np.array([-10, 0, 10, 30]), np.array([80, 40, 20, 10])
    shares = drawn_shares(graded(returns, lengths), balance_level=level)
    assert shares @ returns == pytest.approx(-10 + 40 * level, abs=0.3)
    slopes = np.diff(np.log(shares / lengths)) / np.diff(returns)
    assert slopes == pytest.approx([slopes.mean()] * 3, rel=0.1)


def test_balancing_leaves_data_that_is_good_enough_alone():
    lengths = np.array([10, 40, 50])
    shares = drawn_shares(graded([0, 9, 10], lengths), balance_level=0.7)
    assert shares == pytest.approx(lengths / 100, abs=0.01)


def test_balancing_does_not_favour_an_episode_that_the_log_cut_short():
    ends = np.isin(np.arange(100), [79, 89])
    shares = drawn_shares(graded([-100, -50, -1], [80, 10, 10], terminals=ends), balance_level=0.5)
    assert shares[1] == pytest.approx(0.5, abs=0.01)


@given(lengths, st.integers(1, 8))
def test_covering_batches_hold_each_step_once(lengths, context_length):
    episodes = labelled(lengths)
    batches = Windows(episodes, context_length).cover(np.arange(len(lengths)))
    seen = torch.cat([batch.observations[batch.mask] for batch in batches])
    np.testing.assert_array_equal(seen, episodes.observations)


@given(lengths, st.floats(0, 0.99), st.booleans(), st.integers(0, 99))
def test_a_split_loses_no_episode_and_leaves_some_to_train_on(lengths, fraction, stratify, seed):
    episodes = noise(lengths)
    config = DataConfig(validation_fraction=fraction, stratify=stratify)
    training, validation = split_episodes(episodes, config, seed)
    assert sorted([*training, *validation]) == list(range(len(lengths)))
    assert len(training)
    if stratify:
        assert episodes.returns.argmax() in training


@pytest.mark.parametrize("seed", range(10))
def test_stratifying_puts_rare_successes_in_both_splits(seed):
    episodes = Episodes.from_arrays(**table([1] * 6000) | {"rewards": np.arange(6000) < 7})
    report = split_episodes(episodes, DataConfig(validation_fraction=0.1), seed).describe(episodes)
    assert report == {
        "training": {"episodes": 5400, "steps": 5400, "successes": 6},
        "validation": {"episodes": 600, "steps": 600, "successes": 1},
    }
