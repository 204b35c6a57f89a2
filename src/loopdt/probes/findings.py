"""What a probe found, as figures and in words."""

from dataclasses import asdict, dataclass, field
from statistics import median_low
from typing import Any

from loopdt.acting.rollout import Played
from loopdt.probes.critic import Critique

_FORMAT, _VERSION = "loopdt probe", 1
_LISTED_FAILURES = 16


@dataclass(frozen=True)
class LoopFigures:
    """Means over every decision, if it is read after this loop. `replay.Trace` defines them."""

    loop: int
    entropy: float | None
    action_change: float | None
    state_change: float | None
    state_size: float | None


@dataclass(frozen=True)
class Disagreement:
    other: str
    first_steps: list[int | None]
    """For each episode, the first step at which `other` would act otherwise, counted from 0."""

    def __str__(self) -> str:
        steps = [step for step in self.first_steps if step is not None]
        if not steps:
            return f"{self.other}: the same actions throughout"
        return (
            f"{self.other}: differs in {len(steps)} of {len(self.first_steps)} episodes, first at "
            f"step {min(steps)} (median {median_low(steps)})"
        )


@dataclass(frozen=True)
class Findings:
    environment: str
    target_return: float
    loops: int
    episodes: int
    failure_rule: str
    failures: list[dict[str, float]]
    """Each has its episode, seed, return and steps, and its layout or hops if the task has any."""
    by_loop: list[LoopFigures]
    states: dict[str, float]
    """The shares of decisions whose state ends by converging, growing, oscillating or drifting."""
    disagreements: list[Disagreement]
    critic: Critique | None
    """On Key-to-Door, how well a return head knows the chance of success."""
    played: Played = field(repr=False)
    room_size: int | None = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        plain = {name: each for name, each in vars(self).items() if name not in _FOR_DRAWING}
        nested = {name: list(map(asdict, plain[name])) for name in ("by_loop", "disagreements")}
        critic = self.critic and self.critic.to_json()
        return {"format": _FORMAT, "version": _VERSION, **plain, **nested, "critic": critic}

    def __str__(self) -> str:
        lines = [
            f"{self.environment}, target {self.target_return:.6g}, {count_loops(self.loops)}",
            f"{len(self.failures)} of {self.episodes} episodes fail ({self.failure_rule})",
            *(f"  {_describe(failure)}" for failure in self.failures[:_LISTED_FAILURES]),
        ]
        if len(self.failures) > _LISTED_FAILURES:
            lines.append(f"  and {len(self.failures) - _LISTED_FAILURES} more")
        if self.disagreements:
            lines += ["Given the same history:", *(f"  {each}" for each in self.disagreements)]
        lines.append("loop  entropy  action change  state change  state size")
        for figures in self.by_loop:
            loop, *values = vars(figures).values()
            cells = ["-" if value is None else f"{value:.3f}" for value in values]
            lines.append("{:>4}  {:>7}  {:>13}  {:>12}  {:>10}".format(loop, *cells))
        if self.states:
            shares = ", ".join(f"{share:.0%} {kind}" for kind, share in self.states.items())
            lines.append(f"Hidden states at loop {len(self.by_loop)}: {shares}")
        if self.critic:
            lines.append(str(self.critic))
        return "\n".join(lines)


_FOR_DRAWING = ("played", "room_size")


def count_loops(loops: int) -> str:
    return "1 loop" if loops == 1 else f"{loops} loops"


def _describe(failure: dict[str, float]) -> str:
    shown = {name: value for name, value in failure.items() if name != "seed"}
    return ", ".join(f"{name} {value:.6g}" for name, value in shown.items())
