"""The whole fit: which sizes, which trainer, and what is left after an interrupt."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from occamgp.errors import InputError, NumericalError
from occamgp.evidence import of_targets
from occamgp.invariance import costs, placement, solving
from occamgp.invariance.embedding import precision_for
from occamgp.invariance.inputs import Form
from occamgp.invariance.model import Invariances, InvariantPredictor, logistic_probabilities
from occamgp.invariance.orbits import Orbits, fixed_noise
from occamgp.invariance.search import Found, RangeSearch, is_searched
from occamgp.invariance.stochastic import Trainer
from occamgp.invariance.subset import OrbitParameters, at
from occamgp.likelihoods.calibration import calibrate
from occamgp.likelihoods.one_hot import Codes
from occamgp.parameters import Vector
from occamgp.runtime.budget import INTERRUPTED, Budget
from occamgp.runtime.run import Run
from occamgp.tiles.orbits import paired
from occamgp.transforms.base import Chain
from occamgp.transforms.checks import check_own
from occamgp.transforms.groups import Group

_EXACT_ROWS, _EXACT_POINTS = 4000, 2**15  # the second of all the orbits together
_MOST_COORDINATES = 2**29  # of those orbits
_ENOUGH_DRAWS, _WIDEST_GAP = 16, 0.8  # the second between draws, in a range's steps
_FEW_INDUCING, _INDUCING, _MANY_ROWS, _STOCHASTIC_INDUCING = 256, 1024, 30000, 512
_PASSES, _STEPS = 12, (30, 90)  # over the rows while placing points, and the limits on the steps
_FEW_LEFT_OUT, _MOST_LEFT_OUT, _FEWEST_ROWS = 200, 2000, 4
_LEAST_SPREAD = 1e-100  # whose square a variance can hold
# Noise as a share of the prior variance. Codes have none, and would take it to the floor.
_LEAST_RATIO, _LEAST_RATIO_FOR_CODES = 1e-5, 1e-3


@dataclass(frozen=True, kw_only=True)
class InvarianceOptions:
    """`groups` are the candidates, and `inducing` is None where the fit is to choose."""

    chain: Chain
    groups: list[Group]
    stochastic: bool
    logistic: bool
    inducing: int | None
    device: torch.device
    ranges_only: bool = False


class InvariantFit:
    """`values` (N,) are numbers, or places among the `classes`."""

    def __init__(
        self,
        plan: InvarianceOptions,
        form: Form,
        images: Tensor,
        values: Vector,
        classes: NDArray[Any] | None,
        run: Run,
    ) -> None:
        if len(values) < _FEWEST_ROWS:
            raise InputError(f"There are just {len(values)} {form.noun}s with a target; add more.")
        if np.ptp(values) < _LEAST_SPREAD:
            raise InputError(
                f"y varies by just {np.ptp(values):g}; give targets that differ, or rescale them."
            )
        self._plan, self._form, self._classes = plan, form, classes
        self._generator, self._policy = np.random.default_rng(run.seed), run.policy
        self._order = order = self._generator.permutation(len(values))
        self._images, self._values = images[order].to(plan.device), values[order]
        if (self._images == self._images[:1]).all():
            raise InputError(f"Every {form.noun} in X is the same; give inputs that differ.")
        check_own(plan.chain, self._images[:8].to(precision_for(images[0].numel())))
        self._observed = observed = torch.from_numpy(self._values).to(plan.device)
        self._codes = None if classes is None else Codes(observed)
        self._targets = (
            observed[:, None] - observed.mean()
            if self._codes is None
            else self._codes.targets(observed)
        )
        self._search = RangeSearch(
            self._images,
            self._targets,
            plan.chain,
            plan.groups,
            columns=form.is_flat and not plan.chain.parts,
            least_ratio=_LEAST_RATIO if classes is None else _LEAST_RATIO_FOR_CODES,
            scanned=run.policy.scanned_shares,
        )
        self._found: Found | None = None
        self._trainer: Trainer | None = None
        self._cut_short = False

    def _learn(self, budget: Budget) -> None:
        """After an interrupt, only what a solve cannot do without."""
        search, plan, going = self._search, self._plan, budget.refusal != INTERRUPTED
        if going:
            search.start(budget)
        if going and not plan.stochastic:
            search.finish(budget)
        if not plan.stochastic or self._trainer is not None or not (going or plan.logistic):
            return
        self._trainer = trainer = Trainer(
            search.subset(search.group).orbits,
            search.setting,
            self._images[self._left_out :],
            (self._signs if plan.logistic else self._targets)[self._left_out :],
            inducing=plan.inducing or min(_STOCHASTIC_INDUCING, len(self._images)),
            logistic=plan.logistic,
            rows=len(self._images),
            generator=self._generator,
            policy=self._policy,
        )
        try:
            if going:
                trainer.run(budget)
        finally:
            search.adopt(trainer.setting.ranges)

    @property
    def _signs(self) -> Tensor:
        return 2 * self._observed[:, None] - 1

    def _warnings(self, found: Found, used: int) -> Iterator[str]:
        ranges = zip(self._plan.chain.ranges, found.setting.ranges, strict=True)
        ended = [r.name for r, v in ranges if is_searched(r) and v > 0.99 * r.limit]
        if ended := [name for name in ended if name not in ("rotation", "shift")]:
            yield f"These ranges are at their limits, and may be wider: {', '.join(ended)}."
        if self._cut_short and any(map(is_searched, self._plan.chain.ranges)):
            yield "The search was cut short, so the ranges may be little more than their starts."
        if not found.explains:
            yield (
                "The model does little or no better than noise: these inputs may say nothing of "
                "the target, and then the ranges mean nothing."
            )
        if used < len(self._images):
            yield (
                f"There was time to solve on only {used:,} of the {len(self._images):,} "
                f"{self._form.noun}s, which the evidence is of."
            )

    def _invariances(self, budget: Budget, used: int | None = None) -> Invariances:
        found = self._found = self._found or self._search.found(budget)
        return Invariances(
            form=self._form,
            rows=len(self._images),
            classes=0 if self._classes is None else len(self._classes),
            found=found,
            stop_reason=budget.stop_reason(finished=budget.refusal is None),
            warnings=list(self._warnings(found, used or len(self._images))),
        )

    def _orbits(self, found: Found, setting: OrbitParameters, draws: int) -> Orbits:
        chain, ranges = self._plan.chain, found.setting.ranges
        noise = fixed_noise(chain, (ranges > 0).tolist(), draws)
        return replace(at(found.subset.orbits, setting._replace(ranges=ranges)), noise=noise)

    def _sizes(self, found: Found, budget: Budget) -> tuple[int, int, int | None]:
        """How many rows, draws and inducing points the solve can have."""
        size, given, draws = len(self._images), self._plan.inducing, len(found.subset.orbits.noise)
        orbits, twice = (self._orbits(found, found.setting, n * draws) for n in (1, 2))
        if given is None and self._trainer is None and size <= _EXACT_ROWS:
            for each in (twice, orbits):
                fits = size * len(each) <= _EXACT_POINTS
                if fits and budget.allows(2 * costs.exact(each, size), final=True):
                    return size, len(each.noise), None
        steps = found.setting.ranges / [each.step for each in self._plan.chain.ranges]
        coarse = 2 * steps.max(initial=0.0) / draws > _WIDEST_GAP or draws < _ENOUGH_DRAWS
        if coarse and size * len(twice) * twice.embedding.basis.shape[1] <= _MOST_COORDINATES:
            orbits = twice
        count = given or _INDUCING * (2 if size > _MANY_ROWS else 1)
        fewest = min(count, _FEW_INDUCING)
        if self._trainer is not None:
            count = fewest = len(self._trainer.inducing)
        while count >= fewest:
            cost = costs.through_inducing(orbits, size, count)
            if budget.allows(2 * cost + costs.copies(orbits, size), final=True):
                return size, len(orbits.noise), count
            count //= 2
        return len(found.subset), draws, None

    def _placed(
        self, orbits: Orbits, points: Tensor, count: int, noise: float, budget: Budget
    ) -> Tensor:
        held = self._left_out
        start = placement.starting_points(points[held:], count, self._generator)
        batch = min(len(points) - held, placement.ROWS_PER_POINT * len(start))
        steps = int(np.clip(_PASSES * len(points) / batch, *_STEPS))
        cost = costs.through_inducing(orbits, batch, len(start))
        solve = 2 * costs.through_inducing(orbits, len(points), len(start))
        while steps and not budget.allows(steps * cost + solve, final=True):
            steps = int(0.8 * steps)  # now, as the steps shorten towards the last

        def proceed(step: int) -> bool:
            budget.report(f"placing {len(start):,} inducing points, step {step + 1} of {steps}")
            return budget.allows(cost + solve, final=True) and budget.take(cost, final=True)

        return placement.placed(
            points[held:],
            self._targets[held:],
            start,
            noise,
            steps=steps,
            generator=self._generator,
            proceed=proceed,
        )

    @property
    def _left_out(self) -> int:
        """How many rows place no inducing point, and so can check the model as new rows would."""
        size = len(self._images)
        return int(np.clip(size // 8, min(size // 4, _FEW_LEFT_OUT), _MOST_LEFT_OUT))

    def _solve(self, budget: Budget) -> tuple[Invariances, InvariantPredictor]:
        found, trainer = self._invariances(budget).found, self._trainer
        size, draws, count = self._sizes(found, budget)
        orbits = self._orbits(found, found.setting if trainer is None else trainer.setting, draws)
        budget.report(f"transforming {size:,} {self._form.noun}s")
        budget.spend(costs.copies(orbits, size))
        points, variance, inducing = orbits.points(self._images[:size]), None, None
        noise = found.setting.ratio * float(paired(points[:256], points[:256]).mean())
        if trainer is not None:
            (variance, noise_variance), inducing = trainer.variances, trainer.inducing
            noise = noise_variance / variance
        elif count is not None:
            inducing = self._placed(orbits, points, count, noise, budget)
            # The bound would take a variance far too large for error bars, which codes lack.
            variance = found.variance if self._codes is None else None
        through = "exactly" if inducing is None else f"with {len(inducing):,} inducing points"
        budget.report(f"solving {through}")
        invariances, left_out = self._invariances(budget, size), min(size, self._left_out)
        if self._plan.logistic:
            assert inducing is not None and variance is not None
            cost = costs.sweep(size, len(inducing))
            solved, marginals = solving.logistic(
                orbits,
                points,
                self._signs[:size],
                inducing,
                variance=variance,
                left_out=left_out,
                permit=lambda: budget.take(cost, final=True),
            )
            return invariances, self._predictor(solved, logistic_probabilities(*marginals))
        solved, means = solving.gaussian(
            orbits,
            points,
            self._targets[:size],
            inducing,
            noise=noise,
            variance=variance,
            left_out=left_out,
        )
        means = means if self._codes is None else self._codes.means(means)
        return invariances, self._predictor(solved, means.cpu().numpy())

    def _predictor(self, solved: solving.Solved, left_out: Vector) -> InvariantPredictor:
        """`left_out` (n, R) are means or, under the logistic likelihood, probabilities."""
        truth, codes, calibration = self._values[: len(left_out)], self._codes, None
        offsets, measure, weights = self._values.mean(keepdims=True), "density", solved.weights
        if codes is None:
            checks = {"rmse": float(np.sqrt(np.mean((left_out[:, 0] + offsets - truth) ** 2)))}
        else:
            labels, offsets, measure = truth.astype(np.intp), np.zeros(1), "probability"
            if not self._plan.logistic:
                calibration, _ = calibrate(left_out, labels)
                left_out = np.exp(calibration.log_probabilities(left_out))
                offsets, measure = codes.shares.cpu().numpy(), "density of codes"
                weights = weights @ codes.contrasts
            given = left_out[np.arange(len(labels)), labels].clip(min=1e-300)
            checks = {
                "accuracy": float(np.mean(left_out.argmax(axis=1) == labels)),
                "log_loss": float(-np.log(given).mean()),
            }
        used = np.argsort(self._order[: solved.evidence.rows])  # in the order in which they came
        images = self._images.cpu()[torch.from_numpy(used)].numpy()
        evidence = of_targets(
            replace(solved.evidence, measure=measure), self._values[used], inputs=images
        )
        return InvariantPredictor(
            solved=replace(solved, weights=weights, evidence=evidence),
            offsets=offsets,
            classes=self._classes,
            calibration=calibration,
            checks=checks,
            checked=len(left_out),
        )

    def fit(self, run: Run) -> tuple[Invariances, InvariantPredictor | None]:
        try:
            self._learn(run.budget)
            if self._found is None:
                self._cut_short = run.budget.refusal is not None
            if self._plan.ranges_only:
                return self._invariances(run.budget), None
            return self._solve(run.budget)
        except NumericalError as error:
            raise InputError(
                f"The fit broke down, as {error}; check each transform of your own over all of "
                "its limits, and look for inputs with extreme values."
            ) from None

    def best_so_far(self, run: Run) -> tuple[Invariances, InvariantPredictor | None]:
        """After an interrupt: the ranges so far, and as large a solve as a few seconds allow."""
        return self.fit(run)
