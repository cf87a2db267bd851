"""The likelihoods that are built in. The estimators, the commands and the files all go by this."""

from occamgp.likelihoods.base import Likelihood
from occamgp.likelihoods.censored import Censored
from occamgp.likelihoods.classes import Bernoulli, Softmax
from occamgp.likelihoods.counts import Poisson
from occamgp.likelihoods.dispersed import Binomial, NegativeBinomial
from occamgp.likelihoods.gaussian import Gaussian
from occamgp.likelihoods.one_hot import OneHot
from occamgp.likelihoods.ordinal import Ordinal
from occamgp.likelihoods.student import StudentT

BY_NAME: dict[str, type[Likelihood]] = {
    kind.builtin_name: kind
    for kind in (
        *(Gaussian, StudentT, Censored, Poisson, NegativeBinomial, Binomial),
        *(Bernoulli, Softmax, OneHot, Ordinal),
    )
}


def names(*, for_classes: bool) -> list[str]:
    """Those that a user can ask for. Censoring follows from its column."""
    kinds = (kind for kind in BY_NAME.values() if kind is not Censored)
    return [kind.builtin_name for kind in kinds if kind.for_classes == for_classes]


def is_built_in(likelihood: Likelihood) -> bool:
    return type(likelihood) in BY_NAME.values()


def name_of(likelihood: Likelihood) -> str:
    return likelihood.builtin_name if is_built_in(likelihood) else type(likelihood).__name__
