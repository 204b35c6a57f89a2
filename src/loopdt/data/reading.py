"""An account of how a file was read."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Reading:
    format: str
    columns: dict[str, list[str]]
    """The file's columns or keys, by the role that they were read in."""
    ignored: list[str]
    notes: list[str] = field(default_factory=list)
    """What divided the episodes, and anything that was reordered or left out."""
