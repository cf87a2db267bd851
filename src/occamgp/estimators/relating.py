"""The default's choice between a GP for each target and one that they share."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from occamgp import evidence
from occamgp.algebra import leave_one_out
from occamgp.algebra.finite import widened
from occamgp.algebra.posterior import Component, ExactPosterior, Posterior
from occamgp.errors import InputError, NumericalError
from occamgp.fitted import scores
from occamgp.fitted.averaged import MixturePredictor
from occamgp.fitted.model import KeptRows
from occamgp.fitted.target import TargetModel
from occamgp.fitted.training_rows import TrainingRows
from occamgp.inference.methods import AUTO
from occamgp.kernels.loadings import Loadings
from occamgp.kernels.temporal import has_time
from occamgp.likelihoods.gaussian import Gaussian
from occamgp.model.gp import GP
from occamgp.model.means import Mean
from occamgp.runtime.run import Run
from occamgp.selection.driver import Selection
from occamgp.selection.proposals import SearchSpace
from occamgp.selection.related import Alone, fit_together
from occamgp.selection.tasks import TargetRows
from occamgp.tables.features import learn_features
from occamgp.tables.places import is_in_degrees, place_of
from occamgp.tables.table import Floats
from occamgp.tables.training import TrainingTable

# No joint fit is tried below this many standard errors of a correlation. A scarce target's
# errors are too wide for that test, and it has the most to gain, so a modest one is enough.
_SURPRISE, _MODEST = 2.0, 0.3


def _correlations(rows: list[TrainingRows], table: TrainingTable) -> tuple[Floats, bool]:
    """(T, T) with gaps filled by each target's own GP, and whether any is worth a joint fit."""
    filled = np.array([MixturePredictor(each.target).mean(table.encoded) for each in rows])
    for line, each in zip(filled, rows, strict=True):
        line[each.present] = each.centred + each.prior_means

    def among(values: Floats) -> Floats:
        centred = values - values.mean(axis=1, keepdims=True)
        centred /= np.linalg.norm(centred, axis=1, keepdims=True) + 1e-300
        return np.asarray(centred @ centred.T)

    # A pair is judged where the scarcer of the two was measured.
    found, counts = np.eye(len(rows)), [len(each.values) for each in rows]
    for i in np.argsort(counts)[::-1]:
        found[i] = found[:, i] = among(filled[:, rows[i].present])[i]
    np.fill_diagonal(found, 0.0)
    chance = _SURPRISE / np.sqrt(np.minimum.outer(counts, counts))
    promising = np.abs(found) > chance.clip(max=_MODEST)
    values, vectors = np.linalg.eigh(found + np.eye(len(rows)))
    return (vectors * values.clip(min=0)) @ vectors.T, bool(promising.any())


class Relating:
    """From the `independent` models of a table's targets, whose warps and outliers it keeps."""

    def __init__(self, table: TrainingTable, independent: list[TargetModel], run: Run) -> None:
        self._table, self._run, self._kept = table, run, KeptRows(table.encoded, table.targets)
        self._rows = [TrainingRows(self._kept, i, t, run.policy) for i, t in enumerate(independent)]
        self._features = learn_features(table.encoded, table.layout, flags=True, curves=False)
        self._scales = np.array([each.centred.std() for each in self._rows])

    def _alone(self, rows: TrainingRows, scale: float) -> Alone:
        noise = rows.model.levels.mean().item() / scale**2
        return Alone(
            inputs=self._features.inputs(rows.encoded),
            standardised=rows.centred / scale,
            noise=noise,
            relative_noise=rows.relative_noise,
            kernel=rows.target.gp.kernel,
        )

    def _in_own_units(
        self, gp: GP, posterior: Posterior, alone: list[Alone]
    ) -> Iterator[tuple[GP, Posterior]]:
        """Each target's GP, and the one posterior that they share."""
        assert isinstance(posterior, ExactPosterior)
        kernel, scales = copy.deepcopy(gp.kernel), posterior.weights.new_tensor(self._scales)
        for part in kernel.modules():
            if isinstance(part, Loadings):
                part.scales = scales
        each = scales[posterior.inputs[:, -1].long()]
        shared = replace(
            posterior, weights=posterior.weights / each, noise=posterior.noise * each**2
        )
        levels = gp.noise.variances_at(np.eye(len(alone)))
        for rows, own, scale, level in zip(self._rows, alone, self._scales, levels, strict=True):
            old = rows.target.gp
            mean = replace(
                old.mean, constant=old.mean.constant + scale * gp.mean.constant, unit=0.0
            )
            variance = float(level * own.noise_factor * scale**2)
            yield GP(mean, kernel, Gaussian(variance, output_warp=old.noise.output_warp)), shared

    def _targets(self, selection: Selection, alone: list[Alone]) -> list[TargetModel]:
        inferred, average = selection.best.inferred, selection.average
        modes = self._in_own_units(inferred.gp, inferred.posterior, alone)
        parts = [list(self._in_own_units(c.gp, c.posterior, alone)) for c in average.components]
        found = [
            replace(
                rows.target,
                features=replace(self._features, code=i),
                gp=gp,
                posterior=posterior,
                components=[
                    Component(
                        weight=c.weight, gp=own[i][0], posterior=own[i][1], evidence=c.evidence
                    )
                    for c, own in zip(average.components, parts, strict=True)
                ],
            )
            for i, (rows, (gp, posterior)) in enumerate(zip(self._rows, modes, strict=True))
        ]
        return [self._checked(each, selection) for each in found]

    def _checked(self, target: TargetModel, selection: Selection) -> TargetModel:
        """With its evidence given the earlier targets, so that all add up to the whole."""
        assert target.features.code is not None
        rows = TrainingRows(self._kept, target.features.code, target, self._run.policy)
        value, share = scores.after_earlier_targets(rows), 1 / len(self._rows)
        rounding = scores.rounding_of_related(rows)
        own = evidence.Evidence(
            lower=value, upper=value, estimate=value, stderr=0.0, method="exact"
        )
        own = widened(own, rounding, len(rows.values))
        own = evidence.of_targets(own, rows.values, rows.log_slopes.sum(), inputs=rows.encoded)
        gain = share * selection.average.gain - target.observation_price
        residuals = torch.from_numpy(scores.left_out(rows).residual[rows.present])
        diagnostics = replace(
            target.diagnostics,
            coverage=leave_one_out.coverage(residuals)[0.95],
            warnings=[],
            tried=[],
            tied=[],
            kernels=[],
            structure=None,
            unresolved=0.0,
            blocks=None,
            inducing=0,
            neighbours=0,
        )
        whole = evidence.integrated(own, gain, selection.average.stderr * share**0.5)
        return replace(target, evidence=own, integrated=whole, diagnostics=diagnostics)

    def best(self) -> list[TargetModel]:
        independent = [each.target for each in self._rows]
        correlations, promising = _correlations(self._rows, self._table)
        if not (promising and self._scales.all() and self._run.budget.allows(0.0)):
            return independent
        alone = list(map(self._alone, self._rows, self._scales))
        like = TargetRows(
            inputs=alone[0].inputs,
            targets=alone[0].standardised,
            categorical=self._features.categorical_inputs,
            place=place_of(self._table.layout),
            in_degrees=is_in_degrees(self._table.layout),
        )
        try:
            selection = fit_together(alone, correlations, like, self._run)
            if not isinstance(selection.best.inferred.posterior, ExactPosterior):
                return independent
            with torch.no_grad():
                related = self._targets(selection, alone)
        except (InputError, NumericalError):
            return independent
        return max(
            independent,
            related,
            key=lambda each: sum(t.integrated.estimate for t in each if t.integrated),
        )


def related_if_better(
    table: TrainingTable, targets: list[TargetModel], space: SearchSpace, run: Run
) -> tuple[list[TargetModel], KeyboardInterrupt | None]:
    """As `fit_all`. They share dense algebra and a plain noise; a series keeps its filter."""
    given = table.known_noise is not None or table.source is not None or bool(table.conditions)
    free = len(space.kernels) > 1 and space.average and space.method == AUTO
    plain = space.mean.name == Mean.name and not (space.heteroscedastic or run.distributed or given)
    suited = free and plain and all(t.is_gaussian and not has_time(t.gp.kernel) for t in targets)
    rows, policy = sum(each.evidence.rows for each in targets), run.policy
    if (
        not (suited and 1 < len(targets) <= policy.most_related)
        or rows > policy.infer_exactly_up_to
    ):
        return targets, None
    try:
        return Relating(table, targets, run.share(1)).best(), None
    except KeyboardInterrupt as interrupt:
        return targets, interrupt
