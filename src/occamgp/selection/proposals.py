"""The values that pass between a fit's steps: what it may try, will train, and has trained."""

import math
from dataclasses import dataclass, field

from occamgp.inference.base import Inference, Inferred
from occamgp.inference.candidate import Candidate
from occamgp.inference.methods import AUTO
from occamgp.kernels.base import Kernel
from occamgp.likelihoods.base import Likelihood
from occamgp.model.means import Mean
from occamgp.selection.starts import Starts
from occamgp.selection.timeline import TimeHints
from occamgp.selection.wide import tied_inputs


@dataclass(frozen=True, kw_only=True)
class SearchSpace:
    """What a fit may choose among.

    Attributes:
        kernels: Given several, it also searches for structure.
        adapt: Whether they are plain stationary ones, whose inputs may be compressed or tied.
        method: The name of one, or "auto".
        average: Whether the hyperparameters have priors, and are averaged over.
        warp, heteroscedastic: Whether Gaussian noise is to learn those; None leaves it to the fit.
        outliers: Whether rows may get a noise of their own.
        times: Which columns may be the time.
    """

    kernels: list[Kernel]
    likelihood: Likelihood
    mean: Mean = field(default_factory=Mean)
    method: str = AUTO
    adapt: bool = False
    warp: bool | None = False
    heteroscedastic: bool | None = False
    outliers: bool = False
    average: bool = True
    times: TimeHints = field(default_factory=TimeHints)

    @property
    def observes(self) -> bool:
        """Whether anything is to be found of how the target is observed."""
        return self.warp is not False or self.heteroscedastic is not False or self.outliers

    def identity(self) -> list[object]:
        """All in it that a fit's answer depends on, for a checkpoint's digest."""
        states = [kernel.state_dict() for kernel in self.kernels]
        values = [each.cpu().double().numpy() for state in states for each in state.values()]
        return [
            *self.kernels,
            *values,
            self.mean.name,
            type(self.likelihood).__name__,
            self.likelihood.free_parameters(),
            self.method,
            self.warp,
            self.heteroscedastic,
            self.outliers,
            self.average,
        ]


@dataclass(eq=False)
class Proposal:
    """A candidate that is worth training, and the `starts` that hold its limits.

    Attributes:
        inference: The one that has begun to train it, if any has.
        promise: A generous guess at the evidence that it would reach.
        structure: The nats that its structure gains on a plain kernel, and the penalty for it.
        optimised: Whether it is only to be inferred.
    """

    candidate: Candidate
    starts: Starts
    inference: Inference | None = None
    promise: float = math.inf
    structure: tuple[float, float] | None = None
    optimised: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class Trained:
    """What became of a proposal.

    Attributes:
        within: Whether its bound is within the tolerance.
        cut_short: Whether its training ended before it converged.
        noise_raised: Whether rounding forced the noise upwards.
        price: The nats that its prior and its Occam factor take from its evidence.
        brackets: Those of `Budget.brackets` that are its own.
    """

    proposal: Proposal
    inferred: Inferred
    within: bool
    cut_short: bool
    noise_raised: bool
    price: float
    brackets: list[tuple[float, float, float]]

    @property
    def score(self) -> float:
        """Its log posterior probability, up to a constant."""
        return self.inferred.score - self.price

    @property
    def at_limits(self) -> list[tuple[str, int, bool]]:
        return self.proposal.starts.at_limits(self.inferred.gp.theta)

    @property
    def tied(self) -> list[int]:
        """The inputs that share a lengthscale."""
        return tied_inputs(self.proposal.candidate, self.proposal.starts)
