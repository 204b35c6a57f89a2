"""A transformer whose action loss is steered by a critic, which learns beside it."""

from torch import Tensor

from loopdt.baselines.config import MethodConfig
from loopdt.baselines.guides import ContinuousGuide, DiscreteGuide
from loopdt.baselines.learner import update_method
from loopdt.baselines.rewards import for_critic
from loopdt.data.windows import Sampler
from loopdt.policy.policy import Policy
from loopdt.specs.arrays import Array, Batch
from loopdt.specs.seeds import Stream, generator
from loopdt.training.config import TrainingConfig
from loopdt.training.learner import TransformerLearner
from loopdt.training.optimizer import AdamW, Group

_CRITIC_BATCH_SIZE = 256


class GuidedLearner(TransformerLearner):
    def __init__(
        self,
        policy: Policy,
        sampler: Sampler,
        validation: Array,
        config: TrainingConfig,
        method: MethodConfig,
        seed: int,
    ) -> None:
        # With this weight held at zero, neither the actor nor an export can read a return.
        policy.transformer("Guidance").embed_return.weight.requires_grad_(False).zero_()
        episodes = for_critic(sampler.windows.episodes, policy.scaling.return_scale.item())
        kind = DiscreteGuide if policy.discrete else ContinuousGuide
        self.guide = kind(policy, episodes, sampler.chosen, method, seed).to(policy.device)
        super().__init__(policy, sampler, validation, config, trained=self.guide)

    def make_optimizer(self) -> AdamW:
        optimizer, every = super().make_optimizer(), self.parameters.items()
        critic = {name: each for name, each in every if not name.startswith("network.")}
        optimizer.groups.append(Group(critic, lambda _: self.guide.config.critic_learning_rate))
        return optimizer

    def update(self, step: int) -> dict[str, float]:
        random = generator(self.config.seed, Stream.CRITIC, step)
        # Uniformly. Draws that favour high returns would make a gamble look better than it is.
        size = self.guide.config.critic_updates, _CRITIC_BATCH_SIZE
        # Substep 0 is the transformer's update.
        for substep, positions in enumerate(random.integers(len(self.guide.data), size=size), 1):
            critics = update_method(self, self.guide, positions, step, substep)
        return critics | super().update(step)

    def losses(self, batch: Batch, loops: int) -> dict[str, Tensor]:
        losses = super().losses(batch, loops)
        if isinstance(self.guide, ContinuousGuide):
            losses["stand_in_loss"] = self.guide.stand_in_loss(batch)
        return losses

    def action_losses(self, predicted: Tensor, batch: Batch) -> Tensor:
        return self.guide.action_losses(predicted, batch)
