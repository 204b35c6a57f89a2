"""Builds the network and the learner of the method that a run's settings name."""

from dataclasses import replace

from gymnasium.spaces import Box

from loopdt.baselines.awr import AdvantageWeightedRegression
from loopdt.baselines.bear import Bear
from loopdt.baselines.brac import BehaviorRegularizedActorCritic
from loopdt.baselines.cloning import BehaviorCloning, PercentileCloning, ReturnConditionedCloning
from loopdt.baselines.core import Method, QLearning
from loopdt.baselines.cql import ConservativeQLearning, DiscreteConservativeQLearning
from loopdt.baselines.guided import GuidedLearner
from loopdt.baselines.iql import ImplicitQLearning
from loopdt.baselines.learner import BaselineLearner
from loopdt.data.clipping import clip_outliers
from loopdt.data.episodes import Episodes
from loopdt.data.split import Split
from loopdt.data.windows import Sampler, Windows
from loopdt.models.config import FeedForwardConfig, ModelConfig
from loopdt.models.graphs import require_cuda
from loopdt.policy.info import TRANSFORMER_METHODS
from loopdt.policy.policy import Policy
from loopdt.runs.config import RunConfig
from loopdt.specs.errors import InputError
from loopdt.specs.seeds import Stream, draw_seeds
from loopdt.training.learner import PolicyLearner, TransformerLearner

_CLONING: dict[str, type[Method]] = {
    "bc": BehaviorCloning,
    "percent-bc": PercentileCloning,
    "rvs": ReturnConditionedCloning,
}
_DISCRETE: dict[str, type[Method]] = {**_CLONING, "cql": DiscreteConservativeQLearning}
_CONTINUOUS: dict[str, type[Method]] = {
    **_CLONING,
    "cql": ConservativeQLearning,
    "bear": Bear,
    "brac-v": BehaviorRegularizedActorCritic,
    "awr": AdvantageWeightedRegression,
    "iql": ImplicitQLearning,
}


def network_config(config: RunConfig, episodes: Episodes) -> ModelConfig | FeedForwardConfig:
    if config.transformer:
        return config.model
    kind = _baseline(config, episodes)
    return FeedForwardConfig(
        width=config.method.hidden_width,
        layers=config.method.hidden_layers,
        frame_stack=config.model.frame_stack,
        squash_actions=issubclass(kind, QLearning),
        horizon=int(episodes.lengths.max()) if kind is ReturnConditionedCloning else None,
    )


def make_learner(
    config: RunConfig, policy: Policy, episodes: Episodes, split: Split
) -> PolicyLearner:
    training = config.training
    seed = int(draw_seeds(training.seed, Stream.WEIGHTS, 2)[1])  # the first is the policy's
    if config.scaling.clip_outliers:
        episodes = clip_outliers(episodes)
    if config.data.delayed_reward:
        episodes = episodes.with_delayed_reward()
    if config.transformer:
        windows = Windows(episodes, config.model.context_length, config.model.frame_stack)
        if config.session.data_on_device and policy.device.type != "cpu":
            windows.move_to(policy.device)
        sampler = Sampler(windows, split.training, config.data, training.seed)
        policy.info = replace(policy.info, success_oversampling=sampler.success_oversampling)
        _span_return_head(policy, episodes)
        if config.method.method == "guided":
            return GuidedLearner(policy, sampler, split.validation, training, config.method, seed)
        learner = TransformerLearner(policy, sampler, split.validation, training)
        if config.session.cuda_graphs:
            require_cuda(policy.device)
            learner.use_graphs()
        return learner
    method = _baseline(config, episodes)(policy, episodes, split.training, config.method, seed)
    return BaselineLearner(policy, method, split.validation, config.data.batch_size, training)


def _span_return_head(policy: Policy, episodes: Episodes) -> None:
    if head := policy.transformer("A return head").return_head:
        scale = policy.scaling.return_scale.item()
        head.span(*(bound / scale for bound in episodes.get_return_to_go_range()))


def _baseline(config: RunConfig, episodes: Episodes) -> type[Method]:
    name = config.method.method
    methods = _CONTINUOUS if isinstance(episodes.action_space, Box) else _DISCRETE
    if name not in methods:
        raise InputError(
            f"{name} needs continuous actions, and the data's are discrete. Choose from: "
            f"{', '.join([*TRANSFORMER_METHODS, *methods])}."
        )
    return methods[name]
