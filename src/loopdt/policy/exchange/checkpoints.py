"""Finds and reads another tool's checkpoint, without running any of it."""

import json
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from loopdt.files import StrPath, reading
from loopdt.policy.exchange.hub import download_file
from loopdt.specs.errors import InputError

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
_WEIGHTS_FILES = (WEIGHTS_FILE, "pytorch_model.bin")
_HUB_ID = re.compile(r"[\w-][\w.-]*/[\w.-]+")
_ANCHOR = "embed_state.weight"


def read_checkpoint(source: StrPath) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The weights under Hugging Face's names, and its config if there is one."""
    path = Path(source) if Path(source).exists() else _download(str(source))
    files, config = [path], {}
    if path.is_dir():
        files = _find_weight_files(path)
        if not files or not (path / CONFIG_FILE).exists():
            raise InputError(
                f"{source} is not a Hugging Face model, which has {CONFIG_FILE} and "
                f"{' or '.join(_WEIGHTS_FILES)}. Name a checkpoint file in it."
            )
        config = _read_config(path)
    loaded: dict[str, Any] = {}
    with reading(path):
        for file in files:
            loaded.update(_load(file))
        tensors = _find_model(loaded, path)
    # The paper's code says `transformer`, and writes no config that could be lying beside it.
    if not config and "encoder.ln_f.bias" in tensors and (path.parent / CONFIG_FILE).exists():
        config = _read_config(path.parent)
    return {re.sub(r"^transformer\.", "encoder.", n): each for n, each in tensors.items()}, config


def _read_config(folder: Path) -> dict[str, Any]:
    with reading(folder / CONFIG_FILE):
        config = dict(json.loads((folder / CONFIG_FILE).read_bytes()))
    if (kind := config.get("model_type")) != "decision_transformer":
        raise InputError(f"{folder} holds a model of type {kind!r}, not a Decision Transformer.")
    return config


def _download(name: str) -> Path:
    if not _HUB_ID.fullmatch(name) or name.endswith(
        (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
    ):
        raise InputError(f"{name} does not exist. Give a checkpoint or a Hugging Face model's id.")
    directory = download_file(name, CONFIG_FILE).parent
    _read_config(directory)  # before fetching the weights of some other kind of model
    if not _find_weight_files(directory):  # cached weights of this commit need no request
        download_file(name, *_WEIGHTS_FILES, revision=directory.name)
    return directory


def _find_weight_files(directory: Path) -> list[Path]:
    files = [directory / name for name in _WEIGHTS_FILES if (directory / name).exists()]
    return files[:1] or sorted(directory.glob("model-*-of-*.safetensors"))


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        head = file.read(9)
    if head[8:] == b"{":  # after the length of its JSON header
        return safetensors.torch.load_file(path)
    if not head.startswith((b"PK", b"\x80")):
        raise InputError(
            f"{path} is neither a safetensors file nor one from torch.save. If it came from Git "
            "LFS, fetch the real file."
        )
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds more than tensors, and loading it could run code. Save it again with "
            "torch.save(model.state_dict(), path)."
        ) from None


def _find_model(loaded: Mapping[str, Any], path: Path) -> dict[str, Tensor]:
    # A training script may keep the state dict beside the optimiser's, under a wrapper's prefix.
    places = [loaded, *loaded.values()]
    found = [
        (place, str(name).removesuffix(_ANCHOR))
        for place in places
        if isinstance(place, Mapping)
        for name in place
        if str(name).endswith(_ANCHOR)
    ]
    if len(found) != 1:
        raise InputError(
            f"{path} must hold one Decision Transformer in the layout of Hugging Face or of the "
            f"paper's code, but it has {len(found)} weights called {_ANCHOR!r}."
        )
    tensors, prefix = found[0]
    weights = {str(name).removeprefix(prefix): tensor.float() for name, tensor in tensors.items()}
    if "transformer.wpe.weight" in weights and weights["transformer.wpe.weight"].any():
        raise InputError(
            f"{path} has a table of positions, which the paper's model lacks, so how it acted is "
            "not known."
        )
    return weights
