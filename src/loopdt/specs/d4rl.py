"""What is published about D4RL's v2 locomotion tasks (Fu et al. 2020)."""

from typing import NamedTuple

STEP_LIMIT = 1000


class Replay(NamedTuple):
    """A medium-replay data set. Scores are normalised, and counts are rounded."""

    steps: int
    episodes: int
    mean_score: float
    best_score: float


class Body(NamedTuple):
    name: str
    observation_size: int
    action_size: int
    reference_returns: tuple[float, float]
    """Those that score 0 and 100, from `d4rl/infos.py`. They hold for D4RL's physics only."""
    medium_replay: Replay

    @property
    def env(self) -> str:
        return f"loopdt/{self.name}-D4RL-v0"


def normalized_score(reference_returns: tuple[float, float], episode_return: float) -> float:
    random, expert = reference_returns
    return 100 * (episode_return - random) / (expert - random)


BODIES = {
    body.env: body
    for body in (
        Body("Hopper", 11, 3, (-20.272305, 3234.3), Replay(402_000, 2040, 15.0, 98.7)),
        Body("Walker2d", 17, 6, (1.629008, 4592.3), Replay(302_000, 1090, 14.8, 90.0)),
        Body("HalfCheetah", 17, 6, (-280.178953, 12135.0), Replay(202_000, 202, 27.2, 42.4)),
    )
}
