"""The likelihoods that are built in, by name."""

from occamgp.likelihoods.base import Likelihood
from occamgp.likelihoods.classes import Bernoulli, Softmax
from occamgp.likelihoods.counts import Poisson
from occamgp.likelihoods.student import StudentT

BY_NAME: dict[str, type[Likelihood]] = {
    kind._name: kind for kind in (Bernoulli, Softmax, Poisson, StudentT)
}
# These two are no `Likelihood`s, as their posteriors are in closed form.
GAUSSIAN, ONE_HOT = "gaussian", "one_hot"


def name_of(likelihood: Likelihood) -> str:
    return likelihood._name if type(likelihood) in BY_NAME.values() else type(likelihood).__name__
