"""One GP for several targets, which share some latent functions."""

import copy
from dataclasses import dataclass, replace

import numpy as np

from occamgp.kernels import Intercepts, Kernel, Matern52, Stationary
from occamgp.kernels.base import Sum, terms_of
from occamgp.kernels.loadings import Loadings
from occamgp.likelihoods.gaussian import NOISE_FLOOR, Gaussian, NoiseForm
from occamgp.model.gp import GP
from occamgp.model.means import Mean
from occamgp.parameters import Vector
from occamgp.runtime.run import Run
from occamgp.selection.driver import Driver, Selection
from occamgp.selection.proposals import SearchSpace
from occamgp.selection.tasks import TargetRows, task_for

_USUAL_NOISE, _LEAST_NOISE = 0.1, 1e-4  # of a standardised target's variance
_PER_INPUT = 10  # rows, by the rule of Loeppky, Sacks and Welch (2009)


@dataclass(frozen=True, kw_only=True, eq=False)
class Alone:
    """A target's rows, and what its own fit has found.

    Attributes:
        inputs, standardised: (n, D) and (n,), after any warp.
        noise, relative_noise: The variance in those units, and (n,) each row's over that.
    """

    inputs: Vector
    standardised: Vector
    noise: float
    relative_noise: Vector
    kernel: Kernel

    @property
    def noise_factor(self) -> float:
        """By which the noise's prior, which is of a usual target, is moved to this one."""
        return max(self.noise, _LEAST_NOISE) / _USUAL_NOISE


def _latent(alone: Alone) -> Kernel:
    """Like that target's own, if that is plain and rests on enough rows."""
    own, scarce = terms_of(alone.kernel), len(alone.inputs) < _PER_INPUT * alone.inputs.shape[1]
    if scarce or len(own) > 1 or not isinstance(own[0], Stationary) or own[0].geometry.plane:
        return Matern52(variance=1.0, fixed="variance")
    usable = own[0].lengthscale.size == alone.inputs.shape[1]
    found = type(own[0])(lengthscale=own[0].lengthscale if usable else None, fixed="variance")
    found.geometry = copy.copy(own[0].geometry)
    return found


def _starts(rows: Vector, correlations: Vector, most: int) -> tuple[Vector, list[int]]:
    """(T, Q) loadings, and for each function the target that lends it a kernel."""
    shrunk = 0.9 * correlations + 0.1 * np.eye(len(rows))
    if len(rows) == 2:  # the better known one's function, and what that leaves of the other
        order = np.argsort(-rows, kind="stable")
        return np.asarray(np.linalg.cholesky(shrunk[np.ix_(order, order)])[order]), order.tolist()
    # Kaiser's rule: a shared function must explain more than one target's worth.
    values, vectors = np.linalg.eigh(shrunk)
    kept = int(np.clip(np.sum(values > 1), 1, most))
    factor = (vectors * np.sqrt(values))[:, ::-1][:, :kept]
    return factor, np.argmax(factor**2 * rows[:, None], axis=0).tolist()


def coregionalised(targets: list[Alone], correlations: Vector, most: int) -> Kernel:
    """For inputs that end with the target's number, with at most `most` shared functions."""
    count, columns = len(targets), list(range(code := targets[0].inputs.shape[1]))
    rows = np.array([len(each.inputs) for each in targets], dtype=np.float64)
    factor, lenders = _starts(rows, correlations, most)
    terms = [
        Loadings(loading=loading).on(code) * _latent(targets[i]).on(columns)
        for i, loading in zip(lenders, factor.T, strict=True)
    ]

    def by_target(loadings: Loadings) -> Kernel:
        return loadings.on(code) * Intercepts(fixed="variance").on(code)

    if count > len(lenders):  # what the shared functions leave of each
        left = np.sqrt((1 - np.square(factor).sum(axis=1)).clip(min=0.01))
        lender = targets[int(np.argmax(left**2 * rows))]
        terms.append(by_target(Loadings(loading=left)) * _latent(lender).on(columns))
    return Sum([*terms, by_target(Loadings(loading=np.ones(count), fixed="loading"))])


def fit_together(
    targets: list[Alone], correlations: Vector, like: TargetRows, run: Run
) -> Selection:
    """`like` says what the inputs are. Each target's rows get a noise of their own."""
    codes = np.repeat(np.arange(len(targets)), [len(each.inputs) for each in targets])
    rows = replace(
        like,
        inputs=np.column_stack([np.vstack([each.inputs for each in targets]), codes]),
        targets=np.concatenate([each.standardised for each in targets]),
        categorical=np.append(like.categorical, True),
        noise_features=np.eye(len(targets))[codes],
        relative_noise=np.concatenate([t.noise_factor * t.relative_noise for t in targets]),
    )
    kernel = coregionalised(targets, correlations, run.policy.most_latent)
    # A noise-free target keeps the floor that it had alone, or the evidences would not compare.
    floor = NOISE_FLOOR * _USUAL_NOISE / _LEAST_NOISE
    noise = Gaussian(form=NoiseForm(gaps=(like.inputs.shape[1],) * len(targets), floor=floor))
    task = task_for(GP(Mean(), kernel, noise), rows, run, priors=True)
    return Driver(task, SearchSpace(kernels=[kernel], likelihood=noise), run).fit()
