"""The default recipe: settings for a data set, before the user's own."""

import math
from dataclasses import asdict

import numpy as np
from gymnasium.spaces import Box

from loopdt.baselines.cloning import best_episodes
from loopdt.data.balancing import has_repeated_success
from loopdt.data.episodes import Episodes
from loopdt.policy.info import TRANSFORMER_METHODS
from loopdt.policy.policy import Policy
from loopdt.runs.config import RunConfig
from loopdt.runs.presets import MAX_TIMESTEPS, PRESETS, Settings
from loopdt.specs.errors import InputError, unknown
from loopdt.specs.images import SMALLEST_SIDE, dimensions

_FEWEST_STEPS, _MOST_STEPS, _SMALL_DATA = 1500, 20_000, 10_000
_FRAME_STACK = 4
_EPISODES_PER_TIMESTEP = 100
_TIMESTEP_SETTINGS = "max_timesteps", "timestep_stride"
# Over this many steps, the window slides for nearly all of an episode, and time is told in stages.
_LONG_EPISODE, _STAGES = 100, 10
_NEGLIGIBLE_STEP_FRACTION = 0.05
# On less data, a tilt by return leaves too few episodes to learn from.
_ENOUGH_TO_TILT, _TILT_LEVEL = 100_000, 0.5
# Balanced sampling shows scarce successes over and over. A longer, freer run learns their
# chance moves by heart, and its likeliest action then goes astray.
_FOR_SCARCE_SUCCESSES = {"steps": 500, "dropout": 0.3}
_SCARCE_SHARE, _SCARCE_STEPS = 0.1, 20_000
# A handful needs more restraint still. On more, that only loosens the hold of the target.
_FOR_A_HANDFUL = {"steps": 500, "dropout": 0.5, "learning_rate": 6e-3, "weight_decay": 1.0}
_HANDFUL_STEPS = 3000
_FOR_FINE_TUNING = {"learning_rate": 1e-4}  # the rate that the paper trains at
_FREE_IN_FINE_TUNING = {
    *("loops", "context_length", "local_attention", "dropout", "delayed_reward"),
    *("method", "return_head", "next_state_head"),
}
_FOR_BASELINES: dict[str, Settings] = {
    "brac-v": {"penalty_weight": 1.0},
    "awr": {"inverse_temperature": 1.0},
}
# At the papers' rates, values take most of a short run to travel back along an episode.
_FOR_QUICK_CRITICS = {"critic_learning_rate": 1e-3, "target_rate": 0.02}
_FOR_SHORT_RUNS = {"learning_rate": 1e-3, **_FOR_QUICK_CRITICS}
_SHORT_RUN = 100_000
_FOR_GUIDED = {
    **_FOR_QUICK_CRITICS,
    "discount": 0.995,  # a fall is decided long before it comes, and at 0.99 speed outweighs it
    "expectile": 0.9,
    "return_head": False,  # it takes no target
}
_NARROW_STARTS = 0.25  # of the spread of all starts, in any feature
# A step of the best episode pays about 4 in D4RL's tasks. IQL's code scales that to 1.
_LOCOMOTION_REWARD, _REWARD_SIZES = 4, {"iql": 1}


def configure(
    episodes: Episodes, preset: str | None, chosen: Settings, start: Policy | None = None
) -> RunConfig:
    """The named preset or the default recipe, with the user's settings over it.

    A policy to `start` from comes between the two.
    """
    if preset is not None and preset not in PRESETS:
        raise unknown("preset", preset, PRESETS)
    recipe = PRESETS[preset] if preset else _default
    inherited = _inherited(start) if start else {}
    if (method := {**inherited, **chosen}.get("method", "dt")) not in TRANSFORMER_METHODS:
        if preset or start:
            raise InputError("Presets and fine-tuning are for transformers, and not for baselines.")
        recipe = _baseline
    gentler = _FOR_FINE_TUNING if start and not preset else {}
    guided = _guided(episodes, chosen) if method == "guided" else {}
    if start and episodes.rewards_clipped and not start.info.clipped_rewards:
        raise InputError(
            "The data's rewards are clipped, but the policy to start from counts raw ones. Train "
            "that policy with --clip-rewards."
        )
    logged = {"clip_rewards": True} if episodes.rewards_clipped else {}
    chosen = {**gentler, **inherited, **guided, **chosen, **logged}
    config = RunConfig.from_settings({**recipe(episodes, chosen), **chosen})
    if config.data.clip_rewards:  # returns are then sized in other units
        clipped = episodes.with_clipped_rewards()
        config = RunConfig.from_settings({**recipe(clipped, chosen), **chosen})
    _check_images(episodes, config)
    # There is a learned vector for each place in that network's window.
    fixed = {"context_length"} if config.model.architecture == "atari" else set()
    for name, value in config.settings().items():
        if name not in _FREE_IN_FINE_TUNING - fixed and inherited.get(name, value) != value:
            raise InputError(
                f"The policy to start from has {name} = {inherited[name]}, and its weights depend "
                "on that. Leave the setting out."
            )
    return config


def _check_images(episodes: Episodes, config: RunConfig) -> None:
    if not episodes.layout.images:
        if config.model.frame_stack > 1:
            raise InputError(
                f"frame_stack is for images, and the observations are {episodes.layout}. An image "
                f"is uint8, with at least {SMALLEST_SIDE} pixels a side."
            )
    elif config.reads("discount"):
        raise InputError(
            f"{config.method.method} learns values, and its critic takes no images. Choose dt, "
            "bc, percent-bc or rvs."
        )
    elif config.model.next_state_head:
        raise InputError("The next-state head predicts numbers, and not images. Turn it off.")


def _inherited(start: Policy) -> Settings:
    scaling = start.scaling
    return {
        **asdict(start.transformer("Fine-tuning").config),
        "method": start.info.method,
        "normalize_observations": scaling.normalized,
        "return_scale": scaling.return_scale.item(),
        "delayed_reward": start.info.delayed_reward,
        "clip_rewards": start.info.clipped_rewards,
    }


def _default(episodes: Episodes, chosen: Settings) -> Settings:
    """The config classes' own defaults, and what is sized from the data."""
    chosen = {"return_head": True, **chosen}
    balanced = RunConfig.from_settings(chosen).data.balance_returns
    effort = {"steps": _training_steps(episodes), **(_restraint(episodes) if balanced else {})}
    given = RunConfig.from_settings({**effort, **chosen})
    blocks, loops = given.model.blocks, given.model.loops
    if "blocks" not in chosen:
        blocks = 3 if loops == 1 else 1
    long = _long(episodes)
    # A context that the user chose is for remembering, which needs attention that reaches across.
    local = long and "context_length" not in chosen and blocks * loops < given.model.context_length
    local = local and given.model.architecture == "gym"
    staged = long and chosen.keys().isdisjoint(_TIMESTEP_SETTINGS)
    tilted = balanced and long and episodes.steps >= _ENOUGH_TO_TILT
    return {
        **effort,
        **_timestep_table(episodes, staged),
        "return_head": given.model.return_head,
        "frame_stack": _frame_stack(episodes),
        "blocks": blocks,
        "local_attention": local,
        "balance_level": _TILT_LEVEL if tilted else None,
        "warmup_steps": min(given.training.warmup_steps, given.training.steps // 10),
        "return_scale": episodes.largest_return_to_go(),
    }


def _guided(episodes: Episodes, chosen: Settings) -> Settings:
    usual = _FOR_GUIDED["expectile"]
    if isinstance(episodes.action_space, Box) and chosen.get("expectile", usual) != usual:
        raise InputError("guided reads expectile only with discrete actions. Leave it out.")
    # A longer backup is quicker, but values the logger's next moves in place of the policy's.
    return {**_FOR_GUIDED, "backup_steps": 3 if _long(episodes) else 1}


def _long(episodes: Episodes) -> bool:
    return _get_horizon(episodes) > _LONG_EPISODE


def _get_horizon(episodes: Episodes) -> int:
    """Returns the longest episode's length, or the next if that one holds few of the steps."""
    lengths = np.sort(episodes.lengths)
    is_negligible = lengths[-1] < _NEGLIGIBLE_STEP_FRACTION * episodes.steps
    return int(lengths[-2 if is_negligible else -1])


def _frame_stack(episodes: Episodes) -> int:
    """Enough to show motion. With more channels than colours, frames are stacked already."""
    channels = [dimensions(part.shape)[2] for part in episodes.layout.images]
    return _FRAME_STACK if channels and max(channels) <= 3 else 1


def _timestep_table(episodes: Episodes, staged: bool) -> Settings:
    """A row is memorised, and not learned, unless many episodes and steps share it."""
    if len(episodes) < _EPISODES_PER_TIMESTEP:
        return {"max_timesteps": 1}
    if staged:
        stride = math.ceil(_get_horizon(episodes) / _STAGES)
        return {"max_timesteps": _STAGES, "timestep_stride": stride}
    longest = np.sort(episodes.lengths[episodes.is_representative])[-_EPISODES_PER_TIMESTEP:]
    return {"max_timesteps": min(int(longest[0]), MAX_TIMESTEPS)}


def _baseline(episodes: Episodes, chosen: Settings) -> Settings:
    """Each paper's losses and weights, with rates for a run of minutes."""
    # A step is far cheaper than a transformer's, unless both spend it on encoding images.
    factor = 1 if episodes.layout.images else 10
    given = RunConfig.from_settings({"steps": factor * _training_steps(episodes), **chosen})
    method, steps = given.method.method, given.training.steps
    scale = episodes.largest_return_to_go()
    if given.reads("discount"):
        # The papers' weights assume the size of reward that they had, whatever the data's units.
        scale /= _count_rewards_per_episode(episodes) * _REWARD_SIZES.get(
            method, _LOCOMOTION_REWARD
        )
    settings = {
        "steps": steps,
        "frame_stack": _frame_stack(episodes),
        "batch_size": 256,
        "warmup_steps": 0,
        "learning_rate": 3e-4 if given.reads("cloning_steps") else 1e-3,
        "cloning_steps": steps // 10,
        "return_scale": scale,
        "top_fraction": _top_fraction(episodes) if given.reads("top_fraction") else None,
        **(_FOR_SHORT_RUNS if given.reads("target_rate") and steps <= _SHORT_RUN else {}),
        **_FOR_BASELINES.get(method, {}),
    }
    return {name: value for name, value in settings.items() if given.reads(name)}


def _count_rewards_per_episode(episodes: Episodes) -> int:
    """Returns the most nonzero rewards in an episode: its length if dense, 1 for a goal reward."""
    counts = np.add.reduceat(episodes.rewards != 0, episodes.offsets[:-1], dtype=np.int64)
    return max(int(counts[episodes.is_representative].max()), 1)


def _top_fraction(episodes: Episodes) -> float:
    """The paper's tenth. If those episodes only started well, its next choice, a quarter."""
    starts = episodes.layout.numbers_of(episodes.observations)[episodes.offsets[:-1]]
    starts = starts.clip(*episodes.observation_range)
    best = best_episodes(episodes, np.arange(len(episodes)), 0.1)
    return 0.25 if (starts[best].std(0) < _NARROW_STARTS * starts.std(0)).any() else 0.1


def _training_steps(episodes: Episodes) -> int:
    """More data takes longer to fit, though far less than in proportion."""
    steps = _FEWEST_STEPS * math.sqrt(episodes.steps / _SMALL_DATA)
    return min(max(int(steps // 500) * 500, _FEWEST_STEPS), _MOST_STEPS)


def _restraint(episodes: Episodes) -> Settings:
    """What keeps scarce successes from being memorised. Nothing, if they are not scarce."""
    steps = episodes.lengths[episodes.successes].sum()
    limit = min(_SCARCE_SHARE * episodes.lengths.sum(), _SCARCE_STEPS)
    if (
        isinstance(episodes.action_space, Box)
        or not has_repeated_success(episodes)
        or steps >= limit
    ):
        return {}
    return _FOR_A_HANDFUL if steps < _HANDFUL_STEPS else _FOR_SCARCE_SUCCESSES
