"""Starts for a sum that a user has named, so that it never ends below one of its terms."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from occamgp.inference.candidate import Candidate
from occamgp.kernels.base import terms_of
from occamgp.parameters import VARIANCE, places_of, trainable
from occamgp.selection.starts import Starts

_MOST_TERMS = 4
# Logarithms by which the other terms' variances, and their lengthscales, leave the usual start.
_BESIDE = (math.log(0.3), 0.0), (math.log(0.01), math.log(0.03))


def _owned(starts: Starts) -> list[NDArray[np.bool_]]:
    """(P,) which parameters are each term's."""
    kernel = starts.first.template.kernel
    places, found = places_of(trainable(kernel)), []
    for term in terms_of(kernel):
        found.append(np.zeros(len(starts.usual), bool))
        for parameter in trainable(term):
            found[-1][places[id(parameter)]] = True
    return found


def from_each_term(
    starts: Starts, optimise: Callable[[Candidate], Candidate]
) -> Iterator[Candidate]:
    """Each term at its own optimum: with the others silent, and then with them let back in."""
    if not 1 < len(terms := _owned(starts)) <= _MOST_TERMS:
        return
    low, high = starts.first.bounds
    for own in terms:
        others = np.any(terms, axis=0) & ~own
        variances = others & (starts.roles == VARIANCE)
        if not variances.any():
            continue
        silent = np.where(variances, low, starts.first.point)
        held = np.where(others, silent, low), np.where(others, silent, high)
        alone = optimise(replace(starts.first.moved_to(silent), bounds=held)).point
        yield optimise(starts.first.moved_to(alone))
        for louder, longer in _BESIDE:
            changed = starts.usual + louder * variances + longer * starts.is_length
            yield optimise(starts.first.moved_to(np.where(others, changed, alone)))
