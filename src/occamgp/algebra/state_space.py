"""The exact evidence, its gradient and the predictions of a `System`, in time linear in the rows.

Rows are taken a stretch at a time. Going back over them, each stretch is filtered again from the
state that was kept at its start, so memory does not grow with the rows times the states.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.states import Step
from occamgp.algebra.systems import Stretch, System
from occamgp.errors import NumericalError
from occamgp.numerics import kalman
from occamgp.numerics.optimise import Evaluation
from occamgp.parameters import Vector

PREDICTED = -1.0  # the noise of a row that has no target
_ENTRIES, _ROWS = 2**21, 2**15  # that a stretch holds at most
_IMAGINARY, _DIFFERENCE = 1e-30, 1e-5


def innovations(
    system: System, thetas: Vector, noises: Vector, right: Vector
) -> tuple[Vector, Vector]:
    """Each row's errors (B, N, R) given the earlier ones, and their variances (B, N).

    For B settings with `noises` (B, N), and targets `right` (N, R). Both are in `system.order`.
    """
    count, size, found = len(thetas), system.size, []
    means, covariances = np.zeros((count, right.shape[1], size)), np.zeros((count, size, size))
    for stretch in system.stretches(min(_ROWS, 64 + _ENTRIES // (count * len(system.pairs)))):
        noise = np.ascontiguousarray(noises[:, stretch.rows])
        errors, variances = right[None, stretch.rows].repeat(count, axis=0), np.empty(noise.shape)
        dynamics = system.links, system.pairs, *system.step(stretch, thetas), stretch.kinds
        features = system.features(stretch, thetas)
        kalman.forward_each(*dynamics, features, noise, errors, means, covariances, variances)
        found.append((errors, variances + noise))
    errors, variances = (np.concatenate(each, axis=1) for each in zip(*found, strict=True))
    return errors, variances


class _Filtered(NamedTuple):
    step: Step
    features: Vector
    noise: Vector
    errors: Vector
    crosses: Vector
    variances: Vector
    history: Vector


@dataclass
class Smoothed:
    """Attributes:
    solved, diagonal: (N, R) Kh^-1 right, and (N,) the diagonal of Kh^-1. At a row that is only
        `PREDICTED`, the function's means and its variance.
    quadratic, logdet: The evidence's two terms, for the first of the targets.
    largest: The greatest variance that the filter held, to which its rounding is in proportion.
    gradient: The evidence's, by the kernel's parameters.
    """

    solved: Vector
    diagonal: Vector
    gradient: Vector
    quadratic: float = 0.0
    logdet: float = 0.0
    largest: float = 0.0


class Smoother:
    """At one setting, with this `noise` (N,). `right` (n, R) are the last rows' targets.

    Any rows before those have targets of zero, and no part in the results.
    """

    def __init__(self, system: System, theta: Vector, noise: Vector, right: Vector) -> None:
        self._system, self._noise, self._right = system, noise, np.ascontiguousarray(right)
        self._skipped = len(noise) - len(right)
        self._theta = theta[None, : system.parameter_count]

    def _filtered(self, stretch: Stretch, state: tuple[Vector, Vector], keep: bool) -> _Filtered:
        system, rows, size = self._system, stretch.rows, self._system.size
        found = _Filtered(
            Step(*(each[0] for each in system.step(stretch, self._theta))),
            system.features(stretch, self._theta)[0],
            self._noise[rows],
            self._right[(rows - self._skipped).clip(min=0)] * (rows >= self._skipped)[:, None],
            np.empty((len(rows), size)),
            np.empty(len(rows)),
            np.empty((len(rows) * keep, 2, size + 1, size)),
        )
        dynamics = system.links, system.pairs, *found.step, stretch.kinds
        kalman.forward(*dynamics, *found[1:4], *state, *found[4:])
        return found

    def _chained(self, stretch: Stretch, by_step: Step, by_features: Vector) -> Vector:
        """By the parameters. A complex step is exact to rounding (Squire and Trapp 1998)."""
        system = self._system
        thetas = self._theta + 1j * _IMAGINARY * np.eye(system.parameter_count)
        pairs: list[tuple[Any, Any]] = list(zip(system.step(stretch, thetas), by_step, strict=True))
        if system.learns_features:
            pairs.append((system.features(stretch, thetas), by_features))
        return np.asarray(sum(np.tensordot(a.imag, b, 2) for a, b in pairs) / _IMAGINARY)

    def run(
        self, *, spread: bool = True, gradient: bool = False, only_new: bool = False
    ) -> Smoothed:
        """Without `spread` there is no `diagonal`. `only_new` rows spare going back to the start."""
        system, size, wide = self._system, self._system.size, self._right.shape[1]
        each_row = 2 * size * (size + 1) if gradient else size + wide
        stretches = system.stretches(min(_ROWS, 16 + _ENTRIES // each_row))
        state, kept = (np.zeros((wide, size)), np.zeros((size, size))), []
        out = Smoothed(np.zeros(self._right.shape), np.zeros(len(self._right)), 0 * self._theta[0])
        for stretch in stretches:
            if kept or (
                self._noise[stretch.rows].min() < 0
                if only_new
                else stretch.rows.max() >= self._skipped
            ):
                kept.append((stretch, (state[0].copy(), state[1].copy())))
            found = self._filtered(stretch, state, gradient and stretch is stretches[-1])
            variances = (found.variances + found.noise)[seen := found.noise >= 0]
            if not np.all((variances > 0) & (variances < np.inf)):
                raise NumericalError("a Kalman filter lost a variance to rounding")
            out.quadratic += float(np.sum(found.errors[seen, 0] ** 2 / variances))
            out.logdet += float(np.log(variances).sum())
            held = np.square(found.features[-1]) @ state[1].diagonal()
            out.largest = max(out.largest, float(held), float(found.variances.max()))
        later = np.zeros((wide, size)), np.zeros((size * spread, size))
        for stretch, state in reversed(kept):
            found = found if stretch is stretches[-1] else self._filtered(stretch, state, gradient)
            by_step = Step(*map(np.zeros_like, found.step))
            by_features = np.empty((len(found.history), size))
            dynamics = system.links, system.pairs, *found.step[:2], stretch.kinds
            kalman.backward(*dynamics, *found[1:4], *later, *found[4:], *by_step, by_features)
            rows = stretch.rows[wanted := stretch.rows >= self._skipped] - self._skipped
            out.solved[rows], out.diagonal[rows] = found.errors[wanted], found.variances[wanted]
            if gradient and system.parameter_count:
                out.gradient += self._chained(stretch, by_step, by_features)
        return out


def smoother_of(model: FiniteGP, system: System) -> Smoother:
    return Smoother(system, model.gp.theta, model.noise.numpy(), model.targets.numpy()[:, None])


def _information(model: FiniteGP, system: System) -> Vector:
    """Fisher's, from differences of the innovations (Harvey 1989, section 3.4.6)."""
    theta, slopes = model.gp.theta, model.noise_slopes.numpy()
    steps = _DIFFERENCE * np.eye(len(theta) + 1, len(theta), -1)
    noises = model.noise.numpy() * np.exp(steps[:, -slopes.shape[1] :] @ slopes.T)
    errors, variances = innovations(system, theta + steps, noises, model.targets.numpy()[:, None])
    by_errors = (errors[1:, :, 0] - errors[0, :, 0]) / np.sqrt(variances[0]) / _DIFFERENCE
    by_variances = (variances[1:] / variances[0] - 1) / _DIFFERENCE
    return model.with_repeats(by_errors @ by_errors.T + 0.5 * by_variances @ by_variances.T)


def objective(model: FiniteGP, system: System) -> Evaluation:
    found = smoother_of(model, system).run(gradient=True)
    by_noise = torch.from_numpy(found.diagonal - found.solved[:, 0] ** 2) * model.noise
    gradient = model.evidence_gradient(np.append(-2 * found.gradient, model.by_noise(by_noise)))
    value = model.evidence(found.quadratic, found.logdet)
    return Evaluation(value, gradient, lambda: _information(model, system))
