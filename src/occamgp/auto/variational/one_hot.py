"""The whole fit of classes by regression on their one-hot codes."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from occamgp.auto import costs, sizes
from occamgp.auto.candidate import Candidate
from occamgp.auto.inference import CONCLUDE_EXACTLY, INVALID_KERNEL
from occamgp.auto.methods import Settings
from occamgp.auto.problem import scales_of
from occamgp.auto.ranges import NOISE, Range
from occamgp.auto.starts import Starts
from occamgp.auto.variational.latent import Learned
from occamgp.auto.variational.search import GAIN, STAGE, Search, walk_kernels
from occamgp.auto.wide import tied_inputs
from occamgp.errors import InputError, NumericalError
from occamgp.gp import one_hot
from occamgp.gp.calibration import calibrate
from occamgp.gp.data import Data
from occamgp.gp.model import Model
from occamgp.gp.one_hot import Coded, Codes
from occamgp.kernels import Kernel
from occamgp.likelihoods.named import ONE_HOT
from occamgp.parameters import Vector

_SEARCHED, _TRAINED = 1000, 3000  # rows whose exact evidence sets the hyperparameters
_NOISE = (0.1, 1e-3, 10.0)  # its start and limits, in the codes' variance
_CAUTION = 3.0  # for each contrast
_FIRST_COUNT, _MOST_LEFT_OUT = 512, 6000


class OneHot(NamedTuple):
    """The fields of `storage.model.ClassModel` that a one-hot fit finds."""

    coded: Coded
    offsets: Vector
    left_out: Vector
    left_out_labels: NDArray[np.intp]


class OneHotFit:
    """As `LatentFit`, for rows in a plain random order."""

    def __init__(
        self, data: Data, categorical: NDArray[np.bool_], kernels: list[Kernel], *, adapt: bool
    ) -> None:
        self._codes, self._adapt = Codes(data.targets), adapt
        self._labels = data.targets.long().cpu().numpy()
        self._targets = self._codes.targets(data.targets)
        self._data, variance = data, float(self._targets.square().mean())
        self._scales = scales_of(data.inputs.cpu().numpy(), categorical, variance, None)
        noise = Range(NOISE, *np.log(variance * np.array(_NOISE))[:, None])
        one_contrast = replace(data, targets=self._targets[:, 0])  # for finding periods
        self._starts = [Starts(kernel, self._scales, one_contrast, [noise]) for kernel in kernels]
        self._leader, self._cut_short, self._left = self._starts[0].first, True, math.inf
        self._tried: list[Candidate] = []
        self._best: tuple[one_hot.Solution, OneHot] | None = None

    def _lead(self, candidate: Candidate) -> None:
        self._leader = candidate

    def _train(self, settings: Settings) -> None:
        budget, sample = settings.budget, self._data.sample(_SEARCHED)

        def climb(candidate: Candidate, most: int, data: Data = sample, stage: str = STAGE) -> bool:
            found = candidate.climb(
                data,
                lambda model: one_hot.objective(model, self._targets[: len(data)]),
                budget,
                stage=stage,
                cost=3 * costs.cholesky(candidate.model(data)),
                gain=max(GAIN, settings.gain(data)) * self._targets.shape[1] ** 0.5,
                most=most,
            )
            return found is not None and found.converged

        def value(candidate: Candidate) -> float:
            climb(candidate, 30)
            self._tried.append(candidate)
            self._leader = max(self._tried, key=lambda each: each.value)
            return candidate.value

        rows = min(len(self._data), _TRAINED)
        # Codes are not Gaussian, and their density gains by much that does not help to classify.
        caution = _CAUTION * self._targets.shape[1]
        search = Search(
            sample, self._scales, rows, climb, budget, self._lead, classes=True, caution=caution
        )
        self._tried = [search.search(self._starts[0], adapt=self._adapt)]
        walk_kernels(self._tried[0], self._starts, value)
        self._leader = leader = replace(self._leader)  # the others' values are of the sample
        if leader.curvature is not None:
            leader.curvature = leader.curvature * rows / len(sample)
        budget.climbed.clear()
        self._cut_short = not climb(
            leader, 25, self._data.sample(rows), "optimising the exact evidence"
        )
        if rows < len(self._data):
            budget.climbed.clear()

    def _keep(self, model: Model, solution: one_hot.Solution, rows: Tensor | slice) -> float:
        """Returns the left-out rows' log loss."""
        means = self._codes.means(solution.left_out).cpu().numpy()
        calibration, loss = calibrate(means, labels := self._labels[: len(means)])
        coded = Coded(
            centre=self._data.centre,
            inputs=self._data.inputs[rows],
            weights=solution.weights @ self._codes.contrasts,
            noise_variance=model.noise_variance,
            calibration=calibration,
        )
        left_out = np.exp(calibration.log_probabilities(means))
        self._best = solution, OneHot(coded, self._codes.shares.cpu().numpy(), left_out, labels)
        return loss

    def _solve(self, settings: Settings) -> None:
        """Exactly if the rows are few. Else inducing points double, and go where it errs most."""
        budget, model, size = settings.budget, self._leader.model(self._data), len(self._data)
        if size <= _FIRST_COUNT * 2 or (
            size <= CONCLUDE_EXACTLY and budget.take(3 * costs.cholesky(model), final=True)
        ):
            solution = one_hot.solve_exactly(model, self._targets)
            self._keep(model, solution, slice(None))
            budget.record_bracket(solution.evidence.lower, solution.evidence.lower)
            self._left = 0.0
            return
        # The rows that calibrate are never inducing points, as new rows are not.
        reserved, gains = min(_MOST_LEFT_OUT, size // 3), sizes.Gains()
        rows = np.arange(reserved, reserved + _FIRST_COUNT)
        generator = np.random.default_rng(settings.seed)
        while True:
            budget.report(f"solving with {len(rows):,} inducing points")
            budget.spend(costs.low_rank(model, len(rows)))
            chosen = torch.from_numpy(rows).to(model.points.device)
            solution = one_hot.solve_sparsely(model, self._targets, chosen, reserved)
            self._left = gains.still_to_gain(-size * self._keep(model, solution, chosen))
            budget.record_bracket(solution.evidence.lower, solution.evidence.lower)
            count = min(2 * len(rows), sizes.MOST_INDUCING, size - reserved)
            enough = self._left <= 0.05 * settings.allowed(self._data) or count == len(rows)
            if enough or not budget.allows(costs.low_rank(model, count), final=True):
                return
            chances = solution.misfit.cpu().numpy() ** 2 + 1e-12
            chances[:reserved] = chances[rows] = 0.0
            more = generator.choice(
                size, count - len(rows), replace=False, p=chances / chances.sum()
            )
            rows = np.append(rows, more)

    def run(self, settings: Settings) -> tuple[Learned, OneHot]:
        self._train(settings)
        return self._result(settings)

    def salvage(self, settings: Settings) -> tuple[Learned, OneHot]:
        """After an interrupt: the best state so far."""
        settings.budget.interrupt()
        return self._result(settings)

    def _result(self, settings: Settings) -> tuple[Learned, OneHot]:
        try:
            if self._best is None:
                self._solve(settings)
        except NumericalError as error:
            raise InputError(INVALID_KERNEL) from error
        assert self._best is not None
        (solution, found), leader, starts = self._best, self._leader, self._starts[0]
        tried = self._tried if len(self._data) <= _SEARCHED else []  # or else values of a sample
        learned = Learned(
            kernel=leader.kernel,
            evidence=replace(solution.evidence, method=f"{ONE_HOT} {solution.evidence.method}"),
            inducing=len(solution.weights) if len(solution.weights) < len(self._data) else 0,
            jitter=solution.jitter,
            path=leader.model(self._data.sample(1)).tiles.name,
            left=self._left,
            allowed=settings.allowed(self._data),
            cut_short=self._cut_short,
            at_limits=starts.at_limits(leader.point),
            tied=tied_inputs(leader, starts),
            tried=[(each.kernel, each.value) for each in tried if math.isfinite(each.value)],
        )
        return learned, found
