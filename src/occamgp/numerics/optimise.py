"""Maximise a smooth function of a few bounded parameters in as few evaluations as possible.

A trust-region quasi-Newton method (Nocedal and Wright 2006, chapters 4 and 6). An evaluation of a
bound can take seconds, and SciPy's L-BFGS-B would spend dozens learning a curvature that a GP
offers almost free as an information matrix. BFGS takes over where that is missing or misleads.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from occamgp.errors import NumericalError
from occamgp.parameters import Vector

# After this many badly predicted steps, the function's own curvature gives way to BFGS updates.
_MISSES_FORGIVEN = 3
_MEMORY, _PATIENCE = 30, 10  # steps that L-BFGS remembers, and over which it must gain


@dataclass(frozen=True)
class Evaluation:
    """A value to maximise, its gradient and, if cheap, a guess at minus its Hessian."""

    value: float
    gradient: Vector
    curvature: Callable[[], Vector] | None = None


@dataclass(frozen=True)
class Optimum:
    """The best point found. `value` is -inf if even the start could not be evaluated."""

    point: Vector
    value: float
    start_value: float
    curvature: Vector | None
    evaluations: int
    converged: bool


def _box_step(gradient: Vector, curvature: Vector, low: Vector, high: Vector) -> Vector:
    """Maximise g'p - p'Cp / 2 for low <= p <= high, by an active-set method."""
    step = np.zeros_like(gradient)
    held = ((low >= 0) & (gradient <= 0)) | ((high <= 0) & (gradient >= 0))

    def gain(p: Vector) -> float:
        return float(gradient @ p - 0.5 * p @ curvature @ p)

    for _ in range(40):
        free = ~held
        move = np.zeros_like(step)
        slope = gradient - curvature @ step
        move[free] = np.linalg.solve(curvature[np.ix_(free, free)], slope[free])
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            room = np.where(move > 0, high - step, low - step) / move
        room[move == 0] = np.inf
        if room.min() >= 1:
            step += move
            slope = gradient - curvature @ step
            released = held & (((step < high) & (slope > 0)) | ((step > low) & (slope < 0)))
            if not released.any():
                break
            held &= ~released
            continue
        # Go as far along the clipped path as still beats stopping at the first limit.
        first = max(float(room.min()), 0.0)
        lengths = [length for length in (1.0, 0.3, 0.1, 0.03, 0.01) if length > first] + [first]
        length = max(lengths, key=lambda t: gain(np.clip(step + t * move, low, high)))
        reached = room <= max(length, room.min())
        step = np.where(reached, np.where(move > 0, high, low), step + length * move)
        held |= reached
    return step


def _update(curvature: Vector, step: Vector, change: Vector) -> Vector:
    """BFGS, with Powell's damping to stay positive definite. `change` is old - new gradient."""
    image = curvature @ step
    expected, seen = float(step @ image), float(step @ change)
    if not expected > 0:
        return curvature
    if seen < 0.2 * expected:
        share = 0.8 * expected / (expected - seen)
        change, seen = share * change + (1 - share) * image, 0.2 * expected
    return curvature + np.outer(change, change) / seen - np.outer(image, image) / expected


def _evaluate(function: Callable[[Vector], Evaluation], point: Vector) -> Evaluation | None:
    try:
        result = function(point)
    except NumericalError:
        return None
    return result if math.isfinite(result.value + result.gradient.sum()) else None


def maximise(
    function: Callable[[Vector], Evaluation],
    start: Vector,
    bounds: tuple[Vector, Vector],
    *,
    gain: float,
    most: int,
    curvature: Vector | None = None,
    radius: float = 1.0,
    proceed: Callable[[], bool] = lambda: True,
    improved: Callable[[Vector, float], None] = lambda point, value: None,
) -> Optimum:
    """Go on until a step promises less than `gain`, for at most `most` evaluations.

    A point at which `function` raises `NumericalError`, or is not finite, counts as a step that
    was too long. `radius` limits the first change of any one parameter.
    """

    evaluate, (low, high) = partial(_evaluate, function), bounds
    point = np.clip(start, low, high)
    here, evaluations = evaluate(point), 1
    if here is None:
        return Optimum(point, -math.inf, -math.inf, curvature, evaluations, converged=False)
    improved(point, here.value)
    if here.curvature is not None:
        curvature = here.curvature()
    elif curvature is None:
        curvature = max(float(np.abs(here.gradient).max()), gain) / radius * np.eye(len(point))

    start_value, surprised, blocked, misses = here.value, False, False, 0
    while True:
        # The ridge keeps directions that the data say nothing about from wandering.
        model = curvature + np.diag(0.01 * gain + 1e-10 * np.abs(curvature.diagonal()))
        reach = np.maximum(low - point, -radius), np.minimum(high - point, radius)
        step = _box_step(here.gradient, model, *reach)
        promised = float(here.gradient @ step - 0.5 * step @ model @ step)
        converged = not promised > 0 or (promised < gain and not surprised)
        if converged or evaluations >= most or not proceed():
            return Optimum(
                point, here.value, start_value, curvature, evaluations, converged and not blocked
            )
        trial = np.clip(point + step, low, high)
        here = replace(here, curvature=None)  # it may hold a large factorisation
        there, evaluations = evaluate(trial), evaluations + 1
        length, surprised = float(np.abs(step).max()), False
        blocked = there is None  # a step that only failures have shrunk is no sign of an optimum
        if there is None:
            radius = 0.25 * length
            continue
        ratio = (there.value - here.value) / promised
        misses += not 0.4 < ratio < 1.6
        fresh = ratio > 0 and misses < _MISSES_FORGIVEN and there.curvature is not None
        if fresh and there.curvature is not None:
            curvature = there.curvature()
        elif ratio > -10:  # far worse than that says little of the curvature here
            curvature = _update(curvature, step, here.gradient - there.gradient)
        there = replace(there, curvature=None)
        if ratio < 0.1:
            radius = (0.5 if ratio > -1 else 0.25) * length
        elif ratio > 0.5:
            radius = min(2.0, max(radius, 2 * length))
        if there.value > here.value:
            # After a sizeable gain, only a fresh and accurate curvature can promise the end.
            surprised = there.value - here.value > 3 * gain and not (fresh and 0.7 < ratio < 1.3)
            point, here = trial, there
            improved(point, here.value)


def _direction(gradient: Vector, history: Sequence[tuple[Vector, Vector]]) -> Vector:
    """The two-loop recursion, over pairs of a step and the fall in the gradient along it."""
    direction, shares = gradient.copy(), []
    for step, change in reversed(history):
        shares.append(step @ direction / (step @ change))
        direction -= shares[-1] * change
    if not history:
        return direction / max(1.0, float(np.abs(direction).max()))
    direction *= history[-1][0] @ history[-1][1] / (history[-1][1] @ history[-1][1])
    for (step, change), share in zip(history, reversed(shares), strict=True):
        direction += (share - change @ direction / (step @ change)) * step
    return direction


def maximise_many(
    function: Callable[[Vector], Evaluation],
    start: Vector,
    bounds: tuple[Vector, Vector],
    *,
    gain: float,
    most: int,
    proceed: Callable[[], bool] = lambda: True,
    improved: Callable[[Vector, float], None] = lambda point, value: None,
    **_: object,
) -> Optimum:
    """As `maximise`, by projected L-BFGS: for thousands of parameters of about unit curvature.

    Unlike SciPy's, it takes only inner products and factorises nothing.
    """
    (low, high), point = bounds, np.clip(start, *bounds)
    if (here := _evaluate(function, point)) is None:
        return Optimum(point, -math.inf, -math.inf, None, 1, converged=False)
    improved(point, here.value)
    history: deque[tuple[Vector, Vector]] = deque(maxlen=_MEMORY)
    values, evaluations, length = [here.value], 1, 1.0
    while True:
        free = ((point > low) | (here.gradient > 0)) & ((point < high) | (here.gradient < 0))
        direction = _direction(here.gradient * free, history) * free
        trial = np.clip(point + length * direction, low, high)
        promised = float(here.gradient @ (trial - point))
        stalled = len(values) > _PATIENCE and values[-1] - values[-1 - _PATIENCE] < gain
        if not promised > 1e-4 * gain and history:
            history.clear()
            length = 1.0
            continue
        converged = stalled or not promised > 1e-4 * gain
        if converged or evaluations >= most or not proceed():
            return Optimum(point, here.value, values[0], None, evaluations, converged)
        there, evaluations = _evaluate(function, trial), evaluations + 1
        if there is None or not there.value > here.value:
            length /= 4
            continue
        step, change = trial - point, (here.gradient - there.gradient) * free
        if step @ change > 1e-8 * promised:
            history.append((step, change))
        point, here, length = trial, there, 1.0
        values.append(here.value)
        improved(point, here.value)


def ascend(
    slopes: Callable[[int, Vector], Vector | None],
    start: Vector,
    bounds: tuple[Vector, Vector],
    steps: int,
    rate: float,
) -> Vector:
    """Adam (Kingma and Ba 2015) on noisy `slopes`, until they are None, as its rate falls to 0."""
    point, mean, square = start.copy(), np.zeros_like(start), np.zeros_like(start)
    for step in range(steps):
        if (found := slopes(step, point)) is None or not np.isfinite(found).all():
            break
        mean, square = 0.9 * mean + 0.1 * found, 0.99 * square + 0.01 * found**2
        spread = np.sqrt(square / (1 - 0.99 ** (step + 1))) + 1e-8
        point = np.clip(point + rate * (1 - step / steps) * mean / spread, *bounds)
    return point
