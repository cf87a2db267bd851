"""Longitude and latitude as coordinates whose distances are those on the globe."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_RADIUS = 180 / math.pi  # so that a unit is one degree of a great circle
_FLAT_WITHIN = 30.0  # degrees of the centre, where the projection stretches by at most 7%


def _on_the_globe(longitudes: Tensor, latitudes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Unit vectors: towards 90 degrees east, the north pole, and longitude 0."""
    east, north = torch.deg2rad(longitudes.remainder(360)), torch.deg2rad(latitudes)
    return north.cos() * east.sin(), north.sin(), north.cos() * east.cos()


@dataclass(frozen=True)
class Sphere:
    """The columns that hold a longitude and a latitude, in degrees.

    A region is projected stereographically from its `centre` (longitude, latitude), which keeps
    shapes and directions. Without a centre, distances are chords through the globe. Either way they
    are Euclidean, so every radial profile stays valid.
    """

    longitude: int
    latitude: int
    centre: tuple[float, ...] = ()

    @classmethod
    def around(cls, inputs: Tensor, longitude: int, latitude: int) -> "Sphere":
        """For training inputs (N, D)."""
        vectors = torch.stack(_on_the_globe(inputs[:, longitude], inputs[:, latitude]), dim=1)
        middle = (vectors.amin(dim=0) + vectors.amax(dim=0)) / 2
        if not (vectors @ middle).min() > math.cos(_FLAT_WITHIN / _RADIUS) * middle.norm():
            return cls(longitude, latitude)
        a, b, c = middle.tolist()
        centre = math.atan2(a, c) * _RADIUS, math.atan2(b, math.hypot(a, c)) * _RADIUS
        return cls(longitude, latitude, centre)

    @property
    def columns(self) -> tuple[int, int]:
        return self.longitude, self.latitude

    def coordinates(self, inputs: Tensor) -> Tensor:
        """The inputs (..., D) with these two replaced. Chords need a third, which goes last."""
        longitudes, latitudes = inputs[..., self.longitude], inputs[..., self.latitude]
        if self.centre:
            east, up, out = _on_the_globe(longitudes - self.centre[0], latitudes)
            sine, cosine = math.sin(self.centre[1] / _RADIUS), math.cos(self.centre[1] / _RADIUS)
            stretch = 2 / (1 + sine * up + cosine * out).clamp(min=1e-12)
            found = [stretch * east, stretch * (cosine * up - sine * out)]
        else:
            found = list(_on_the_globe(longitudes, latitudes))
        own, columns = _RADIUS * torch.stack(found, dim=-1), inputs.new_tensor(self.columns).long()
        return torch.cat([inputs.index_copy(-1, columns, own[..., :2]), own[..., 2:]], dim=-1)
