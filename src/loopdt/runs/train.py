"""From episodes to a trained policy."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from gymnasium.spaces import Box

from loopdt.acting.evaluation import episode_seeds, score
from loopdt.acting.playing import check_spaces
from loopdt.data.episodes import Episodes
from loopdt.data.load import load_episodes
from loopdt.data.split import split_episodes
from loopdt.data.summary import summarize
from loopdt.envs.task import Task, find_step_limit
from loopdt.files import StrPath
from loopdt.policy.info import PolicyInfo
from loopdt.policy.policy import Policy
from loopdt.runs.config import RunConfig, check_names, read_toml
from loopdt.runs.folder import open_run
from loopdt.runs.matching import (
    check_observation_timing,
    match_environment,
    match_policy,
    warn_of_clipping,
    warn_of_outliers,
)
from loopdt.runs.memory import check_training_memory
from loopdt.runs.methods import make_learner, network_config
from loopdt.runs.migration import read_version_1_values
from loopdt.runs.recipes import configure
from loopdt.runs.record import identity
from loopdt.specs.errors import InputError, require_extra
from loopdt.specs.seeds import Stream, draw_seeds
from loopdt.specs.version import installed_versions
from loopdt.training.hardware import choose_device
from loopdt.training.learner import PolicyLearner
from loopdt.training.loop import Progress, fit
from loopdt.training.team import Team, launched_team
from loopdt.training.trackers import open_trackers

OnStep = Callable[[int, Mapping[str, float]], None]

_ROLLOUT_EPISODES = 10


def train(
    episodes: Episodes | StrPath,
    out: StrPath | None = None,
    *,
    env: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    preset: str | None = None,
    config: StrPath | None = None,
    init: Policy | StrPath | None = None,
    on_step: OnStep | None = None,
    **settings: Any,
) -> Policy:
    """Train a policy, or resume the run in `out` if it has the same data and settings.

    Under `torchrun`, the processes share each batch, and the first keeps the folder.

    Args:
        episodes: The data, or a path for `load_episodes`.
        out: The run's folder. Without one, nothing is kept on disk.
        env: The Gymnasium id to act in. By default, the one that the data records.
        preset: "key-chain", "looped-study", "paper-atari" or "paper-gym", in place of the default
            recipe.
        config: A TOML file of settings. It overrides the recipe, and `settings` override it.
        init: A run or a policy to fine-tune. It gives the model and the scaling.
        on_step: Called after each step with its number and any metrics logged at it.
        settings: Such as `method`, `loops`, `steps` and `seed`. `docs/settings.md` lists them.
    """
    output_directory = Path(out) if out else None
    run = Run.prepare(
        episodes,
        env,
        env_kwargs,
        preset,
        config,
        settings,
        init,
        shared=True,
        output_directory=output_directory,
    )
    with ExitStack() as stack:
        run.fit(Path(out or stack.enter_context(TemporaryDirectory())), on_step)
    return run.policy


class _Keeper(NamedTuple):
    """What the training loop hands its results to. By default, nothing."""

    log: Callable[[Mapping[str, Any]], None] = lambda line: None
    save: Callable[[Progress], None] = lambda progress: None
    play: Callable[[], Mapping[str, float]] | None = None


@dataclass
class Run:
    """Everything that training needs, checked and built, with nothing written yet."""

    config: RunConfig
    description: dict[str, Any]
    policy: Policy
    learner: PolicyLearner
    task: Task | None
    team: Team

    @classmethod
    def prepare(
        cls,
        data: Episodes | StrPath,
        env: str | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        preset: str | None = None,
        config_file: StrPath | None = None,
        settings: Mapping[str, Any] | None = None,
        init: Policy | StrPath | None = None,
        *,
        shared: bool = False,
        output_directory: Path | None = None,
    ) -> Run:
        """Checks the arguments, which are `train`'s, and builds the policy and its learner.

        Args:
            shared: Train together with any other processes that torchrun started.
            output_directory: The directory that `fit` will get. It is only read.
        """
        chosen = {**(read_toml(config_file) if config_file else {}), **(settings or {})}
        check_names(chosen)
        if isinstance(data, Episodes):
            episodes = data
        else:
            episodes = load_episodes(data, env_step_limit=find_step_limit(env, env_kwargs))
        start = init if init is None or isinstance(init, Policy) else Policy.load(init)
        if start and episodes.environment is None:
            episodes = replace(episodes, environment=start.info.environment)
        episodes, environment, task = match_environment(episodes, env, env_kwargs)
        if start:
            episodes = match_policy(episodes, start)
        if start or not episodes.action_space_inferred:
            warn_of_clipping(episodes)
        config, unclipped = configure(episodes, preset, chosen, start), episodes
        if config.data.clip_rewards:
            episodes = episodes.with_clipped_rewards()
        for tracker in config.session.track:
            require_extra(tracker, f"Tracking with {tracker}")
        team = launched_team(config.session.device) if shared else Team()
        if team.size > 1 and config.session.cuda_graphs:
            raise InputError("CUDA graphs are for one process. Turn cuda_graphs off.")
        read_stored = partial(read_version_1_values, episodes=episodes, method=config.method.method)
        stored = team.from_leader(lambda: read_stored(output_directory))
        if stored:
            config = configure(unclipped, preset, {**stored.settings, **chosen}, start)
        device, seed = choose_device(config.session.device), config.training.seed
        check_training_memory(config, episodes, device.type == "cpu", team.size)
        # A user's environment may drive hardware, so with `rollouts=0` it is never stepped.
        may_step = task and (config.session.rollouts or task.is_built_in)
        check_observation_timing(episodes, task if may_step else None)
        summary, action_space = summarize(episodes), episodes.action_space
        if config.scaling.clip_outliers:
            warn_of_outliers(summary)
        elif episodes.action_space_inferred and isinstance(action_space, Box) and not start:
            action_space = Box(episodes.actions.min(0), episodes.actions.max(0))
        fingerprint = stored.fingerprint if stored else episodes.fingerprint
        split = split_episodes(episodes, config.data, seed)

        info = PolicyInfo(
            target_return=stored.target_return if stored else episodes.return_range[1],
            return_range=episodes.return_range,
            delayed_reward=config.data.delayed_reward,
            clipped_rewards=episodes.rewards_clipped,
            # In Atari the likeliest action can wait for ever, as by never serving the ball.
            sample=bool(environment and environment.game),
            action_space_inferred=episodes.action_space_inferred,
            ignores_action_bounds=bool(start and start.info.ignores_action_bounds),
            action_names=episodes.action_names,
            environment=environment,
            data_fingerprint=fingerprint,
            data_origin=episodes.origin,
            method=config.method.method,
            steps_planned=config.training.steps,
        )
        policy = Policy(
            network_config(config, episodes),
            episodes.layout,
            action_space,
            info,
            seed=int(draw_seeds(seed, Stream.WEIGHTS, 1)[0]),
        )
        if start:
            policy.load_initial_weights(start)
            policy.scaling.fit_observation_bounds(episodes, config.scaling)
            if task:
                check_spaces(policy, task)
        else:
            squash = config.model.squash_actions
            policy.scaling.fit(episodes, split.training, config.scaling, squash)
        description = {
            "preset": preset,
            "init": start and start.fingerprint,
            "settings": config.settings(),
            "environment": environment and asdict(environment),
            "data": summary | {"fingerprint": fingerprint},
            "split": split.describe(episodes),
            "parameters": policy.parameter_count,
            "target_return": info.target_return,
        }
        learner = make_learner(config, policy.to(device), episodes, split)
        return cls(config, description, policy, learner, task, team)

    def fit(
        self,
        out: Path,
        on_step: OnStep | None = None,
        on_start: Callable[[int], None] | None = None,
    ) -> Progress:
        """Train to the last step in the folder `out`. `on_start` gets the step it starts from."""
        self.team.require_same(identity(self.description))
        with ExitStack() as stack:
            # Only the leader opens the folder, so the processes need no disk in common.
            keeper = _Keeper()

            def resume() -> tuple[Progress, dict[str, torch.Tensor]]:
                nonlocal keeper
                progress, keeper = self._open(out, stack)
                state = self.learner.state() if self.team.size > 1 else {}
                return progress, {name: each.cpu() for name, each in state.items()}

            progress, state = self.team.from_leader(resume)
            if not self.team.leads:
                self.learner.restore(state)
            self.learner.join(self.team)
            if on_start:
                on_start(progress.step)
            fit(
                self.learner,
                progress,
                self.config.training.steps,
                self.config.session,
                **keeper._asdict(),
                on_step=on_step or (lambda step, metrics: None),
            )
        self.policy.info = self.team.from_leader(lambda: self.policy.info)  # once it is saved
        return progress

    def _open(self, out: Path, stack: ExitStack) -> tuple[Progress, _Keeper]:
        session = self.config.session
        folder = stack.enter_context(open_run(out, self.description))
        progress = folder.resume(self.learner, self.policy)
        if progress.step == self.config.training.steps:
            return progress, _Keeper()
        folder.begin_session(
            {
                "from_step": progress.step,
                **asdict(session),
                "device": str(self.policy.device),
                "precision": self.learner.precision,
                "processes": self.team.size,
                "threads": torch.get_num_threads(),
                "versions": installed_versions(),
            }
        )
        run = out, folder.record["id"], self.config.settings(), progress.step
        sinks = [folder.log, *stack.enter_context(open_trackers(session.track, *run))]

        def log(line: Mapping[str, Any]) -> None:
            for sink in sinks:
                sink(line)

        save = partial(folder.save, self.learner, self.policy)
        return progress, _Keeper(log, save, partial(self._play, self.task) if self.task else None)

    def _play(self, task: Task) -> dict[str, float]:
        count = self.config.session.rollout_episodes or task.layouts or _ROLLOUT_EPISODES
        seeds = episode_seeds(task, self.config.training.seed, Stream.ROLLOUTS, count)
        graphs = self.config.session.cuda_graphs
        targets, options = (
            [self.policy.choose_target(None)],
            self.policy.actor_options(cuda_graphs=graphs),
        )
        result = vars(score(self.policy, task, seeds, targets, options)[0])
        names = ("return_mean", "normalized_score", "success_rate")
        return {f"rollout_{name}": result[name] for name in names if result[name] is not None}
