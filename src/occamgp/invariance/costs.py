"""Counted work, in the operations that `auto.budget` counts."""

from occamgp.invariance.orbits import Orbits

_PER_EXPONENTIAL, _PER_WARPED_VALUE = 150.0, 600.0


def copies(orbits: Orbits, count: int) -> float:
    """Of making and embedding the orbits of `count` inputs."""
    size, coordinates = orbits.embedding.basis.shape
    return count * len(orbits) * size * (_PER_WARPED_VALUE * len(orbits.chain.parts) + coordinates)


def pairs(orbits: Orbits, count: float) -> float:
    """Of so many values of the base kernel."""
    return count * (_PER_EXPONENTIAL + 2.0 * orbits.embedding.basis.shape[1])


def exact(orbits: Orbits, count: int) -> float:
    return copies(orbits, count) + pairs(orbits, (count * len(orbits)) ** 2 / 2) + count**3


def through_inducing(orbits: Orbits, count: int, inducing: int) -> float:
    """Of two visits to each pair, which a solve or a gradient needs, and of the algebra."""
    return pairs(orbits, 2.0 * count * len(orbits) * inducing) + sweep(count, inducing)


def sweep(count: int, inducing: int) -> float:
    return 2.0 * (count + inducing) * inducing**2
