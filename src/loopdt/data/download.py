"""Fetches D4RL's files by name, into the cache that D4RL itself uses."""

import os
import re
from collections.abc import Callable
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from filelock import FileLock

from loopdt.files import digest
from loopdt.specs.errors import InputError

OnDownload = Callable[[int, int | None], None]
"""Gets the bytes so far, and their total if the host tells it."""

_HOSTS = (
    "http://rail.eecs.berkeley.edu/datasets/offline_rl/gym_mujoco_v2",
    "https://huggingface.co/datasets/imone/D4RL/resolve/main",  # an unofficial mirror
)
_TIMEOUT_SECONDS, _CHUNK_BYTES = 20, 1 << 16
_MAX_BYTES = 4 << 30  # several times the largest of these files


class DownloadError(InputError):
    """No host gave a whole, sound file."""


def cache_folder() -> Path:
    return Path(os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets").expanduser()


def fetch(file: Path, check: Callable[[Path], object], on_download: OnDownload | None) -> None:
    """Download `file` by its name. It appears only once `check` has raised no `InputError`."""
    file.parent.mkdir(parents=True, exist_ok=True)
    own_host = os.environ.get("LOOPDT_D4RL_URL")
    faults = []
    with FileLock(file.with_name(f".{file.name}.lock")):
        for host in [own_host] if own_host else _HOSTS:
            if file.exists():  # another process may have fetched it while this one waited
                return
            url = f"{host.rstrip('/')}/{file.name}"
            # One for each host, since a mirror's bytes need not be the same.
            partial = file.with_name(f"{file.name}.{digest({}, url)[:8]}.partial")
            try:
                _transfer(url, partial, on_download or (lambda done, total: None))
                check(partial)
            except ValueError as error:  # an InputError, or an address that is none
                _remove(partial.parent, f"{partial.name}*")
                faults.append(f"{url} ({str(error).removeprefix(str(partial)).strip(':. ')})")
            except (OSError, HTTPException) as error:
                faults.append(f"{url} ({getattr(error, 'reason', error)})")
            else:
                with partial.open("r+b") as written:
                    os.fsync(written.fileno())
                partial.replace(file)
                _remove(file.parent, f"{file.name}.*.partial*")
                return
    raise DownloadError(f"Could not download {' or '.join(faults)}.")


def _remove(folder: Path, pattern: str) -> None:
    for file in folder.glob(pattern):
        file.unlink()


def _transfer(url: str, partial: Path, on_download: OnDownload) -> None:
    """Continues `partial` if the host still has the same file, and otherwise starts it again."""
    version = partial.with_name(f"{partial.name}-version")
    have = partial.stat().st_size if partial.exists() and version.exists() else 0
    headers = {"Range": f"bytes={have}-", "If-Range": version.read_text()} if have else {}
    try:
        response = urlopen(Request(url, headers=headers), timeout=_TIMEOUT_SECONDS)
    except HTTPError as error:
        if have and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # it was whole already
        raise
    with response:
        if response.status != HTTPStatus.PARTIAL_CONTENT:
            have = 0
        elif not re.match(rf"bytes {have}-", response.headers.get("Content-Range", "")):
            raise InputError("it sent another part than the one asked for")
        length = response.headers["Content-Length"]
        total = have + int(length) if length else None
        with partial.open("ab" if have else "wb") as written:
            version.unlink(missing_ok=True)
            if tag := response.headers["ETag"] or response.headers["Last-Modified"]:
                version.write_text(tag)
            while chunk := response.read(_CHUNK_BYTES):
                have += written.write(chunk)
                if max(have, total or 0) > _MAX_BYTES:
                    raise InputError(f"it is over {_MAX_BYTES >> 30} GB")
                on_download(have, total)
    if total and have < total:
        raise ConnectionError(f"it stopped at {have / total:.0%}; repeat the command to go on")
