"""How settings and stored records are checked."""

from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from loopdt.specs.errors import InputError

CHECKED = ConfigDict(
    extra="forbid",
    allow_inf_nan=False,
    defer_build=True,
    use_attribute_docstrings=True,  # a field's docstring is its `--help`
)

Seed = Annotated[int, Field(ge=0, lt=2**63)]
Loops = Annotated[int, Field(ge=1, le=1024)]
Depth = Loops | Literal["auto"]
Target = float | Literal["auto"]
EpisodeCount = Annotated[int, Field(ge=1, le=10_000_000)]
# A million episodes already give a success rate to within 0.1%.
EvaluationEpisodeCount = Annotated[int, Field(ge=1, le=1_000_000)]
Fraction = Annotated[float, Field(ge=0, lt=1)]

_adapter: Callable[[Any], TypeAdapter[Any]] = lru_cache(TypeAdapter)  # slow to build


def checked[Value](kind: type[Value] | Any, value: object, what: str) -> Value:
    """`value` as a `kind`, or an `InputError` that names `what` and each fault."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        faults = []
        for fault in error.errors():
            names = [f"{part}: " for part in fault["loc"] if isinstance(part, str)]
            reason = fault["msg"].removeprefix("Value error, ")
            given = f", got {fault['input']!r}" if isinstance(fault["input"], int | float) else ""
            faults.append(f"{''.join(names[-1:])}{reason[0].lower()}{reason[1:]}{given}")
        raise InputError(f"Invalid {what}: {'; '.join(faults)}.") from None
