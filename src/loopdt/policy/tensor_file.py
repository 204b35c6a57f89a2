"""One safetensors file that holds tensors, a JSON record and a checksum of both."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy
import torch
from torch import Tensor

from loopdt.files import atomic, check_format, digest

# safetensors writes several keys in no fixed order. With one, equal contents give equal bytes.
_KEY = "loopdt"


def write_tensors(path: Path, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
    arrays = {name: tensor.contiguous().numpy(force=True) for name, tensor in tensors.items()}
    header = json.dumps({**record, "checksum": digest(arrays, record)}, allow_nan=False)
    with atomic(path, replace=True) as partial:
        partial.write_bytes(safetensors.numpy.save(arrays, {_KEY: header}))


def read_tensors(path: Path, name: str, version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the record of a file in the named format. Call it inside `reading`."""
    with safetensors.safe_open(path, "numpy") as file:
        record = json.loads((file.metadata() or {})[_KEY])
        check_format(record, name, version, path)
        arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not iterable)
    if record.pop("checksum") != digest(arrays, record):
        raise ValueError("its contents do not match their checksum")
    return {key: torch.tensor(array) for key, array in arrays.items()}, record
