"""How many neighbours or inducing points are worth having, and which of the two.

Sizes double while the nats still to be gained, judged from the last two doublings, exceed a share
of the tolerance. That share is small while a size is cheap.
"""

import math
from collections.abc import Iterator

import torch

from occamgp.algebra import vecchia
from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.nystrom import Nystrom, select_points
from occamgp.algebra.projection import KEPT_ENTRIES, kept_entries
from occamgp.inference import costs, memory
from occamgp.kernels.base import parts_of
from occamgp.kernels.stationary import Stationary
from occamgp.policy import Policy
from occamgp.runtime.run import Run


class DoublingGains:
    """Follows a bound, in nats, over successive doublings."""

    def __init__(self) -> None:
        self._value, self._gain = -math.inf, math.inf

    def still_to_gain(self, value: float) -> float:
        """What all further doublings would add to `value`, if gains keep shrinking at this rate."""
        gain, earlier = value - self._value, self._gain
        self._value, self._gain = value, gain
        ratio = min(max(gain / earlier, 0.1), 0.65) if 0 < earlier < math.inf else 0.5
        return max(gain, 0.0) * ratio / (1 - ratio)


def most_held(model: FiniteGP, policy: Policy) -> float:
    """Neighbours for every row. Past about a gigabyte, more gain too little for their memory."""
    modest = max(policy.cheap_neighbours // 2, KEPT_ENTRIES // len(model))
    return min(memory.most_neighbours(model.data), modest)


def suits_supernodes(model: FiniteGP, count: int, policy: Policy) -> bool:
    """Where fewer neighbours will do, or products are quick, a row's own nearest do better.

    On a long table they also repay their cost for as long as they are enough, in CG's steps.
    """
    fewest = policy.cheap_neighbours + (len(model) > policy.long_table)
    many = count >= fewest and len(model) > policy.infer_exactly_up_to
    fits = count <= memory.largest_supernode(model.data)
    return many and fits and model.tiles.has_trees and model.products.is_exact


def factor_cost(model: FiniteGP, count: int, policy: Policy) -> float:
    """Of every row's conditional."""
    if suits_supernodes(model, count, policy):
        return costs.supernodes(model, count)
    return costs.conditionals(model, len(model), count)


def neighbour_count(model: FiniteGP, run: Run, most: int, *, sampled: bool = False) -> int:
    """Neighbours per row for a bound that is within the tolerance, up to `most`.

    The count must be affordable for every row, unless only `sampled` ones will be given it.
    """
    policy, allowed = run.policy, run.allowed(model.data.rows)
    count, gains = policy.fewest_neighbours, DoublingGains()
    while count < min(most, len(model) - 1):
        # The gains' ratio creeps upwards as distant neighbours join, so allow for more.
        left = 1.4 * gains.still_to_gain(sampled_bound(model, count, run))
        if left <= allowed * (0.02 if count < policy.cheap_neighbours else 1.0):
            break
        last = count > policy.cheap_neighbours  # sampling a still larger size would cost too much
        larger = min(more_neighbours(count, left / allowed if last else math.inf), most)
        of_some = costs.conditionals(model, policy.neighbour_sample, larger)
        cost = 3 * (of_some if sampled else factor_cost(model, larger, policy))
        held = sampled or larger <= most_held(model, policy)
        if not (held and run.budget.allows(cost, final=True)):
            break
        count = larger
        if last:
            break
    return count


def sampled_bound(model: FiniteGP, count: int, run: Run) -> float:
    """The nats that the bound on logdet gives with `count` neighbours, judged by a few rows."""
    run.budget.spend(costs.conditionals(model, run.policy.neighbour_sample, count))
    index = vecchia.find_neighbours(model.tiles, model.points, count, run.policy.neighbour_sample)
    rows = model.tiles.condition(model.points, model.noise, model.targets, index).rows
    # The noise's own log-determinant is known, which leaves less to chance.
    own = model.noise.log()
    return -0.5 * (
        vecchia.logdet_from(rows, len(model))
        + float(own.sum() - len(model) * own[index[:, -1]].mean())
    )


def last_doubling(model: FiniteGP, count: int, run: Run) -> float:
    """The nats per row that the farther half of `count` neighbours add to the bound."""
    fewer, more = (sampled_bound(model, each, run) for each in (count // 2, count))
    return (more - fewer) / len(model)


def more_neighbours(count: int, excess: float, growth: float = 2.0) -> int:
    """The size after `count`, whose bound is `excess` times too far from the evidence."""
    # On smooth data, where sizes get large, the gap falls about as the size to the power -0.8.
    wanted = (count + 1) * min(growth, 1.05 * max(excess, 1.05) ** 1.25)
    return 16 * math.ceil(wanted / 16) - 1


def most_inducing(model: FiniteGP, policy: Policy) -> int:
    return int(min(policy.most_inducing, len(model), memory.most_inducing(model.data)))


def free_inducing_count(model: FiniteGP, policy: Policy) -> int:
    """As many inducing points as cost less than one of CG's products, which they also save."""
    # Each step looks at the rows through them, which is cheap only while that view can be kept.
    kept = (
        kept_entries(model.data.room) // len(model) // 2 + 1
        if len(model) > policy.long_table
        else math.inf
    )
    count, most = (
        policy.fewest_inducing,
        min(policy.cheap_inducing, memory.most_inducing(model.data), kept),
    )
    while count < most and costs.nystrom(model, 2 * count) < costs.multiplication(model):
        count *= 2
    return count


def enough_inducing(count: int, left: float, allowed: float, policy: Policy) -> bool:
    return left <= allowed * (0.05 if count < policy.cheap_inducing else 1.0)


def _ladder(model: FiniteGP, run: Run, *, whole: bool) -> Iterator[tuple[int, float, float]]:
    """Doubling M: (M, upper bound on logdet, nats still to gain there or on the `whole` bound)."""
    count, gains = run.policy.fewest_inducing, DoublingGains()
    while True:
        run.budget.spend(2 * costs.nystrom(model, count))
        nystrom = Nystrom(model, select_points(model, count))
        logdet = nystrom.logdet_above()
        above = logdet + (nystrom.quadratic(model.targets) if whole else 0.0)
        below = nystrom.logdet + (nystrom.quadratic_below() if whole else 0.0)
        last = len(nystrom.rows) < count or count >= most_inducing(model, run.policy)
        del nystrom
        yield count, logdet, min(0.5 * (above - below), gains.still_to_gain(-0.5 * above))
        count *= 2
        if last or not run.budget.allows(4 * costs.nystrom(model, count), final=True):
            return


def inducing_count(model: FiniteGP, run: Run, *, whole: bool) -> int:
    """Inducing points for a bound that is within the tolerance."""
    for count, _, left in _ladder(model, run, whole=whole):
        if enough_inducing(count, left, run.allowed(model.data.rows), run.policy):
            break
    return count


def inducing_count_to_beat(
    model: FiniteGP, other_logdet: float, other_cost: float, run: Run
) -> int | None:
    """The first M whose bound on logdet beats another method's, if one does at no greater cost."""
    for count, logdet, left in _ladder(model, run, whole=False):
        if logdet <= other_logdet + 1e-4 * len(model):
            return count
        if logdet - 2 * left > other_logdet or costs.nystrom(model, 2 * count) > other_cost:
            break
    return None


def inducing_count_on_a_sample(model: FiniteGP, run: Run, most: int, neighbours: int) -> int | None:
    """As `inducing_count_to_beat`, up to `most` against `neighbours`, in a time independent of N.

    Both sides are measured above the noise's own log-determinant, per row.
    """
    compared = run.policy.comparison_rows
    if not run.budget.take(costs.search(model, compared, neighbours), final=True):
        return None
    index = vecchia.find_neighbours(model.tiles, model.points, neighbours, compared)
    rows = model.tiles.condition(model.points, model.noise, model.targets, index).rows
    theirs = vecchia.logdet_from(rows, 1) - float(model.noise[index[:, -1]].log().mean())
    count, before = 2 * run.policy.fewest_inducing, math.inf
    while count <= min(most, most_inducing(model, run.policy)):
        sample = model.data.sample(min(max(4096, 16 * count), run.policy.one_batch))
        batch = model.of(sample.weighted(torch.full_like(sample.targets, len(model) / len(sample))))
        if not run.budget.take(2 * costs.nystrom(batch, count), final=True):
            break
        chosen = select_points(model.of(sample.sample(8 * count)), count)
        logdet = Nystrom(batch, chosen).logdet_above(per_point=False)
        own = (logdet - float(batch.noise.log().sum())) / len(model)
        if own <= theirs:
            return count
        # While they leave much of the variance, each doubling gains more than the last.
        hoped = own * (own / before) ** (1.5 * math.log2(most / count))
        if hoped > theirs:
            break
        count, before = 2 * count, own
    return None


def prediction_neighbours(count: int, policy: Policy) -> int:
    """For new rows, after a fit with `count`."""
    return min(max(count, policy.cheap_neighbours), policy.prediction_neighbours)


def strata(model: FiniteGP, policy: Policy) -> int:
    """Of neighbours. In a map's gap, the nearest rows all lie on one of its edges."""
    parts = parts_of(model.gp.kernel, list(range(inputs := model.data.inputs.shape[1])))
    shapes = (part.geometry for part, _ in parts if isinstance(part, Stationary))
    is_map = inputs < policy.field_inputs or any(each.sphere or each.plane for each in shapes)
    return max(1, min(4, int(math.log(len(model) / 4, 8)))) if is_map else 1
