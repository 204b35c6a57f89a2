"""Versioned JSON records, checksums, and the errors for files that cannot be parsed."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from loopdt.files.atomic_write import atomic
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError


def write_json(path: Path, record: Mapping[str, Any], indent: int | None = 2) -> None:
    """Creates or replaces the file at `path`."""
    with atomic(path, replace=True) as partial:
        text = json.dumps(record, indent=indent, allow_nan=False)
        partial.write_text(text + "\n", encoding="utf-8")


def read_json(
    path: Path, name: str, version: int, remedy: str = "Restore it from a copy."
) -> dict[str, Any]:
    """A record of the named format."""
    with reading(path, remedy):
        record = json.loads(path.read_bytes())
        check_format(record, name, version, path)
        return record


def digest(arrays: Mapping[str, Array], record: object = None) -> str:
    """SHA-256 of named arrays, their types and shapes, and a JSON record."""
    names = sorted(arrays)
    layout = [(name, arrays[name].dtype.str, arrays[name].shape) for name in names]
    hashed = hashlib.sha256(json.dumps([record, layout], sort_keys=True).encode())
    for name in names:
        hashed.update(np.ascontiguousarray(arrays[name]).data)
    return hashed.hexdigest()


def check_format(record: Mapping[str, Any], name: str, version: int, path: Path) -> None:
    """Refuse a record of another format, or of a version that this release does not know."""
    if record["format"] != name:
        raise InputError(f"{path} holds a {record['format']}, not a {name}.")
    if record["version"] not in range(1, version + 1):
        raise InputError(
            f"{path} has format version {record['version']}, and this release reads up to "
            f"version {version}. Upgrade loopdt."
        )


@contextmanager
def reading(path: Path, remedy: str = "Restore it from a copy.") -> Iterator[None]:
    """Report whatever a parser raises on `path` as damage to that file."""
    try:
        yield
    except InputError, MemoryError, PermissionError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{error.filename or path} is missing. {remedy}") from None
    except Exception as error:  # zipfile, zlib, h5py, NumPy and safetensors share no base class
        message = " ".join(str(error).split()).rstrip(".")
        cause = f"no {message}" if isinstance(error, KeyError) else message
        raise InputError(f"{path} is damaged ({cause}). {remedy}") from error
