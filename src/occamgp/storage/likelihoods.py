"""Likelihoods in a model file. A user's own class is stored by name and never imported."""

import copy
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from occamgp.errors import ModelFileError
from occamgp.likelihoods import Likelihood
from occamgp.likelihoods.named import BY_NAME, name_of
from occamgp.likelihoods.tabulated import Seen


def is_own(likelihood: Likelihood) -> bool:
    return type(likelihood) not in BY_NAME.values()


@torch.no_grad()
def _fingerprint(likelihood: Likelihood) -> Tensor:
    """A few log probabilities, by which to notice that a user's class has changed."""
    seen = likelihood._seen
    y, steps = (torch.tensor(each, dtype=torch.float64) for each in (seen.quantiles, [0.0, 0.5]))
    y = y.round() if likelihood.discrete else y
    return likelihood._at(y, seen.centre[0] + seen.spread * steps).nan_to_num()


def describe(likelihood: Likelihood) -> tuple[dict[str, Any], dict[str, Tensor]]:
    tensors = {f"state.{name}": value for name, value in likelihood.state_dict().items()}
    if own := is_own(likelihood):
        tensors["fingerprint"] = _fingerprint(likelihood)
    return {"name": name_of(likelihood), "own": own, "seen": asdict(likelihood._seen)}, tensors


def restore(
    stored: dict[str, Any], tensors: dict[str, Tensor], template: Likelihood | None
) -> Likelihood:
    if not stored["own"]:
        likelihood = BY_NAME[stored["name"]]()
    elif isinstance(template, Likelihood) and name_of(template) == stored["name"]:
        likelihood = copy.deepcopy(template).to(device="cpu", dtype=torch.float64)
    else:
        raise ModelFileError(
            f"This model uses your own likelihood class {stored['name']!r}, and model files hold "
            "no code. Open it in Python with load(path, likelihood=...), giving the likelihood as "
            "you gave it to the estimator."
        )
    likelihood._see(Seen(**stored["seen"]))
    state = {k.removeprefix("state."): v for k, v in tensors.items() if k.startswith("state.")}
    try:
        likelihood.load_state_dict(state)
        same = not stored["own"] or torch.allclose(_fingerprint(likelihood), tensors["fingerprint"])
    except RuntimeError:
        same = False
    if not same:
        raise ModelFileError(
            "The likelihood given to load() differs from the one that this model was fitted with; "
            "give it the same code and arguments."
        )
    return likelihood
