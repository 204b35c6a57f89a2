"""loopdt's own data format: a folder of `.npy` files and `episodes.json`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from loopdt.data.completeness import EndFlags
from loopdt.files import atomic, digest, read_json, reading, require_vacant, write_json
from loopdt.specs.arrays import Array
from loopdt.specs.environment import Environment
from loopdt.specs.observations import Layout
from loopdt.specs.spaces import space_from_json, space_to_json

INDEX, OBSERVATIONS = "episodes.json", "observations.npy"
_ARRAYS = (
    *("observations", "actions", "rewards"),
    *("offsets", "terminated", "truncated", "final_observations"),
    *("partial_starts", "reported_successes"),
)
_FORMAT, _VERSION = "loopdt data set", 2


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to `write` in, which appears at `path` once it is whole."""
    require_vacant(path)
    with atomic(path) as partial:
        partial.mkdir()
        yield partial


def write(folder: Path, fields: Mapping[str, Any]) -> None:
    """Store the fields of an `Episodes`. Its observations may have been streamed there already."""
    arrays = {name: fields[name] for name in _ARRAYS if fields[name] is not None}
    record = {
        "format": _FORMAT,
        "version": _VERSION,
        "arrays": sorted(arrays),
        "layout": fields["layout"].to_json(),
        "action_space": space_to_json(fields["action_space"]),
        "action_names": fields["action_names"],
        "action_space_inferred": fields["action_space_inferred"],
        "timeouts_marked": fields["timeouts_marked"],
        "end_flags": fields["end_flags"],
        "logged_timing": fields["logged_timing"],
        "environment": fields["environment"] and asdict(fields["environment"]),
        "origin": fields["origin"],
        "rewards_clipped": fields["rewards_clipped"],
    }
    for name, array in arrays.items():
        if not (path := folder / f"{name}.npy").exists():
            np.save(path, array, allow_pickle=False)
    write_json(folder / INDEX, {**record, "checksum": digest(arrays, record)})


def read(folder: Path) -> dict[str, Any]:
    """The fields of an `Episodes`, with its arrays memory-mapped."""
    record = read_json(folder / INDEX, _FORMAT, _VERSION)
    with reading(folder / INDEX):
        paths = {name: folder / f"{Path(name).name}.npy" for name in record["arrays"]}
    arrays = {}
    for name, path in paths.items():
        with reading(path):
            arrays[name] = np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    with reading(folder):
        if record.pop("checksum") != digest(arrays, record):
            raise ValueError("its files do not match their checksum")
        return {
            **arrays,
            "layout": Layout.from_json(record["layout"]),
            "action_names": tuple(record["action_names"]),
            "action_space": space_from_json(record["action_space"]),
            "action_space_inferred": record["action_space_inferred"],
            "timeouts_marked": record["timeouts_marked"],
            "end_flags": record.get("end_flags") or _infer_version_1_end_flags(record, arrays),
            "environment": record["environment"] and Environment(**record["environment"]),
            "logged_timing": record.get("logged_timing"),
            "origin": record.get("origin"),
            "rewards_clipped": record.get("rewards_clipped", False),
        }


def _infer_version_1_end_flags(record: Mapping[str, Any], arrays: Mapping[str, Array]) -> EndFlags:
    """Version 1 did not store `end_flags`."""
    if not record["timeouts_marked"]:
        return "combined"
    return "separate" if arrays["terminated"].any() else "none"
