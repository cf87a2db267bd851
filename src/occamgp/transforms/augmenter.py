"""Learned invariances as a data augmentation."""

import copy

import torch
from torch import Tensor, nn

from occamgp.errors import InputError
from occamgp.transforms.base import Chain
from occamgp.transforms.groups import Group

MOST_CHANNELS = 4  # where a shape must tell channels from pixels


class Augmenter(nn.Module):
    """Transforms each image of a batch at random, with PyTorch's generator; in eval mode, none.

    It has no parameters or state, as a training loss would only shrink the ranges. `shape` is that
    of one input as it was fitted: (L,), (H, W) or (H, W, C).
    """

    ranges: Tensor

    def __init__(self, chain: Chain, ranges: Tensor, group: Group, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._chain, self._group, self._shape = copy.deepcopy(chain), group, shape
        self.register_buffer("ranges", ranges.detach().cpu().float().clone(), persistent=False)

    def _channels_last(self, shape: torch.Size) -> bool:
        if len(self._shape) == 1 or len(shape) < 3 or shape[-2:] == self._shape:
            return False
        return shape[-3:] == self._shape or shape[-1] <= MOST_CHANNELS < shape[-3]

    def _as_batch(self, planes: Tensor, *, last: bool) -> Tensor:
        if len(self._shape) == 1:
            return planes.reshape(len(planes) if planes.ndim > 1 else 1, -1, 1, planes.shape[-1])
        if planes.ndim == 4:
            return planes
        as_fitted = planes.shape[-2:] == self._shape or len(planes) > MOST_CHANNELS
        grey = self._shape[2:] in ((), (1,))
        several = planes.ndim == 2 or (grey and as_fitted and not last)
        return planes.reshape(-1, 1, *planes.shape[-2:]) if several else planes[None]

    def _changed(self, batch: Tensor) -> Tensor:
        if len(self._group) > 1:
            if (reason := self._group.misfit(*batch.shape[2:])) is not None:
                raise InputError(f"The symmetry {self._group.name} {reason}; resize the inputs.")
            members = torch.randint(len(self._group), (len(batch),), device=batch.device)
            moved = torch.empty_like(batch)
            for member in members.unique().tolist():
                moved[members == member] = self._group.apply(batch[members == member], member)
            batch = moved
        noise = 2 * torch.rand(len(batch), self._chain.noise_size, device=batch.device) - 1
        return self._chain.apply(batch, self.ranges, noise)

    def forward(self, inputs: Tensor) -> Tensor:
        """Images (B, C, H, W) or (C, H, W) of any size, or as they were fitted; signals (B, L)."""
        dimensions = [1, 2, 3] if len(self._shape) == 1 else [3, 4]
        # A matrix of another size is likelier a flattened batch than an image.
        dimensions += [2] * (getattr(inputs, "shape", None) == self._shape)
        if not isinstance(inputs, Tensor) or inputs.ndim not in dimensions:
            wanted = "signals (B, L)" if len(self._shape) == 1 else "images (B, C, H, W)"
            given = tuple(inputs.shape) if isinstance(inputs, Tensor) else type(inputs).__name__
            raise InputError(f"The augmenter takes a tensor of {wanted}; got {given}.")
        if not self.training or not inputs.numel():
            return inputs
        last = self._channels_last(inputs.shape)
        planes = inputs.movedim(-1, -3) if last else inputs
        precise = planes if planes.dtype == torch.float64 else planes.float()
        with torch.autocast(inputs.device.type, enabled=False):
            found = self._changed(self._as_batch(precise, last=last)).reshape(planes.shape)
        if inputs.dtype == torch.bool:
            found = found > 0.5
        elif not inputs.is_floating_point():
            found = found.round().clamp(
                torch.iinfo(inputs.dtype).min, torch.iinfo(inputs.dtype).max
            )
        return (found.movedim(-3, -1) if last else found).to(inputs.dtype).contiguous()

    def extra_repr(self) -> str:
        pairs = zip(self._chain.names, self.ranges.tolist(), strict=True)
        symmetry = [f"symmetry={self._group.name}"] * (len(self._group) > 1)
        return ", ".join([*(f"{name}={value:.3g}" for name, value in pairs), *symmetry])
