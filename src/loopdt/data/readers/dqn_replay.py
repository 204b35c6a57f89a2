"""Local copies of DQN Replay (Agarwal et al. 2020), which are Dopamine's replay buffers."""

import gzip
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

import numpy as np

from loopdt.data.episodes import Episodes
from loopdt.data.readers.archives import read_header
from loopdt.data.readers.limits import Budget
from loopdt.data.reading import Reading
from loopdt.data.spool import Spool
from loopdt.files import reading
from loopdt.specs.arrays import Array
from loopdt.specs.atari import Rules
from loopdt.specs.environment import Environment
from loopdt.specs.errors import InputError
from loopdt.specs.observations import Layout, Part

PAPERS_SHARE = 0.01

_FRAMES = re.compile(r"\$store\$_observation_ckpt\.(\d+)\.gz")
_RULES = Rules()  # the defaults are those that DQN played by
_STEP_LIMIT = _RULES.max_num_frames_per_episode // _RULES.frameskip
_PADDING = 3  # rows of zeros before every episode
_MAX_ROWS, _CHUNK_ROWS = 10_000_000, 1024
_INDEX_BYTES = 16  # an episode's start and end
_STEP_BYTES = 12  # a step's action and reward. Its frame goes to disk.


def find_logs(path: Path) -> Path | None:
    """The `replay_logs` folder, given itself, its run's or its game's. The paper used run 1."""
    folders = path, path / "replay_logs", path / "1" / "replay_logs"
    return next((each for each in folders if each.is_dir() and _numbers(each)), None)


def read(folder: Path, share: float) -> Episodes:
    """Whole episodes from the head of every file, so the sample spans the agent's learning."""
    budget = Budget()
    logs = [_Log(folder, number, budget) for number in _numbers(folder)]
    wanted = steps = 0.0
    for log in logs:
        # What one file's long episodes take in excess, the next ones give back.
        wanted += share * log.valid
        steps += log.choose(wanted - steps)
    if not steps:
        raise InputError("It holds no whole episode.")
    budget.spend(_STEP_BYTES * int(steps))
    with Spool.temporary(_RULES.frame_shape) as spool:
        spool.require_room(int(steps), "Lower --sample-share, or set TMPDIR to another disk.")
        for log in logs:
            log.copy_frames(spool)
        frames = spool.rows()
    lengths = np.concatenate([log.ends - log.starts for log in logs])
    notes = [
        f"{steps / sum(log.valid for log in logs):.2%} of its rows are taken, as whole episodes "
        f"from the head of its {len(logs)} files",
        "padding rows, and episodes that a file's edge cuts, are left out",
    ]
    return Episodes.checked(
        frames,
        np.concatenate([log.steps_of("action") for log in logs]),
        np.concatenate([log.steps_of("reward") for log in logs]),
        "discrete",
        lambda name, row, place: f"step {row:,} of the sample",
        layout=Layout((Part((), _RULES.frame_shape, image=True),)),
        offsets=np.append(0, lengths.cumsum()),
        # Dopamine flags a time-out as it does the end of a game.
        terminated=lengths < _STEP_LIMIT,
        truncated=lengths >= _STEP_LIMIT,
        environment=_environment(folder),
        origin="DQN Replay",
        rewards_clipped=True,
        reading=Reading("DQN Replay", {}, [], notes),
    )


class _Log:
    """One checkpoint of the buffer. Episode i is rows `starts[i]` to `ends[i]`."""

    def __init__(self, folder: Path, number: int, budget: Budget) -> None:
        self.folder, self.number = folder, number
        terminals = self._array("$store$_terminal")
        self.rows = len(terminals)
        # The buffer is a ring. Past its cursor lie rows of the file before.
        self.valid = int(self._array("add_count")) % self.rows or self.rows
        budget.spend(_INDEX_BYTES * int(np.count_nonzero(terminals)))
        self.ends = np.flatnonzero(terminals[: self.valid]) + 1
        self.starts = np.append(0, self.ends)[:-1] + _PADDING
        with self._frames() as stream:
            begins_whole = not self._next_frames(stream, min(_PADDING, self.rows)).any()
        if not begins_whole:
            self.starts, self.ends = self.starts[1:], self.ends[1:]

    def choose(self, steps: float) -> int:
        """Keep the fewest episodes that hold this many steps. Returns how many they do hold."""
        lengths = self.ends - self.starts
        kept = lengths.cumsum() - lengths < steps
        self.starts, self.ends = self.starts[kept], self.ends[kept]
        return int(lengths[kept].sum())

    def steps_of(self, name: str) -> Array:
        array = self._array(f"$store$_{name}")
        if array.shape != (self.rows,):
            raise InputError(f"The {name}s and terminals of file {self.number} differ in number.")
        pairs = zip(self.starts, self.ends, strict=True)
        return np.concatenate([array[:0], *(array[start:end] for start, end in pairs)])

    def copy_frames(self, spool: Spool) -> None:
        with self._frames() as stream:
            first = stream.tell()
            for start, end in zip(self.starts.tolist(), self.ends.tolist(), strict=True):
                stream.seek(first + (start - _PADDING) * spool.row_bytes)
                if end <= start or self._next_frames(stream, _PADDING).any():
                    raise ValueError(f"the episode at row {start:,} has no padding before it")
                for row in range(start, end, _CHUNK_ROWS):
                    spool.append(self._next_frames(stream, min(_CHUNK_ROWS, end - row)))

    @contextmanager
    def _open(self, name: str) -> Iterator[IO[bytes]]:
        path = self.folder / f"{name}_ckpt.{self.number}.gz"
        with reading(path), gzip.open(path) as stream:
            yield cast(IO[bytes], stream)

    def _array(self, name: str) -> Array:
        with self._open(name) as stream:
            shape, dtype = read_header(stream)
            if math.prod(shape) > _MAX_ROWS or dtype.kind not in "biuf":
                raise ValueError(f"it holds {dtype} of shape {shape}")
            return np.frombuffer(stream.read(math.prod(shape) * dtype.itemsize), dtype).reshape(
                shape
            )

    @contextmanager
    def _frames(self) -> Iterator[IO[bytes]]:
        with self._open("$store$_observation") as stream:
            shape, dtype = read_header(stream)
            if shape != (wanted := (self.rows, *_RULES.frame_shape)) or dtype != np.uint8:
                raise InputError(
                    f"The frames of file {self.number} are {dtype} of shape {shape}. DQN Replay's "
                    f"would be uint8 of shape {wanted}."
                )
            yield stream

    def _next_frames(self, stream: IO[bytes], count: int) -> Array:
        shape = count, *_RULES.frame_shape
        return np.frombuffer(stream.read(math.prod(shape)), np.uint8).reshape(shape)


def _numbers(folder: Path) -> list[int]:
    matches = (_FRAMES.fullmatch(path.name) for path in folder.iterdir())
    return sorted(int(match[1]) for match in matches if match)


def _environment(folder: Path) -> Environment | None:
    """Only the path names the game, as in `Pong/1/replay_logs`."""
    match = re.search(r"/([A-Za-z]+)/\d/replay_logs$", folder.absolute().as_posix())
    game = match and match[1][0].upper() + match[1][1:]
    return Environment(f"ALE/{game}-v5").spelled_out() if game else None
