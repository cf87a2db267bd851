"""Sampling a network's weights from their posterior, at a temperature."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from occamgp import checks
from occamgp.errors import InputError, warn
from occamgp.nets.batches import Batches, Loader
from occamgp.nets.calling import checked, gradients_on, seeded
from occamgp.nets.descent import epochs_for
from occamgp.nets.langevin import GGMC, METHODS, Chains, Plan
from occamgp.nets.multitask import observed
from occamgp.nets.observation import BERNOULLI, GAUSSIAN, SOFTMAX
from occamgp.nets.potential import Potential, Stacked, with_given_noise
from occamgp.nets.priors import Priors, densities
from occamgp.nets.samples import Samples
from occamgp.runtime.budget import Progress
from occamgp.runtime.progress import Display

_STEPS = 1000  # of a cycle
_MOST_BYTES = 8e9  # of the draws


class Sampler:
    """All that stays the same from one prior or temperature to the next."""

    def __init__(
        self,
        model: nn.Module,
        loader: Loader,
        *,
        likelihood: Any,
        noise_variance: Any,
        layers: str,
        method: str,
        chains: int,
        cycles: int,
        epochs: int | None,
        draws: int,
        learning_rate: float | None,
        momentum: float,
        precondition: bool,
        fresh_starts: bool,
        random_state: int | None,
    ) -> None:
        self._model, self._seed = checked(model), checks.seed_from(random_state)
        self._chains, cycles = (
            checks.count("chains", chains, least=1),
            checks.count("cycles", cycles, least=2),
        )
        self._fresh = checks.switch("fresh_starts", fresh_starts)
        if isinstance(likelihood, str):
            checks.one_of("likelihood", likelihood, ("auto", GAUSSIAN, SOFTMAX, BERNOULLI))
        last = checks.one_of("layers", layers, ("all", "last")) == "last"
        if learning_rate is not None:
            learning_rate = checks.positive("learning_rate", learning_rate, "as for SGD")
        with seeded(self._seed), gradients_on():
            self._batches = batches = Batches(loader, of_evidence=False)
            self.network, self.first = Stacked(self._model, batches.first, last=last), batches.first
        observation = observed(likelihood, self.network.example, batches)
        self.observation, self._noise = with_given_noise(observation, noise_variance)
        self._plan = plan = Plan(
            method=checks.one_of("method", method, METHODS),
            cycles=cycles,
            warm_up=math.ceil(cycles / 4),
            steps=epochs_for(epochs, batches, _STEPS, 4) * batches.per_epoch,
            draws=checks.count("draws", draws, least=1),
            learning_rate=learning_rate,
            momentum=checks.share("momentum", momentum),
            precondition=checks.switch("precondition", precondition),
        )
        if plan.draws > plan.steps:
            raise InputError(
                f"A cycle has {plan.steps:,} steps, too few for {draws:,} draws; raise epochs."
            )

    def potential(self, prior: Priors) -> Potential:
        priors = densities(prior, self._model, self.network.layers)
        return Potential(self.network, self._batches, self.observation, self._noise, priors)

    def _starts(self) -> Tensor:
        """Shuffling each tensor keeps its scale, and needs no knowledge of its layer."""
        starts = self.network.start.repeat(self._chains, 1)
        for own in starts[1:] if self._fresh else ():
            for part in own.split(self.network.sizes):
                part.copy_(part[torch.randperm(len(part))])
        return starts

    def sample(
        self, potential: Potential, temperatures: Sequence[float], show: Callable[[str], None]
    ) -> list[Samples]:
        """All the temperatures' chains run side by side, from the same starts."""
        plan, start, count = self._plan, self.network.start, self._chains
        size = len(temperatures) * count * (plan.cycles - plan.warm_up) * plan.draws * start.nbytes
        if size > _MOST_BYTES:
            raise InputError(
                f"The draws would take {size / 1e9:.0f} GB; use fewer draws or chains."
            )
        with seeded(self._seed), gradients_on():
            each = start.new_tensor(temperatures).repeat_interleave(count)[:, None]
            chains = Chains(potential, self._starts().repeat(len(temperatures), 1), each, plan)
            cycles = list(chains.run(show))
        return [
            Samples(potential, cycles, slice(i * count, (i + 1) * count), temperature)
            for i, temperature in enumerate(temperatures)
        ]


def sample_posterior(
    model: nn.Module,
    loader: Loader,
    *,
    prior: Priors = "gaussian",
    temperature: float = 1.0,
    likelihood: Any = "auto",
    noise_variance: Any = None,
    layers: str = "all",
    method: str = GGMC,
    chains: int = 2,
    cycles: int = 8,
    epochs: int | None = None,
    draws: int = 4,
    learning_rate: float | None = None,
    momentum: float = 0.97,
    precondition: bool = True,
    fresh_starts: bool = True,
    random_state: int | None = 0,
    verbose: bool | str = "auto",
) -> Samples:
    """Draw weights from the posterior to the power 1 / `temperature`. `model` is left as it was.

    Args:
        prior: A kind's name, a `Prior`, or a dict of them by layer, with the others Gaussian.
        likelihood, layers, noise_variance: As for `Laplace`, but regression needs its noise.
        method: "ggmc" or "sghmc".
        cycles: In each, the steps shorten and then give `draws`. The first quarter keep none.
        epochs: Of one cycle; by default enough for 1,000 steps, and at least 4.
        chains: How many run, one after another.
        momentum: The share of it that each step keeps.
        learning_rate: As for SGD on the mean loss, at a cycle's start; it falls to a hundredth.
            Left out, the curvature sets the start, and the batches' noise the end.
        precondition: Give each tensor a mass by the size of its gradient.
        fresh_starts: Chains after the first start from the model's weights, shuffled.

    Returns:
        The `Samples`.
    """
    shown = Display(verbose, compiles=False)
    temperature = checks.positive("temperature", temperature, "1 for the posterior itself")
    sampler = Sampler(
        model,
        loader,
        likelihood=likelihood,
        noise_variance=noise_variance,
        layers=layers,
        method=method,
        chains=chains,
        cycles=cycles,
        epochs=epochs,
        draws=draws,
        learning_rate=learning_rate,
        momentum=momentum,
        precondition=precondition,
        fresh_starts=fresh_starts,
        random_state=random_state,
    )
    potential = sampler.potential(prior)
    with shown:
        (found,) = sampler.sample(potential, [temperature], lambda s: shown.show(Progress(s)))
    warn(*found.warnings_)
    return found
