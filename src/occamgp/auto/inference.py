"""Choose a method for a model, and grow it until its bound is within the tolerance."""

import math
import os
from collections.abc import Iterator

from occamgp.auto import costs, sizes
from occamgp.auto.methods import Conclusion, Exact, Inducing, Method, Neighbours, Settings
from occamgp.auto.variational.bounds import INVERSE_FREE, SVGP
from occamgp.auto.variational.gaussian import Variational
from occamgp.errors import InputError, NumericalError
from occamgp.gp.data import Data
from occamgp.gp.model import Model

VARIATIONAL = (SVGP, INVERSE_FREE)
METHODS = ("auto", "exact", "sgpr", "cglb", "neighbours", *VARIATIONAL)

# Distinct rows up to which `auto` trains on the exact evidence, concludes with it, and may turn
# to it (512 MB) when a bound would cost more to tighten.
TRAIN_EXACTLY, CONCLUDE_EXACTLY, _DENSE_FITS = 2000, 4000, 8192

INVALID_KERNEL = (
    "The kernel gives no valid covariance matrix on these inputs; check that it is finite and "
    "positive semi-definite."
)


def check_memory(method: str, data: Data) -> None:
    if method != "exact" or data.inputs.device.type != "cpu" or not hasattr(os, "sysconf"):
        return
    needed, installed = 8 * len(data) ** 2, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > 0.9 * installed:
        raise InputError(
            f"Method 'exact' needs {needed / 1e9:.0f} GB for {len(data):,} distinct rows and this "
            f"machine has {installed / 1e9:.0f} GB; use method 'auto'."
        )


def is_exact(name: str, data: Data, *, to_train: bool) -> bool:
    exact_up_to = TRAIN_EXACTLY if to_train else CONCLUDE_EXACTLY
    return name == "exact" or (name == "auto" and len(data) <= exact_up_to)


def choose_method(name: str, model: Model, settings: Settings, *, to_train: bool) -> Method:
    """The named method at a size that suits the model; for "auto", the best of the methods.

    Inducing points that are `to_train` start few, because training grows them.
    """
    allowed, budget = settings.allowed(model.data), settings.budget
    if is_exact(name, model.data, to_train=to_train):
        return Exact(settings)
    if name in VARIATIONAL:
        return Variational(name, settings)
    budget.report("choosing the method's size")
    count: int | None = 2 * sizes.FEWEST_INDUCING
    if name in ("auto", "neighbours"):
        size = sizes.neighbour_count(model, allowed, budget, sizes.CHEAP_NEIGHBOURS)
        method = Neighbours(settings, size)
        cost = costs.conditionals(model, len(model), size) + 4 * costs.product(model)
        if name == "neighbours" or not budget.allows(2 * cost, final=True):
            return method
        logdet = method.factor(model, method.index(model)).logdet
        count = sizes.inducing_count_to_beat(model, logdet, cost, budget)
        if count is None:
            return method
    if count is None or not to_train:
        count = sizes.inducing_count(model, allowed, budget, whole=name == "sgpr")
    elif name != "sgpr":
        count = max(count, sizes.free_inducing_count(model))
    return Inducing(settings, count, cg=name != "sgpr")


def conclusions(name: str, method: Method, model: Model) -> Iterator[Conclusion]:
    """Ever tighter conclusions, until the tolerance is met or the budget is spent."""
    settings, budget = method.settings, method.budget
    allowed = settings.allowed(model.data)
    if is_exact(name, model.data, to_train=False) and not isinstance(method, Exact):
        method = Exact(settings)
    result = method.conclude(model)
    yield result
    while result.gap > allowed and not isinstance(method, Exact):
        cost = method.growth_cost(model)
        dense = name == "auto" and len(model) <= _DENSE_FITS and costs.cholesky(model) < cost
        cost = costs.cholesky(model) if dense else cost
        if math.isinf(cost) or not budget.allows(cost, final=True):
            return
        budget.report("tightening the bound")
        if dense:
            method = Exact(settings)
        else:
            method.grow(result.gap / allowed)
        try:
            larger = method.conclude(model)
        except NumericalError:
            return
        if not larger.evidence.lower >= result.evidence.lower:
            return
        result = larger
        yield result
