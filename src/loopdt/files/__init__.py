"""File system access: atomic writes, link containment, directory locks and versioned records."""

from loopdt.files.atomic_write import PARTIAL, StrPath, atomic, is_vacant, require_vacant
from loopdt.files.links import check_contained
from loopdt.files.locking import occupy
from loopdt.files.records import check_format, digest, read_json, reading, write_json

__all__ = [
    "PARTIAL",
    "StrPath",
    "atomic",
    "check_contained",
    "check_format",
    "digest",
    "is_vacant",
    "occupy",
    "read_json",
    "reading",
    "require_vacant",
    "write_json",
]
