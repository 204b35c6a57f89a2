"""A learner's state and held-out metrics, and one update of the transformer."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from loopdt.data.windows import Sampler, Windows
from loopdt.models.graphs import Graphs
from loopdt.models.kernels import fast_products
from loopdt.models.threads import adapt_spin_waiting
from loopdt.policy.policy import Policy
from loopdt.specs.arrays import Array, Batch
from loopdt.specs.seeds import Stream, draw_seeds, generator
from loopdt.training.config import TrainingConfig
from loopdt.training.hardware import choose_precision, keep_freed_memory
from loopdt.training.objective import next_state_errors, step_losses, total_loss, transformer_losses
from loopdt.training.optimizer import AdamW, Group
from loopdt.training.team import Team

Figures = dict[str, Tensor]
Gradients = list[Tensor | None]

# At its peak. Fine-tuning's gentle rate would leave a new head, or one with new values, untrained.
_RETURN_HEAD_RATE = 2e-3


def learning_rate(config: TrainingConfig, step: int) -> float:
    """The rate for a step, counted from 0."""
    if step < config.warmup_steps:
        return config.learning_rate * (step + 1) / config.warmup_steps
    if config.schedule == "constant":
        return config.learning_rate
    span = max((config.decay_steps or config.steps) - config.warmup_steps, 1)
    progress = min((step - config.warmup_steps) / span, 1)
    rate = config.learning_rate * (1 + math.cos(math.pi * progress)) / 2
    return max(rate, config.learning_rate * config.rate_floor)


def draw_loops(config: TrainingConfig, most: int, step: int) -> int:
    """The number of loops for a step."""
    if config.min_loops is None:
        return most
    return int(generator(config.seed, Stream.LOOPS, step).integers(config.min_loops, most + 1))


class PolicyLearner(ABC):
    """What every learner shares. Its only state is the weights and the optimiser's moments.

    `trained` is the policy, or a module that holds its network beside others.
    """

    def __init__(
        self,
        policy: Policy,
        trained: nn.Module,
        windows: Windows,
        validation: Array,
        config: TrainingConfig,
    ) -> None:
        self.policy, self.trained, self.config = policy, trained, config
        self.windows, self.validation = windows, validation
        self.precision = choose_precision(config.precision, policy.device)
        keep_freed_memory()
        # This also stops MKL from choosing its own count, which can change its rounding. The first
        # rollout would do so anyway, and a resumed run reaches that at another step.
        torch.set_num_threads(torch.get_num_threads())
        self.parameters = {
            name: each for name, each in trained.named_parameters() if each.requires_grad
        }
        self.optimizer = self.make_optimizer()
        self.join(Team())

    def join(self, team: Team) -> None:
        """From now on, take only this process's share of each batch."""
        self.team, self._synchronized = team, team.synchronize(self.parameters.values())

    @abstractmethod
    def make_optimizer(self) -> AdamW: ...

    @abstractmethod
    def update(self, step: int) -> dict[str, float]:
        """Take a step, counted from 0, and return its metrics."""

    @contextmanager
    def stepping(self, step: int, substep: int = 0) -> Iterator[float]:
        """Seeds torch for this rank, `step` and `substep`, and yields the learning rate."""
        adapt_spin_waiting()
        device = self.policy.device
        random = torch.default_generator
        if device.type == "cuda":
            random = torch.cuda.default_generators[device.index]
        callers_state = random.get_state()
        index = substep * self.team.size + self.team.rank
        random.manual_seed(
            int(draw_seeds(self.config.seed, Stream.DROPOUT, index + 1, step)[index])
        )
        try:
            with fast_products():
                yield learning_rate(self.config, step)
        finally:
            random.set_state(callers_state)

    def compute(self, losses: Callable[[], Figures], cache_casts: bool = True) -> Figures:
        """Losses in the run's precision, whose gradients will be averaged over the team."""
        reduced = self.precision == "bfloat16"
        with torch.autocast(self.policy.device.type, torch.bfloat16, reduced, cache_casts):
            return self._synchronized(losses)

    def read(self, figures: Figures) -> dict[str, float]:
        """The team's means, in one transfer from the device."""
        values = self.team.average(torch.stack(list(figures.values())))
        return dict(zip(figures, values.tolist(), strict=True))

    def validate(self) -> dict[str, float]:
        figures = self.measure(self.validation)
        return {f"validation_{name}": value for name, value in figures.items()}

    @torch.inference_mode()
    @fast_products()
    def measure(self, episodes: Array) -> dict[str, float]:
        """The means of `step_figures` over these episodes."""
        policy, parts = self.policy.eval(), defaultdict(list)
        for batch in self.windows.cover(episodes):
            for name, values in self.step_figures(policy.inputs(batch)).items():
                parts[name].append(values)
        joined = {name: torch.cat(each) for name, each in parts.items()}
        return {name: each.mean().item() for name, each in joined.items() if len(each)}

    def step_figures(self, batch: Batch) -> dict[str, Tensor]:
        """For each real step: the loss on the logged action, and the accuracy if it has one."""
        policy = self.policy
        predicted = policy.network(*batch[:4])
        figures = {"loss": step_losses(predicted, batch.actions, policy.network.choices)}
        if policy.discrete:
            chosen = policy.scaling.likeliest(predicted).view_as(batch.actions)
            figures["accuracy"] = (chosen == batch.actions).float()
        return {name: values[batch.mask] for name, values in figures.items()}

    def state(self) -> dict[str, Tensor]:
        return {**self.policy.state_dict(), **self.trained.state_dict(), **self.optimizer.state()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for module in (self.policy, self.trained):
            names = module.state_dict().keys() & tensors.keys()
            module.load_state_dict({name: tensors[name] for name in names})
        self.optimizer.restore(tensors)


class TransformerLearner(PolicyLearner):
    """Fits a transformer to logged actions."""

    def __init__(
        self,
        policy: Policy,
        sampler: Sampler,
        validation: Array,
        config: TrainingConfig,
        trained: nn.Module | None = None,
    ) -> None:
        super().__init__(policy, trained or policy, sampler.windows, validation, config)
        self.sampler, self.network = sampler, policy.transformer("Training on windows")
        self._gradients: Callable[[Batch, int], tuple[Figures, Gradients]] = self.gradients

    def use_graphs(self) -> None:
        self._gradients = Graphs(self.gradients)

    def make_optimizer(self) -> AdamW:
        """The return head is a group apart: it has its own rate, and is no part of the clipping."""
        config = self.config
        decayed, spared = Group({}, weight_decay=config.weight_decay), Group({})
        head = Group({}, lambda rate: _RETURN_HEAD_RATE * rate / config.learning_rate)
        for name, parameter in self.parameters.items():
            if name.startswith("network.return_head."):
                head.parameters[name] = parameter
            elif name.startswith("network."):
                owner = self.trained.get_submodule(name.rpartition(".")[0])
                matrix = parameter.ndim > 1 and not isinstance(owner, nn.Embedding)
                group = decayed if matrix or config.decayed == "all" else spared
                group.parameters[name] = parameter
        return AdamW([decayed, spared, head], config.second_moment_decay)

    def update(self, step: int) -> dict[str, float]:
        config = self.config
        if not self.network.training:
            self.policy.train()
        loops = draw_loops(config, self.network.config.loops, step)
        batch = self.sampler.sample(step, self.team.share).to(self.policy.device)
        with self.stepping(step) as rate:
            figures, gradients = self._gradients(batch, loops)
        for parameter, gradient in zip(self.parameters.values(), gradients, strict=True):
            parameter.grad = gradient
        self.optimizer.step(rate)
        return {**self.read(figures), "learning_rate": rate}

    def gradients(self, windows: Sequence[Tensor], loops: int) -> tuple[Figures, Gradients]:
        """The losses, and each parameter's clipped gradient. It changes nothing."""
        losses = self.compute(lambda: self.losses(self.policy.inputs(Batch(*windows)), loops))
        total_loss(losses, self.config).backward()
        own = [each for group in self.optimizer.groups[:2] for each in group.parameters.values()]
        norm = torch.nn.utils.clip_grad_norm_(own, self.config.gradient_clip, foreach=True)
        gradients = [parameter.grad for parameter in self.parameters.values()]
        for parameter in self.parameters.values():
            parameter.grad = None
        figures = {name: loss.detach() for name, loss in losses.items()}
        return figures | {"gradient_norm": norm}, gradients

    def losses(self, batch: Batch, loops: int) -> Figures:
        network, config = self.network, self.config
        return transformer_losses(network, batch, config, loops, self.action_losses, self.team)

    def action_losses(self, predicted: Tensor, batch: Batch) -> Tensor:
        return step_losses(predicted, batch.actions, self.network.choices)

    def step_figures(self, batch: Batch) -> dict[str, Tensor]:
        figures, network = super().step_figures(batch), self.network
        if head := network.return_head:
            logits = head(network.states(None, *batch[1:4]))
            figures["return_loss"] = head.losses(logits, batch.returns_to_go)[batch.mask]
        if network.next_state_head:
            errors, known = next_state_errors(network, network.states(*batch[:4]), batch)
            figures["next_state_loss"] = errors[known]
            # The error of guessing that nothing changes, which gives the other a scale.
            figures["next_state_change"] = batch.observations.diff(dim=1).square().mean(-1)[known]
        return figures
