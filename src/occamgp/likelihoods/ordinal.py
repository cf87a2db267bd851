"""Classes that have an order, such as ratings (McCullagh 1980; Chu and Ghahramani 2005)."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from occamgp.likelihoods.base import Likelihood
from occamgp.likelihoods.classes import Bernoulli
from occamgp.parameters import OTHER, ParameterRange, Vector

_SPREAD, _GAPS = 1.5, (1e-4, 100.0)
# E log p of a success (1) or a failure (0), from the mean and the variance (n, 1) of its logit.
Expectation = Callable[[Tensor, Tensor, Tensor], Tensor]


class Ordinal(Likelihood):
    """The class is the interval between cuts in which f plus logistic noise falls.

    The first cut is at zero. `ranks` gives each class's place in the order, by its number.
    """

    discrete, for_classes, builtin_name = True, True, "ordinal"
    ranks: Tensor

    def __init__(self, ranks: Sequence[int] = (0, 1)) -> None:
        super().__init__()
        self.register_buffer("ranks", torch.tensor(ranks, dtype=torch.float64))
        self.log_gaps = nn.Parameter(torch.zeros(len(ranks) - 2, dtype=torch.float64))

    @property
    def cuts(self) -> Tensor:
        return nn.functional.pad(self.log_gaps.exp().cumsum(0), (1, 0))

    def _between(self, y: Tensor, given: Callable[[float, Tensor], Tensor]) -> Tensor:
        """By s(b) - s(a) = s(b) s(-a) (1 - exp(a - b)), from what each side of a cut gives."""
        rank, cuts, last = self.ranks[y.long()].long(), self.cuts, len(self.ranks) - 1
        above = given(1.0, cuts[(rank - 1).clamp(min=0)]) * (rank > 0)
        below = given(0.0, cuts[rank.clamp(max=last - 1)]) * (rank < last)
        widths = nn.functional.pad(torch.log(-torch.expm1(-self.log_gaps.exp())), (1, 1))
        return above + below + widths[rank]

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        return self._between(
            y, lambda side, cut: nn.functional.logsigmoid((2 * side - 1) * (f - cut))
        )

    def _by(self, one: Expectation, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self._between(
            y, lambda side, cut: one(torch.full_like(y, side), mean - cut[:, None], variance)
        )

    def expected_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self._by(Bernoulli().expected_log_prob, y, mean, variance)

    def log_prob_bound(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self._by(Bernoulli().log_prob_bound, y, mean, variance)

    def _prior(self, y: Tensor, quantiles: Vector) -> tuple[Vector, float]:
        """The cuts start where they give each class its share."""
        counts = torch.bincount(self.ranks[y.long()].long(), minlength=len(self.ranks)) + 0.5
        cuts = (counts.double().cumsum(0)[:-1] / counts.sum()).logit()
        self.log_gaps.detach().copy_(cuts.diff().log())
        return np.array([-float(cuts[0])]), _SPREAD

    def _likeliest(self, y: Tensor) -> Tensor:
        cuts = self.cuts.detach()
        ends = torch.cat([cuts[:1] - 2 * _SPREAD, cuts, cuts[-1:] + 2 * _SPREAD])
        return ((ends[:-1] + ends[1:]) / 2)[self.ranks[y.long()].long(), None]

    def parameter_ranges(self, target_variance: float) -> list[ParameterRange]:
        own = self.free_parameters()
        low, high = (np.full(len(own), np.log(each)) for each in _GAPS)
        return [ParameterRange(OTHER, own, low, high).with_prior(1.0, 1.0)]

    def class_probabilities(self, mean: Tensor, variance: Tensor, classes: int) -> Tensor:
        each = (
            Bernoulli().class_probabilities(mean - cut, variance, 2) for cut in self.cuts.detach()
        )
        below = torch.stack([own[:, 0] for own in each], dim=1)
        found = below.diff(prepend=torch.zeros_like(mean), append=torch.ones_like(mean))
        return found.clamp(min=1e-300)[:, self.ranks.long()]

    def learned_values(self) -> dict[str, Vector]:
        return {"cuts": self.cuts.detach().cpu().numpy()}
