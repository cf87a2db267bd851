"""The exact evidence, its gradient and the predictions of a `System`, in time linear in the rows.

Rows are taken a stretch at a time. Going back over them, each stretch is filtered again from the
state that was kept at its start, so memory does not grow with the rows times the states.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.systems import Stretch, System
from occamgp.errors import NumericalError
from occamgp.numerics import kalman
from occamgp.numerics.optimise import Evaluation
from occamgp.parameters import Vector

PREDICTED = -1.0  # the noise of a row that has no target
_ENTRIES, _ROWS = 2**21, 2**15  # that a stretch holds at most
_BLOCK = 16  # rows, whose states the gradient holds together
_IMAGINARY, _DIFFERENCE = 1e-30, 1e-5


def innovations(
    system: System, thetas: Vector, noises: Vector, right: Vector
) -> tuple[Vector, Vector]:
    """Each row's errors (B, N, R) given the earlier ones, and their variances (B, N).

    For B settings with `noises` (B, N), and targets `right` (N, R). Both are in `system.order`.
    """
    count, width, found = len(thetas), system.width, []
    states, each_row = (
        np.zeros((count, width + right.shape[1], width)),
        count * (width + len(system.pairs)),
    )
    for stretch in system.stretches(min(_ROWS, 64 + _ENTRIES // each_row)):
        noise = np.ascontiguousarray(noises[:, stretch.rows])
        errors, variances = np.empty((*noise.shape, right.shape[1])), np.empty(noise.shape)
        rows = stretch.kinds, system.features(stretch, thetas), noise, right[stretch.rows]
        dynamics = system.links, system.pairs, *system.step(stretch, thetas)
        kalman.forward_each(dynamics, rows, states, errors, variances)
        found.append((errors, variances + noise))
    errors, variances = (np.concatenate(each, axis=1) for each in zip(*found, strict=True))
    return errors, variances


class _Filtered(NamedTuple):
    """The arguments of `kalman.forward`, once it has run."""

    system: tuple[Any, ...]
    rows: tuple[Any, Vector, Vector, Vector]
    out: tuple[Vector, Vector, Vector]
    kept: Vector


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

    def _filtered(self, stretch: Stretch, state: Vector, *, keep: bool) -> _Filtered:
        system, rows, count = self._system, stretch.rows, len(stretch.rows)
        targets = self._right[(rows - self._skipped).clip(min=0)] * (rows >= self._skipped)[:, None]
        found = _Filtered(
            (system.links, system.pairs, *(each[0] for each in system.step(stretch, self._theta))),
            (stretch.kinds, system.features(stretch, self._theta)[0], self._noise[rows], targets),
            (np.empty(targets.shape), np.empty((count, system.width)), np.empty(count)),
            np.empty((keep * (count // _BLOCK + 1), *state.shape)),
        )
        kalman.forward(found.system, found.rows, state, found.out, found.kept, _BLOCK)
        return found

    def _gradient(self, stretch: Stretch, found: _Filtered, later: Vector) -> Vector:
        """The system is differentiated exactly, by a complex step (Squire and Trapp 1998)."""
        system, features = self._system, found.rows[1]
        by_step = tuple(map(np.zeros_like, found.system[2:]))
        by_features = np.zeros_like(features[: len(features) * system.learns_features])
        given = found.system, found.rows, later, found.out, found.kept
        kalman.backward_in_blocks(*given, _BLOCK, (*by_step, by_features))
        if not system.parameter_count:
            return np.empty(0)
        thetas = self._theta + 1j * _IMAGINARY * np.eye(system.parameter_count)
        pairs = zip(system.step(stretch, thetas), by_step, strict=True)
        total = sum(np.tensordot(a.imag, b, 2) for a, b in pairs) / _IMAGINARY
        return np.asarray(total + system.by_periods(stretch, self._theta, features, by_features))

    def run(
        self, *, spread: bool = True, gradient: bool = False, only_new: bool = False
    ) -> Smoothed:
        """The `diagonal` needs `spread`. With `only_new`, only the predictions are right."""
        system, width, wide = self._system, self._system.width, self._right.shape[1]
        each_row = (
            width * (width // _BLOCK + system.parameter_count) // 2 if gradient else width + wide
        )
        stretches = system.stretches(min(_ROWS, 64 + _ENTRIES // (1 + each_row)))
        state, later = np.zeros((2, width + wide, width))
        out = Smoothed(np.zeros(self._right.shape), np.zeros(len(self._right)), 0 * self._theta[0])
        kept: list[tuple[Stretch, Vector]] = []
        for stretch in stretches:
            wanted = (
                self._noise[stretch.rows].min() < 0
                if only_new
                else stretch.rows.max() >= self._skipped
            )
            if kept or wanted:
                kept.append((stretch, state.copy()))
            found = self._filtered(stretch, state, keep=gradient and stretch is stretches[-1])
            (_, features, noise, _), (errors, _, prior) = found.rows, found.out
            variances = (prior + noise)[seen := noise >= 0]
            if not np.all((variances > 0) & (variances < np.inf)):
                raise NumericalError("a Kalman filter lost a variance to rounding")
            out.quadratic += float(np.sum(errors[seen, 0] ** 2 / variances))
            out.logdet += float(np.log(variances).sum())
            out.largest = max(out.largest, features[-1] ** 2 @ state.diagonal(), prior.max())
        for stretch, state in reversed(kept):
            if stretch is not stretches[-1]:
                found = self._filtered(stretch, state, keep=gradient)
            if gradient:
                out.gradient += self._gradient(stretch, found, later)
            else:
                nothing = (np.empty((0, 0)),) * 4
                kalman.backward(
                    found.system, found.rows, later, found.out, spread, found.kept, nothing
                )
            rows = stretch.rows[own := stretch.rows >= self._skipped] - self._skipped
            out.solved[rows], out.diagonal[rows] = found.out[0][own], found.out[2][own]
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
