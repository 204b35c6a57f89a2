"""Infers the action space from the steps' values and labels."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete

from loopdt.data.columns import Kind, is_one_hot
from loopdt.data.readers.action_names import alphabetical, name_key
from loopdt.data.readers.options import ActionKind
from loopdt.data.readers.segmentation.table import StepTable
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError

# Punctuation around a label, and separators between its words. Signs, as in `x+`, are meaningful.
_INSIGNIFICANT = re.compile(
    r"""^[\s.,;:!?'"`]+(?=[^\W\d])|(?<=\w)[\s.,;:!?'"`_]+$|(?<=[^\W\d])[\s_-]+(?=[^\W\d])"""
)
_MAX_COMPARED_LABELS = 200
_MAX_TYPO_RATE, _MIN_TYPO_SIMILARITY = 0.1, 0.75
_SAMPLE_ROWS = 1000


@dataclass(frozen=True, eq=False)
class Actions:
    values: Array
    space: Space[Any] | Kind | None
    """None leaves the choice to the values' dtype."""
    names: tuple[str, ...] = ()
    is_one_hot: bool = False
    notes: tuple[str, ...] = ()


def resolve_actions(
    table: StepTable,
    values: Array,
    space: Space[Any] | ActionKind | None,
    has_ordered_names: bool,
    format_step: Callable[[int], str],
) -> Actions:
    """`has_ordered_names`: the user listed the labels, so their indices are known."""
    names = table.source.action_names
    if names and space in ("continuous", "multi-binary"):
        raise InputError(f"Actions that have names cannot be {space}.")
    if space == "multi-binary":
        return Actions(values, "discrete")
    if has_ordered_names:
        return Actions(values, Discrete(len(names)), names)
    if names:
        values, names = alphabetical(values, names)
        counts = np.bincount(values[~np.isnan(values)].astype(np.int64), minlength=len(names))
        _check_duplicate_labels(values, names, counts, format_step)
        return Actions(values, space or "discrete", names, notes=_describe_typos(names, counts))
    if space in (None, "discrete") and _holds_for_all(is_one_hot, values):
        note = (
            f"{len(values):,} one-hot actions are read as one choice of {values.shape[1]} "
            "(--actions multi-binary keeps independent bits)"
        )
        return Actions(values.argmax(1), Discrete(values.shape[1]), is_one_hot=True, notes=(note,))
    # NumPy and pandas store integers as floats when one is missing.
    is_untyped = table.has_untyped_actions or table.missing_actions.any()
    if space is None and is_untyped and _holds_for_all(_is_integral, values):
        return Actions(values, "discrete")
    return Actions(values, space)


def _holds_for_all(predicate: Callable[[Array], bool], values: Array) -> bool:
    """Tries the first rows before the whole array, since most arrays fail there."""
    return predicate(values[:_SAMPLE_ROWS]) and predicate(values)


def _is_integral(values: Array) -> bool:
    return bool((values == np.floor(values)).all())


def _check_duplicate_labels(
    values: Array, names: tuple[str, ...], counts: Array, format_step: Callable[[int], str]
) -> None:
    commonest: dict[str, int] = {}
    for code in np.argsort(-counts, kind="stable").tolist():
        other = commonest.setdefault(_INSIGNIFICANT.sub("", name_key(names[code])), code)
        if other != code:
            raise InputError(
                f"The action {names[code]!r} ({counts[code]:,} rows, first at "
                f"{format_step(int((values == code).argmax()))}) differs from {names[other]!r} "
                f"({counts[other]:,} rows) only in punctuation. Correct it, or list every action "
                "with --action-names if they are different."
            )


def _describe_typos(names: tuple[str, ...], counts: Array) -> tuple[str, ...]:
    """Notes on rare labels that resemble common ones. Numbered labels are alike by design."""
    if len(names) > _MAX_COMPARED_LABELS:
        return ()
    notes = []
    for name, count in zip(names, counts, strict=True):
        common = [each for i, each in enumerate(names) if count <= _MAX_TYPO_RATE * counts[i]]
        matches = get_close_matches(name, common, 1, _MIN_TYPO_SIMILARITY)
        if matches and re.findall(r"\d+", name) == re.findall(r"\d+", matches[0]):
            notes.append(
                f"the action {name!r} ({count:,} rows) may be a misspelling of {matches[0]!r}, "
                "and is read as a separate action"
            )
    return tuple(notes)
