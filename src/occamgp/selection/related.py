"""One GP for several targets, which share some latent functions."""

import copy
from dataclasses import dataclass, replace

import numpy as np

from occamgp.kernels import Intercepts, Kernel, Matern52, Stationary
from occamgp.kernels.base import Sum, terms_of
from occamgp.kernels.loadings import Loadings
from occamgp.likelihoods.gaussian import Gaussian, NoiseForm
from occamgp.model.gp import GP
from occamgp.model.means import Mean
from occamgp.parameters import Vector
from occamgp.runtime.run import Run
from occamgp.selection.driver import Driver, Selection
from occamgp.selection.proposals import SearchSpace
from occamgp.selection.tasks import TargetRows, task_for

_USUAL_NOISE, _LEAST_NOISE = 0.1, 1e-4  # of a standardised target's variance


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
    """Like that target's own, if that is plain."""
    own = terms_of(alone.kernel)
    if len(own) > 1 or not isinstance(own[0], Stationary) or own[0].geometry.plane:
        return Matern52(variance=1.0, fixed="variance")
    usable = own[0].lengthscale.size == alone.inputs.shape[1]
    found = type(own[0])(lengthscale=own[0].lengthscale if usable else None, fixed="variance")
    found.geometry = copy.copy(own[0].geometry)
    return found


def coregionalised(targets: list[Alone], correlations: Vector, most: int) -> Kernel:
    """For inputs that end with the target's number. The best-known targets lend their kernels."""
    count, columns = len(targets), list(range(code := targets[0].inputs.shape[1]))
    order = np.argsort([-len(each.inputs) for each in targets], kind="stable")
    shrunk = 0.9 * correlations[np.ix_(order, order)] + 0.1 * np.eye(count)
    factor = np.linalg.cholesky(shrunk)[np.argsort(order)]
    terms = [
        Loadings(loading=loading).on(code) * _latent(targets[i]).on(columns)
        for i, loading in zip(order[:most], factor.T, strict=False)
    ]

    def by_target(loadings: Loadings) -> Kernel:
        return loadings.on(code) * Intercepts(fixed="variance").on(code)

    if count > most:  # what the shared functions leave of each
        own = Loadings(loading=np.linalg.norm(factor[:, most:], axis=1).clip(min=0.1))
        terms.append(by_target(own) * _latent(targets[order[-1]]).on(columns))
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
    noise = Gaussian(form=NoiseForm(gaps=(like.inputs.shape[1],) * len(targets)))
    task = task_for(GP(Mean(), kernel, noise), rows, run, priors=True)
    return Driver(task, SearchSpace(kernels=[kernel], likelihood=noise), run).fit()
