"""Progress reports for an environment that has no step limit, and so may never end an episode."""

import logging
import time
import warnings

from loopdt.envs.batch import EnvironmentBatch, Step
from loopdt.specs.arrays import Array
from loopdt.specs.environment import FALLBACK_STEP_LIMIT, Environment
from loopdt.specs.errors import LoopdtWarning

_logger = logging.getLogger(__name__)

_WARNING_STEP = 1000
_PROGRESS_INTERVAL_STEPS, _PROGRESS_INTERVAL_SECONDS = 10_000, 10


class ProgressReportingBatch:
    """Warns once when an episode gets long, and logs progress. Short episodes report nothing."""

    def __init__(self, batch: EnvironmentBatch, environment: Environment) -> None:
        self._batch, self._environment = batch, environment
        self._has_warned = False
        self._episode_count = 0

    def reset(self, seeds: Array) -> Array:
        observations = self._batch.reset(seeds)
        self._episode_count += len(seeds)
        self._timestep, self._last_report_time = 0, time.monotonic()
        return observations

    def step(self, running: Array, actions: Array) -> Step:
        if self._timestep == _WARNING_STEP and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self._environment} has no step limit, and an episode has passed "
                f"{_WARNING_STEP:,} steps. Episodes are truncated at {FALLBACK_STEP_LIMIT:,} "
                """steps. To set a limit, pass --env-kwargs '{"max_episode_steps": N}'.""",
                LoopdtWarning,
                stacklevel=1,
            )
        self._timestep += 1
        now = time.monotonic()
        if (
            self._timestep % _PROGRESS_INTERVAL_STEPS == 0
            or now - self._last_report_time > _PROGRESS_INTERVAL_SECONDS
        ):
            self._last_report_time = now
            # At this level Python prints a record even if the program has not configured logging.
            _logger.warning(
                f"Step {self._timestep:,} of at most {FALLBACK_STEP_LIMIT:,}: {len(running):,} "
                f"episode(s) running, {self._episode_count - len(running):,} finished."
            )
        return self._batch.step(running, actions)

    def close(self) -> None:
        self._batch.close()
