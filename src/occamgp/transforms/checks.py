"""A trial of a user's own transformations, before any long work."""

import torch
from torch import Tensor

from occamgp.errors import InputError
from occamgp.transforms.base import BuiltIn, Chain, Transform


def _fault(part: Transform, images: Tensor) -> str | None:
    limits = images.new_tensor([each.limit for each in part.search_ranges()]).requires_grad_()
    ones = images.new_ones(1, part.noise_size())
    ends = torch.cat([part.transformed(images, limits, sign * ones) for sign in (-1, 1)])
    if not ends.isfinite().all():
        return "is not finite at its limits on these inputs; narrow them, or clamp the values"
    unchanged = part.transformed(images, 0 * limits, ones)
    if not torch.allclose(unchanged, images, atol=1e-3 * float(images.abs().max())):
        return "must leave the images as they are when every amount is 0"
    if all(each.fixed for each in part.search_ranges()):
        return None
    if not ends.requires_grad:
        return "has no gradient by its amounts; write it in differentiable torch operations"
    if not torch.autograd.grad(ends.sum(), limits)[0].isfinite().all():
        return "has a gradient that is not finite on these inputs; clamp the values away from 0"
    return None


@torch.enable_grad()
def check_own(chain: Chain, images: Tensor) -> None:
    """On a few images (n, C, H, W) in floating point."""
    for part in chain.parts:
        if not isinstance(part, BuiltIn) and (fault := _fault(part, images)) is not None:
            raise InputError(f"{type(part).__name__}.forward {fault}.")
