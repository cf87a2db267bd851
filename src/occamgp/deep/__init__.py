"""Layers of Gaussian processes that stack like a network's, and the bound on their evidence."""

from occamgp.deep.convolutional import ConvGPLayer, PatchSum
from occamgp.deep.global_layers import BayesianLinear, GlobalGPLayer
from occamgp.deep.layers import GPLayer
from occamgp.deep.stack import Stack

__all__ = ["BayesianLinear", "ConvGPLayer", "GPLayer", "GlobalGPLayer", "PatchSum", "Stack"]
