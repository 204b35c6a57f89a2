"""An environment together with what loopdt knows about it."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
from gymnasium.wrappers import TimeLimit

from loopdt.envs import imports
from loopdt.envs.batch import BatchActor, EnvironmentBatch, GymnasiumBatch
from loopdt.envs.key_chain import KeyChainEnv, KeyChainSolver
from loopdt.envs.key_to_door import KeyToDoorEnv, KeyToDoorSolver
from loopdt.envs.step_limit import ProgressReportingBatch
from loopdt.specs import atari
from loopdt.specs.arrays import Array
from loopdt.specs.d4rl import BODIES, normalized_score
from loopdt.specs.environment import (
    BUILT_IN_PACKAGES,
    FALLBACK_STEP_LIMIT,
    Environment,
    get_package,
    is_same_environment,
)
from loopdt.specs.errors import InputError, LoopdtWarning, require_extra
from loopdt.specs.observations import Layout
from loopdt.specs.requirements import describe_unmet_requirements
from loopdt.specs.settings import checked
from loopdt.specs.spaces import supported_action_space


class Task:
    """Builds the environment once, so that a wrong name or space is refused before any work."""

    def __init__(self, environment: Environment) -> None:
        self.game = environment.game
        """Of an Atari task."""
        self.environment = environment
        self._kwargs: dict[str, Any] = dict(environment.kwargs)
        needs_mujoco = environment.id in BODIES or _is_gymnasiums_mujoco(environment.id)
        if self.game:
            require_extra("atari", environment.id, "ale_py")
        elif needs_mujoco:
            require_extra("mujoco", environment.id)
        with _wrap_make_errors(environment.id):
            self._registered_name = imports.ensure_registered(environment.id)
            with imports.isolate_imports(self._registered_name):
                if needs_mujoco:
                    _take_mujoco_warnings()
                with self._make() as env:
                    observation_space, action_space = env.observation_space, env.action_space
        self.layout = Layout.of_space(observation_space)
        self.action_space = supported_action_space(action_space)
        assert env.spec is not None
        self.step_limit: int | None = env.spec.max_episode_steps
        if self.layout.images and not self.game and get_package(env.spec.entry_point) == "ale_py":
            _warn(
                f"{environment.id} gets no Atari preprocessing and no normalized score. Use "
                f"ALE/{env.spec.name.removesuffix('NoFrameskip')}-v5 for both."
            )

        self.normalize: Callable[[float], float] | None = None
        """From a return to a score, where 0 is random play and 100 an expert."""
        # Keyword arguments make another task, which D4RL's figures do not describe.
        self.body = None if environment.kwargs else BODIES.get(env.spec.id)
        known = self.body.reference_returns if self.body else atari.REFERENCE_RETURNS.get(self.game)
        if unmet := describe_unmet_requirements(environment.requirements):
            _warn(
                f"The data requires {unmet}. The dynamics of {environment.id} may differ from the "
                "data's, so returns may not be comparable and get no normalized score. Install "
                "the required versions to reproduce them."
            )
        elif references := environment.reference_returns or known:
            self.normalize = partial(normalized_score, references)

        rules = env.unwrapped
        self.drawable = "rgb_array" in rules.metadata.get("render_modes", ())
        package = get_package(env.spec.entry_point)
        self.is_built_in = package in BUILT_IN_PACKAGES and not env.spec.additional_wrappers
        """Whether stepping it runs none of the user's code."""
        self.thread_safe = (
            self.is_built_in
            and rules.render_mode is None
            and type(rules).__module__.startswith(("gymnasium.envs.mujoco.", "loopdt."))
        )
        """Others may draw from a global generator, and threads would make their order vary."""

        self.layouts: int | None = None
        """How many distinct starts there are, if a seed's remainder by that number picks one."""
        self.solver: Callable[[int], BatchActor] | None = None
        """Makes a scripted actor for a number of episodes."""
        self.groups: dict[str, Callable[[Array], Array]] = {}
        """What results break down by, and how to tell it from episodes' seeds."""
        self.room_size: int | None = None
        """Of a task whose paths can be drawn on a grid."""
        self.min_episode_length = 1
        """A lower bound that is known without a rollout."""
        unchanged = self.step_limit is None and not env.spec.additional_wrappers
        if type(rules) is KeyToDoorEnv:
            self.layouts, self.solver = rules.layouts, lambda _: KeyToDoorSolver()
            self.room_size = rules.room_size if unchanged else None
            self.min_episode_length = min(rules.horizon, self.step_limit or rules.horizon)
        elif type(rules) is KeyChainEnv:
            self.solver, self.groups = KeyChainSolver, {"hops": rules.make_batch().hops}

        self._native_batch: Callable[[], EnvironmentBatch] | None = None
        if unchanged and (type(rules) is KeyToDoorEnv or type(rules) is KeyChainEnv):
            self._native_batch = rules.make_batch

    @property
    def batch_limit(self) -> int:
        """The most episodes to run at once. Each Gymnasium instance may hold megabytes."""
        return 8192 if self._native_batch else 32 if self.layout.images else 128

    def make_batch(self) -> EnvironmentBatch:
        if self._native_batch:
            return self._native_batch()
        if self.game:
            from loopdt.envs.atari import AtariBatch

            return AtariBatch(self.make_one, self.layout)
        return self.make_gymnasium_batch(self.make_one)

    def make_gymnasium_batch(
        self, make_env: Callable[[], gymnasium.Env[Any, Any]]
    ) -> EnvironmentBatch:
        """A batch of the instances that `make_env` returns, which may wrap those of `make_one`."""
        batch = GymnasiumBatch(make_env, self.layout)
        if self.step_limit or self.game or self._native_batch:
            return batch
        return ProgressReportingBatch(batch, self.environment)

    def match_observations(self, layout: Layout, owner: str) -> Array:
        """Where the environment's observations hold each of `layout`'s numbers."""
        places = layout.columns_in(self.layout)
        if places is None:
            raise InputError(
                f"{self.environment} has observations of {self.layout}, but {owner} has "
                f"{layout}. Name the environment that the data came from."
            )
        if layout.named and len(layout.parts) > 1 and not self.layout.named:
            warnings.warn(
                f"{self.environment} does not name the numbers of its observation. They are taken "
                f"to be {', '.join(part.name for part in layout.parts)}, in that order.",
                LoopdtWarning,
                stacklevel=2,
            )
        return places

    def make_one(self, **extra: Any) -> gymnasium.Env[Any, Any]:
        with _wrap_make_errors(self.environment.id):
            env = self._make(disable_env_checker=True, **extra)
        return env if self.step_limit or self.game else TimeLimit(env, FALLBACK_STEP_LIMIT)

    def _make(self, **extra: Any) -> gymnasium.Env[Any, Any]:
        if not self.game:
            return gymnasium.make(self._registered_name, **self._kwargs | extra)
        from loopdt.envs.atari import AtariGame  # an extra

        return AtariGame(self.game, self.environment.rules, extra.get("render_mode"))


@contextmanager
def _wrap_make_errors(env_id: str) -> Iterator[None]:
    """Converts whatever an environment's module or constructor raises into an `InputError`."""
    try:
        yield
    except Exception as error:
        cause = str(error)
        if not isinstance(error, InputError | gymnasium.error.Error):
            cause = f"{type(error).__name__}: {cause}".removesuffix(": ")
        if current_id := atari.suggest_current_id(env_id):
            cause = f"{cause.rstrip('.')}. Use {current_id}, which needs the atari extra."
        raise InputError(f"Cannot make the environment {env_id}: {cause}") from error


def _warn(message: str) -> None:
    warnings.warn(message, LoopdtWarning, stacklevel=3)


def _is_gymnasiums_mujoco(env: str) -> bool:
    spec = gymnasium.registry.get(env)
    return spec is not None and str(spec.entry_point).startswith("gymnasium.envs.mujoco.")


def _take_mujoco_warnings() -> None:
    """MuJoCo would print one again for each instance, and log it to a file where the user works."""
    import mujoco

    if mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(lambda text: warnings.warn(f"MuJoCo: {text}", stacklevel=1))


def choose_environment(
    env: str | None, kwargs: Mapping[str, Any] | None, stored: Environment | None
) -> Environment:
    """Returns the environment that the user passed, or else the one that a file stores.

    Args:
        env: An id that the user passed. Its module is imported, so it must not come from a file.
        kwargs: Keyword arguments that the user passed. They are merged over the stored ones.
        stored: From a dataset or a policy. It is ignored if `env` is another environment.
    """
    if env is None and stored is None:
        raise InputError("The data did not say which environment it is from. Give --env.")
    fields = {"id": stored.id if env is None and stored else env, "kwargs": kwargs or {}}
    environment: Environment = checked(Environment, fields, "environment")
    if env is not None and not environment.game:
        with _wrap_make_errors(env):
            imports.import_user_module(env)
    if stored and is_same_environment(stored.id, environment.id):
        environment = _merge_environments(stored, environment)
    return environment.spelled_out()


def find_step_limit(env: str | None, kwargs: Mapping[str, Any] | None) -> int | None:
    """Returns the step limit of an environment that the user passed, for reading its log.

    It returns None if the environment cannot be made without the log's own keyword arguments. Any
    error is reported when the two are matched.
    """
    if env is None:
        return None
    with suppress(InputError), warnings.catch_warnings(action="ignore"):
        return Task(choose_environment(env, kwargs, None)).step_limit
    return None


def _merge_environments(stored: Environment, overrides: Environment) -> Environment:
    imports.check_stored_kwargs(
        {name: value for name, value in stored.kwargs.items() if name not in overrides.kwargs}
    )
    kwargs = stored.kwargs | overrides.kwargs
    if kwargs == stored.kwargs:
        return replace(stored, id=overrides.id)
    # The reference returns were measured with the stored keyword arguments.
    return replace(stored, id=overrides.id, kwargs=kwargs, reference_returns=None)
