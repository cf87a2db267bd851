"""The likelihood that a regressor's options and its rows' conditions call for."""

from occamgp.conditions import CENSORED, EXPOSURE, TRIALS, WEIGHT, Conditions
from occamgp.errors import InputError
from occamgp.likelihoods.base import Likelihood
from occamgp.likelihoods.censored import Censored
from occamgp.likelihoods.counts import Poisson
from occamgp.likelihoods.dispersed import Binomial
from occamgp.likelihoods.named import name_of

_SUITED = {
    EXPOSURE: "'poisson' or 'negative_binomial'",
    TRIALS: "'binomial'",
    CENSORED: "'gaussian'",
}


def check_seen(likelihood: Likelihood, conditions: Conditions) -> None:
    for name in sorted(conditions.columns.keys() - {WEIGHT, *likelihood.seen_columns()}):
        raise InputError(
            f"The likelihood {name_of(likelihood)!r} has no use for {name}; leave that out, or fit "
            f"with {_SUITED[name]}, or with your own whose log_prob has an argument of that name."
        )


def suited(given: Likelihood, conditions: Conditions, *, auto: bool, warps: bool) -> Likelihood:
    """`given` is Gaussian if the option is "auto"."""
    names = conditions.columns
    if CENSORED in names and given.is_conjugate:
        given = Censored(warps=warps)
    elif auto and TRIALS in names:
        given = Binomial()
    elif auto and EXPOSURE in names:
        given = Poisson()
    check_seen(given, conditions)
    return given
