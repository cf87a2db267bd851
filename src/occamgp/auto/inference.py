"""Choose a method for a model, and grow it until its bound is within the tolerance."""

import copy
import math
from collections.abc import Iterator

import numpy as np
import torch

from occamgp import machine, ranks
from occamgp.auto import costs, memory, sizes
from occamgp.auto.budget import EFFORT
from occamgp.auto.methods import Conclusion, Exact, Inducing, Local, Method, Neighbours, Settings
from occamgp.auto.variational.bounds import INVERSE_FREE, SVGP
from occamgp.auto.variational.gaussian import Variational
from occamgp.errors import InputError, NumericalError
from occamgp.gp.data import Data
from occamgp.gp.model import Model
from occamgp.kernels import Kernel

VARIATIONAL = (SVGP, INVERSE_FREE)
METHODS = ("auto", "exact", "sgpr", "cglb", "neighbours", *VARIATIONAL)

# Distinct rows up to which `auto` trains on the exact evidence, concludes with it, and may turn
# to it (512 MB) when a bound would cost more to tighten.
TRAIN_EXACTLY, CONCLUDE_EXACTLY, _DENSE_FITS = 2000, 4000, 8192
_LARGE = 60_000  # distinct rows, above which `auto` takes no product with K
_FEWEST_PRODUCTS = 20  # of a fit by conjugate gradients

INVALID_KERNEL = (
    "The kernel gives no valid covariance matrix on these inputs; check that it is finite and "
    "positive semi-definite."
)


def is_large(rows: Data | Model) -> bool:
    return len(rows) > _LARGE


def affords_products(model: Model) -> bool:
    """Whether conjugate gradients could get anywhere, within the bound on effort."""
    affordable = _FEWEST_PRODUCTS * costs.product(model) <= 2 * EFFORT * ranks.count()
    return affordable or not is_large(model)


def needs_svgp(name: str, model: Model) -> bool:
    """Without trees even a search for neighbours takes N^2."""
    return name == "auto" and is_large(model) and not model.tiles.has_trees


def check_feasible(method: str, data: Data, kernel: Kernel) -> None:
    """Refuse what memory could not hold, or time could not finish."""
    rows, needed = f"{len(data):,} distinct rows", memory.of_dense(data)
    others = "'auto' or 'svgp'" if is_large(data) else "'auto'"
    if method == "exact" and data.inputs.device.type == "cpu":
        if needed > (left := min(data.room, 0.9 * machine.installed())):
            whose = "the memory limit leaves" if left == data.room else "this machine can spare"
            raise InputError(
                f"Method 'exact' needs {machine.in_words(needed)} for {rows}, and {whose} "
                f"{machine.in_words(left)}; use method {others}."
            )
    elif method in ("cglb", "neighbours") and is_large(data):
        own = copy.deepcopy(kernel).to(device=data.inputs.device, dtype=torch.float64)
        model = Model(data, own, 1.0, np.zeros(data.noise_form.size))
        if not (affords_products(model) or (method == "neighbours" and model.tiles.has_trees)):
            raise InputError(
                f"Method {method!r} multiplies by all of K at each step, which takes too long for "
                f"{rows}; use method {others}, or share the fit among more processes."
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
    name = SVGP if needs_svgp(name, model) else name
    if name in VARIATIONAL:
        return Variational(name, settings)
    budget.report("choosing the method's size")
    if name == "auto" and is_large(model):
        points = sizes.inducing_count_on_a_sample(model, budget)
        if points is None:
            return Local(settings)
        return Variational(SVGP, settings, count=points, thorough=False)
    if name == "neighbours" and not affords_products(model):
        return Local(settings)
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
        dense &= 1.5 * memory.of_dense(model.data) <= model.data.room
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
