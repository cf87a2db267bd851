"""Going on from an earlier fit, with more rows."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import logsumexp, softmax
from torch import Tensor

from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.posterior import ExactPosterior, Posterior, ScalarPosterior
from occamgp.errors import NumericalError
from occamgp.inference import costs
from occamgp.inference.base import Inference
from occamgp.inference.candidate import Candidate
from occamgp.inference.exact import Exact
from occamgp.inference.iterative import Iterative
from occamgp.inference.methods import AUTO, EXACT, METHODS
from occamgp.inference.stand_ins import StandInVecchia
from occamgp.inference.state_space import StateSpace
from occamgp.inference.ties import Ties
from occamgp.inference.variational import Variational
from occamgp.inference.vecchia import Vecchia
from occamgp.kernels.text import unparse
from occamgp.model.dataset import Dataset
from occamgp.model.gp import GP
from occamgp.numerics.importance import effective_count
from occamgp.policy import Policy
from occamgp.runtime.run import Run
from occamgp.selection.automatic import is_exact, system_of
from occamgp.selection.averaging import Average, component_of, normalised, share_of_draws, shifted
from occamgp.selection.proposals import Trained
from occamgp.selection.starts import Starts
from occamgp.selection.tasks import Task
from occamgp.selection.wide import shared_labels
from occamgp.tiles import tiles_for

_FAR_BEYOND = 20.0  # in logarithms: only a lengthscale that was held for a constant input


def places(inputs: Tensor, among: Tensor) -> Tensor:
    """(n,) a row of `among` that equals each row of `inputs`; -1 if none does."""
    known = {row.tobytes(): i for i, row in enumerate(among.cpu().numpy() + 0.0)}
    found = [known.get(row.tobytes(), -1) for row in inputs.cpu().numpy() + 0.0]
    return torch.tensor(found, device=among.device)


def weights_for(posterior: ScalarPosterior, data: Dataset) -> Tensor:
    """(N,) the posterior's weights on these rows, from which CG can start."""
    found = places(posterior.inputs, data.inputs)
    weights = posterior.weights.to(data.targets)
    return torch.zeros_like(data.targets).index_add_(0, found[found >= 0], weights[found >= 0])


@dataclass(frozen=True, kw_only=True)
class Earlier:
    """What a fit found. `size` counts its neighbours or inducing points.

    `evidence` is that at the mode, and `searched` says whether it chose the kernel's form.
    """

    gp: GP
    posterior: Posterior
    tied: list[int]
    method: str
    size: int
    distinct_rows: int
    evidence: float
    average: Average
    searched: bool

    def candidate(self, starts: Starts, *, optimise: bool = False) -> Candidate:
        """At the fitted values, with the same inputs sharing a lengthscale."""
        first = starts.first
        mean = replace(first.template.mean, constant=self.gp.mean.constant)
        point = GP(mean, first.template.kernel, self.gp.likelihood).theta
        if optimise:  # an input that was constant may have begun to vary
            held = starts.is_length & (point > starts.usual + _FAR_BEYOND)
            point = np.where(held, starts.usual, point)
        low, high = first.bounds
        found = replace(
            first, point=point, bounds=(np.minimum(low, point), np.maximum(high, point))
        )
        if self.tied:
            free = sorted(set(starts.columns.tolist()) - set(self.tied))
            found.ties = Ties(shared_labels(starts, free), point)
        return found

    def other_kernels(self) -> list["Earlier"]:
        """One setting of each other kernel in the mixture that is as large as the mode's."""
        names, size = list(map(str, range(len(self.posterior.centre)))), len(self.gp.theta)
        found = {unparse(each.gp.kernel, names): each.gp for each in self.average.components}
        found.pop(unparse(self.gp.kernel, names), None)
        others = [replace(self.gp, kernel=gp.kernel) for gp in found.values()]
        return [replace(self, gp=gp) for gp in others if len(gp.theta) == size]

    def reweighted(self, task: Task, best: Trained, run: Run) -> Average:
        """The same settings, each weighed again by how well it foresaw the new rows."""
        old, share = self.average, share_of_draws(len(task.data), run.policy)
        if not (share and old.components and best.inferred.evidence.method in EXACT):
            return replace(old, components=[])
        found, logs = [], []
        for each in old.components:
            noise = each.gp.noise.replace(per_row=task.gp.noise.per_row)
            gp, own = replace(each.gp, likelihood=noise), replace(self, posterior=each.posterior)
            data = shifted(task.data, task.gp, gp)
            with suppress(NumericalError):
                inference: Inference = Exact(data, run, own._leading_factor(FiniteGP(gp, data)))
                if (system := system_of(gp, data, run.policy)) is not None:
                    inference = StateSpace(data, run, system)
                found.append(inference.infer(gp))
                logs.append(math.log(each.weight) + found[-1].evidence.estimate - each.evidence)
        if not found:
            return replace(old, components=[])
        weights = softmax(logs)
        kept = [
            component_of(float(w), each) for w, each in zip(weights, found, strict=True) if w > 1e-4
        ]
        before = np.array([each.weight for each in old.components])
        moved = float(logsumexp(logs)) - (best.inferred.evidence.estimate - self.evidence)
        added = max(0.0, 1 / effective_count(weights) - 1 / effective_count(before))
        stderr = math.sqrt(old.stderr**2 + added)
        return replace(old, components=normalised(kept), gain=old.gain + moved, stderr=stderr)

    def extends(self, name: str, data: Dataset, policy: Policy) -> bool:
        """Whether the earlier Cholesky factor can be extended, given `own_rows_first`."""
        exact = isinstance(self.posterior, ExactPosterior)
        return exact and is_exact(name, data, policy, to_train=False)

    def own_rows_first(self, data: Dataset) -> Dataset:
        own = places(self.posterior.inputs, data.inputs).tolist()
        order = [row for row in dict.fromkeys([*own, *range(len(data))]) if row >= 0]
        return data.take(torch.tensor(order, device=data.inputs.device))

    def _leading_factor(self, model: FiniteGP) -> Tensor | None:
        """Of the first rows, as far as their inputs and noises are as they were."""
        posterior = self.posterior
        if not isinstance(posterior, ExactPosterior):
            return None
        size = min(len(posterior.inputs), len(model))
        same = (posterior.inputs[:size] == model.data.inputs[:size]).all(dim=1)
        same &= torch.isclose(posterior.noise[:size], model.noise[:size], rtol=1e-13, atol=0)
        size = int(same.cumprod(dim=0).sum())
        factor = posterior.cholesky(tiles_for(model.tiles.kernel, posterior.centre))
        return factor[:size, :size].contiguous()

    def inference(
        self, name: str, gp: GP, data: Dataset, run: Run, *, optimise: bool
    ) -> Inference | None:
        """The earlier method, at its size and from its solution; None to pick anew."""
        policy, kind = run.policy, METHODS.get(self.method)
        if self.method == Vecchia.name and StandInVecchia.supports(gp):
            return StandInVecchia(data, run)
        if name == AUTO and system_of(gp, data, policy) is not None:
            return None
        if is_exact(name, data, policy, to_train=optimise):
            return Exact(data, run, None if optimise else self._leading_factor(FiniteGP(gp, data)))
        if issubclass(named := METHODS.get(name, Exact), Variational):
            return named(data, run, count=self.size * (name == self.method))
        if name not in (AUTO, self.method) or kind is None or not issubclass(kind, Iterative):
            return None
        grown = len(data) > 1.5 * self.distinct_rows
        if grown or not costs.affords_products(FiniteGP(gp, data), policy):
            return None
        size = max(self.size, 2 * policy.fewest_inducing)
        if kind is Vecchia:
            size = min(self.size, policy.cheap_neighbours) if optimise else self.size
            size = max(size, policy.fewest_neighbours)
        return kind(data, run, size, weights_for(self.posterior.functions[0], data))
