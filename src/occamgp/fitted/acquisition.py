"""The next runs of an experiment, chosen one after another under the mixture.

To explore, a run takes the most variance from the region (Cohn 1996). To optimise, it has the most
expected improvement. Each is then taken to have come out as predicted, which moves the next away.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import erfcx, logsumexp, ndtr

from occamgp import checks
from occamgp.errors import InputError
from occamgp.fitted.gp_model import GPModel
from occamgp.fitted.regions import Region, spread_evenly
from occamgp.fitted.training_rows import training_of
from occamgp.tables.table import Floats

GOALS = {"explore": 0.0, "minimise": -1.0, "maximise": 1.0}
_MOST_RUNS = 256
_POOL, _SHORTLIST = 1024, 256  # points that are scored alone, and jointly
_STEPS = (0.2, 0.05, 0.0125)  # of a local search, as shares of each range


def _log_improvement(gain: Floats, variance: Floats) -> Floats:
    """log E max(0, gain + noise), which keeps its order far in the tail (Ament et al. 2023)."""
    deviation = np.sqrt(variance.clip(min=1e-200))
    z = (gain / deviation).clip(-1e6, 1e100)
    tail, body = np.minimum(z, -1.0), np.maximum(z, -1.0)
    of_tail = (
        np.log((1 + tail * np.sqrt(np.pi / 2) * erfcx(-tail / 2**0.5)).clip(min=1e-300))
        - tail**2 / 2
    )
    of_body = np.log(np.exp(-(body**2) / 2) + np.sqrt(2 * np.pi) * body * ndtr(body))
    return np.asarray(np.log(deviation) + np.where(z < -1, of_tail, of_body))


def _checked(count: Any) -> int:
    if checks.count("n", count, least=1) > _MOST_RUNS:
        raise InputError(f"n may be at most {_MOST_RUNS}; make those runs, update, and ask again.")
    return int(count)


class Planner:
    """For one of a model's targets, and a `goal` among `GOALS`."""

    def __init__(self, model: GPModel, target: int, goal: str, seed: int) -> None:
        goal = checks.one_of("goal", str(goal).replace("mize", "mise"), GOALS)
        if GOALS[goal] and model.targets[target].has_own_likelihood:
            raise InputError("Under a likelihood of your own, the only goal is 'explore'.")
        predictor, kept = model.predictors[target], training_of(model)
        seen, targets, self._generator = (
            kept.encoded,
            kept.targets[:, target],
            np.random.default_rng(seed),
        )
        self._parts, self._weights, self._sign = (
            [each for _, each in predictor.parts],
            predictor.weights,
            GOALS[goal],
        )
        present = np.flatnonzero(~np.isnan(targets))
        self._leaders = seen[
            present[np.argsort(-self._sign * targets[present], kind="stable")[:_SHORTLIST]]
        ]
        # The best of the function so far, as the best target may owe much to its noise.
        self._best = np.array(
            [[np.max(self._sign * each.mean(self._leaders))] for each in self._parts]
        )

    def _value(self, means: Floats, variances: Floats, best: Floats) -> Floats:
        """(n,) of a run at each row, from each component's (K, n)."""
        if not self._sign:
            return np.asarray(self._weights @ (variances + (means - self._weights @ means) ** 2))
        each = _log_improvement(self._sign * means - best, variances)
        return np.asarray(logsumexp(each, axis=0, b=self._weights[:, None]))

    def _alone(self, rows: Floats) -> Floats:
        found = [each.predictive(rows, "variance", latent=True) for each in self._parts]
        means, variances = np.stack([(each.centre, each.spread) for each in found], axis=1)
        return self._value(means, variances, self._best)

    def _in_turn(self, rows: Floats, typical: slice, count: int) -> list[int]:
        """Places among the `rows`, of which the `typical` ones stand for the region."""
        found = [each.predictive(rows, "covariance", latent=True) for each in self._parts]
        means, joint = (
            np.array([each.centre for each in found]),
            np.array([each.spread for each in found]),
        )
        noises = np.array(
            [each.noise(rows, own) for each, own in zip(self._parts, means, strict=True)]
        )
        noises += 1e-9 * joint.max(axis=(1, 2))[:, None] + 1e-300
        best, chosen = self._best, list[int]()
        while len(chosen) < count:
            variances = np.einsum("kii->ki", joint).clip(min=0)
            if self._sign:
                values = self._value(means, variances, best)
            else:
                values = self._weights @ (
                    np.square(joint[:, typical]).sum(axis=1) / (variances + noises)
                )
            values[chosen] = -np.inf
            chosen.append(row := int(values.argmax()))
            # An optimiser wants no second run so near that only the noise would differ.
            own = variances[:, row] + noises[:, row] * (1e-3 if self._sign else 1.0)
            gain = joint[:, row] / np.sqrt(own)[:, None]
            joint -= gain[:, :, None] * gain[:, None]
            best = np.maximum(best, self._sign * means[:, [row]])
        return chosen

    def among(self, candidates: Floats, count: int) -> NDArray[np.intp]:
        """The places of the best of these encoded rows."""
        if _checked(count) > len(candidates):
            raise InputError(f"There are only {len(candidates):,} different runs; ask for fewer.")
        order = np.argsort(-self._alone(candidates), kind="stable")
        if self._sign and count == 1:
            return order[:1]
        typical = self._generator.permutation(len(candidates))[:_SHORTLIST]
        short = np.append(typical, np.setdiff1d(order[:_SHORTLIST], typical))
        return short[self._in_turn(candidates[short], slice(len(typical)), count)]

    def within(self, region: Region, count: int) -> Floats:
        """Encoded rows (count, D)."""
        size, count, generator = len(region.values), _checked(count), self._generator
        units = spread_evenly(_POOL, size, generator)
        if self._sign:  # near the best runs, and then ever nearer to the best points so far
            centres = region.units_of(self._leaders[:4])
            values = self._alone(region.rows_at(units))
            for step in (_STEPS[1], *_STEPS):
                moves = step * generator.standard_normal((_SHORTLIST, size))
                near = (centres[generator.integers(len(centres), size=_SHORTLIST)] + moves).clip(
                    0, 1
                )
                units, values = (
                    np.vstack([units, near]),
                    np.append(values, self._alone(region.rows_at(near))),
                )
                centres = units[np.argsort(-values)[:4]]
            if count == 1:
                return region.rows_at(centres[:1])
        rows = np.unique(region.rows_at(units), axis=0)
        return np.asarray(rows[self.among(rows, count)])
