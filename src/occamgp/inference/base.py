"""The interface of every inference method."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.posterior import Posterior
from occamgp.evidence import Evidence
from occamgp.inference.candidate import Candidate
from occamgp.likelihoods.gaussian import Gaussian
from occamgp.model.dataset import Dataset
from occamgp.model.gp import GP
from occamgp.numerics.optimise import Evaluation, Optimum
from occamgp.parameters import Vector
from occamgp.runtime.run import Run


@dataclass(frozen=True, kw_only=True, eq=False)
class Inferred:
    """The evidence and the posterior of `gp`, and the sizes that gave them.

    Attributes:
        gp: As it was given, but for any calibration of its likelihood.
        jitter: Relative to the diagonal of the inducing points' covariance.
        left: Where nothing estimates the evidence, the nats that more inducing points may offer.
        objective: The bound that training maximised, where that is what ranks models.
        left_out: (n, C) probabilities for the first rows, each from the others, if they came free.
    """

    gp: GP
    evidence: Evidence
    posterior: Posterior
    inducing: int = 0
    neighbours: int = 0
    cg_steps: int = 0
    jitter: float = 0.0
    left: float | None = None
    objective: float | None = None
    left_out: Vector | None = None

    @property
    def gap(self) -> float:
        """How far the lower bound may be below the evidence, going by the estimate if any."""
        if self.left is not None:
            return self.left
        evidence = self.evidence
        top = evidence.estimate + evidence.stderr
        top = evidence.upper if math.isnan(top) else min(top, evidence.upper)
        return top - evidence.lower

    @property
    def score(self) -> float:
        """For ranking: the estimate less any known uncertainty, or else the lower bound."""
        if self.objective is not None:
            return self.objective
        cautious = self.evidence.estimate - np.nan_to_num(self.evidence.stderr)
        return float(np.fmax(cautious, self.evidence.lower))


class Inference(ABC):
    """One method at one size, on one dataset. It may keep what makes its next call quicker.

    A subclass defines `optimise` and `infer`, and has a `name`. It charges its work to the budget,
    and with none left it still infers, only more loosely.

    Attributes:
        cut_short: Whether `optimise` ended before it converged.
    """

    name: ClassVar[str]
    factorises: ClassVar[bool] = True  # if not, nor does the rest of its fit

    def __init__(self, data: Dataset, run: Run) -> None:
        self.data, self.run, self.budget, self.policy = data, run, run.budget, run.policy
        self.cut_short = False
        self._model: FiniteGP | None = None

    @classmethod
    def supports(cls, gp: GP) -> bool:
        """By default, Gaussian noise on one target."""
        return type(gp.likelihood) is Gaussian

    @classmethod
    def check(cls, gp: GP, data: Dataset, run: Run) -> None:
        """Raise `InputError` for what memory could not hold, or time could not finish."""
        return

    @classmethod
    def sized_for(cls, gp: GP, data: Dataset, run: Run, *, to_train: bool) -> "Inference":
        """At a size that suits this GP, from which it is to be trained or else only inferred."""
        return cls(data, run)

    @abstractmethod
    def optimise(self, candidate: Candidate) -> None:
        """Move the candidate to the optimum of this method's objective."""

    @abstractmethod
    def infer(self, gp: GP) -> Inferred: ...

    @property
    def allowed(self) -> float:
        """The `gap` that the tolerance allows."""
        return self.run.allowed(self.data.rows)

    def is_enough(self, inferred: Inferred) -> bool:
        return not inferred.gap > self.allowed

    def refinement_cost(self, gp: GP) -> float:
        """The work of inferring at the next size; infinite if there is none."""
        return math.inf

    def refine(self, excess: float) -> None:
        """Move to the next size, given a gap of `excess` times that allowed."""
        raise NotImplementedError

    def model(self, gp: GP) -> FiniteGP:
        """The GP at these data, which is made once for the calls that follow each other."""
        if self._model is None or self._model.gp is not gp:
            self._model = FiniteGP(gp, self.data)
        return self._model

    def _maximise(
        self, candidate: Candidate, objective: Callable[[FiniteGP], Evaluation], **options: Any
    ) -> Optimum | None:
        optimum = candidate.optimise(self.data, objective, self.budget, **options)
        self.cut_short = optimum is None or not optimum.converged
        return optimum
