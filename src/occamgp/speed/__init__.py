"""Choosing among models by how quickly they learn their training data."""

from occamgp.speed.meter import TrainingSpeed
from occamgp.speed.prequential import prequential_evidence, sample_then_optimise
from occamgp.speed.ranking import rank
from occamgp.speed.searching import search

__all__ = ["TrainingSpeed", "prequential_evidence", "rank", "sample_then_optimise", "search"]
