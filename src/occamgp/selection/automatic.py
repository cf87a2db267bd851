"""What method="auto" picks, and the refining of an inference until it meets the tolerance."""

import math
from collections.abc import Iterator

from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.systems import System
from occamgp.errors import NumericalError
from occamgp.inference import costs, memory, sizes
from occamgp.inference.base import Inference, Inferred
from occamgp.inference.blockwise import Blockwise
from occamgp.inference.exact import Exact
from occamgp.inference.inducing import CGLB
from occamgp.inference.methods import AUTO, METHODS, is_variational
from occamgp.inference.one_hot import CodeRegression
from occamgp.inference.state_space import StateSpace
from occamgp.inference.svgp import SVGP
from occamgp.inference.vecchia import Vecchia
from occamgp.kernels.ranked import has_ranks
from occamgp.kernels.temporal import has_time
from occamgp.model.dataset import Dataset
from occamgp.model.gp import GP
from occamgp.policy import Policy
from occamgp.runtime.run import Run
from occamgp.tiles import tiles_for


def resolved(name: str, gp: GP) -> str:
    """It stays "auto" only for Gaussian noise, where the choice depends on the hyperparameters.

    Under another likelihood, even neighbours begin from inducing points.
    """
    if name not in (AUTO, Vecchia.name) or Exact.supports(gp):
        return name
    return CodeRegression.name if CodeRegression.supports(gp) else SVGP.name


def needs_svgp(name: str, gp: GP, data: Dataset, policy: Policy) -> bool:
    """Without trees, even a search for neighbours takes N^2."""
    long = name == AUTO and len(data) > policy.long_table
    return long and not tiles_for(gp.covariance, data.centre).has_trees


def is_exact(name: str, data: Dataset, policy: Policy, *, to_train: bool) -> bool:
    up_to = policy.train_exactly_up_to if to_train else policy.infer_exactly_up_to
    return name == Exact.name or (name == AUTO and len(data) <= up_to)


def system_of(gp: GP, data: Dataset, policy: Policy) -> System | None:
    """If a Kalman filter is the quickest way to the exact evidence."""
    suits = has_time(gp.kernel) or len(data) > policy.train_exactly_up_to
    return FiniteGP(gp, data).system if suits and StateSpace.supports(gp) else None


def may_be_dense(data: Dataset, policy: Policy) -> bool:
    return len(data) <= policy.dense_up_to and 1.5 * memory.of_dense(data) <= data.room


def least_final_work(gp: GP, data: Dataset, policy: Policy) -> float:
    """What a middling table's answer takes however rushed: neighbours, and a few products."""
    middling = policy.infer_exactly_up_to < len(data) <= policy.long_table
    return 5 * costs.product(FiniteGP(gp, data)) if middling and Exact.supports(gp) else 0.0


def check_feasible(name: str, gp: GP, data: Dataset, run: Run) -> None:
    if name in METHODS:
        METHODS[name].check(gp, data, run)


def pick(name: str, gp: GP, data: Dataset, run: Run, *, to_train: bool) -> Inference:
    """The named method at a size that suits the GP; for "auto", the best of the methods."""
    policy, budget = run.policy, run.budget
    if name == CodeRegression.name:
        return CodeRegression(data, run)
    if name == AUTO and (system := system_of(gp, data, policy)) is not None:
        return StateSpace(data, run, system)
    if name == AUTO and has_ranks(gp.kernel) and may_be_dense(data, policy):
        return Blockwise(data, run)
    if is_exact(name, data, policy, to_train=to_train):
        return Exact(data, run)
    if needs_svgp(name, gp, data, policy):
        return SVGP(data, run)
    if not is_variational(name):
        budget.report("choosing the method's size")
    if name != AUTO:
        return METHODS[name].sized_for(gp, data, run, to_train=to_train)
    model = FiniteGP(gp, data)
    if len(data) > policy.long_table:
        points = sizes.inducing_count_on_a_sample(
            model, run, policy.cheap_inducing, policy.cheap_neighbours
        )
        if points is None:
            return Vecchia.sized_for(gp, data, run, to_train=to_train)
        return SVGP(data, run, count=points, thorough=False)
    # Neighbours and inducing points both bound the log-determinant; take the tighter for its cost.
    vecchia = Vecchia(data, run, sizes.neighbour_count(model, run, policy.cheap_neighbours))
    cost = sizes.factor_cost(model, vecchia.size, policy) + 4 * costs.product(model)
    if not budget.allows(2 * cost, final=True):
        return vecchia
    shared = sizes.suits_supernodes(model, vecchia.size, policy)  # as good as twice as many
    logdet = -2 * sizes.sampled_bound(model, vecchia.size + (vecchia.size + 1) * shared, run)
    count = sizes.inducing_count_to_beat(model, logdet, cost, run)
    if count is None:
        return vecchia
    return CGLB.sized_for(gp, data, run, to_train=to_train, least=count)


def refinements(name: str, inference: Inference, gp: GP) -> Iterator[Inferred]:
    """Ever tighter, until the tolerance is met or the budget is spent."""
    data, run, budget = inference.data, inference.run, inference.budget
    if is_exact(name, data, run.policy, to_train=False) and not isinstance(
        inference, Exact | StateSpace
    ):
        inference = Exact(data, run)
    yield (inferred := inference.infer(gp))
    affordable = name == AUTO and may_be_dense(data, run.policy)
    while not inference.is_enough(inferred):
        cost = inference.refinement_cost(gp)
        dense = costs.cholesky(inference.model(gp)) if affordable else math.inf
        if math.isinf(min(cost, dense)) or not budget.allows(min(cost, dense), final=True):
            return
        budget.report("tightening the bound")
        if dense < cost:
            inference = Exact(data, run)
        else:
            inference.refine(inferred.gap / inference.allowed)
        try:
            larger = inference.infer(gp)
        except NumericalError:
            return
        if not larger.evidence.lower >= inferred.evidence.lower:
            return
        yield (inferred := larger)
