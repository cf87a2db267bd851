"""Checks on the options of the invariant GPs."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from occamgp import checks
from occamgp.errors import InputError
from occamgp.invariance.fit import InvarianceOptions
from occamgp.invariance.inputs import Form
from occamgp.transforms import Affine, Permutations, Shift, Transform, groups, named
from occamgp.transforms.augmenter import MOST_CHANNELS
from occamgp.transforms.base import Chain
from occamgp.transforms.groups import NO_SYMMETRY, Group

_STOCHASTIC, _POLYA_GAMMA = "stochastic", "polya_gamma"
_MOST_INDUCING = 8192


def as_list(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def chain_from(given: Any, form: Form) -> Chain:
    parts = []
    for each in as_list(given):
        if isinstance(each, type) and issubclass(each, Transform):
            raise InputError(f"transforms takes an object, not its class; give {each.__name__}().")
        if isinstance(each, str) and (each == "none" or "," in each):
            raise InputError(f"transforms cannot be {each!r}; give None, or a list of names.")
        if isinstance(each, Permutations) or (isinstance(each, str) and each in groups.BY_NAME):
            raise InputError(f"{each!r} is a symmetry, not one of the transforms; give it as such.")
        if not isinstance(each, str | Transform):
            raise InputError(
                "transforms must be None, a name such as 'affine', an occamgp.transforms.Transform "
                f"or a list of those; got {type(each).__name__}."
            )
        known = isinstance(each, Transform)
        parts.append(
            copy.deepcopy(each) if known else checks.one_of("transform", each, named.NAMES)
        )
    chain = Chain(named.made(parts, signals=form.is_flat))
    if form.is_flat and any(isinstance(part, Affine) for part in chain.parts):
        raise InputError(
            f"The inputs are rows of {form.shape[0]:,} values, and affine transforms need images; "
            "reshape them to (N, H, W), or set transforms to 'shift' for signals or to None."
        )
    narrow = form.size[1] <= MOST_CHANNELS < form.size[0]
    if narrow and any(isinstance(part, Shift) for part in chain.parts):
        raise InputError(
            f"Shift moves the last axis, which has just {form.size[1]} values; give signals as "
            "(N, channels, L)."
        )
    return chain


def _groups(given: Any, form: Form) -> list[Group]:
    """The one that is imposed, or the candidates."""
    if isinstance(given, str) and given == "auto":
        return [group for group in groups.BY_NAME.values() if not group.misfit(*form.working_size)]
    found: dict[str, Group] = (
        {} if given and not isinstance(given, list | tuple) else {"none": NO_SYMMETRY}
    )
    for each in as_list(given):
        if not isinstance(group := each, Permutations):
            group = groups.BY_NAME[checks.one_of("symmetry", each or "none", groups.BY_NAME)]
        if (reason := group.misfit(*form.size)) is not None:
            raise InputError(f"The symmetry {group.name} {reason}; choose another.")
        found[group.name] = group
    return list(found.values())


def plan_from(
    given: Mapping[str, Any], form: Form, classes: int, device: torch.device
) -> InvarianceOptions:
    """`given` are the estimator's arguments, and `classes` is 0 for regression."""
    method = checks.one_of("method", given["method"], ("auto", _STOCHASTIC))
    likelihood = given.get("likelihood", "one_hot")
    logistic = checks.one_of("likelihood", likelihood, ("one_hot", _POLYA_GAMMA)) == _POLYA_GAMMA
    if logistic and classes > 2:
        raise InputError(
            f"The likelihood {_POLYA_GAMMA!r} is for two classes, not {classes}; use 'one_hot'."
        )
    count = given["inducing_points"]
    count = None if isinstance(count, str) and count == "auto" else count
    if count is not None and checks.count("inducing_points", count, least=2) > _MOST_INDUCING:
        raise InputError(f"inducing_points may be at most {_MOST_INDUCING:,}; got {count:,}.")
    return InvarianceOptions(
        chain=chain_from(given["transforms"], form),
        groups=_groups(given["symmetry"], form),
        stochastic=logistic or method == _STOCHASTIC,
        logistic=logistic,
        inducing=count and int(count),
        device=device,
    )
