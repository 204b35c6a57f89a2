"""Decides from their names which columns hold what."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from loopdt.data.readers.limits import check_columns
from loopdt.data.readers.vocabulary import (
    ABOUT_A_VECTOR,
    OPTIONAL,
    REQUIRED,
    REWARD_SOURCES,
    VECTORS,
    Name,
    Role,
    natural_order,
    parse,
    role_of,
    words_of,
)
from loopdt.specs.errors import InputError, unknown

Parts = dict[tuple[str, ...], list[str]]
"""The columns of each part of a value, in order. A value with no named parts has the key ()."""

_SHOWN = 12
_COST_WORDS = frozenset(
    "cost costs expense expenses loss losses penalty penalties regret".split()  # noqa: SIM905
)
# With one of these, as in `negative_cost` or `profit_loss`, a higher value is better.
_REWARD_WORDS = frozenset(
    "gain minus neg negated negative profit reward rewards saved saving savings win".split()  # noqa: SIM905
)
# These roles apply only where a better column is absent, so their names reserve no column.
_FALLBACK_ROLES = (Role.COST, Role.RETURN_TO_GO, Role.ROW_INDEX)


@dataclass(frozen=True)
class Assignment:
    parts: dict[Role, Parts]
    names: list[str]  # every column in the file
    by_hand: frozenset[Role]
    reward_source: Role = Role.REWARD
    """What the column under `Role.REWARD` holds: a reward, a cost or a return-to-go."""

    def columns(self, role: Role) -> list[str]:
        return [name for part in self.parts.get(role, {}).values() for name in part]

    @property
    def used(self) -> list[str]:
        return list(dict.fromkeys(name for role in self.parts for name in self.columns(role)))

    @property
    def ignored(self) -> list[str]:
        used = set(self.used)
        return [name for name in self.names if name and name not in used]

    def without(self, *roles: Role) -> Assignment:
        kept = {role: parts for role, parts in self.parts.items() if role not in roles}
        return replace(self, parts=kept)

    def reassign(self, old: Role, new: Role) -> Assignment:
        parts = {new if role is old else role: parts for role, parts in self.parts.items()}
        return replace(self, parts=parts)


def assign_roles(
    names: list[str], by_hand: Mapping[str, str | Sequence[str] | None], *, table: bool
) -> Assignment:
    """In a `table` every column has one value per row, so none lists splits or lengths."""
    check_columns(len(names))
    chosen, reward_source = _choose_all(by_hand, names)
    taken = {name for parts in chosen.values() for part in parts.values() for name in part}
    free = [name for name in names if name not in taken]
    parsed = _parse_all(free, Role.REWARD in chosen)
    parsed = [name for name in parsed if name.role not in _FALLBACK_ROLES]
    twins = _twins(free)
    paired = [] if Role.OBSERVATION in chosen else _paired(free, parsed, twins)
    found = defaultdict(list)
    for name in parsed:
        if name.text not in paired:
            found[name.role].append(name)
    # One letter names a flag only in a log that is terse throughout.
    terse = any(len(name.text) == 1 for name in found[Role.REWARD])
    skipped = {Role.SPLITS, Role.LENGTHS} if table else set()
    if Role.OBSERVATION in chosen or paired:
        skipped.add(Role.NEXT_OBSERVATION)  # the usual names need not pair with those by hand

    parts = {}
    for role in Role:
        if role in chosen:
            parts[role] = chosen[role]
        elif role in VECTORS and role not in skipped:
            parts[role] = _vector(role, found[role])
        elif role not in skipped:
            parts[role] = _scalar(role, [n for n in found[role] if terse or n.stem != "d"])
    if paired:
        parts[Role.OBSERVATION] = {(name,): [name] for name in paired}
    if Role.NEXT_OBSERVATION not in chosen and not parts.get(Role.NEXT_OBSERVATION):
        following = {
            path: [twins.get(tuple(words_of(name)), "") for name in part]
            for path, part in parts[Role.OBSERVATION].items()
        }
        parts[Role.NEXT_OBSERVATION] = following if all(map(all, following.values())) else {}
    unused = [name for name in free if name not in paired]
    if not parts[Role.REWARD] and Role.RETURN_TO_GO not in chosen:
        reward_source = Role.RETURN_TO_GO
        parsed = [name for name in map(parse, unused) if name and name.role is reward_source]
        parts[Role.REWARD] = _scalar(reward_source, parsed)
    if table and not parts[Role.STEP] and chosen.keys().isdisjoint([Role.STEP, Role.ROW_INDEX]):
        indices = [n for n in unused if n == "index" or role_of(n) is Role.ROW_INDEX]
        parts[Role.ROW_INDEX] = {(): indices[:1]} if indices else {}
    parts = {role: each for role, each in parts.items() if each}
    assignment = Assignment(parts, names, frozenset(chosen), reward_source)
    _check(assignment)
    return assignment


def listed(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return ", ".join(repr(name[:60]) for name in names[:_SHOWN]) + more


def _role(text: str) -> Role:
    wanted = "".join(words_of(text))
    for role in Role:
        if role.replace("_", "") in (wanted, wanted.removesuffix("s")):
            return role
    raise unknown("role", text, Role)


def _choose_all(
    by_hand: Mapping[str, str | Sequence[str] | None], names: list[str]
) -> tuple[dict[Role, Parts], Role]:
    """The user's columns, with a cost or a return-to-go as the reward, and which of those it is."""
    given = {_role(role): columns for role, columns in by_hand.items()}
    sources = [role for role in REWARD_SOURCES if given.get(role)]
    if len(sources) > 1:
        raise InputError(
            f"--column {sources[0]} and --column {sources[1]} both define the reward. Pass one, or "
            "combine them in one column."
        )
    source = sources[0] if sources else Role.REWARD
    if source is not Role.REWARD:
        given.pop(Role.REWARD, None)
    chosen = {role: _choose(role, columns, names) for role, columns in given.items()}
    if sources:
        chosen[Role.REWARD] = chosen.pop(source)
        name = chosen[Role.REWARD][()][0]
        if source is Role.REWARD and (hint := _suggest_reward_source(name)):
            raise InputError(f"{name!r} is not a reward. {hint} If it is one, rename the column.")
    return chosen, source


def _suggest_reward_source(name: str) -> str | None:
    """How to read a column whose name says that it is a cost or a return-to-go."""
    last_part = name.rpartition("/")[2]
    if role_of(last_part) is Role.RETURN_TO_GO:
        return f"Pass --column return_to_go={name} to derive the rewards from it."
    words = set(words_of(last_part))
    if words & _COST_WORDS and not words & _REWARD_WORDS:
        return f"Training maximizes the reward, so pass --column cost={name} to minimize {name!r}."
    return None


def _choose(role: Role, given: str | Sequence[str] | None, names: list[str]) -> Parts:
    """The columns that the user named: exactly, in any letter case, by pattern or by group."""
    chosen = []
    for wanted in [given] if isinstance(given, str) else given or []:
        folded = wanted.strip().casefold()
        matches = [name for name in names if name == wanted]
        matches = matches or [name for name in names if name.casefold() == folded]
        for pattern in (folded, f"{folded}[/.]*"):
            matches = matches or [n for n in names if fnmatchcase(n.casefold(), pattern)]
        if not matches:
            raise InputError(f"It has no column {wanted!r}. Its columns are {listed(names)}.")
        if len({re.sub(r"\d+", "", name) for name in matches}) == 1:
            matches.sort(key=natural_order)
        chosen += matches
    if role in REQUIRED and not chosen:
        raise InputError(f"The {role} cannot be left out. Name its column.")
    if role not in (*VECTORS, Role.STREAM) and len(chosen) > 1:
        raise InputError(f"The {role} is one column, not {listed(chosen)}.")
    # Members of one group keep their names, so that they pair with an environment's dict.
    group = {re.split("[/.]", name)[0] for name in chosen}
    members = [parse("observation" + name[len(min(group)) :]) for name in chosen]
    if len(group) == 1 and role in VECTORS and all(each and each.nested for each in members):
        pairs = zip(members, chosen, strict=True)
        return _parts([each._replace(text=name) for each, name in pairs if each])
    return {(): chosen} if chosen else {}


def _parse_all(names: list[str], reward_known: bool) -> list[Name]:
    """The names that have a role, looking inside the one group that holds the steps, if any."""
    parsed = [name for name in map(parse, names) if name]
    if reward_known or any(name.role is Role.REWARD for name in parsed):
        return parsed
    splits = (name.rpartition("/") for name in names)
    groups = {group for group, _, last in splits if role_of(last) is Role.REWARD}
    if len(groups) > 1:
        raise InputError(
            f"It has rewards in {listed(sorted(groups))}. Name the columns to read, such as "
            f"--column reward={min(groups)}/NAME."
        )
    inside = f"{min(groups)}/" if groups else ""
    pairs = ((parse(name.removeprefix(inside)), name) for name in names)
    return [each._replace(text=name) for each, name in pairs if each]


def _scalar(role: Role, found: list[Name]) -> Parts:
    if role is not Role.STREAM:
        found = _best(found)
        if len(found) > 1:
            raise _ambiguous(role, [[name] for name in found])
    return {(): [name.text for name in found]} if found else {}


def _vector(role: Role, found: list[Name]) -> Parts:
    families = defaultdict(list)
    for name in found:
        families[name.stem].append(name)
    readings = []
    for family in families.values():
        # Beside `action` or `action_0`, a column such as `action_prob` is something else.
        members = [name for name in family if not name.path or name.nested] or family
        if not all(map(_doubtful, members)):
            readings.append(members)
    # A bare `states` beside a group of observations is the simulator's own state.
    grouped = [each for each in readings if each[0].nested and "ob" in each[0].stem]
    readings = grouped or readings
    best = min((each[0].rank for each in readings), default=0)
    # A lone `a` gives way to `action`, but a row of `s0`, `s1` and so on is no accident.
    readings = [r for r in readings if r[0].rank == best or (len(r[0].stem) == 1 and len(r) > 1)]
    if len(readings) > 1:
        raise _ambiguous(role, readings)
    if not readings:
        return {}
    members = readings[0]
    for odd in (_doubtful, lambda n: not n.path and not n.numbers, lambda n: n.nested):
        rest = [name for name in members if not odd(name)]
        if 0 < len(rest) < len(members):
            raise _ambiguous(role, [rest, members if odd is _doubtful else [*filter(odd, members)]])
    depth = len(members[0].numbers)
    if other := [
        name for name in members if not (name.path or name.nested) and len(name.numbers) != depth
    ]:
        raise _ambiguous(role, [[name for name in members if name not in other], other])
    if len({(name.path, name.numbers) for name in members}) < len(members):
        raise _ambiguous(role, [[name] for name in members[:2]])
    parts = _parts(members)
    lone = len(parts) == 1 and not members[0].nested
    return {(): [name for part in parts.values() for name in part]} if lone else parts


def _doubtful(name: Name) -> bool:
    words = words_of(" ".join(name.path))
    if name.role is Role.ACTION:
        return "q" in words or not ABOUT_A_VECTOR.isdisjoint(words)
    # What is inside an observation's own group was put there on purpose, a clock aside.
    return "timestamp" in words or not (name.nested or ABOUT_A_VECTOR.isdisjoint(words))


def _best(found: list[Name]) -> list[Name]:
    best = min((name.rank for name in found), default=0)
    return [name for name in found if name.rank == best]


def _parts(members: list[Name]) -> Parts:
    if any(name.path for name in members):  # a number is then one more name
        members = [n._replace(path=n.path or tuple(map(str, n.numbers))) for n in members]
    parts: Parts = {name.path: [] for name in members}
    for name in sorted(members, key=lambda name: name.numbers):
        parts[name.path].append(name.text)
    return parts


def _twins(names: list[str]) -> dict[tuple[str, ...], str]:
    """Each column with "next" in its name, by its other words."""
    split = ((words_of(name), name) for name in names)
    return {
        tuple(w for w in words if w != "next"): name for words, name in split if "next" in words
    }


def _paired(names: list[str], parsed: list[Name], twins: dict[tuple[str, ...], str]) -> list[str]:
    """Where nothing is called an observation, it is the columns that have a `next_` twin."""
    spelt_out = {name.role for name in parsed if len(name.stem) > 1}
    if Role.OBSERVATION in spelt_out:
        return []
    # One letter keeps its usual role, unless a full name has that.
    others = {
        name.text
        for name in parsed
        if name.role is not Role.OBSERVATION and (len(name.stem) > 1 or name.role not in spelt_out)
    }
    paired = [
        name
        for name in names
        if name not in others
        and (words := tuple(words_of(name))) in twins
        and ABOUT_A_VECTOR.isdisjoint(words)
    ]
    usual = {name.text for name in parsed if name.role is Role.OBSERVATION}
    return [] if usual.issuperset(paired) else paired


def _check(assignment: Assignment) -> None:
    ignored = assignment.ignored
    for role in reversed(REQUIRED):
        if role not in assignment.parts:
            hints = map(_suggest_reward_source, ignored if role is Role.REWARD else [])
            hint = next((f" {each}" for each in hints if each), "")
            raise InputError(
                f"No column has a usual name for the {role}. "
                + (f"Those left are {listed(ignored)}. " if ignored else "")
                + f"Name it with --column {role}={'A,B,C' if role in VECTORS else 'NAME'}."
                + hint
            )
    counts = Counter(assignment.names)
    if repeated := [name for name in assignment.used if counts[name] > 1]:
        raise InputError(f"Several columns are called {listed(repeated)}. Rename all but one.")
    if Role.OBSERVATION not in assignment.by_hand and Role.NEXT_OBSERVATION not in assignment.parts:
        for name in ignored:
            first, *rest = words_of(name) or [""]
            if first in ("prev", "previous", "old") and role_of("_".join(rest)) is Role.OBSERVATION:
                raise InputError(
                    f"The action may have been taken on {name!r} or on "
                    f"{listed(assignment.columns(Role.OBSERVATION))}. Choose with --column "
                    "observation=NAME."
                )


def _ambiguous(role: Role, readings: list[list[Name]]) -> InputError:
    choices = " or ".join(f"[{listed(name.text for name in each)}]" for each in readings[:4])
    none = f", or leave it out with --column {role}=" if role in OPTIONAL else ""
    return InputError(f"The {role} could be {choices}. Choose with --column {role}=NAME{none}.")
