import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers import noise, table
from hypothesis import given
from hypothesis import strategies as st

from loopdt import Episodes, InputError
from loopdt.data.summary import summarize

lengths = st.lists(st.integers(1, 12), min_size=1, max_size=12)


@given(lengths)
def test_returns_to_go_include_the_current_reward_and_stop_at_the_episodes_end(lengths):
    episodes = noise(lengths)
    parts = np.split(episodes.rewards, np.cumsum(lengths)[:-1])
    expected = [sum(part[step:].tolist()) for part in parts for step in range(len(part))]
    assert episodes.lengths.tolist() == lengths
    np.testing.assert_allclose(episodes.returns_to_go(), expected, atol=1e-6)
    np.testing.assert_allclose(episodes.returns, [part.sum() for part in parts], atol=1e-5)


def test_a_huge_reward_does_not_round_away_another_episodes():
    arrays = table([2, 2, 2]) | {"rewards": [0.25, 0.5, 1e30, 1e30, 0.25, 0.5]}
    returns_to_go = Episodes.from_arrays(**arrays).returns_to_go()
    assert returns_to_go[[0, 1, 4, 5]].tolist() == [0.75, 0.5, 0.75, 0.5]


@given(lengths)
def test_delayed_reward_holds_the_return_to_go_at_the_return(lengths):
    episodes = noise(lengths)
    expected = np.repeat(episodes.returns, lengths)
    np.testing.assert_allclose(episodes.with_delayed_reward().returns_to_go(), expected, rtol=1e-6)


def test_how_episodes_end():
    ends = {"terminals": [0, 1, 0, 0, 0, 1, 0, 0], "timeouts": [0, 0, 0, 1, 0, 1, 0, 0]}
    episodes = Episodes.from_arrays(**table([8]) | ends)
    assert episodes.lengths.tolist() == [2, 2, 2, 2]
    assert episodes.terminated.tolist() == [True, False, True, False]  # both flags: terminated
    assert episodes.truncated.tolist() == [False, True, False, False]
    summary = summarize(episodes)
    assert (summary["episodes"], summary["steps"], summary["unfinished"]) == (4, 8, 1)


def test_a_step_limit_counts_from_each_episodes_start():
    arrays = table([2, 9]) | {"timeouts": None}
    limited = Episodes.from_arrays(**arrays, step_limit=4)
    assert limited.lengths.tolist() == [2, 4, 4, 1]
    assert limited.truncated.tolist() == [False, True, True, False]
    assert Episodes.from_arrays(**arrays).with_step_limit(4).fingerprint == limited.fingerprint
    assert noise([2, 9]).with_step_limit(4).lengths.tolist() == [2, 9]  # it marks its time-outs


def test_fragments_and_unfinished_episodes_set_no_target():
    arrays = table([100, 1, 100, 3]) | {"rewards": -np.ones(204)}
    arrays["terminals"], arrays["timeouts"] = None, arrays["terminals"]
    arrays["timeouts"][-1] = False
    assert Episodes.from_arrays(**arrays).return_range == (-100, -100)


def test_the_action_space_is_declared_or_else_inferred():
    whole = table([4]) | {"actions": [0, 1, 2, 1]}
    assert Episodes.from_arrays(**whole).action_space == Discrete(3)
    assert Episodes.from_arrays(**whole, action_space=Discrete(7)).action_space == Discrete(7)
    assert Episodes.from_arrays(**whole, action_space="continuous").action_space == Box(0, 2)
    assert Episodes.from_arrays(**whole, action_space=Box(-5, 5)).action_space == Box(-5, 5)
    floats = whole | {"actions": [0.0, 1.0, 2.0, 1.0]}
    assert Episodes.from_arrays(**floats).action_space == Box(0, 2)
    assert Episodes.from_arrays(**floats, action_space="discrete").action_space == Discrete(3)
    assert summarize(Episodes.from_arrays(**floats))["actions_inferred"]


@pytest.mark.parametrize("name", ["observations", "actions", "rewards"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_a_value_that_is_not_finite_is_refused_with_its_place(name, value):
    arrays = table([5, 3, 8])
    arrays[name] = arrays[name].astype(np.float64)
    arrays[name][6] = value
    with pytest.raises(InputError, match=f"{name} hold .* episode 1, step 1"):
        Episodes.from_arrays(**arrays)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rewards": np.zeros(15)}, "rewards has 15 rows and observations has 16"),
        ({"observations": np.zeros((19, 3))}, "without each episode's final observation"),
        ({"timeouts": np.zeros(17)}, "timeouts has 17 rows"),
        ({"next_observations": np.zeros((16, 2))}, "next_observations has shape"),
        ({"observations": np.zeros((0, 3))}, "empty"),
        ({"observations": [[1, 2], [3]]}, "differ in length"),
        ({"actions": ["left"] * 16}, "array of numbers"),
        ({"rewards": np.zeros((16, 2))}, "one number per step"),
        ({"terminals": np.full(16, 0.5)}, "0 or 1"),
        ({"terminals": None, "timeouts": None}, "Nothing ends an episode"),
        ({"step_limit": 0}, "at least 1"),
        ({"actions": np.full(16, 10**6)}, "over the limit"),
        ({"actions": np.full(16, 3), "action_space": Discrete(3)}, "3 at episode 0, step 0"),
        ({"actions": np.full(16, 0.5), "action_space": "discrete"}, "whole numbers"),
        ({"action_space": Box(-1, 1, (3,))}, r"actions have shape \(2,\)"),
        ({"action_space": Box(0, 5, (2,), int)}, "MultiDiscrete or a floating-point Box"),
        ({"action_space": "continous"}, "Did you mean 'continuous'"),
    ],
)
def test_bad_arrays_are_refused_with_the_cause(change, cause):
    with pytest.raises(InputError, match=cause):
        Episodes.from_arrays(**table() | change)


def test_the_fingerprint_follows_the_values_and_not_their_types():
    arrays = table()
    wide = {name: array.astype(np.float64) for name, array in arrays.items()}
    assert Episodes.from_arrays(**wide).fingerprint == noise().fingerprint
    arrays["rewards"][3] += 1
    assert Episodes.from_arrays(**arrays).fingerprint != noise().fingerprint


@pytest.mark.parametrize("row", [np.array, tuple, list])
def test_a_tuple_of_rows_is_read_as_steps(row):
    arrays = table()
    log = [(row(step[0]), *step[1:]) for step in zip(*arrays.values(), strict=True)]
    columns = list(zip(*log, strict=True))
    episodes = Episodes.from_arrays(*columns, next_observations=columns[0])
    expected = Episodes.from_arrays(**arrays, next_observations=arrays["observations"])
    assert episodes.fingerprint == expected.fingerprint


def test_a_tuple_that_could_hold_steps_or_parts_is_refused():
    arrays = table(lengths=(3,), observation_size=3)
    with pytest.raises(InputError, match="steps or parts"):
        Episodes.from_arrays(**arrays | {"observations": tuple(arrays["observations"])})
