"""The default classifier: a smooth GP of the labels, and a kernel of ranks on their codes.

Their evidences are of different things, so the left-out rows weigh them (Yao et al. 2018).
"""

from dataclasses import replace

import numpy as np
import torch

from occamgp.algebra.posterior import Component
from occamgp.estimators.checking import class_warnings
from occamgp.estimators.training import TargetFit
from occamgp.evidence import best_known
from occamgp.fitted import scores
from occamgp.fitted.target import TargetModel
from occamgp.kernels.text import unparse
from occamgp.likelihoods.one_hot import OneHot
from occamgp.model.dataset import Dataset
from occamgp.parameters import Vector
from occamgp.policy import Policy
from occamgp.runtime.run import Run
from occamgp.selection.proposals import SearchSpace
from occamgp.selection.ranked import ranked_kernel, suits_ranks
from occamgp.tables.training import TrainingTable

_SHARES = np.linspace(0.02, 0.98, 49)
# Rows' worth of belief in each. Both were tuned on the rows that are left out, which flatters them.
_PRIOR_ROWS = 3.0


def share_of(second: Vector, first: Vector) -> float:
    """The likeliest weight for the `second`, from the probabilities (n,) of the true classes."""
    mixed = np.log(np.outer(_SHARES, second) + np.outer(1 - _SHARES, first) + 1e-300).sum(axis=1)
    return float(_SHARES[np.argmax(mixed + _PRIOR_ROWS * np.log(_SHARES * (1 - _SHARES)))])


def _occam_nats(target: TargetModel) -> float:
    """About twice what tuning its hyperparameters has gained on the rows that are left out."""
    assert target.integrated is not None
    return best_known(target.evidence) - best_known(target.integrated)


@torch.no_grad()
def _left_out(target: TargetModel, data: Dataset) -> Vector:
    """(n, C) at the first rows of the codes' `data`."""
    assert target.classes is not None
    if isinstance(target.gp.likelihood, OneHot):  # which has the rows in that same order
        return target.classes.left_out[: len(data)]
    moments = scores.cavities_of(target.gp, target.posterior, data)
    return target.gp.likelihood.class_probabilities(*moments, len(target.classes.labels)).numpy()


class StackedFit:
    """As `TargetFit`. The smooth GP gives the evidence, and all that else describes the model."""

    def __init__(self, table: TrainingTable, space: SearchSpace, run: Run) -> None:
        self._table, self._space, self._first = table, space, TargetFit(table, 0, space, run)
        self.task = self._first.task
        self._smooth: TargetModel | None = None

    def fit(self, run: Run) -> TargetModel:
        if not suits_ranks(self.task, run):
            return self._first.fit(run)
        self._smooth = smooth = self._first.fit(run.share(2))
        if self._is_fine_field(smooth, run.policy) or not (run := run.share(1)).budget.allows(0.0):
            return smooth
        kernels = [ranked_kernel(self.task)]
        second = TargetFit(
            self._table, 0, replace(self._space, kernels=kernels, likelihood=OneHot()), run
        )
        return self._stacked(smooth, second.fit(run), second.task.data)

    def _is_fine_field(self, smooth: TargetModel, policy: Policy) -> bool:
        """Its detail is beyond inducing points, which is all that so many codes could have."""
        few = len(self.task.scales.inputs) <= policy.field_inputs
        return (
            few and smooth.diagnostics.neighbours > 0 and len(self.task.data) > policy.dense_up_to
        )

    def best_so_far(self, run: Run) -> TargetModel:
        if (smooth := self._smooth) is None:
            return self._first.best_so_far(run)
        reason = run.budget.stop_reason(finished=False)
        return replace(smooth, diagnostics=replace(smooth.diagnostics, stop_reason=reason))

    def _stacked(self, smooth: TargetModel, ranked: TargetModel, data: Dataset) -> TargetModel:
        assert smooth.classes is not None and ranked.classes is not None
        first = _left_out(smooth, data.sample(len(ranked.classes.left_out)))
        second = ranked.classes.left_out[: len(first)]
        labels = ranked.classes.left_out_labels[: len(first)]
        true = np.arange(len(labels)), labels
        flattery = (_occam_nats(ranked) - _occam_nats(smooth)) / 2 / smooth.evidence.rows
        share = share_of(second[true] * np.exp(-flattery), first[true])
        left_out = share * second + (1 - share) * first
        parts = [(1 - share, smooth), (share, ranked)]
        names = smooth.features.input_names(self._table.layout)
        classes = replace(smooth.classes, left_out=left_out, left_out_labels=labels)
        outdated = set(class_warnings(smooth.classes))
        warnings = [each for each in smooth.diagnostics.warnings if each not in outdated]
        return replace(
            smooth,
            classes=classes,
            components=[
                Component(weight=w, gp=m.gp, posterior=m.posterior, evidence=best_known(m.evidence))
                for w, m in parts
            ],
            diagnostics=replace(
                smooth.diagnostics,
                kernels=[(unparse(m.gp.kernel, names), w) for w, m in parts],
                warnings=[*class_warnings(classes), *warnings],
            ),
        )
