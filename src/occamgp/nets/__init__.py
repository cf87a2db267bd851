"""The evidence of your own PyTorch network: priors, architectures and invariances."""

from occamgp.nets.heads import FeatureGP
from occamgp.nets.invariances import learn_invariances
from occamgp.nets.laplace import Laplace, laplace_evidence
from occamgp.nets.sharing import SharedLinear, learn_sharing
from occamgp.nets.training import train
from occamgp.nets.tuning import EvidenceTuner

__all__ = [
    "EvidenceTuner",
    "FeatureGP",
    "Laplace",
    "SharedLinear",
    "laplace_evidence",
    "learn_invariances",
    "learn_sharing",
    "train",
]
