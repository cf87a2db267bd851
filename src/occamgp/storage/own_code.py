"""The user's own kernels, means, likelihoods and transforms, of which a file holds no code.

A file holds each one's name, its tensors and a few of its values. Whoever opens it gives the code
again, and the values show whether it is the same.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from occamgp.errors import InputError, ModelFileError
from occamgp.kernels.base import Kernel
from occamgp.likelihoods.base import Likelihood
from occamgp.likelihoods.named import BY_NAME, is_built_in, name_of
from occamgp.likelihoods.ordinal import Ordinal
from occamgp.model.means import FunctionMean
from occamgp.transforms import named as named_transforms
from occamgp.transforms.base import Transform


@dataclass(frozen=True)
class Templates:
    """What was given to `load`."""

    kernel: Kernel | None = None
    mean: Callable[[Any], Any] | None = None
    likelihood: Likelihood | None = None
    transforms: Sequence[Transform] = ()


def lacks_code(option: str, what: str) -> ModelFileError:
    return ModelFileError(
        f"This model uses your own {what}, and model files hold no code. Open it in Python with "
        f"load(path, {option}=...), giving the {option} as you gave it to the estimator."
    )


def differs(option: str) -> ModelFileError:
    return ModelFileError(
        f"The {option} given to load() differs from the one that this model was fitted with; give "
        "it the same code and arguments."
    )


def _load_state(option: str, module: nn.Module, state: dict[str, Tensor]) -> None:
    try:
        module.load_state_dict(state)
    except RuntimeError:
        raise differs(option) from None


@torch.no_grad()
def _log_probabilities(likelihood: Likelihood) -> Tensor:
    seen = likelihood.target_scale
    y, steps = (torch.tensor(each, dtype=torch.float64) for each in (seen.quantiles, [0.0, 0.5]))
    y = y.round() if likelihood.discrete else y
    return likelihood.log_prob_at(y, seen.centre[0] + seen.spread * steps).nan_to_num()


def describe_likelihood(likelihood: Likelihood) -> dict[str, Any]:
    """Of any that keeps all that it has learned in its `state_dict`, built in or not."""
    return {
        "name": name_of(likelihood),
        "scale": likelihood.target_scale,
        "values": dict(likelihood.state_dict()),
        "fingerprint": None if is_built_in(likelihood) else _log_probabilities(likelihood),
    }


def restore_likelihood(stored: dict[str, Any], templates: Templates) -> Likelihood:
    template, expected = templates.likelihood, stored["fingerprint"]
    if expected is None:
        kind = BY_NAME[stored["name"]]
        likelihood = Ordinal(stored["values"]["ranks"].tolist()) if kind is Ordinal else kind()
    elif isinstance(template, Likelihood) and name_of(template) == stored["name"]:
        likelihood = copy.deepcopy(template).to(device="cpu", dtype=torch.float64)
    else:
        raise lacks_code("likelihood", f"likelihood class {stored['name']!r}")
    likelihood.set_target_scale(stored["scale"])
    _load_state("likelihood", likelihood, stored["values"])
    if expected is not None and not torch.allclose(_log_probabilities(likelihood), expected):
        raise differs("likelihood")
    return likelihood


def describe_mean(mean: FunctionMean) -> dict[str, Any]:
    assert mean.probe is not None
    values = dict(mean.function.state_dict()) if isinstance(mean.function, nn.Module) else {}
    return {"inputs": mean.probe, "fingerprint": mean.offsets(mean.probe), "values": values}


def restore_mean(stored: dict[str, Any], templates: Templates) -> FunctionMean:
    function, probe, expected = (
        templates.mean,
        stored["inputs"].numpy(),
        stored["fingerprint"].numpy(),
    )
    if not callable(function):
        raise lacks_code("mean", "mean function")
    if isinstance(function, nn.Module):
        function = copy.deepcopy(function).to("cpu", torch.float64).eval().requires_grad_(False)
        _load_state("mean", function, stored["values"])
    mean = FunctionMean(function=function, columns=probe.shape[1], probe=probe)
    if not np.allclose(mean.offsets(probe), expected, 1e-9, 1e-9 * np.abs(expected).max()):
        raise differs("mean")
    return mean


def describe_transform(transform: Transform) -> dict[str, Any]:
    kind = type(transform)
    own = named_transforms.BUILT_IN.get(kind.__name__) is not kind
    return {"type": kind.__name__, "own": own} | transform.range_arguments()


def restore_transform(stored: dict[str, Any], templates: Templates) -> Transform:
    if not stored["own"]:
        return named_transforms.BUILT_IN[stored["type"]](fixed=stored["fixed"], **stored["ranges"])
    for template in templates.transforms:
        if type(template).__name__ == stored["type"]:
            found = copy.deepcopy(template)
            found.set_range_arguments(stored["ranges"], stored["fixed"])
            return found
    raise InputError(
        f"This model has a transform of your own, whose code no file holds; open it with "
        f"load(path, transforms={stored['type']}(...))."
    )
