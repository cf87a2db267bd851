"""One numeric target's fit under a likelihood that is not Gaussian."""

from dataclasses import replace

import numpy as np

from occamgp import evidence
from occamgp.auto.budget import INTERRUPTED, TIME_LIMIT
from occamgp.auto.methods import Settings
from occamgp.auto.variational.latent import Latent, LatentFit, Learned, in_random_order
from occamgp.errors import InputError
from occamgp.estimators.diagnosis import INTERVALS, account_of_learned, calibration_warnings
from occamgp.estimators.training import Recipe, check_range
from occamgp.evidence import Evidence
from occamgp.fitted import scores
from occamgp.gp.noise import NoiseForm
from occamgp.likelihoods import Likelihood
from occamgp.likelihoods.counts import Poisson
from occamgp.storage.model import Noise, TargetModel
from occamgp.tables.features import Features, learn_features
from occamgp.tables.layout import Layout
from occamgp.tables.table import Floats, quoted

_LEFT_OUT = 2000
_NO_NOISE = Noise(variance=0.0, shape=np.empty(0), form=NoiseForm(), known=False, per_row=None)
_WILD_COUNTS = (
    "Predicted mean counts are far above the training ones, as a few counts are far above their "
    "neighbours. Use quantiles, or a likelihood of your own that allows more scatter."
)
_POOR_FIT = "The targets may vary more, or less, than this likelihood allows; try another."


def measured(found: Evidence, targets: Floats, likelihood: Likelihood | None) -> Evidence:
    measure = "density of codes"
    if likelihood is not None:
        measure = "probability" if likelihood.discrete else "density"
    return replace(evidence.of_targets(found, targets), measure=measure)


def rows_to_leave_out(settings: Settings) -> int:
    hurried = settings.budget.refusal in (INTERRUPTED, TIME_LIMIT)
    return _LEFT_OUT // 10 if hurried else _LEFT_OUT


def _check_targets(likelihood: Likelihood, values: Floats, name: str) -> None:
    try:
        likelihood._check(values[~np.isnan(values)])
    except InputError as error:
        raise InputError(f"Target {quoted(name)}: {error}") from None


class LatentTargetFit:
    """As `TargetFit`. To `resume` from an `earlier` model, it keeps that one's features."""

    def __init__(
        self,
        recipe: Recipe,
        layout: Layout,
        encoded: Floats,
        name: str,
        targets: Floats,
        earlier: TargetModel | None = None,
    ) -> None:
        assert recipe.likelihood is not None
        present, self._layout, self._name = ~np.isnan(targets), layout, name
        encoded, targets = encoded[present], targets[present]
        check_range(targets, name)
        _check_targets(recipe.likelihood, targets, name)
        self._features: Features = (
            learn_features(encoded, layout, flags=recipe.adapt, curves=False)
            if earlier is None
            else earlier.features
        )
        inputs, seed = self._features.inputs(encoded), recipe.settings.seed
        self._data = in_random_order(inputs, targets, seed, recipe.device, classes=False)
        self._fit = LatentFit(
            self._data,
            self._features.categorical_inputs,
            recipe.kernels,
            recipe.likelihood,
            recipe.method,
            adapt=recipe.adapt,
            classes=False,
            flags=int(self._features.flagged.sum()),
        )

    def run(self, settings: Settings) -> TargetModel:
        return self._model(*self._fit.run(settings), settings)

    def salvage(self, settings: Settings) -> TargetModel:
        return self._model(*self._fit.salvage(settings), settings)

    def resume(self, settings: Settings, earlier: TargetModel, *, train: bool) -> TargetModel:
        found = self._fit.resume(settings, earlier.latent, earlier.account.tied, train=train)
        return self._model(*found, settings)

    def _model(self, learned: Learned, latent: Latent, settings: Settings) -> TargetModel:
        data, targets = self._data, self._data.targets.cpu().numpy()
        some = data.sample(rows_to_leave_out(settings))
        coverage: dict[float, float] = {}
        warnings = ["The target is constant, so the standard deviations mean little."]
        if np.ptp(targets):
            mean, variance = scores.cavities_of(latent, learned.kernel, some)
            residuals = scores.normal_scores(
                latent.likelihood, targets[: len(some)], mean, variance
            )
            if not np.isnan(residuals).any():
                coverage = {
                    level: float(np.mean(np.abs(residuals) <= reach))
                    for level, (reach, _, _) in INTERVALS.items()
                }
            warnings = list(calibration_warnings(coverage, len(some), _POOR_FIT))
            if isinstance(latent.likelihood, Poisson):
                expected = latent.likelihood._observations(mean, variance).moments()[0]
                warnings += [_WILD_COUNTS] * bool(expected.mean() > 5 * (targets.mean() + 1))
        return TargetModel(
            name=self._name,
            features=self._features,
            kernel=learned.kernel,
            likelihood=latent.likelihood,
            noise=_NO_NOISE,
            mean=float(latent.offsets[0]),
            warp=None,
            posterior=latent.posteriors[0],
            evidence=measured(learned.evidence, targets, latent.likelihood),
            account=account_of_learned(
                learned, settings, self._features, self._layout, coverage.get(0.95), warnings
            ),
        )
