"""The evidence of your own PyTorch network: priors, architectures, invariances and samples."""

from occamgp.nets.architecture import learn_architecture
from occamgp.nets.heads import FeatureGP
from occamgp.nets.invariances import learn_invariances
from occamgp.nets.laplace import Laplace, laplace_evidence
from occamgp.nets.priors import Prior
from occamgp.nets.resemblance import diagnose_weights
from occamgp.nets.sampling import sample_posterior
from occamgp.nets.sharing import SharedLinear, learn_sharing
from occamgp.nets.sweeps import sweep_temperatures
from occamgp.nets.training import train
from occamgp.nets.tuning import EvidenceTuner

__all__ = [
    "EvidenceTuner",
    "FeatureGP",
    "Laplace",
    "Prior",
    "SharedLinear",
    "diagnose_weights",
    "laplace_evidence",
    "learn_architecture",
    "learn_invariances",
    "learn_sharing",
    "sample_posterior",
    "sweep_temperatures",
    "train",
]
