"""A bracket on the evidence that is tight on both sides, and holds with a stated probability."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra import bounds
from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.nystrom import Nystrom, select_points
from occamgp.algebra.solve import certified_solve
from occamgp.errors import InputError
from occamgp.evidence import Evidence
from occamgp.inference import costs, sizes
from occamgp.inference.vecchia import Factor, Vecchia
from occamgp.model.gp import GP
from occamgp.numerics.cg import ConjugateGradients
from occamgp.numerics.loss_bounds import Loss, bound_loss
from occamgp.runtime.run import Run

_PROBES = 32  # fixed before any is seen, as the proof demands
_UNSETTLED = 1e-4  # nats per row, that the quadratic term may leave
# A probe has about 1 of its squared norm along each eigenvector, so none can hide in less.
_RESIDUAL = 2e-4


class Certificate(Vecchia):
    """With `size` neighbours. It only infers."""

    def _loss(self, model: FiniteGP, factor: Factor, most: float, risk: float) -> Loss:
        """What the neighbours add to logdet Kh."""
        normal = np.random.default_rng([self.run.seed, 9]).standard_normal((len(model), _PROBES))
        cg = ConjugateGradients(model.multiply, factor.precondition, factor.coloured(normal))
        permit = self._permit(model, self.policy.final_cg_steps, "probing the log-determinant")
        steps, squared_norms = 0, np.square(normal).sum(axis=0).tolist()
        while (wanted := cg.healthy & ((cg.energy > _RESIDUAL) | (steps < 2))).any():
            if not permit(int(wanted.sum())):
                break
            cg.step(wanted)
            steps += 1
        if min(map(len, cg.coefficients)) < 2:  # so the rows are independent, or time ran out
            return Loss(0.0, most, math.nan, math.nan)
        return bound_loss(cg.coefficients, squared_norms, most, risk)

    def certify(self, gp: GP, risk: float) -> Evidence:
        model = self.model(gp)
        factor = self.factor(model, self._held_size(model))
        nystrom = Nystrom(
            model, select_points(model, sizes.free_inducing_count(model, self.policy))
        )
        logdet = nystrom.logdet_below(), factor.logdet
        solve = certified_solve(
            model,
            factor,
            nystrom,
            self.weights,
            lambda _: _UNSETTLED * len(model),
            self._permit(model, self.policy.final_cg_steps, "solving for the bound"),
            seed=None,
        )
        proven = bounds.bracket(self.name, nystrom, solve, logdet)
        # Quick products move the log-determinant, and the trace that is taken to be N.
        shift = 2 * len(model) * model.distortion / (1 - model.distortion)
        loss = self._loss(model, factor, max(0.0, logdet[1] - logdet[0]) + shift, risk)
        narrowed = logdet[1] - loss.high - shift, logdet[1] - loss.low + shift
        probable = bounds.bracket(self.name, nystrom, solve, narrowed)
        return replace(
            proven,
            probable_lower=probable.lower,
            probable_upper=probable.upper,
            estimate=model.evidence(solve.below + solve.shortfall, logdet[1] - loss.estimate),
            stderr=0.5 * (loss.stderr + solve.above - solve.below),
        )


def certified(
    known: Evidence, model: FiniteGP, run: Run, risk: float, weights: Tensor | None = None
) -> Evidence:
    """`known`, the model's evidence, with probable ends. A solve may start from the `weights`."""
    found, policy = known, run.policy
    if known.upper - known.lower > _UNSETTLED * len(model) and math.isfinite(known.lower):
        if not costs.affords_products(model, policy):
            raise InputError(
                "A certificate multiplies by all of K, which takes too long for "
                f"{len(model):,} distinct rows of these inputs; fit fewer rows."
            )
        inference = Certificate(model.data, run, 0, weights)
        inference.size = sizes.neighbour_count(model, run, policy.most_neighbours)
        with torch.no_grad():
            found = inference.certify(model.gp, risk)
    lower, upper = max(known.lower, found.lower), min(known.upper, found.upper)
    low, high = np.fmax(lower, found.probable_lower), np.fmin(upper, found.probable_upper)
    low, high = (float(low), float(high)) if low <= high else (lower, upper)
    best = known if math.isnan(found.estimate) else found
    return replace(
        known,
        lower=lower,
        upper=upper,
        probable_lower=low,
        probable_upper=high,
        risk=risk,
        estimate=float(np.clip(best.estimate, low, high)),
        stderr=best.stderr,
    )
