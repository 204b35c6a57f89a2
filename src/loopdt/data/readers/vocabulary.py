"""The names that people and libraries give to the columns of a log."""

import re
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple


class Role(StrEnum):
    OBSERVATION = "observation"
    ACTION = "action"
    REWARD = "reward"
    COST = "cost"
    RETURN_TO_GO = "return_to_go"
    NEXT_OBSERVATION = "next_observation"
    TERMINATED = "terminated"
    TRUNCATED = "truncated"
    DONE = "done"
    NOT_DONE = "not_done"
    START = "start"
    EPISODE = "episode"
    STREAM = "stream"  # one of several environments or agents that were logged together
    STEP = "step"
    ROW_INDEX = "row_index"  # a data frame's index
    SPLITS = "splits"
    LENGTHS = "lengths"


REQUIRED = (Role.OBSERVATION, Role.ACTION, Role.REWARD)
OPTIONAL = tuple(role for role in Role if role not in REQUIRED)
VECTORS = (Role.OBSERVATION, Role.ACTION, Role.NEXT_OBSERVATION)
OBSERVATIONS = (Role.OBSERVATION, Role.NEXT_OBSERVATION)
REWARD_SOURCES = (Role.REWARD, Role.COST, Role.RETURN_TO_GO)
END_FLAGS = (Role.TERMINATED, Role.TRUNCATED, Role.DONE, Role.NOT_DONE)
IDS = (Role.EPISODE, Role.STREAM, Role.ROW_INDEX)

_EPISODE = ("episode", "ep", "trajectory", "traj", "rollout")
# Each name also stands for its plural, in any letter case and with any separator between its
# words. A role goes to the earliest line that the file has, and two names of a line are rivals.
NAMES = {
    Role.OBSERVATION: [
        "observation obs ob state state_feature current_state current_obs current_observation "
        "continuous_observation discrete_observation obs_t state_t",
        "feature state_id state_index old_state old_obs prev_state prev_obs",
        "s o s_t",
    ],
    Role.ACTION: [
        "action act ac action_taken chosen_action action_t",
        "continuous_action discrete_action",
        "action_id action_index action_idx",
        "action_name",
        "a a_t",
    ],
    Role.REWARD: ["reward rew rwd step_reward reward_t", "r r_t"],
    Role.COST: ["cost"],
    Role.RETURN_TO_GO: ["return_to_go returns_to_go reward_to_go rewards_to_go rtg"],
    Role.TERMINATED: ["terminated termination terminal is_terminal is_terminated absorbing"],
    Role.TRUNCATED: [
        "truncated truncation timeout timed_out is_truncated time_limit_truncated",
        "info_time_limit_truncated infos_time_limit_truncated",
    ],
    Role.DONE: [
        "done is_done episode_done episode_terminal is_last dones_float",
        "episode_end end_of_episode episode_over game_over finished is_end",
        "d",
    ],
    Role.NOT_DONE: ["not_done"],
    Role.START: ["episode_start is_first is_init is_start new_episode", "first"],
    Role.EPISODE: [
        " ".join(f"{each}_{end}" for each in _EPISODE for end in ("id", "index", "idx"))
        + " eps_id",
        " ".join(f"{each}_{end}" for each in _EPISODE for end in ("", "number", "num", "nr", "no")),
        "mdp_id collector_traj_id episode_count game_id trial_id",
        "trial",
    ],
    Role.STREAM: [
        "env_id env_index env_idx worker worker_id worker_index agent_id agent_index run_id "
        "env env_num run environment_id robot_id"
    ],
    Role.STEP: [
        "episode_step step_in_episode transition_number sequence_number frame_index",
        "step step_id step_index step_idx step_number step_num step_no step_count",
        "timestep",
        "t",
    ],
    Role.ROW_INDEX: ["row_index unnamed_0 index_level_0"],
    Role.SPLITS: ["indices split_indices episode_offset episode_boundaries", "index offset"],
    Role.LENGTHS: [
        "episode_length episode_len ep_len traj_length trajectory_length",
        "length len",
        "mask attention_mask valid",
    ],
}

ABOUT_A_VECTOR = frozenset(
    """confidence count counts dim dims dist done entropy hash id in index keys label log logit
    logits logp logprob mask max mean meaning min name names noise norm out prev previous prob
    probabilities probability probs return reward shape size space std step time timestamp type
    value values var visits""".split()  # noqa: SIM905
)
"""Words that make `state_value` or `action_prob` a remark on a vector, not a part of it."""

_RANKS = {
    name.replace("_", ""): (role, rank)
    for role, lines in NAMES.items()
    for rank, line in enumerate(lines)
    for name in line.split()
}
_LONGEST_NAME = 5  # words
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+")
_NEXT = re.compile(
    r"(?i:^new(?=[\W_]?(?:obs|state))|(?<![a-z])next|(?<=[a-z_])prime\b)|Next"
    r"|(?<=_t)(?:p1|\+1|1)(?!\d)|'|(?<=^state)_$|(?<=^obs)_$|(?<=^s)_$"
)
_UNIT = re.compile(r"\s+[(\[][^\d)\]]*[)\]]\s*$")
_NUMBERS = re.compile(r"(?:(?:^|[\W_])\d{1,9}[\])]?){1,4}$")
_NESTED_NUMBERS = re.compile(r"(?:(?:^|[/.\[])\d{1,9}\]?){1,4}$")


class Name(NamedTuple):
    """`obs.arm.2` has the stem "obs", the path ("arm",) and the numbers (2,), and is nested."""

    text: str
    role: Role
    rank: int
    stem: str
    path: tuple[str, ...]
    numbers: tuple[int, ...]
    nested: bool


def words_of(text: str) -> list[str]:
    return [word.casefold() for word in _WORD.findall(text)]


def natural_order(text: str) -> list[tuple[int, str]]:
    """A sort key that puts `episode_2` before `episode_10`."""
    return [(len(run.lstrip("0")), run.lstrip("0")) for run in re.findall(r"\d+", text)]


@lru_cache(maxsize=1024)  # each episode of a file repeats the same keys
def parse(text: str) -> Name | None:
    """What a column's name says, if it is a usual one."""
    bare, following = _NEXT.subn("", _UNIT.sub("", text[:200].strip()), count=1)
    words = list(_WORD.finditer(bare))
    for count in range(min(len(words), _LONGEST_NAME), 0, -1):
        stem = "".join(word[0] for word in words[:count]).casefold()
        if stem not in _RANKS and len(stem) > 2:
            stem = stem.removesuffix("s")
        grouped = re.search("[/.]", bare[words[0].start() : words[count - 1].end()])
        # `action/index` is a member of the action, where `episode/id` is one name.
        if stem in _RANKS and not (grouped and _RANKS[stem][0] in VECTORS):
            break
    else:
        return None
    role, rank = _RANKS[stem]
    rest = bare[words[count - 1].end() :] if count < len(words) else ""
    if role not in VECTORS:
        if rest or (following and role not in (Role.REWARD, *END_FLAGS)):
            return None
        # TorchRL and LeRobot keep what an action led to in a group called `next`.
        shift = 0 if not following else -10 if text[4:5] in ("/", ".") else 10
        return Name(text, role, rank + shift, stem, (), (), False)
    if following and role is Role.ACTION:
        return None

    nested = rest[:1] in ("/", ".")
    numbered = (_NESTED_NUMBERS if nested else _NUMBERS).search(rest)
    numbers = tuple(map(int, re.findall(r"\d+", numbered[0]))) if numbered else ()
    label = rest[: numbered.start()] if numbered else rest
    label = label[1:] if nested else label.strip("_ -:[]()")
    path = tuple(label.split(rest[0] if nested else "/")) if label else ()
    if path and (len(stem) <= 2 or stem == "feature"):
        return None  # `a_max` or `feature_importance` could be anything
    return Name(
        text, Role.NEXT_OBSERVATION if following else role, rank, stem, path, numbers, nested
    )


def role_of(text: str) -> Role | None:
    name = parse(text)
    return name.role if name else None
