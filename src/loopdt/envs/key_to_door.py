"""Key-to-Door: touch a key, cross an empty room, then touch a door.

Each of the three rooms lasts `phase_length` moves, and starts in a corner with its target in the
opposite one. The last step pays 1 if both targets were touched. An observation is the position,
the phase as a one-hot, and the target's position (zero in the empty room), all from 0 to 1. It
does not say whether the key is held.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from loopdt.envs.batch import Step
from loopdt.envs.room_picture import draw_rooms
from loopdt.specs.arrays import Array
from loopdt.specs.environment import FALLBACK_STEP_LIMIT
from loopdt.specs.errors import InputError

PHASES = 3

_MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])  # up, right, down, left
_CORNERS = np.array([(0, 0), (1, 0), (0, 1), (1, 1)])
_HAS_TARGET = np.array([True, False, True])


class KeyToDoorBatch:
    """The rules, over arrays of episodes. A seed's remainder by the layouts picks one."""

    def __init__(self, room_size: int, phase_length: int, corners: Sequence[int]) -> None:
        self.edge, self.phase_length = room_size - 1, phase_length
        self.starts = _CORNERS[list(corners)] * self.edge

    def reset(self, seeds: Array) -> Array:
        choices = len(self.starts)
        corners = np.stack(np.unravel_index(seeds % choices**PHASES, (choices,) * PHASES), axis=1)
        # Each room has its own position, so a change of phase needs no work.
        self.positions = self.starts[corners]
        self.targets = (self.edge - self.positions) * _HAS_TARGET[:, None]
        self.touched = np.tile(~_HAS_TARGET, (len(seeds), 1))
        self.timestep = 0
        return self._observe(np.arange(len(seeds)))

    def step(self, running: Array, actions: Array) -> Step:
        phase = self._phase
        moved = _move(self.positions[running, phase], actions, self.edge)
        self.positions[running, phase] = moved
        self.touched[running, phase] |= (moved == self.targets[running, phase]).all(1)
        self.timestep += 1
        over = np.full(len(running), self.timestep == PHASES * self.phase_length)
        rewards = (over & self.touched[running].all(1)).astype(np.float64)
        return Step(self._observe(running), rewards, over, np.zeros_like(over), rewards)

    def close(self) -> None:
        pass

    def draw(self, episode: int) -> Array:
        position, targets = self.positions[episode, self._phase], self.targets[episode]
        return draw_rooms(self.edge + 1, self._phase, position, targets, self.touched[episode])

    @property
    def _phase(self) -> int:
        return min(self.timestep // self.phase_length, PHASES - 1)

    def _observe(self, running: Array) -> Array:
        observations = np.zeros((len(running), 7), np.float32)
        observations[:, :2] = self.positions[running, self._phase] / self.edge
        observations[:, 2 + self._phase] = 1
        observations[:, 5:] = self.targets[running, self._phase] / self.edge
        return observations


class KeyToDoorSolver:
    """Moves along a shortest path to the target."""

    def act(self, running: Array, observations: Array, rewards: Array) -> Array:
        return ((observations[:, 5:] - observations[:, :2]) @ _MOVES.T).argmax(1)


def walks(
    observations: Array, actions: Array, episodes: int, room_size: int
) -> tuple[Array, Array]:
    """The cells that recorded episodes visited, and their targets (NaN in the empty room).

    The shapes are (episodes, phases, phase_length + 1, 2) and (episodes, phases, 2).
    """
    cells = (observations * (room_size - 1)).round().reshape(episodes, PHASES, -1, 7)
    # Where a room's last move leads is never observed, since the next room starts at once.
    last_moves = actions.reshape(episodes, PHASES, -1)[..., -1:]
    ends = _move(cells[:, :, -1:, :2], last_moves, room_size - 1)
    targets = np.where(_HAS_TARGET[:, None], cells[:, :, 0, 5:], np.nan)
    return np.concatenate([cells[..., :2], ends], axis=2), targets


def touches(observations: Array, actions: Array, episodes: int, room_size: int) -> Array:
    """(episodes, 2) the steps whose moves first touch the key and the door, or else -1."""
    cells, targets = walks(observations, actions, episodes, room_size)
    arrivals = (cells[:, :, 1:] == targets[:, :, None]).all(-1)
    steps = arrivals.argmax(-1) + arrivals.shape[-1] * np.arange(PHASES)
    return np.where(arrivals.any(-1), steps, -1)[:, _HAS_TARGET]


def chances_of_random_play(
    observations: Array, actions: Array, episodes: int, room_size: int
) -> Array:
    """(episodes, steps) the exact chance of success from each state on, if moves are uniform."""
    cells, targets = walks(observations, actions, episodes, room_size)
    moves = cells.shape[2] - 1
    # reach[n, x, y] is the chance of touching the corner (0, 0) from (x, y) within n moves.
    grid = np.indices((room_size, room_size)).transpose(1, 2, 0)
    x, y = np.moveaxis(_move(grid[:, :, None], np.arange(len(_MOVES)), room_size - 1), -1, 0)
    reach = np.zeros((moves + 1, room_size, room_size))
    reach[:, 0, 0] = 1
    for left in range(1, moves + 1):
        reach[left] = np.maximum(reach[left], reach[left - 1][x, y].mean(-1))

    chances, steps = np.ones((episodes, PHASES * moves)), np.arange(PHASES * moves)
    for phase in np.flatnonzero(_HAS_TARGET):
        away = abs(cells[:, phase] - targets[:, phase, None]).astype(int)
        touched = (away == 0).all(-1).cumsum(1) > 0
        own = np.where(touched, 1, reach[moves - np.arange(moves + 1), away[..., 0], away[..., 1]])
        chances *= own[:, (steps - phase * moves).clip(0, moves)]
    return chances


def _move(positions: Array, actions: Array, edge: int) -> Array:
    return (positions + _MOVES[actions]).clip(0, edge)


class KeyToDoorEnv(gymnasium.Env[Array, np.int64]):
    """One episode at a time. `reset(seed=s)` starts layout `s % layouts`; no seed draws one."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012 (Gymnasium's)

    def __init__(
        self,
        room_size: int = 3,
        phase_length: int = 9,
        corners: Sequence[int] = (0, 1, 2, 3),
        render_mode: str | None = None,
    ) -> None:
        if not (isinstance(room_size, int) and isinstance(phase_length, int) and room_size > 1):
            raise InputError(
                f"room_size={room_size!r} and phase_length={phase_length!r} must be integers, "
                "with room_size at least 2."
            )
        if phase_length < (needed := 2 * (room_size - 1)):
            raise InputError(
                f"A room of size {room_size} needs a phase_length of {needed} or more."
            )
        self.horizon = PHASES * phase_length
        if self.horizon > FALLBACK_STEP_LIMIT:
            raise InputError(
                f"phase_length={phase_length} makes episodes of {self.horizon:,} steps, and the "
                f"limit is {FALLBACK_STEP_LIMIT:,}. Use at most {FALLBACK_STEP_LIMIT // PHASES}."
            )
        listed = corners if isinstance(corners, list | tuple) else ()
        known = [corner for corner in range(len(_CORNERS)) if corner in listed]
        if not known or len(known) < len(corners):
            raise InputError(f"corners must be some of 0, 1, 2 and 3, each once, not {corners}.")
        self.room_size, self.phase_length, self.corners = room_size, phase_length, known
        self.render_mode = render_mode
        self.layouts = len(known) ** PHASES
        self.observation_space = Box(0, 1, (7,), np.float32)
        self.action_space = Discrete(len(_MOVES))
        self._episode = self.make_batch()

    def make_batch(self) -> KeyToDoorBatch:
        return KeyToDoorBatch(self.room_size, self.phase_length, self.corners)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        layout = int(self.np_random.integers(self.layouts)) if seed is None else seed % self.layouts
        return self._episode.reset(np.array([layout]))[0], {"layout": layout}

    def step(self, action: np.int64) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(action):
            raise InputError(f"A Key-to-Door action is 0, 1, 2 or 3, not {action!r}.")
        step = self._episode.step(np.array([0]), np.array([action]))
        info = {"is_success": bool(step.successes[0])}
        return step.observations[0], float(step.rewards[0]), bool(step.terminated[0]), False, info

    def render(self) -> Any:
        return self._episode.draw(0) if self.render_mode else None
