"""Neighbours under any likelihood of one function, for what inducing points cannot resolve."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor

from occamgp.algebra import stand_ins, vecchia
from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.observed import LatentRows, Sites
from occamgp.algebra.posterior import LocalPosterior, NeighbourPosterior
from occamgp.algebra.stand_ins import Moments
from occamgp.errors import NumericalError
from occamgp.evidence import Evidence
from occamgp.inference import costs, journal, sizes
from occamgp.inference.base import Inference, Inferred
from occamgp.inference.candidate import Candidate
from occamgp.model.dataset import Dataset
from occamgp.model.gp import GP
from occamgp.numerics.cg import ConjugateGradients
from occamgp.numerics.optimise import Evaluation
from occamgp.parameters import Vector
from occamgp.runtime import ranks
from occamgp.runtime.budget import Record
from occamgp.runtime.run import Run

_MOST_SWEEPS, _ALWAYS_SWEPT, _MOST_ROUNDS, _MOST_CG_STEPS = 30, 3, 10, 60
_NUDGE = 1e-3  # for a difference of gradients


class StandInVecchia(Inference):
    """Two steps take turns: each row's site is fitted given those of its neighbours, and the kernel
    is trained on Vecchia's likelihood of the sites. It can go on from the sites of `another`.

    Attributes:
        marginals: Those at which the sites match the likelihood, once there are any.
    """

    name = "neighbours"

    def __init__(self, data: Dataset, run: Run, another: "StandInVecchia | None" = None) -> None:
        super().__init__(data, run)
        self.marginals: Moments | None = None if another is None else another.marginals
        self._gain = max(1.0, len(data) / self.policy.field_sample, run.gain(len(data)) / 10)

    @classmethod
    def supports(cls, gp: GP) -> bool:
        return not gp.likelihood.is_conjugate and gp.likelihood.has_one_function

    def _sites(self, observed: LatentRows) -> Sites:
        if self.marginals is None:
            return observed.first_sites()
        found = stand_ins.sites_at(observed, self.marginals)
        if not ranks.agreed_number(bool(found.shifts.isfinite().all())):
            raise NumericalError("the expected log likelihood overflows")
        return found

    def _others(self, model: FiniteGP) -> Tensor:
        """(N, m + 1) the rows around each, and then itself."""
        count = int(min(self.policy.local_neighbours, sizes.most_held(model, self.policy)))
        self.budget.spend(costs.search(model, len(model), count))
        return vecchia.all_around(
            model.tiles, model.points, count, sizes.strata(model, self.policy)
        )

    def _cavities(self, observed: LatentRows, model: FiniteGP, index: Tensor) -> Moments:
        def compute() -> Record:
            return {"moments": torch.stack(stand_ins.cavities(model, index)).cpu().numpy()}

        record = journal.step(self.budget, observed.gp, observed, compute)
        return Moments(*model.targets.new_tensor(record["moments"]))

    def _settle(self, gp: GP, *, final: bool = False) -> tuple[Sites, Moments]:
        """Newton's steps on the sites. Returns the last, and each row's moments without its own."""
        observed, length, last = LatentRows(gp, self.data), 1.0, math.inf
        for sweep in range(_MOST_SWEEPS):
            model = stand_ins.as_gaussian(gp, self.data, sites := self._sites(observed))
            if not sweep:
                index = self._others(model)
            cost = costs.conditionals(model, len(model), index.shape[1] - 1)
            self.budget.spend(cost)
            others = self._cavities(observed, model, index)
            new, old = others.given(sites), self.marginals
            if old is None:
                self.marginals = new
                continue
            squares = (new.mean - old.mean).square() + (new.variance - old.variance).abs() / 10
            change = ranks.agreed_float(float((sites.precisions * squares).sum()) / 2)
            length, last = length / 2 if change > last else length, change
            self.marginals = stand_ins.towards(observed, old, new, length)
            hurried = sweep >= _ALWAYS_SWEPT and not self.budget.allows(cost, final=final)
            if change < (1 if final else 10) * self._gain or hurried:
                break
        if final:  # to leave a row out is to divide by its site, which must suit it closely
            self.marginals = stand_ins.each_alone(observed, others.given(sites), others)
            model = stand_ins.as_gaussian(gp, self.data, sites := self._sites(observed))
            self.budget.spend(cost)
            others = self._cavities(observed, model, index)
        return sites, others

    def _own_terms(self, gp: GP, others: Moments) -> tuple[float, Vector]:
        """What the likelihood's parameters move, and its gradient: each row's ELBO by itself."""
        assert self.marginals is not None
        some = self.data.sample(self.policy.vecchia_sample)
        others, at = (Moments(*(x[: len(some)] for x in each)) for each in (others, self.marginals))
        observed, weight = LatentRows(gp, some), len(self.data) / len(some)
        sites = stand_ins.sites_at(observed, stand_ins.each_alone(observed, at, others))
        at = others.given(sites)
        terms, widening = observed.terms(slice(None), *at), sites.precisions * others.variance
        pull = sites.shifts - sites.precisions * at.mean
        divergence = pull.square() * others.variance + widening.log1p() - widening / (1 + widening)
        own = terms.gradient[: len(gp.likelihood.free_parameters())]
        return weight * (terms.value - float(divergence.sum()) / 2), weight * own

    def _own_curvature(self, gp: GP, others: Moments, slope: Vector) -> Vector:
        values = gp.likelihood.free_parameters()
        nudged = (gp.likelihood.with_parameters(values + d) for d in _NUDGE * np.eye(len(values)))
        slopes = [self._own_terms(replace(gp, likelihood=each), others)[1] for each in nudged]
        found = (slope - np.array(slopes)) / _NUDGE
        sizes_, axes = np.linalg.eigh(np.nan_to_num(found + found.T) / 2)
        return np.asarray(axes * np.abs(sizes_) @ axes.T)

    def _centre(self, candidate: Candidate) -> None:
        """As under Gaussian noise, the constant is the mean at the rows."""
        if (mean := candidate.gp.mean).unit and self.marginals is not None:
            level = (float(self.marginals.mean.mean()) - mean.origin) / mean.unit
            point = np.clip(np.append(candidate.point[:-1], level), *candidate.bounds)
            candidate.point = ranks.agreed(torch.from_numpy(point)).numpy()

    def train(self, candidates: list[Candidate], most: int) -> float:
        """Each against the sites of the first, so that their values compare. Returns its gain."""
        data, first, budget = self.data, candidates[0].gp, self.budget
        sites, others = self._settle(first)
        model = stand_ins.as_gaussian(first, data, sites)
        sample, count = min(len(data), self.policy.field_sample), self.policy.local_neighbours
        budget.spend(costs.search(model, sample, count))
        likelihood = vecchia.coarse_to_fine(model, count, sample, sizes.strata(model, self.policy))
        rest = stand_ins.beyond_stand_ins(LatentRows(first, data), sites, others.given(sites))
        own_curvature = np.empty((0, 0))
        if learns := len(first.likelihood.free_parameters()):
            value, slope = self._own_terms(first, others)
            rest, own_curvature = rest - value, self._own_curvature(first, others, slope)

        def optimised(candidate: Candidate) -> float:
            def objective(point: Vector) -> Evaluation:
                gp = replace(candidate.gp_at(point), mean=first.mean)
                model, held = stand_ins.as_gaussian(gp, data, sites), gp.mean.free_parameters()
                found = journal.evaluation(budget, likelihood, model, None)
                value, slope = self._own_terms(gp, others) if learns else (0.0, np.empty(0))
                information = found.curvature
                return Evaluation(
                    found.value + value + rest,
                    np.concatenate([found.gradient[:-1], slope, 0 * held]),
                    information
                    and (
                        lambda: block_diag(
                            information()[:-1, :-1], own_curvature, np.eye(len(held))
                        )
                    ),
                )

            stage, cost = (
                f"optimising with {count} neighbours",
                costs.conditionals(model, sample, count),
            )
            found = candidate.maximise(
                objective, budget, stage=stage, cost=cost, gain=self._gain, most=most
            )
            return math.nan if found is None else found.value - found.start_value

        gained, *_ = map(optimised, candidates)
        return gained

    def optimise(self, candidate: Candidate) -> None:
        self.cut_short = True
        for _ in range(_MOST_ROUNDS):
            self._centre(candidate)
            if not (gained := self.train([candidate], self.policy.glance)) > 3 * self._gain:
                self.cut_short = math.isnan(gained)
                return

    def _solve(self, model: FiniteGP, factor: vecchia.VecchiaFactor) -> Tensor | None:
        """(N,) Kh^-1 y, unless there is no time for it."""
        multiply, cost = journal.products(self.budget, model), costs.multiplication(model)
        state = ConjugateGradients(multiply, factor.precondition, model.targets[:, None])
        for _ in range(_MOST_CG_STEPS):
            # That is at least the mean's squared error, weighed by the sites' precisions.
            error = ranks.agreed_float(float(state.residual[:, 0].square() @ (1 / model.noise)))
            if error < 0.02 * self._gain or not state.healthy.all():
                return state.solution[:, 0]
            if not self.budget.take(cost, final=True):
                break
            state.step(state.healthy)
        return None

    def infer(self, gp: GP) -> Inferred:
        data, policy, observed = self.data, self.policy, LatentRows(gp, self.data)
        sites, others = self._settle(gp, final=True)
        model, at, lower = stand_ins.as_gaussian(gp, data, sites), others.given(sites), -math.inf
        count = sizes.neighbour_count(model, self.run, policy.cheap_neighbours)
        self.budget.report(f"conditioning every row on {count} neighbours")
        self.budget.spend(costs.search(model, len(model), count))
        self.budget.spend(costs.conditionals(model, len(model), count))
        index = vecchia.find_neighbours(model.tiles, model.points, count)
        factor = vecchia.VecchiaFactor(model.tiles, model.points, model.noise, index)
        weights = self._solve(model, factor) if costs.affords_products(model, policy) else None
        rows: dict[str, Any] = {"centre": data.centre, "inputs": data.inputs, "noise": model.noise}
        rows["strata"] = sizes.strata(model, policy)
        if weights is None:
            posterior: NeighbourPosterior = LocalPosterior(
                **rows,
                weights=0 * model.targets,
                neighbours=policy.prediction_neighbours,
                residual=model.targets,
            )
            weights = factor.precondition(model.targets[:, None])[:, 0]
        else:
            posterior = NeighbourPosterior(
                **rows, weights=weights, neighbours=policy.cheap_neighbours
            )
            mean = model.tiles.products(model.points, 0.0).multiply(weights[:, None])
            at = Moments(mean + observed.offsets, at.variance)
            lower = stand_ins.proven_bound(observed, sites, at, weights, factor.logdet)
        estimate = model.evidence(float(weights @ model.targets), factor.logdet)
        estimate += stand_ins.beyond_stand_ins(observed, sites, at)
        found = model.with_rounding(Evidence(lower=lower, method=self.name), weights)
        return Inferred(
            gp=gp,
            evidence=replace(found, estimate=max(estimate, found.lower)),
            posterior=posterior,
            neighbours=min(count, len(data) - 1),
            left=max(0.0, len(data) * sizes.last_doubling(model, count, self.run)),
        )
