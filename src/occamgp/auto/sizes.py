"""How many neighbours or inducing points are worth having, and which of the two.

Sizes double while the nats still to be gained, judged from the last two doublings, exceed a share
of the tolerance. That share is small while a size is cheap.
"""

import math
from collections.abc import Iterator

import torch

from occamgp.auto import costs, memory
from occamgp.auto.budget import Budget
from occamgp.gp import inducing, neighbours
from occamgp.gp.model import Model

FEWEST_NEIGHBOURS, CHEAP_NEIGHBOURS, MOST_NEIGHBOURS = 15, 127, 511
MOST_FOR_PREDICTION = 255  # neighbours; a new row costs their cube
FEWEST_INDUCING, _CHEAP_INDUCING, MOST_INDUCING = 64, 1024, 4096
_SAMPLE = 512  # rows on which neighbour counts are compared
_RIVAL_ROWS = 2048


class Gains:
    """Follows a bound, in nats, over successive doublings."""

    def __init__(self) -> None:
        self._value, self._gain = -math.inf, math.inf

    def still_to_gain(self, value: float) -> float:
        """What all further doublings would add to `value`, if gains keep shrinking at this rate."""
        gain, earlier = value - self._value, self._gain
        self._value, self._gain = value, gain
        ratio = min(max(gain / earlier, 0.1), 0.65) if 0 < earlier < math.inf else 0.5
        return max(gain, 0.0) * ratio / (1 - ratio)


def neighbour_count(
    model: Model, allowed: float, budget: Budget, most: int, *, sampled: bool = False
) -> int:
    """Neighbours per row for a bound that is `allowed` nats from the evidence, up to `most`.

    The count must be affordable for every row, unless only `sampled` ones will be given it.
    """
    count, gains = FEWEST_NEIGHBOURS, Gains()
    while count < min(most, len(model) - 1):
        # The gains' ratio creeps upwards as distant neighbours join, so allow for more.
        left = 1.4 * gains.still_to_gain(_sampled_bound(model, count, budget))
        if left <= allowed * (0.02 if count < CHEAP_NEIGHBOURS else 1.0):
            break
        last = count > CHEAP_NEIGHBOURS  # sampling a still larger size would cost too much
        larger = more_neighbours(count, left / allowed if last else math.inf)
        cost = 3 * costs.conditionals(model, _SAMPLE if sampled else len(model), larger)
        held = sampled or larger <= memory.most_neighbours(model.data)
        if not (held and budget.allows(cost, final=True)):
            break
        count = larger
        if last:
            break
    return count


def _sampled_bound(model: Model, count: int, budget: Budget) -> float:
    """The nats that the bound on logdet gives with `count` neighbours, judged by a few rows."""
    budget.spend(costs.conditionals(model, _SAMPLE, count))
    index = neighbours.find_neighbours(model.tiles, model.points, count, _SAMPLE)
    rows = model.tiles.condition(model.points, model.noise, model.targets, index).rows
    return -0.5 * neighbours.logdet_from(rows, len(model))


def last_doubling(model: Model, count: int, budget: Budget) -> float:
    """The nats per row that the farther half of `count` neighbours add to the bound."""
    fewer, more = (_sampled_bound(model, each, budget) for each in (count // 2, count))
    return (more - fewer) / len(model)


def more_neighbours(count: int, excess: float) -> int:
    """The size after `count`, whose bound is `excess` times too far from the evidence."""
    # On smooth data, where sizes get large, the gap falls about as the size to the power -0.8.
    wanted = (count + 1) * min(2.0, 1.05 * max(excess, 1.05) ** 1.25)
    return min(16 * math.ceil(wanted / 16) - 1, MOST_NEIGHBOURS)


def most_inducing(model: Model) -> int:
    return int(min(MOST_INDUCING, len(model), memory.most_inducing(model.data)))


def free_inducing_count(model: Model) -> int:
    """As many inducing points as cost less than one of CG's products, which they also save."""
    count, most = FEWEST_INDUCING, min(_CHEAP_INDUCING, memory.most_inducing(model.data))
    while count < most and costs.low_rank(model, 2 * count) < costs.product(model):
        count *= 2
    return count


def enough_inducing(count: int, left: float, allowed: float) -> bool:
    return left <= allowed * (0.05 if count < _CHEAP_INDUCING else 1.0)


def _ladder(model: Model, budget: Budget, *, whole: bool) -> Iterator[tuple[int, float, float]]:
    """Doubling M: (M, upper bound on logdet, nats still to gain there or on the `whole` bound)."""
    count, gains = FEWEST_INDUCING, Gains()
    while True:
        budget.spend(2 * costs.low_rank(model, count))
        low_rank = inducing.LowRank(model, inducing.select_points(model, count))
        logdet = low_rank.logdet_above()
        above = logdet + (low_rank.quadratic(model.targets) if whole else 0.0)
        below = low_rank.logdet + (low_rank.quadratic_below() if whole else 0.0)
        last = len(low_rank.rows) < count or count >= most_inducing(model)
        del low_rank
        yield count, logdet, min(0.5 * (above - below), gains.still_to_gain(-0.5 * above))
        count *= 2
        if last or not budget.allows(4 * costs.low_rank(model, count), final=True):
            return


def inducing_count(model: Model, allowed: float, budget: Budget, *, whole: bool) -> int:
    """Inducing points for a bound that is `allowed` nats from the evidence."""
    for count, _, left in _ladder(model, budget, whole=whole):
        if enough_inducing(count, left, allowed):
            break
    return count


def inducing_count_to_beat(
    model: Model, rival_logdet: float, rival_cost: float, budget: Budget
) -> int | None:
    """The first M whose bound on logdet beats a rival's, if one does at no greater cost."""
    for count, logdet, left in _ladder(model, budget, whole=False):
        if logdet <= rival_logdet + 1e-4 * len(model):
            return count
        if logdet - 2 * left > rival_logdet or costs.low_rank(model, 2 * count) > rival_cost:
            break
    return None


def inducing_count_on_a_sample(model: Model, budget: Budget) -> int | None:
    """As `inducing_count_to_beat` with `CHEAP_NEIGHBOURS` as the rival, in a time independent of N.

    Both sides are measured above the noise's own log-determinant, per row.
    """
    if not budget.take(costs.search(model, _RIVAL_ROWS, CHEAP_NEIGHBOURS), final=True):
        return None
    index = neighbours.find_neighbours(model.tiles, model.points, CHEAP_NEIGHBOURS, _RIVAL_ROWS)
    rows = model.tiles.condition(model.points, model.noise, model.targets, index).rows
    rival = neighbours.logdet_from(rows, 1) - float(model.noise[index[:, -1]].log().mean())
    count, gains = 2 * FEWEST_INDUCING, Gains()
    while count <= min(_CHEAP_INDUCING, most_inducing(model)):
        sample = model.data.sample(max(4096, 16 * count))
        batch = model.of(sample.weighted(torch.full_like(sample.targets, len(model) / len(sample))))
        if not budget.take(2 * costs.low_rank(batch, count), final=True):
            break
        chosen = inducing.select_points(model.of(sample.sample(8 * count)), count)
        logdet = inducing.LowRank(batch, chosen).logdet_above(per_point=False)
        own = (logdet - float(batch.noise.log().sum())) / len(model)
        if own <= rival:
            return count
        # While they leave much of the variance, each doubling gains more than the last suggests.
        if gains.still_to_gain(-math.log(own)) * 3 < math.log(own / max(rival, 1e-300)):
            break
        count *= 2
    return None
