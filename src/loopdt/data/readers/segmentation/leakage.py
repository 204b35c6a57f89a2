"""Detects observation columns that hold another column's next value."""

import numpy as np

from loopdt.data.readers.segmentation.table import Segments, StepTable, subsample
from loopdt.data.readers.vocabulary import Role, words_of
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError

_SAMPLE_ROWS, _MIN_ROWS = 250, 10
_MAX_FEATURES = 256
_TOLERANCE = 1e-3  # standard deviations
_MIN_MATCH_RATE = 0.9
_MIN_DISTINCT_VALUES = 8
_FUTURE_WORDS = frozenset(["after", "end", "future", "new", "next", "post", "prime", "result"])
_PAST_WORDS = frozenset(["ago", "before", "lag", "last", "old", "past", "prev", "previous", "tm"])


def check_next_observation_leakage(table: StepTable, segments: Segments) -> None:
    """A policy that is trained on the outcome of its action cannot be deployed.

    A column that lags another is ordinary history, and gives the same pairs of values. Names, the
    first rows of episodes and the number of such pairs tell the two apart.
    """
    widths = table.source.widths[Role.OBSERVATION]
    if len(widths) < 2 or table.is_user_specified(Role.OBSERVATION):
        return
    rows = np.arange(min(len(table), 16 * _SAMPLE_ROWS))
    rows = subsample(rows[~np.isin(rows, segments.last_rows)], _SAMPLE_ROWS)
    if len(rows) < _MIN_ROWS:
        return
    features = np.arange(table.feature_count)
    column_indices = np.arange(len(widths)).repeat([width for _, width in widths])
    # Every feature may lead, but only a sample is searched for the column that leads it.
    lagging = subsample(features, max(_MAX_FEATURES**2 // len(features), 1))
    current, following = table.get_features(rows, features), table.get_features(rows + 1, lagging)
    pairs = [
        (leader, int(follower))
        for index, follower in enumerate(lagging)
        for leader in _find_leaders(current, current[:, follower], following[:, index]).tolist()
        if column_indices[leader] != column_indices[follower]
    ]
    leaders, followers = {pair[0] for pair in pairs}, {pair[1] for pair in pairs}
    # A chain of copies is a window of history, or a one-hot clock.
    unchained = {pair[1] for pair in pairs if pair[0] not in followers and pair[1] not in leaders}
    is_half_copied = 1 / 4 < len(unchained) / len(lagging) <= 1 / 2
    first_rows = subsample(segments.first_rows, _SAMPLE_ROWS)
    for leader, follower in pairs:
        leader_name, follower_name = (widths[column_indices[i]][0] for i in (leader, follower))
        leader_words, follower_words = set(words_of(leader_name)), set(words_of(follower_name))
        initial_leader, initial_follower = table.get_features(
            first_rows, np.array([leader, follower])
        ).T
        # History has no value at the start of an episode, and is padded with a constant or a copy.
        is_padded = (initial_follower == initial_leader).all() or (
            len(first_rows) > 1 and (initial_follower == initial_follower[0]).all()
        )
        is_history = (
            (follower_words - leader_words) & _PAST_WORDS
            or is_padded
            or follower not in unchained
            or len(np.unique(current[:, leader])) < _MIN_DISTINCT_VALUES
        )
        if (leader_words - follower_words) & _FUTURE_WORDS or is_half_copied or not is_history:
            raise InputError(
                f"Some of {table.format_columns(Role.OBSERVATION)} repeat others a row later: "
                f"{leader_name!r} is the next row's {follower_name!r}, so it may be the next "
                "observation. Pass --column observation=A,B,C without it, or with it if it is "
                "known before the action."
            )


def _find_leaders(candidates: Array, current: Array, following: Array) -> Array:
    """The columns of `candidates` that equal `following`, on the rows where it changes."""
    with np.errstate(over="ignore", invalid="ignore"):
        tolerance = _TOLERANCE * np.ptp(np.quantile(current, [0.16, 0.84])) / 2
        changes = abs(following - current) > 2 * tolerance
        if changes.sum() < _MIN_ROWS:
            return np.zeros(0, np.int64)
        matches = abs(candidates - following[:, None]) <= tolerance
    return np.flatnonzero(np.minimum(matches[changes].mean(0), matches.mean(0)) >= _MIN_MATCH_RATE)
