"""The evidence at hyperparameters that the user has fixed."""

from occamgp.auto import inference
from occamgp.auto.methods import Settings
from occamgp.errors import InputError, NumericalError, warn
from occamgp.evidence import Evidence
from occamgp.gp.data import Data
from occamgp.gp.model import Model
from occamgp.kernels import Kernel


def evidence_at(
    data: Data, kernel: Kernel, noise_variance: float, method: str, settings: Settings
) -> Evidence:
    """If rounding defeats the algebra: a warning, no bounds, and an estimate with more noise."""
    inference.check_feasible(method, data, kernel)
    model = Model(data, kernel, noise_variance)
    try:
        return conclude(model, method, settings)
    except NumericalError:
        prior = float(model.tiles.diag(model.points).max())
    for share in (1e-13, 1e-12, 1e-11, 1e-10, 1e-9, 1e-8):
        if not share * prior > noise_variance:
            continue
        try:
            nearby = conclude(Model(data, kernel, share * prior), method, settings)
        except NumericalError:
            continue
        warn(
            f"noise_variance={noise_variance:.3g} is lost in rounding beside this kernel, so there "
            f"are no bounds, and the estimate is for a noise variance of {share * prior:.3g}. "
            "Give at least that much noise.",
            category=RuntimeWarning,
        )
        return Evidence(estimate=nearby.estimate, method=nearby.method)
    raise InputError(inference.INVALID_KERNEL)


def conclude(model: Model, name: str, settings: Settings) -> Evidence:
    method = inference.choose_method(name, model, settings, to_train=False)
    for conclusion in inference.conclusions(name, method, model):
        evidence = conclusion.evidence
    return evidence
