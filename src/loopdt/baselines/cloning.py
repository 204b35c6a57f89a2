"""Methods that only imitate: every episode, the best ones, or each given its return."""

import numpy as np
from torch import Tensor

from loopdt.baselines.config import MethodConfig
from loopdt.baselines.core import Method
from loopdt.data.episodes import Episodes
from loopdt.data.windows import Windows
from loopdt.policy.policy import Policy
from loopdt.specs.arrays import Array, Batch
from loopdt.training.objective import step_losses


class BehaviorCloning(Method):
    """It needs no next state, so it learns from windows of one step, as the policy acts on."""

    def __init__(
        self, policy: Policy, episodes: Episodes, training: Array, config: MethodConfig, seed: int
    ) -> None:
        super().__init__(policy, episodes, training, config, seed)
        self.windows = Windows(episodes, 1, self.network.config.frame_stack)
        self.inputs = policy.inputs

    def gather(self, positions: Array) -> Batch:
        rows, owners = self.data.rows[positions], self.data.owners[positions]
        return self.inputs(self.windows.gather(owners, rows - self.data.episodes.offsets[owners]))

    def losses(self, batch: Batch, step: int) -> dict[str, Tensor]:
        errors = step_losses(self.network(*batch[:4]), batch.actions, self.network.choices)
        return {"actor": errors.mean()}


class PercentileCloning(BehaviorCloning):
    """%BC (Chen et al. 2021). With a sparse reward it clones the successes alone."""

    def choose(self, episodes: Episodes, training: Array) -> Array:
        return best_episodes(episodes, training, self.config.top_fraction)


def best_episodes(episodes: Episodes, among: Array, fraction: float) -> Array:
    """Those with the highest returns, up to a share of the steps."""
    # Where rewards are negative, an episode that was cut short would look the best.
    if (representative := among[episodes.is_representative[among]]).size:
        among = representative
    ranked = among[np.argsort(-episodes.returns[among], kind="stable")]
    steps, returns = episodes.lengths[ranked].cumsum(), episodes.returns[ranked]
    kept = steps <= fraction * steps[-1]
    if returns[0] > returns[-1] and fraction < 1:
        kept &= returns > returns[-1]
    return np.sort(ranked[: max(kept.sum(), 1)])


class ReturnConditionedCloning(BehaviorCloning):
    """Upside-down RL (Srivastava et al. 2019), offline as in RvS (Emmons et al. 2021).

    Only its network differs, in reading the return-to-go and the timestep.
    """
