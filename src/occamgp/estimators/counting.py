"""For counts, the default's choice between Gaussian noise and the likelihoods of counts."""

import math
from dataclasses import replace

import numpy as np
from scipy.special import log_ndtr
from scipy.stats import nbinom

from occamgp.algebra import leave_one_out
from occamgp.conditions import EXPOSURE
from occamgp.errors import InputError, NumericalError
from occamgp.estimators.training import TargetFit
from occamgp.evidence import best_known
from occamgp.fitted import scores
from occamgp.fitted.model import KeptRows
from occamgp.fitted.prediction import Predictive
from occamgp.fitted.target import TargetModel
from occamgp.fitted.training_rows import TrainingRows
from occamgp.kernels.temporal import has_time
from occamgp.likelihoods.base import Likelihood
from occamgp.likelihoods.counts import Poisson
from occamgp.likelihoods.dispersed import NegativeBinomial
from occamgp.model.means import Mean
from occamgp.runtime import ranks
from occamgp.runtime.run import Run
from occamgp.selection.proposals import SearchSpace
from occamgp.tables.table import Floats
from occamgp.tables.training import TrainingTable

_DISPERSIONS = np.geomspace(1e-3, 10, 17)  # of which the first stands for Poisson's


def _may_be_counts(values: Floats, run: Run) -> bool:
    """Large counts are as good as continuous, and zeros and ones alone are no counts."""
    values, policy = values[~np.isnan(values)], run.policy
    whole = not np.any(values % 1) and values.min() >= 0 and values.max() > 1
    small = np.quantile(values, 0.1) <= policy.small_count
    return bool(whole and small and policy.observed_from <= len(values) <= policy.long_table)


def compares_counts(table: TrainingTable, index: int, space: SearchSpace, run: Run) -> bool:
    """Given that the likelihood is left to the fit. A mean or a warp asks for Gaussian noise."""
    if EXPOSURE in table.conditions.columns:
        return True
    plain = space.outliers and space.mean.name == Mean.name
    return (
        plain
        and not (space.warp or space.heteroscedastic)
        and _may_be_counts(table.targets[:, index], run)
    )


def _left_out(rows: TrainingRows, run: Run) -> tuple[Floats, Floats]:
    """(n,) under Gaussian noise: each row's mean, and the log probability of rounding to it."""
    model, y, warp = rows.model, rows.values, rows.target.warp
    if len(model) <= run.policy.infer_exactly_up_to:
        merged = leave_one_out.exactly(model)
    else:
        merged = leave_one_out.locally(model, len(model), run.policy.left_out_neighbours)
    errors = leave_one_out.of_single_rows(model, merged, *rows.unmerged())
    residuals, deviations = (each.cpu().numpy() for each in errors)
    centres = rows.centred + rows.prior_means - residuals * deviations
    edges = np.array([np.maximum(y, 1) - 0.5, y + 0.5])
    low, high = ((edges if warp is None else warp(edges)) - centres) / deviations
    low[y == 0] = -np.inf
    low, high = np.where(low > 0, [-high, -low], [low, high])  # into the tail that keeps its digits
    logs = log_ndtr(high) + np.log(-np.expm1(log_ndtr(low) - log_ndtr(high)) + 1e-300)
    # A new outlier would not be known for one.
    is_outlier = np.isin(np.flatnonzero(rows.present), list(rows.target.outliers))
    logs[is_outlier] -= math.log(len(y) / max(1, is_outlier.sum()))
    return Predictive(centres, deviations**2, warp, np.empty(0)).moments()[0], logs


class CountFit(TargetFit):
    """With an exposure, the evidence chooses between the Poisson and the negative binomial.

    Otherwise Gaussian noise comes first. A density and a probability do not compare, so all are
    judged by the probability that they give each left-out count.
    """

    def __init__(self, table: TrainingTable, index: int, space: SearchSpace, run: Run) -> None:
        super().__init__(table, index, space, run)
        self._first: TargetModel | None = None

    def _under(self, likelihood: Likelihood, run: Run) -> TargetModel | None:
        space, own = replace(self._space, likelihood=likelihood, outliers=False), run.share(1)
        space = replace(space, warp=False, heteroscedastic=False)
        try:
            fit = TargetFit(self.column.table, self.column.index, space, own)
            return fit.fit(own) if own.budget.allows(0.0) else None
        except (InputError, NumericalError):
            return None

    def _rows(self, target: TargetModel, run: Run) -> TrainingRows:
        table = self.column.table
        kept = KeptRows(table.encoded, table.targets, table.conditions)
        return TrainingRows(kept, self.column.index, target, run.policy)

    def _beside_gaussian(self, first: TargetModel, run: Run) -> TargetModel:
        if has_time(first.gp.kernel):  # whose Kalman filter needs that noise
            return first
        rows, margin = self._rows(first, run), run.policy.observation_margin
        means, logs = _left_out(rows, run)
        # Only if a count's distribution does better around the same means is one worth a fit.
        means = means.clip(min=0.1 * min(1.0, rows.values.mean()))
        tried = [nbinom.logpmf(rows.values, 1 / a, 1 / (1 + a * means)).sum() for a in _DISPERSIONS]
        if not ranks.agreed_number(max(tried) > logs.sum() + margin):
            return first
        kind = Poisson if ranks.agreed_number(tried[0] > max(tried) - margin) else NegativeBinomial
        if (other := self._under(kind(), run)) is None:
            return first
        theirs = scores.left_out(self._rows(other, run)).log_density
        gains = theirs[rows.present] - logs
        wins = gains.sum() > margin + gains.std() * math.sqrt(len(gains))
        return other if ranks.agreed_number(wins) else first

    def fit(self, run: Run) -> TargetModel:
        self._first = first = super().fit(run)
        if first.is_gaussian:
            return self._beside_gaussian(first, run)
        both = filter(None, [first, self._under(NegativeBinomial(), run)])
        return max(both, key=lambda each: best_known(each.integrated or each.evidence))

    def best_so_far(self, run: Run) -> TargetModel:
        return self._first or super().best_so_far(run)
