"""Squared differences and radial profiles on vector registers."""

from typing import Any

from occamgp.numerics.simd import at_most, by_precision, exp_negative, fma, inlined, sqrt

SQUARED_EXPONENTIAL, MATERN12, MATERN32, MATERN52 = range(4)

# Points arrive multiplied by these factors, which removes the constants from the inner loops.
DISTANCE_FACTOR = {
    SQUARED_EXPONENTIAL: 0.5**0.5,
    MATERN12: 1.0,
    MATERN32: 3**0.5,
    MATERN52: 5**0.5,
}

# exp(-150) is nothing beside 1, and its products stay clear of the slow subnormal numbers.
FARTHEST, _FARTHEST_IN_FLOAT32 = 150.0, 50.0


@inlined
def capped_square(step: Any, category: int, caps: Any) -> Any:
    """A squared difference. `category` indexes `caps`, and is negative for a numeric column."""
    return step * step if category < 0 else at_most(step * step, caps[category])


@inlined
def profile(kind: int, squared: Any) -> tuple[Any, Any]:
    """Correlation k at a squared distance, and its slope -2 dk/d(squared).

    The derivative of k by a log lengthscale is the slope times that input's squared difference.
    LLVM drops the slope's work where a caller ignores it.
    """
    farthest = by_precision(squared, FARTHEST, _FARTHEST_IN_FLOAT32)
    if kind == SQUARED_EXPONENTIAL:
        decay = exp_negative(at_most(squared, farthest))
        return decay, decay + decay
    distance = at_most(sqrt(squared), farthest)
    decay = exp_negative(distance)
    if kind == MATERN12:
        # At distance zero the squared differences are zero too, so any finite slope will do.
        return decay, decay / (distance + by_precision(squared, 1e-100, 1e-20))
    linear = fma(distance, decay, decay)
    if kind == MATERN32:
        return linear, decay
    return fma(distance * distance, decay * (1 / 3), linear), linear * (1 / 3)
