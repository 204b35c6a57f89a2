"""Estimates the host memory that training needs, before any of it is allocated."""

import math

from gymnasium.spaces import Box

from loopdt.data.episodes import Episodes
from loopdt.models.cache import TOKENS_PER_STEP
from loopdt.runs.config import RunConfig
from loopdt.specs.memory import check_memory
from loopdt.specs.spaces import choice_counts

_FLOAT_BYTES = 4
_COPIES_PER_PARAMETER = 6  # weight, gradient, two AdamW moments, and a checkpoint being written
# The values that one block application saves for the backward pass, per token.
_VALUES_PER_WIDTH, _VALUES_PER_FEED_FORWARD_WIDTH, _VALUES_PER_ATTENTION_WEIGHT = 8, 2, 3
_CRITIC_METHOD_NETWORKS = 3  # a policy and two critics


def check_training_memory(
    config: RunConfig, episodes: Episodes, on_host: bool, world_size: int
) -> None:
    """Raises `InputError` if a lower estimate of the peak memory exceeds the limit.

    Args:
        on_host: Whether training runs on the CPU. A GPU holds the activations itself.
        world_size: The number of processes that share each batch.
    """
    model, method = config.model, config.method
    batch_size = config.data.batch_size // world_size
    if config.data.windows == "epochs":
        batch_size = min(batch_size, len(episodes))
    observation_size = sum(part.count or part.size for part in episodes.layout.numbers.parts)
    space = episodes.action_space
    action_size = math.prod(space.shape) if isinstance(space, Box) else sum(choice_counts(space))
    parameters = activations = 0
    window_length, names = 1, []
    if config.transformer:
        window_length = min(model.context_length, int(episodes.lengths.max()))
        width, inner = model.width, model.feed_forward_width or 4 * model.width
        tokens = TOKENS_PER_STEP * window_length
        parameters += model.blocks * (4 * width + 2 * inner) * width
        parameters += (observation_size + 2 * action_size + model.max_timesteps) * width
        per_token = _VALUES_PER_WIDTH * width + _VALUES_PER_FEED_FORWARD_WIDTH * inner
        per_token += _VALUES_PER_ATTENTION_WEIGHT * model.heads * tokens
        depth = model.blocks * min(model.loops, config.training.gradient_loops or model.loops)
        # The last block application computes only the state tokens.
        activations += batch_size * (depth * tokens - 2 * window_length) * per_token
        names += ["width", "blocks", "loops", "context_length"]
    if config.reads("hidden_width"):
        networks = _CRITIC_METHOD_NETWORKS if config.reads("target_rate") else 1
        width, layers = method.hidden_width, method.hidden_layers
        parameters += networks * (observation_size + (layers - 1) * width + action_size) * width
        activations += networks * batch_size * layers * width
        names += ["hidden_width", "hidden_layers"]
    pixel_count = sum(part.size for part in episodes.layout.images)
    inputs = batch_size * window_length * (observation_size + pixel_count + action_size)
    values = inputs + _COPIES_PER_PARAMETER * parameters + activations * on_host
    settings = config.settings()
    listing = ", ".join(f"{name}={settings[name]}" for name in [*names, "batch_size"])
    check_memory(_FLOAT_BYTES * values, f"Training with {listing}", "Reduce one of them.")
