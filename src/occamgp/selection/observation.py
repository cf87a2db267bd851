"""How a target is observed under Gaussian noise: its outliers, its warp, and how the noise varies.

Each is taken if it raises the evidence of a `Pilot` by more than its price.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_ndtr

from occamgp.errors import NumericalError
from occamgp.inference.ties import curve_penalty
from occamgp.kernels import Matern12, Stationary
from occamgp.kernels.ranked import has_ranks
from occamgp.likelihoods.gaussian import Gaussian
from occamgp.likelihoods.warps import Unwarped, Warp, with_unit_jacobian
from occamgp.parameters import Vector
from occamgp.selection.outliers import log_prior_of_outliers, outliers_among, recur, robust_scale
from occamgp.selection.pilot import Pilot
from occamgp.selection.proposals import SearchSpace
from occamgp.selection.tasks import MergedRows, Task
from occamgp.selection.warping import FEWEST_VALUES, Warps

_IGNORED = 1e12  # a row's noise, as a multiple of the others'
# Shares by which a change may raise the left-out rows' squared errors. Without a warp the pilot is
# tuned to the few largest targets, which flatters it.
_WARP_LOSS, _CURVE_LOSS = 0.4, 0.02
_LEVEL = 1.1  # the ratio of greatest to least, within which a root is as good as straight
_FEWEST_QUIET = 10  # rows, from whose errors the floor of a varying noise is set
_LARGEST_SQUARE = 9.0  # of a score, so that a few long errors do not pass for a trend in the noise


class ObservationSearch:
    """`task` is the best so far, at any moment."""

    def __init__(self, pilot: Pilot, space: SearchSpace) -> None:
        self._pilot, self._space = pilot, space
        self._budget, self._policy = pilot.run.budget, pilot.run.policy
        self.never_negative = False

    @property
    def task(self) -> Task:
        return self._pilot.task

    def of_targets(self) -> Pilot:
        """Outliers go first, or a warp would bend to take them in. A warp may then free some."""
        space = self._space
        with suppress(NumericalError):
            self._settle_outliers()
            if self._warp is not None:
                self._review_root()
            elif space.warp is not False and self._add_warp(forced=bool(space.warp)):
                self._settle_outliers()
            self.never_negative = space.warp is not False and self._is_never_negative()
        return self._pilot

    def of_noise(self) -> Pilot:
        """This wants the best pilot, as a warp or a varying noise can hide a poor kernel."""
        with suppress(NumericalError):
            if self._space.warp is None and has_ranks(self._pilot.candidate.template.kernel):
                self._review_warp()
            if self._space.heteroscedastic is None:
                self._add_curves()
            elif any(self.task.gp.noise.form.curves):
                self._restart_curves()
        return self._pilot

    @property
    def _warp(self) -> Warp | None:
        return self.task.gp.noise.output_warp

    @property
    def _may_choose(self) -> bool:
        enough = len(self.task.data) >= self._policy.observed_from and self._pilot.is_trained
        return enough and self._budget.allows(4 * self._pilot.errors_cost)

    def _settle_outliers(self) -> None:
        """True outliers say nothing of each other, so ignoring them helps to predict the rows."""
        before = self._pilot
        self._find_outliers()
        if (apart := ~self._pilot.rows.is_ordinary).any() and self._pilot is not before:
            old, new = (np.abs(each.errors[0]) for each in (before, self._pilot))
            worse = new.sum() > 1.01 * old.sum() or new @ new > 1.05 * old @ old
            if worse or recur(before.rows.given.inputs, apart):
                self._pilot = before

    def _find_outliers(self) -> None:
        varying = int(np.sum(~self.task.scales.constant))
        # Where rows are sparse, none can contradict another, and a lone peak is the finding.
        needed = self._policy.outlier_rows_per_input * min(varying + 1, 10)
        for _ in range(self._policy.outlier_turns):
            if not (self._space.outliers and self._may_choose and self.task.data.rows >= needed):
                return
            pilot = self._pilot
            (errors, deviations, levels), old = pilot.errors, pilot.rows.relative_noise
            sizes = outliers_among(errors / deviations, self._policy)
            new = np.maximum(1.0, (sizes * deviations) ** 2 / levels).clip(max=_IGNORED)
            same = np.array_equal(new > 1, old > 1)
            if same and np.abs(np.log(new / old)).max() < 1:
                return
            task = pilot.rows.with_outliers(new).task(self._warp)
            self._pilot = pilot.moved(task, afresh=not same)

    def _add_warp(self, *, forced: bool) -> bool:
        plain = pilot = self._pilot
        every, policy = pilot.rows, self._policy
        if not (forced or self._may_choose) or len(np.unique(every.targets)) < FEWEST_VALUES:
            return False
        if len(self.task.data) > policy.warp_rows:
            pilot = pilot.moved(every.by_rank(policy.warp_rows).task(None))
        rows, unwarped = pilot.rows, pilot
        counted = rows.is_ordinary
        warps = Warps(every.targets, rows.targets[counted])
        price, reached = math.log(len(rows.targets)) + policy.observation_margin, -math.inf
        enough = max(0.5, 1e-3 * len(rows.targets))

        for turn in range(policy.warp_turns):
            warp, gain = warps.best(_quadratic(pilot, rows))
            if not (turn or forced or gain > price / 3):
                return False
            trial = pilot.moved(rows.task(warp), afresh=not turn and gain > 0.1 * len(counted))
            gained = trial.candidate.log_posterior - reached
            if gained > 0 or not turn:
                pilot, reached = trial, trial.candidate.log_posterior
            if not gained > enough:
                break
        if not (forced or reached > unwarped.moved(unwarped.task).candidate.log_posterior + price):
            return False
        if rows is not every:
            pilot = pilot.moved(every.task(pilot.task.gp.noise.output_warp))
        if not forced and _spoils_the_mean(plain, pilot, _WARP_LOSS):
            return False
        self._pilot = pilot
        return True

    def _review_root(self) -> None:
        """Keep the square root that a short series starts with, unless the evidence objects."""
        rows, (for_none, for_logarithm) = self._pilot.rows, self._policy.root_margins
        warps = Warps(rows.targets, counted := rows.targets[rows.is_ordinary])
        margins = {warps.root(): 0.0, None: for_none, warps.logarithm(): for_logarithm}
        quadratic = _quadratic(self._pilot, rows)
        best = min(margins, key=lambda w: len(counted) / 2 * math.log(quadratic(w)) + margins[w])
        if margins[best]:
            self._pilot = self._pilot.moved(rows.task(best))
        elif self._may_choose:  # its covariance, which bends a trend to suit the root, may mislead
            plain, rooted = self._pilot.moved(rows.task(None)), self._pilot.candidate
            if plain.candidate.value > rooted.value + self._policy.observation_margin:
                self._pilot = plain

    def _review_warp(self) -> None:
        """Drop one that does not pay, though the kernel has been trained with it."""
        pilot, every, most = self._pilot, self._pilot.rows, self._policy.block_rows
        if (warp := self._warp) is None:
            return
        rows = every.by_rank(most) if len(self.task.data) > most else every
        quadratic, counted = _quadratic(pilot, rows), rows.targets[rows.is_ordinary]
        ratio = quadratic(None) / quadratic(with_unit_jacobian(warp, counted))
        if len(every.targets) / 2 * math.log(ratio) < math.log(len(every.targets)):
            self._pilot = pilot.moved(every.task(None))

    def _add_curves(self) -> None:
        pilot, policy = self._pilot, self._policy
        if not self._may_choose or pilot.candidate.ties is not None:
            return
        if float(pilot.model.levels.median()) < 1e-4 * self.task.scales.target:
            return  # the errors are the function's, and not of noise
        if not (columns := self._telling_inputs()):
            return
        base, kernel = pilot.moved(self.task), pilot.candidate.template.kernel
        # A function that is rougher than the pilot's leaves errors that vary too.
        is_smooth = isinstance(kernel, Stationary) and not isinstance(kernel, Matern12)
        if is_smooth and (rough := base.roughened()).candidate.value > base.candidate.value:
            self._pilot = pilot = base = rough
            if not (columns := self._telling_inputs()):
                return
        rows = pilot.rows.with_curves(columns)
        # A dated series' last noise is carried into every forecast, so its curves start flat.
        curves, floor = _first_curves(pilot, rows)
        rows = rows.starting_from(curves * (not self._space.times.dates), floor)
        trial = pilot.moved(rows.task(self._warp))
        gain = trial.candidate.log_posterior - base.candidate.log_posterior
        if not gain > policy.observation_margin + policy.least_curve_gain * pilot.trained_rows:
            return
        if not _spoils_the_mean(base, trial, _CURVE_LOSS):
            self._settle_curves(trial)

    def _restart_curves(self) -> None:
        """Those that were asked for began flat and with no floor, and may be stuck or collapsed."""
        if not self._may_choose:
            return
        pilot, rows, point = self._pilot, self._pilot.rows, self._pilot.candidate.point.copy()
        point[-1 - sum(self.task.gp.noise.form.curves) :] = 0.0
        point[-1] = math.log(pilot.model.levels.mean())
        flat = type(pilot)(self.task, pilot.candidate.moved_to(point), pilot.run)
        curves, floor = _first_curves(flat, rows)
        shaped = rows.starting_from(curves, floor).task(self._warp)
        self._settle_curves(pilot.moved(shaped, afresh=True))

    def _settle_curves(self, trial: Pilot) -> None:
        """Later starts get its curves. Its smaller errors in quiet places may lower the floor."""
        noise = trial.candidate.gp.noise
        floor = min(noise.form.floor, _first_curves(trial, trial.rows)[1])
        rows = trial.rows.starting_from(noise.shape[len(noise.form.gaps) :], floor)
        self._pilot = trial.moved(rows.task(self._warp))

    def _telling_inputs(self) -> list[int]:
        """Those on which the squared errors depend, by forward selection (Koenker 1981)."""
        rows, policy = self._pilot.rows, self._policy
        errors, deviations, _ = self._pilot.errors
        some = np.flatnonzero(rows.is_ordinary)[:: 1 + len(errors) // policy.warp_rows]
        scores = (errors / deviations)[some]
        sizes = np.sqrt(np.minimum((scores / robust_scale(scores)) ** 2, _LARGEST_SQUARE))
        sizes, bases = sizes - sizes.mean(), {}
        for column, terms in rows.curve_terms(some):
            bases[column] = np.linalg.qr(terms - terms.mean(axis=0))[0]
        chosen: list[int] = []
        while bases and len(chosen) < policy.most_noise_inputs:
            variance, chance = sizes.var() + 1e-300, math.log(len(bases))
            gains = {
                column: np.sum((sizes @ basis) ** 2) / variance / 2 - basis.shape[1] - chance
                for column, basis in bases.items()
            }
            best = max(gains, key=gains.__getitem__)
            if gains[best] < policy.observation_margin + policy.least_curve_gain * len(some) / 2:
                break
            basis = bases.pop(best)
            chosen, sizes = [*chosen, best], sizes - basis @ (sizes @ basis)
        return sorted(chosen)

    def _is_never_negative(self) -> bool:
        """Whether no target is, though the model would expect some to be."""
        rows, warp = self._pilot.rows, self._warp
        if rows.targets.min() < 0 or not rows.targets.any():
            return False
        if warp is not None:
            return True
        if not self._pilot.is_trained or not self._budget.allows(self._pilot.errors_cost):
            return False
        errors, deviations, _ = self._pilot.errors
        surprise = -log_ndtr((rows.targets - errors) / deviations).sum()
        return bool(surprise > self._policy.observation_margin)


def with_root(task: Task) -> Task:
    """Amounts in time mostly vary more as they grow, which a short series can hardly show."""
    rows = task.merged
    assert rows is not None
    values = rows.targets
    if (
        values.min() < 0
        or values.max() < _LEVEL * values.min()
        or len(np.unique(values)) < FEWEST_VALUES
    ):
        return task
    return rows.task(Warps(values, values).root())


def price_of(noise: Gaussian, outliers: list[float], rows: int) -> float:
    """Minus the log Occam factor of a warp, of noise curves, and of outliers with such noises.

    A warp's two parameters pay half of log N each (Schwarz 1978), and an outlier's one about 1.5.
    """
    found = math.log(rows) * (noise.output_warp is not None)
    found += curve_penalty(noise.shape[len(noise.form.gaps) :], noise.form.curves, rows)[0]
    if outliers:
        found += 1.5 * len(outliers) - log_prior_of_outliers(len(outliers), rows)
    return found


def _quadratic(pilot: Pilot, rows: MergedRows) -> Callable[[Warp | None], float]:
    """z'Kh^-1 z of these rows under any warp, with the pilot's covariance and no outliers."""
    if not (counted := rows.is_ordinary).all():
        rows = rows.with_outliers(np.where(counted, 1, _IGNORED))
    blind = type(pilot)(rows.task(pilot.task.gp.noise.output_warp), pilot.candidate, pilot.run)
    whiten, levels = blind.whitener(), blind.model.levels

    def quadratic(warp: Warp | None) -> float:
        data = rows.data(warp)
        return float(whiten(data.targets).square().sum() + (data.scatter / levels).sum())

    return quadratic


def _first_curves(pilot: Pilot, varying: MergedRows) -> tuple[Vector, float]:
    """A start for the noise's curves, as their penalty would hold flat ones flat; and its floor.

    Both come from the left-out errors. Near-copies of rows would draw a curve down to nothing, so
    the noise stays above half of the mean squared error in the quietest tenth of the rows, or half
    of the pilot's mean noise if that is less.
    """
    features, errors = varying.given.noise_features, pilot.errors[0]
    assert features is not None
    some = np.flatnonzero(varying.is_ordinary)[:: 1 + len(errors) // 8000]
    terms, squares = features[some, len(pilot.task.gp.noise.form.gaps) :], errors[some] ** 2
    terms = terms - terms.mean(axis=0)
    sizes = np.log(squares + 0.01 * squares.mean() + np.finfo(float).tiny)
    weights = np.linalg.solve(terms.T @ terms + np.eye(terms.shape[1]), terms.T)
    curves, leverages = weights @ sizes, np.sum(terms * weights.T, axis=1)
    # A row's own error has no say in whether it counts as quiet.
    expected = (terms @ curves - leverages * (sizes - sizes.mean())) / (1 - leverages)
    quietest = np.argsort(expected, kind="stable")[: max(_FEWEST_QUIET, len(some) // 10)]
    return curves, float(min(squares[quietest].mean(), pilot.model.levels.mean())) / 2


def _squared_errors(pilot: Pilot, rows: NDArray[np.intp]) -> Vector:
    """Of these rows' means when each is left out, in the target's own units."""
    errors, deviations, _ = (each[rows] for each in pilot.errors)
    if (warp := pilot.task.gp.noise.output_warp) is not None:
        targets = pilot.rows.targets[rows]
        errors = targets - Unwarped.of(warp, warp(targets) - errors, deviations).mean
    return errors**2


def _spoils_the_mean(plain: Pilot, changed: Pilot, share: float) -> bool:
    """Whether the left-out rows' squared errors are clearly worse, by this share, after a change.

    A density can gain by a change under which the errors are far from normal, as with many zeros.
    Its mean, which rests on the tails, may then be far off.
    """
    ordinary = plain.rows.is_ordinary
    some = np.flatnonzero(ordinary)[:: 1 + len(ordinary) // 4000]
    before, after = _squared_errors(plain, some), _squared_errors(changed, some)
    # A pilot extrapolates worse than the final model, so its few wildest rows do not count.
    losses = np.sort(after - before)[len(some) // 100 : len(some) - len(some) // 100]
    chance = 2 * losses.std() / len(some) ** 0.5
    return bool(losses.mean() > max(chance, share * before.mean()))
