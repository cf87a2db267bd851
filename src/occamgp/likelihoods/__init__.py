"""How a target arises from the GP's function. Subclass `Likelihood` for one of your own."""

from occamgp.likelihoods.base import Likelihood

__all__ = ["Likelihood"]
