"""Gaussian processes that need no settings, with proven bounds on the evidence."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from occamgp.version import __version__ as __version__

if TYPE_CHECKING:
    from occamgp import deep, kernels, likelihoods, nets, plots, speed, transforms
    from occamgp.comparison import compare
    from occamgp.estimators.classifier import GPClassifier
    from occamgp.estimators.convolutional import ConvGPClassifier
    from occamgp.estimators.deep import DeepGPClassifier, DeepGPRegressor
    from occamgp.estimators.fixed import log_evidence
    from occamgp.estimators.invariant import InvariantGPClassifier, InvariantGPRegressor
    from occamgp.estimators.loading import load
    from occamgp.estimators.regressor import GPRegressor
    from occamgp.evidence import Evidence
    from occamgp.tables.reader import read_table

__all__ = [
    "ConvGPClassifier",
    "DeepGPClassifier",
    "DeepGPRegressor",
    "Evidence",
    "GPClassifier",
    "GPRegressor",
    "InvariantGPClassifier",
    "InvariantGPRegressor",
    "compare",
    "deep",
    "kernels",
    "likelihoods",
    "load",
    "log_evidence",
    "nets",
    "plots",
    "read_table",
    "speed",
    "transforms",
]

# Imported on first use, so that `occamgp --help` need not wait for torch.
_HOMES = {
    "ConvGPClassifier": "occamgp.estimators.convolutional",
    "DeepGPClassifier": "occamgp.estimators.deep",
    "DeepGPRegressor": "occamgp.estimators.deep",
    "Evidence": "occamgp.evidence",
    "GPClassifier": "occamgp.estimators.classifier",
    "GPRegressor": "occamgp.estimators.regressor",
    "InvariantGPClassifier": "occamgp.estimators.invariant",
    "InvariantGPRegressor": "occamgp.estimators.invariant",
    "compare": "occamgp.comparison",
    "load": "occamgp.estimators.loading",
    "log_evidence": "occamgp.estimators.fixed",
    "read_table": "occamgp.tables.reader",
}


def __getattr__(name: str) -> Any:
    if name in ("deep", "kernels", "likelihoods", "nets", "plots", "speed", "transforms"):
        return import_module(f"occamgp.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'occamgp' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
