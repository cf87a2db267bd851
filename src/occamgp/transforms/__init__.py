"""Transformations of images and signals, whose ranges the evidence can choose."""

from occamgp.transforms.base import Transform
from occamgp.transforms.groups import Permutations
from occamgp.transforms.spatial import Affine, Deformation, Shift
from occamgp.transforms.tones import Brightness, Contrast

__all__ = ["Affine", "Brightness", "Contrast", "Deformation", "Permutations", "Shift", "Transform"]
