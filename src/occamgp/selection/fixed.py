"""The evidence at hyperparameters that the user has fixed."""

from dataclasses import replace

from occamgp.algebra.finite import FiniteGP
from occamgp.errors import InputError, NumericalError, warn
from occamgp.evidence import Evidence
from occamgp.likelihoods.gaussian import Gaussian
from occamgp.model.dataset import Dataset
from occamgp.model.gp import GP
from occamgp.runtime.run import Run
from occamgp.selection import automatic
from occamgp.selection.driver import INVALID_KERNEL


def evidence_at(gp: GP, data: Dataset, method: str, run: Run) -> Evidence:
    """If rounding defeats the algebra: a warning, no bounds, and an estimate with more noise."""
    automatic.check_feasible(method, gp, data, run)
    noise_variance = gp.noise.variance
    try:
        return evidence_of(gp, data, method, run)
    except NumericalError:
        model = FiniteGP(gp, data)
        prior = float(model.tiles.diag(model.points).max())
    for share in (1e-13, 1e-12, 1e-11, 1e-10, 1e-9, 1e-8):
        if not share * prior > noise_variance:
            continue
        try:
            nearby = evidence_of(replace(gp, likelihood=Gaussian(share * prior)), data, method, run)
        except NumericalError:
            continue
        warn(
            f"noise_variance={noise_variance:.3g} is lost in rounding beside this kernel, so there "
            f"are no bounds, and the estimate is for a noise variance of {share * prior:.3g}. "
            "Give at least that much noise.",
            category=RuntimeWarning,
        )
        return Evidence(estimate=nearby.estimate, method=nearby.method)
    raise InputError(f"{INVALID_KERNEL}.")


def evidence_of(gp: GP, data: Dataset, method: str, run: Run) -> Evidence:
    inference = automatic.pick(method, gp, data, run, to_train=False)
    for inferred in automatic.refinements(method, inference, gp):
        evidence = inferred.evidence
    return evidence
