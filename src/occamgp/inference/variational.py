"""What the methods share that maximise a variational bound (an ELBO), under any likelihood."""

from abc import abstractmethod

from occamgp.inference.base import Inference, Inferred
from occamgp.inference.candidate import Candidate
from occamgp.inference.elbo import Elbo
from occamgp.inference.schedule import Schedule
from occamgp.likelihoods.one_hot import OneHot
from occamgp.model.dataset import Dataset
from occamgp.model.gp import GP
from occamgp.runtime.budget import INTERRUPTED
from occamgp.runtime.run import Run


class Variational(Inference):
    """It starts with `count` inducing points, or goes on with a `schedule` that has begun.

    Unless it is `thorough`, the batch starts large and grows only with the points.
    """

    def __init__(
        self,
        data: Dataset,
        run: Run,
        schedule: Schedule | None = None,
        *,
        count: int = 0,
        thorough: bool = True,
    ) -> None:
        super().__init__(data, run)
        self.schedule, self._count, self._thorough = schedule, count, thorough

    @classmethod
    def supports(cls, gp: GP) -> bool:
        return not isinstance(gp.likelihood, OneHot)

    @abstractmethod
    def _elbo_kind(self, gp: GP) -> type[Elbo]: ...

    def elbo_for(self, gp: GP) -> Elbo:
        return self._elbo_kind(gp)(self.data, self.run, len(gp.mean.constant))

    def _scheduled(self, candidate: Candidate, *, train: bool) -> Schedule:
        rows, elbo = (
            0 if self._thorough else self.policy.one_batch,
            self.elbo_for(candidate.template),
        )
        return Schedule(elbo, candidate, train=train, count=self._count, rows=rows)

    @property
    def allowed(self) -> float:
        return super().allowed if self.schedule is None else self.schedule.bound.allowed

    def optimise(self, candidate: Candidate) -> None:
        self.schedule = self.schedule or self._scheduled(candidate, train=True)
        self.cut_short = True
        self.schedule.grow_points()
        if self._thorough:
            self.schedule.grow_batch()
        self.cut_short = self.schedule.cut_short

    def infer(self, gp: GP) -> Inferred:
        """After `optimise`, the GP must be that candidate's, whose q(u) is already found."""
        if (schedule := self.schedule) is None:
            theta = gp.theta
            schedule = self._scheduled(Candidate(gp, theta, (theta, theta)), train=False)
            if self.budget.refusal != INTERRUPTED:
                schedule.run()
        best = schedule.best_so_far()
        self.cut_short |= schedule.cut_short
        return Inferred(
            gp=gp,
            evidence=best.evidence,
            posterior=best.posterior,
            inducing=len(best.posterior.inputs),
            jitter=best.jitter,
            left=schedule.left,
            objective=best.value,
        )
