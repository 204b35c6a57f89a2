"""Errors whose message names the cause and the fix, and so needs no traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.util import find_spec

from loopdt.specs.escaping import escape_line


class LoopdtError(Exception):
    """Base of the errors that loopdt raises on purpose. Its message is one escaped line."""

    def __str__(self) -> str:
        return escape_line(super().__str__())


class InputError(LoopdtError, ValueError):
    """Data, a setting, an environment or a stored file that cannot be used."""


class DivergenceError(LoopdtError):
    """Training produced a loss or weights that are not finite."""


class LoopdtWarning(UserWarning):
    """Something that is allowed but probably not what was meant. Escaped like `LoopdtError`."""

    def __str__(self) -> str:
        return escape_line(super().__str__())


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a misspelt name, with the nearest known one or else all of them."""
    known = sorted(known)
    nearest = get_close_matches(name, known, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Say where any bad input was found."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def require_extra(extra: str, purpose: str, module: str | None = None) -> None:
    """Refuse if an extra is not installed. Most are named after the module that they bring."""
    if find_spec(module or extra) is None:
        raise InputError(
            f"{purpose} needs the {extra} extra: run `pip install '.[{extra}]'` in loopdt's source."
        )
