"""One update of any baseline."""

import torch

from loopdt.baselines.core import Method
from loopdt.data.windows import Windows
from loopdt.policy.policy import Policy
from loopdt.specs.arrays import Array
from loopdt.specs.seeds import Stream, generator
from loopdt.training.config import TrainingConfig
from loopdt.training.learner import PolicyLearner
from loopdt.training.optimizer import AdamW, Group

_OF_THE_POLICY = "network.", "spread", "actor."


class BaselineLearner(PolicyLearner):
    """The policy's rate follows the schedule, and its helpers' stays constant."""

    def __init__(
        self,
        policy: Policy,
        method: Method,
        validation: Array,
        batch_size: int,
        config: TrainingConfig,
    ) -> None:
        self.method = method.to(policy.device)
        windows = Windows(method.data.episodes, 1, policy.network.config.frame_stack)
        super().__init__(policy, method, windows, validation, config)
        self.batch_size = batch_size

    def make_optimizer(self) -> AdamW:
        own, helpers = Group({}), Group({}, lambda _: self.method.config.critic_learning_rate)
        for name, parameter in self.parameters.items():
            (own if name.startswith(_OF_THE_POLICY) else helpers).parameters[name] = parameter
        return AdamW([own, helpers])

    def update(self, step: int) -> dict[str, float]:
        random = generator(self.config.seed, Stream.WINDOWS, step)
        positions = random.integers(len(self.method.data), size=self.batch_size)
        return update_method(self, self.method, positions, step)


def update_method(
    learner: PolicyLearner, method: Method, positions: Array, step: int, substep: int = 0
) -> dict[str, float]:
    """One step of the learner's optimiser, on a method's losses for these of its transitions.

    Updates within one `step` need distinct values of `substep` to draw independent noise.
    """
    own = positions[learner.team.share(len(positions))]
    with learner.stepping(step, substep) as rate:
        # Some releases of torch would reuse a weight cast under no_grad, and lose its gradient.
        losses = learner.compute(lambda: method.losses(method.gather(own), step), cache_casts=False)
        torch.stack(list(losses.values())).sum().backward()
    learner.optimizer.step(rate)
    method.after_step()
    parts = {f"{name}_loss": loss for name, loss in learner.read(losses).items()}
    return {"loss": sum(parts.values()), **parts, "learning_rate": rate}
