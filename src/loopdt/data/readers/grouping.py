"""Joins columns that are stored an episode at a time into columns with one row per step."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from loopdt.data.episodes import offsets_of
from loopdt.data.readers.masks import is_not_done_mask
from loopdt.data.readers.rectangles import Column, split_rectangles
from loopdt.data.readers.roles import Assignment
from loopdt.data.readers.vocabulary import END_FLAGS, IDS, OPTIONAL, VECTORS, Role
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError

ToArray = Callable[[Role, str, Any, Callable[[int], str]], Array]
"""Makes a column's value an array. Its last argument names a row, for errors."""


@dataclass
class Steps:
    values: dict[Column, Array]
    assignment: Assignment  # without the roles that were used up or do not apply
    offsets: Array | None = None
    finals: dict[Column, Array] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    has_environment_groups: bool = False
    """`offsets` delimits environments, each of which may hold many episodes."""


def flatten(
    values: dict[Column, Any], assignment: Assignment, to_array: ToArray, grouped: bool
) -> Steps:
    """The rewards show how the steps are stored. `grouped`: the file numbered its entries."""
    reward = Role.REWARD, assignment.columns(Role.REWARD)[0]
    rewards = values[reward]
    entries = rewards if isinstance(rewards, list) else []
    sizes = [len(each) for each in entries if isinstance(each, list) or np.ndim(each)]
    if sizes and (grouped or max(sizes) > 1 or _has_two_observations(values, assignment)):
        return _join(values, assignment, to_array, "its entries")

    arrays = {key: to_array(*key, value, partial(name_row, None)) for key, value in values.items()}
    if not arrays[reward].size or not arrays[reward].ndim:
        raise InputError(f"It is empty of steps: {reward[1]!r} has shape {arrays[reward].shape}.")
    if Role.LENGTHS in assignment.parts and Role.LENGTHS not in assignment.by_hand:
        name = assignment.columns(Role.LENGTHS)[0]
        by_role = {role: array for (role, _), array in reversed(arrays.items())}
        if Role.NOT_DONE not in assignment.by_hand and is_not_done_mask(by_role):
            arrays[Role.NOT_DONE, name] = arrays.pop((Role.LENGTHS, name))
            steps = _flatten_arrays(
                arrays, assignment.reassign(Role.LENGTHS, Role.NOT_DONE), to_array
            )
            note = (
                f"{name!r} is read as 1 - done, since its zeros are on real steps (--column "
                f"lengths={name} reads them as padding)"
            )
            return replace(steps, notes=[note, *steps.notes])
    return _flatten_arrays(arrays, assignment, to_array)


def _flatten_arrays(
    arrays: dict[Column, Array], assignment: Assignment, to_array: ToArray
) -> Steps:
    reward = Role.REWARD, assignment.columns(Role.REWARD)[0]
    if arrays[reward].ndim > 1 and arrays[reward].shape[1] > 1:
        pieces, is_time_major = split_rectangles(arrays)
        if is_time_major:
            steps = _join(pieces, assignment, to_array, "the second axis", "environments")
            return replace(steps, has_environment_groups=True)
        steps = _join(pieces, assignment, to_array, "the first axis")
        if padding_count := arrays[reward].size - steps.values[reward].size:
            steps.notes.append(f"{padding_count:,} rows of padding are dropped")
        return steps
    count = len(arrays[reward])
    longer = any(
        role is Role.OBSERVATION and a.ndim and len(a) > count for (role, _), a in arrays.items()
    )
    offsets, source = _listed_offsets(arrays, count, longer or Role.SPLITS in assignment.by_hand)
    used = [key for key in arrays if key[0] in (Role.SPLITS, Role.LENGTHS) or key[1] == source]
    # One value for the whole file, such as the environment's name, says nothing about a step.
    used += [key for key in arrays if key[0] in OPTIONAL and not arrays[key].ndim]
    arrays = {key: array for key, array in arrays.items() if key not in used}
    assignment = assignment.without(*(role for role, name in used if name != source))
    if offsets is None and longer:
        offsets, source = _flagged_offsets(arrays, count), "its flags"
    for (role, name), array in arrays.items():
        allowed = [count]
        if offsets is not None and role in (Role.OBSERVATION, *END_FLAGS, *IDS):
            allowed.append(len(offsets) - 1 + (count if role is Role.OBSERVATION else 0))
        if len(np.atleast_1d(array)) not in allowed:
            raise InputError(
                f"{name!r} has {len(np.atleast_1d(array)):,} rows, but {reward[1]!r} has "
                f"{count:,}. It needs {' or '.join(f'{each:,}' for each in allowed)}."
            )
    if offsets is None:
        return Steps(arrays, assignment)

    with_finals = offsets + np.arange(len(offsets))
    cuts = {with_finals[-1]: with_finals[1:-1], count: offsets[1:-1]}
    pieces = {k: np.split(a, cuts[len(a)]) if len(a) in cuts else a for k, a in arrays.items()}
    return _join(
        pieces, assignment, to_array, source if source.startswith("its ") else repr(source)
    )


def _has_two_observations(values: dict[Column, Any], assignment: Assignment) -> bool:
    """An entry with one reward is a step, unless it also has the vector that came after it."""
    entries = values[Role.OBSERVATION, assignment.columns(Role.OBSERVATION)[0]]
    return isinstance(entries, list) and np.shape(entries[0])[:-1] == (2,)


def name_row(offsets: Array | None, row: int) -> str:
    if offsets is None:
        return f"row {row:,}"
    episode = np.searchsorted(offsets, row, side="right") - 1
    return _name_step(int(episode), row - offsets[episode])


def _name_step(episode: int, step: int) -> str:
    return f"episode {episode:,}, step {step:,}"


def _listed_offsets(
    arrays: dict[Column, Array], count: int, sure: bool
) -> tuple[Array | None, str]:
    """Offsets from a short list of lengths, starts or ends, and that list's name.

    `sure`: splits are known to be where episodes begin.
    """
    for (role, name), array in arrays.items():
        listing = role in (Role.SPLITS, Role.LENGTHS) or (
            role in (Role.START, Role.DONE) and array.max(initial=0) > 1
        )
        if not listing or array.ndim != 1 or len(array) >= count:
            continue
        cuts = array.cumsum() if role is Role.LENGTHS else array
        if len(cuts) and cuts[0] and cuts[-1] == count - 1:
            if role is Role.SPLITS and not sure:
                raise InputError(
                    f"{name!r} may list first rows or last rows. Choose with --column "
                    f"splits={name} or --column done={name}."
                )
            cuts = cuts + (role is Role.DONE)  # an end may be its episode's last row
        offsets = np.concatenate([[0], cuts[(cuts != 0) & (cuts != count)], [count]])
        short = role is Role.LENGTHS and array.sum() != count
        if short or (np.diff(offsets) <= 0).any() or (offsets % 1).any():
            raise InputError(
                f"{name!r} does not divide the {count:,} steps into episodes. Correct it, or leave "
                f"it out with --column {role}=."
            )
        return offsets.astype(np.int64), name
    return None, ""


def _flagged_offsets(arrays: dict[Column, Array], count: int) -> Array:
    ends = np.zeros(count, bool)
    for (role, _), array in arrays.items():
        if array.size == count:
            flat = array.ravel()
            if role in END_FLAGS:
                ends |= (flat != 0) ^ (role is Role.NOT_DONE)
            elif role is Role.START:
                ends[:-1] |= flat[1:] != 0
            elif role is Role.EPISODE:
                ends[:-1] |= flat[1:] != flat[:-1]
    return offsets_of(ends)


def _join(
    values: dict[Column, Any],
    assignment: Assignment,
    to_array: ToArray,
    source: str,
    unit: str = "episodes",
) -> Steps:
    """Each value has an entry per episode: its steps, or one flag or id for all of them."""
    count = len(values[Role.REWARD, assignment.columns(Role.REWARD)[0]])
    arrays: dict[Column, list[Array]] = {}
    for (role, name), entries in values.items():
        if role in (Role.SPLITS, Role.LENGTHS):
            continue
        if not (isinstance(entries, list) or np.ndim(entries)) or len(entries) != count:
            if role in OPTIONAL and role not in END_FLAGS:
                continue
            raise InputError(f"{name!r} does not have an entry for each of {count:,} episodes.")
        arrays[role, name] = [
            to_array(role, name, entry, partial(_name_step, episode))
            for episode, entry in enumerate(entries)
        ]
    reward = next(key for key in arrays if key[0] is Role.REWARD)
    lengths = np.array([len(np.atleast_1d(each)) for each in arrays[reward]])
    kept = np.flatnonzero(lengths).tolist()
    if not kept:
        raise InputError("It is empty: no episode has a step.")

    steps = Steps({}, assignment, np.concatenate([[0], lengths[kept].cumsum()]))
    for (role, name), entries in arrays.items():
        if role in (*IDS, Role.STEP, Role.START) and all(each.ndim == 0 for each in entries):
            continue  # the entries already tell the episodes apart
        pieces = [_fit(entries[each], int(lengths[each]), role, name, each) for each in kept]
        shapes = [piece.shape[1:] for piece in pieces]
        if odd := int(np.argmax([shape != shapes[0] for shape in shapes])):
            raise InputError(
                f"In episode {kept[odd]:,}, each step of {name!r} has shape {shapes[odd]}, but in "
                f"the first it has {shapes[0]}."
            )
        steps.values[role, name] = np.concatenate(pieces)
        if role is Role.OBSERVATION and all(len(entries[each]) > lengths[each] for each in kept):
            steps.finals[role, name] = np.stack([entries[each][-1] for each in kept])
    if len(steps.finals) < len(assignment.columns(Role.OBSERVATION)):
        steps.finals = {}
    if not any(role is Role.EPISODE for role, _ in steps.values):  # ids overrule the entries
        steps.notes.append(f"{len(kept):,} {unit} are delimited by {source}")
    if len(kept) < count:
        steps.notes.append(f"{count - len(kept):,} episodes with no steps are dropped")
    absent = (key[0] for key in values if key not in steps.values and key[0] is not Role.LENGTHS)
    steps.assignment = assignment.without(*absent)
    return steps


def _fit(entry: Array, length: int, role: Role, name: str, episode: int) -> Array:
    """One row for each of an episode's steps."""
    if role in END_FLAGS and entry.size == 1:
        flags = np.full(length, role is Role.NOT_DONE, np.float32)
        flags[-1] = entry.item()
        return flags
    rows = len(entry) if entry.ndim else 0
    if role not in VECTORS and entry.size == length:
        return entry.reshape(length)
    if rows == length or (role is Role.OBSERVATION and rows == length + 1):
        return entry[:length]
    raise InputError(
        f"In episode {episode:,}, {name!r} has {rows:,} rows, but there are {length:,} rewards. "
        "Give it a row for each step."
    )
