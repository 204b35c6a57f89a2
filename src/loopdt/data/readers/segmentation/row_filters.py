"""Selects the steps of episodes that are logged with one row more than they have steps."""

from dataclasses import dataclass, replace

import numpy as np

from loopdt.data.readers.action_names import PLACEHOLDERS, name_key
from loopdt.data.readers.options import ExtraRows
from loopdt.data.readers.segmentation.resets import ResetOffset
from loopdt.data.readers.segmentation.table import Segments, StepTable
from loopdt.data.readers.vocabulary import Role, words_of
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError

_DM_ENV_NAMES = {"is_first", "is_last", "discount"}
_CLEANRL_NAMES = {"logprobs", "values"}
# A value that at most this share of the other rows have is a marker, not a step's own.
_MAX_MARKER_RATE = 0.1
_MIN_EPISODES, _MIN_STEPS = 3, 5
_MAX_CHANCE = 0.05


@dataclass(frozen=True, eq=False)
class RowFilter:
    """For each episode that has an extra row, whether each role omits its first row or its last."""

    has_extra_row: Array
    omits_first_observation: bool = False
    omits_first_action: Array | bool = False
    omits_first_reward: Array | bool = False
    notes: tuple[str, ...] = ()

    def select_rows(self, role: Role, segments: Segments) -> Array | slice:
        """The rows of the table that hold this role's value for each step."""
        if not self.has_extra_row.any():
            return slice(None)
        omits_first = {
            Role.OBSERVATION: self.omits_first_observation,
            Role.ACTION: self.omits_first_action,
            Role.REWARD: self.omits_first_reward,
        }[role]
        omitted_rows: Array = np.where(omits_first, segments.first_rows, segments.last_rows)
        return np.delete(np.arange(segments.offsets[-1]), omitted_rows[self.has_extra_row])


def clear_placeholder_actions(table: StepTable) -> StepTable:
    """Makes an action such as "none" or -1 missing where the reward is missing too."""
    if not table.missing_rewards.any():
        return table
    actions = table.columns[Role.ACTION]
    is_placeholder = np.zeros(len(table), bool)
    for code in _get_placeholder_codes(table):
        matches = actions == code
        # A name may be an action in other rows. The number -1 is never both.
        if code >= 0 or table.missing_rewards[matches].all():
            is_placeholder |= matches & table.missing_rewards
    if not is_placeholder.any():
        return table
    table = replace(
        table, has_untyped_actions=table.has_untyped_actions or actions.dtype.kind != "f"
    )
    return table.set_column(Role.ACTION, np.where(is_placeholder, np.nan, actions))


def find_row_filter(
    table: StepTable,
    segments: Segments,
    extra_rows: ExtraRows | None,
    reset_offset: ResetOffset | None,
    discontinuities: Array | None,
) -> RowFilter:
    """The user's option decides, then the producer, then empty cells, and then marker values."""
    if extra_rows is not None:
        return _apply_option(segments, extra_rows)
    return (
        _find_late_rewards(table, segments)
        or _find_empty_cells(table, segments)
        or _find_placeholder_actions(table, segments)
        or _find_zero_filled_rows(table, segments)
        or _find_autoreset_rows(table, segments, reset_offset, discontinuities)
        or _check_flagged_autoreset_rows(table, segments)
        or _keep_all_rows(segments)
    )


def _keep_all_rows(segments: Segments, *notes: str) -> RowFilter:
    return RowFilter(np.zeros(len(segments), bool), notes=notes)


def _drop_final_rows(
    has_extra_row: Array, late_actions: Array | bool, late_rewards: Array | bool
) -> RowFilter:
    """A late action or reward is logged in the row of the observation that it led to."""
    notes = [f"{has_extra_row.sum():,} rows hold an episode's final observation and are not steps"]
    for role, is_late in ((Role.ACTION, late_actions), (Role.REWARD, late_rewards)):
        if count := (has_extra_row & is_late).sum():
            notes.append(
                f"in {count:,} episodes, each {role} is shifted back one row, since it is logged "
                "with the observation that it led to"
            )
    return RowFilter(has_extra_row, False, late_actions, late_rewards, tuple(notes))


def _drop_autoreset_rows(segments: Segments) -> RowFilter:
    has_extra_row = segments.predecessors >= 0
    note = f"{has_extra_row.sum():,} autoreset rows, which follow an episode's end, are dropped"
    return RowFilter(has_extra_row, True, True, True, (note,))


def _apply_option(segments: Segments, extra_rows: ExtraRows) -> RowFilter:
    all_episodes = np.ones(len(segments), bool)
    match extra_rows:
        case "none":
            return _keep_all_rows(segments)
        case "autoreset":
            return _drop_autoreset_rows(segments)
        case "initial":
            return _drop_final_rows(all_episodes, True, True)
        case "final":
            return _drop_final_rows(~segments.unfinished, False, False)
        case "late-reward":
            return _drop_final_rows(all_episodes, False, True)


def _is_zero(table: StepTable, role: Role, rows: Array | slice = slice(None)) -> Array:
    """True for each row whose values are all zero or missing."""
    values = table.columns[role][rows]
    return ~np.nan_to_num(values).reshape(len(values), values[:1].size).any(1)


def _compute_zero_rate(table: StepTable, role: Role, marker_count: int) -> float:
    """The share of zeros among the rows other than `marker_count` rows of zeros."""
    zero_count = int(_is_zero(table, role).sum())
    return (zero_count - marker_count) / max(len(table) - marker_count, 1)


def _has_rare_zeros(table: StepTable, role: Role, rows: Array) -> bool:
    """Whether the role is zero in all of `rows`, and in few others."""
    is_marked = bool(_is_zero(table, role, rows).all())
    return is_marked and _compute_zero_rate(table, role, len(rows)) <= _MAX_MARKER_RATE


def _get_column_names(table: StepTable) -> set[str]:
    return {"_".join(words_of(name.rpartition("/")[2])) for name in table.assignment.names}


def _get_placeholder_codes(table: StepTable) -> list[int]:
    names = table.source.action_names
    if table.columns[Role.ACTION].ndim > 1:
        return []
    return [i for i, name in enumerate(names) if name_key(name) in PLACEHOLDERS] if names else [-1]


def _find_late_rewards(table: StepTable, segments: Segments) -> RowFilter | None:
    """The producer logs each reward one row late, so each episode's first reward is a filler."""
    if not table.source.has_late_rewards:
        return None
    if _is_zero(table, Role.REWARD, segments.first_rows).all():
        return _drop_final_rows(np.ones(len(segments), bool), False, True)
    return _keep_all_rows(
        segments,
        f"all {len(table):,} rows are steps: d3rlpy before 1.0 logs rewards one row late, but "
        "these episodes do not start with a reward of 0 (--extra-rows late-reward shifts them)",
    )


def _find_empty_cells(table: StepTable, segments: Segments) -> RowFilter | None:
    is_missing = table.missing_actions
    return _align_rewards(
        table, segments, is_missing[segments.first_rows], is_missing[segments.last_rows]
    )


def _align_rewards(
    table: StepTable, segments: Segments, lacks_first_action: Array, lacks_last_action: Array
) -> RowFilter | None:
    """Each reward is logged with its action, or with the observation that it led to."""
    has_extra_row = lacks_first_action | lacks_last_action
    late_rewards = False
    if has_extra_row.all():
        late_rewards = bool(
            lacks_first_action.all()
            or table.missing_rewards[segments.first_rows].all()
            or not _is_zero(table, Role.REWARD, segments.last_rows).all()
        )
        filler_rows = segments.first_rows if late_rewards else segments.last_rows
        has_extra_row &= _is_zero(table, Role.REWARD, filler_rows).all()
    else:
        # One empty first row is a missing value, not a convention.
        has_extra_row &= ~lacks_first_action & table.missing_rewards[segments.last_rows]
    if not has_extra_row.any():
        return None
    return _drop_final_rows(has_extra_row, lacks_first_action, late_rewards)


def _find_placeholder_actions(table: StepTable, segments: Segments) -> RowFilter | None:
    """An action such as "none" or -1 that occurs in exactly the first rows, or the last rows."""
    actions, count = table.columns[Role.ACTION], len(segments)
    for code in _get_placeholder_codes(table) if count > 1 else ():
        if not (actions[segments.first_rows[0]] == code or actions[segments.last_rows[0]] == code):
            continue
        rows = np.flatnonzero(actions == code)
        is_first = np.array_equal(rows, segments.first_rows)
        if not (is_first or np.array_equal(rows, segments.last_rows)):
            continue
        row_filter = _align_rewards(
            table, segments, np.full(count, is_first), np.full(count, not is_first)
        )
        if row_filter is None or _has_own_next_observations(table, rows):
            return None
        # The action alone is weak evidence: -1 may mean "sell" or "stop", which ends an episode.
        is_named = code >= 0 and _is_zero(table, Role.REWARD, rows).all()
        follows_flags = not is_first and table.end_flags[rows - 1].all()
        filler_rows = segments.first_rows if code >= 0 and row_filter.omits_first_reward else rows
        if is_named or follows_flags or _has_rare_zeros(table, Role.REWARD, filler_rows):
            return row_filter
        position, option = ("first", "initial") if is_first else ("last", "final")
        label = table.source.action_names[code] if code >= 0 else code
        return _keep_all_rows(
            segments,
            f"the action {label!r} occurs only in the {position} row of all {count:,} episodes, "
            f"and is kept as a step (--extra-rows {option} reads it as no action)",
        )
    return None


def _has_own_next_observations(table: StepTable, rows: Array) -> bool:
    """Whether the rows record transitions, which a row with no action cannot."""
    if not table.has_next_observations:
        return False
    current, following = (
        table.get_observations(rows, role).reshape(len(rows), -1)
        for role in (Role.OBSERVATION, Role.NEXT_OBSERVATION)
    )
    return bool((np.nan_to_num(following).any(1) & (following != current).any(1)).all())


def _find_zero_filled_rows(table: StepTable, segments: Segments) -> RowFilter | None:
    """Dreamer fills the first row's action and reward with zeros, and RLDS the last row's."""
    names = _get_column_names(table)
    if names.isdisjoint(_DM_ENV_NAMES):
        return None
    has_signature = len(names & (_DM_ENV_NAMES | {"is_terminal"})) >= 3
    # A log that is cut lacks the first row of its first episode, or the last of its last.
    is_started = np.ones(len(segments), bool)
    if table.get_flags(Role.START).any():
        is_started = table.columns[Role.START][segments.first_rows]
    is_finished = ~segments.unfinished | segments.unfinished.all()
    first_rows, last_rows = segments.first_rows[is_started], segments.last_rows[is_finished]
    all_episodes = np.ones(len(segments), bool)
    layouts: dict[ExtraRows, tuple[Array, Array, RowFilter]] = {
        "initial": (first_rows, first_rows, _drop_final_rows(all_episodes, True, True)),
        "final": (last_rows, last_rows, _drop_final_rows(is_finished, False, False)),
        "late-reward": (last_rows, first_rows, _drop_final_rows(all_episodes, False, True)),
    }
    matching = {
        option: _has_strong_zero_evidence(table, action_rows, reward_rows, has_signature)
        for option, (action_rows, reward_rows, _) in layouts.items()
        if len(action_rows)
        and len(reward_rows)
        and _is_zero(table, Role.ACTION, action_rows).all()
        and _is_zero(table, Role.REWARD, reward_rows).all()
    }
    if "final" in matching:
        matching.pop("late-reward", None)  # RLDS defines the last row's reward as a filler
    confirmed = [option for option in matching if matching[option]]
    if len(confirmed) == 1:
        return layouts[confirmed[0]][2]
    if confirmed or (matching and has_signature):
        options = " or ".join(f"--extra-rows {option}" for option in matching)
        raise InputError(
            "Each episode's first or last row has an action of 0. It may be a step, or hold only "
            f"an observation, as in the logs of Dreamer and RLDS. Pass {options} if it is not a "
            "step, or --extra-rows none if it is."
        )
    return None


def _has_strong_zero_evidence(
    table: StepTable, action_rows: Array, reward_rows: Array, has_signature: bool
) -> bool:
    action_rate = _compute_zero_rate(table, Role.ACTION, len(action_rows))
    reward_rate = _compute_zero_rate(table, Role.REWARD, len(reward_rows))
    if len(action_rows) < _MIN_EPISODES:
        is_long = len(table) - len(action_rows) >= _MIN_STEPS
        return is_long and (action_rate == 0 or (has_signature and reward_rate == 0))
    is_significant = has_signature or action_rate ** len(action_rows) <= _MAX_CHANCE
    return is_significant and min(action_rate, reward_rate) <= _MAX_MARKER_RATE


def _find_autoreset_rows(
    table: StepTable,
    segments: Segments,
    reset_offset: ResetOffset | None,
    discontinuities: Array | None,
) -> RowFilter | None:
    """A Gymnasium vector environment spends the step after each episode's end on its reset.

    That row has the final observation, an ignored action and a reward of 0. Since an ordinary
    first step can also pay 0, it is dropped only if the observations show the reset in it, and
    the next observations, the rewards or the episode lengths agree.
    """
    has_predecessor = segments.predecessors >= 0
    rows = segments.first_rows[has_predecessor]
    if not len(rows) or reset_offset is ResetOffset.ALIGNED:
        return None
    if not _is_zero(table, Role.REWARD, rows).all() or table.end_flags[rows].any():
        return None
    previous_rows = segments.last_rows[segments.predecessors[has_predecessor]]
    is_continuous = False
    if discontinuities is not None:
        adjacent_rows = previous_rows[previous_rows + 1 == rows]
        if discontinuities[adjacent_rows].any():
            return None
        is_continuous = len(adjacent_rows) > 0

    opening_rows = segments.first_rows[~has_predecessor]
    has_reward_sign = (
        len(rows) >= _MIN_EPISODES
        and not _is_zero(table, Role.REWARD, opening_rows).any()
        and _has_rare_zeros(table, Role.REWARD, rows)
    )
    # With a fixed horizon, only each environment's first episode lacks the extra row.
    step_counts = (segments.lengths - has_predecessor)[~segments.unfinished]
    has_fixed_horizon = len(step_counts) > len(opening_rows) and np.ptp(step_counts) == 0
    has_length_sign = has_fixed_horizon and len(step_counts) > len(opening_rows) + 1
    has_reset_sign = reset_offset is ResetOffset.LATE
    if has_reset_sign and (is_continuous or has_reward_sign or has_length_sign):
        return _drop_autoreset_rows(segments)
    if has_reset_sign or (is_continuous and (has_reward_sign or has_fixed_horizon)):
        raise InputError(
            f"The row after each episode's end, such as {table.format_row(int(rows[0]))}, has a "
            "reward of 0 and continues the previous episode, like an autoreset step of a Gymnasium "
            f"vector environment. Pass --extra-rows autoreset to drop these {len(rows):,} rows, or "
            "--extra-rows none if they are steps."
        )
    if has_reward_sign or has_length_sign:
        return _keep_all_rows(
            segments,
            f"{len(rows):,} episodes start with a reward of 0, and those rows are kept as steps "
            "(--extra-rows autoreset drops them)",
        )
    return None


def _check_flagged_autoreset_rows(table: StepTable, segments: Segments) -> RowFilter | None:
    """CleanRL's `dones` is one row late, so with next-step autoreset it flags the reset rows."""
    rows = segments.last_rows[table.end_flags[segments.last_rows]]
    if len(rows) < _MIN_EPISODES or not _is_zero(table, Role.REWARD, rows).all():
        return None
    if _get_column_names(table) >= _CLEANRL_NAMES:
        raise InputError(
            f"Each of the {len(rows):,} flagged rows has a reward of 0, as the autoreset steps in "
            "CleanRL's rollout buffers do. Pass --extra-rows final if they hold only the final "
            "observation, or --extra-rows none if they are steps."
        )
    # A task with a constant cost per step, such as Acrobot, pays 0 at its goal.
    rewards = table.columns[Role.REWARD]
    has_step_cost = ((rewards == 0) | (rewards == rewards.min())).all()
    if has_step_cost or not _has_rare_zeros(table, Role.REWARD, rows):
        return None
    return _keep_all_rows(
        segments,
        f"{len(rows):,} episodes end with a reward of 0, and those rows are kept as steps "
        "(--extra-rows final drops them)",
    )
