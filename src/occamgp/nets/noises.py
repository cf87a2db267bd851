"""A noise variance for each of a network's outputs."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from occamgp import checks
from occamgp.errors import InputError
from occamgp.nets.multitask import Heads, Observed, as_given
from occamgp.nets.observation import Observation

FLOOR = 1e-6  # of the targets' variance


def _checked(head: Observation, given: Any) -> Tensor:
    values = torch.as_tensor(given).ravel().tolist() if np.ndim(given) else [given] * head.width
    if len(values) != head.width:
        raise InputError(
            f"noise_variance must be one number, or one for each of {head.width} outputs."
        )
    each = [checks.positive("noise_variance", v, "in the targets' units, squared") for v in values]
    return torch.tensor(each, dtype=torch.float64)


def with_noise(observation: Observed, given: Any) -> tuple[Observed, float]:
    """Under the user's `noise_variance`; and the common variance, which is NaN if that is free."""
    if given is None:
        return observation, math.nan if observation.has_noise else 1.0
    if not any(head.has_noise for head in observation.heads):
        raise InputError(f"A {observation.name} has no noise; leave noise_variance out.")
    if not isinstance(observation, Heads):
        each = _checked(observation, given)
        return (
            (replace(observation, scales=each), 1.0)
            if np.ndim(given)
            else (observation, float(each[0]))
        )
    heads = observation.heads
    if isinstance(given, Mapping):
        given = [given.get(name) for name in observation.names or ()]
    values = (
        given
        if isinstance(given, list | tuple) and len(given) == len(heads)
        else [given] * len(heads)
    )
    pairs = zip(heads, values, strict=True)
    return observation.with_heads(
        [replace(h, scales=_checked(h, v)) if h.has_noise else h for h, v in pairs]
    ), 1.0


def variances_of(head: Observation, noise: float) -> Tensor:
    """(C,) given the common one."""
    return noise * (
        torch.ones(head.width, dtype=torch.float64) if head.scales is None else head.scales
    )


def as_shown(observation: Observed, noise: float) -> Any:
    """For each head a number, a tensor (C,) or, for labels, None."""

    def of(head: Observation) -> Any:
        found = variances_of(head, noise)
        return (
            None
            if not head.has_noise
            else float(found[0])
            if found.std(correction=0) == 0
            else found
        )

    return as_given(observation, list(map(of, observation.heads)))


def rescaled(
    observation: Observed, misfits: list[Tensor], spent: list[Tensor], most: float
) -> Observed:
    """MacKay's update of each head's `scales`, by a factor of at most exp(`most`).

    `misfits` and `spent` (C,) are each unit's summed misfit, and its effective parameters.
    """

    def of(head: Observation, misfit: Tensor, used: Tensor) -> Observation:
        if not head.has_noise:
            return head
        old = variances_of(head, 1.0)
        new = (
            (2 * misfit * old / (head.counts - used).clamp(min=1))
            .maximum(FLOOR * head.variances)
            .log()
        )
        new = new if isinstance(observation, Heads) else new - new.mean()
        return replace(head, scales=old * (new - old.log()).clamp(-most, most).exp())

    return observation.with_heads(list(map(of, observation.heads, misfits, spent)))
