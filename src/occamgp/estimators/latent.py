"""One target's fit under a likelihood that is not Gaussian: classes, counts or outliers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from occamgp import evidence
from occamgp.auto import ranges
from occamgp.auto.budget import INTERRUPTED, TIME_LIMIT
from occamgp.auto.methods import Settings
from occamgp.auto.variational.latent import Latent, LatentFit, Learned, in_random_order
from occamgp.auto.variational.one_hot import OneHot, OneHotFit
from occamgp.errors import InputError
from occamgp.estimators.diagnosis import INTERVALS, account_of_learned, calibration_warnings
from occamgp.estimators.training import Recipe, check_range
from occamgp.evidence import Evidence
from occamgp.fitted import scores
from occamgp.gp.calibration import best_power, sharpened
from occamgp.gp.cavities import cavities
from occamgp.gp.noise import NoiseForm
from occamgp.likelihoods import Likelihood
from occamgp.likelihoods.counts import Poisson
from occamgp.storage.model import ClassModel, Noise, TargetModel
from occamgp.tables.features import Features, learn_features
from occamgp.tables.labels import Labels
from occamgp.tables.layout import Layout
from occamgp.tables.table import Floats, listed, quoted

_LEFT_OUT, _FEW_ROWS = 2000, 5
_NO_NOISE = Noise(variance=0.0, shape=np.empty(0), form=NoiseForm(), known=False, per_row=None)
_WILD_COUNTS = (
    "Predicted mean counts are far above the training ones, as a few counts are far above their "
    "neighbours. Use quantiles, or a likelihood of your own that allows more scatter."
)
_POOR_FIT = "The targets may vary more, or less, than this likelihood allows; try another."


def _measured(found: Evidence, targets: Floats, likelihood: Likelihood | None) -> Evidence:
    measure = "density of codes"
    if likelihood is not None:
        measure = "probability" if likelihood.discrete else "density"
    return replace(evidence.of_targets(found, targets), measure=measure)


def _some_rows(count: int, settings: Settings) -> np.ndarray:
    hurried = settings.budget.refusal in (INTERRUPTED, TIME_LIMIT)
    return np.random.default_rng(settings.seed).permutation(count)[
        : _LEFT_OUT // (10 if hurried else 1)
    ]


def check_targets(likelihood: Likelihood, values: Floats, name: str) -> None:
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
        check_targets(recipe.likelihood, targets, name)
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
        some = data.sample(len(_some_rows(len(data), settings)))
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
            evidence=_measured(learned.evidence, targets, latent.likelihood),
            account=account_of_learned(
                learned, settings, self._features, self._layout, coverage.get(0.95), warnings
            ),
        )


class ClassFit:
    """As `TargetFit`. With no likelihood in the recipe, it regresses on one-hot codes."""

    def __init__(self, recipe: Recipe, layout: Layout, encoded: Floats, labels: Labels) -> None:
        self._layout, self._labels, codes = layout, labels, labels.codes
        if (missing := np.isnan(codes)).any():
            encoded, codes = encoded[~missing], codes[~missing]
        self._features = features = learn_features(
            encoded, layout, flags=recipe.adapt, curves=False
        )
        likelihood, categorical = recipe.likelihood, features.categorical_inputs
        self._data = data = in_random_order(
            features.inputs(encoded),
            codes,
            recipe.settings.seed,
            recipe.device,
            classes=likelihood is not None,
        )
        self._fit: LatentFit | OneHotFit = (
            OneHotFit(data, categorical, recipe.kernels, adapt=recipe.adapt)
            if likelihood is None
            else LatentFit(
                data,
                categorical,
                recipe.kernels,
                likelihood,
                recipe.method,
                adapt=recipe.adapt,
                classes=True,
            )
        )

    def run(self, settings: Settings) -> ClassModel:
        learned, found = self._fit.run(settings)
        return self._model(learned, found, settings)

    def salvage(self, settings: Settings) -> ClassModel:
        learned, found = self._fit.salvage(settings)
        return self._model(learned, found, settings)

    @torch.no_grad()
    def _of_latent(self, learned: Learned, latent: Latent, settings: Settings) -> dict[str, Any]:
        some = self._data.take(torch.from_numpy(_some_rows(len(self._data), settings)))
        observed, classes = latent.rows(learned.kernel, some), len(self._labels.classes)
        found = observed.likelihood._probabilities(*cavities(observed, latent.posteriors), classes)
        left_out, labels = found.cpu().numpy(), some.targets.long().cpu().numpy()
        # The posteriors of a softmax's functions are independent, which leaves it too unsure.
        power = best_power(left_out, labels) if len(latent.posteriors) > 1 else 1.0
        return {
            "power": power,
            "likelihood": latent.likelihood,
            "posteriors": latent.posteriors,
            "offsets": latent.offsets,
            "coded": None,
            "left_out": sharpened(left_out, power),
            "left_out_labels": labels,
        }

    def _warnings(self, left_out: Floats, truth: np.ndarray) -> Iterator[str]:
        classes, counts = self._labels.classes, self._labels.counts
        if (rare := counts < _FEW_ROWS).any():
            yield (
                f"Too few rows, under {_FEW_ROWS} each, to learn much of these classes: "
                f"{listed(map(str, classes[rare]))}. Add rows, or merge classes."
            )
        given = left_out[np.arange(len(truth)), truth].clip(min=1e-300)
        gains = np.log(given) - np.log(counts[truth] / counts.sum())
        if gains.sum() < 2 + 2 * gains.std() * len(gains) ** 0.5:
            yield (
                "The model does little or no better than the classes' frequencies: these inputs "
                "may say nothing of the class."
            )

    def _model(self, learned: Learned, found: Latent | OneHot, settings: Settings) -> ClassModel:
        labels, codes = self._labels, self._data.targets.cpu().numpy()
        if isinstance(found, Latent):
            own = self._of_latent(learned, found, settings)
        else:
            own = {"likelihood": None, "posteriors": [], **found._asdict()}
        # Classes that do not overlap take the variance as high as it may go, and that is no worry.
        usual = [each for each in learned.at_limits if each != (ranges.VARIANCE, -1, True)]
        learned = replace(learned, at_limits=usual)
        warnings = list(self._warnings(own["left_out"], own["left_out_labels"]))
        return ClassModel(
            name=labels.name,
            features=self._features,
            kernel=learned.kernel,
            evidence=_measured(learned.evidence, codes, own["likelihood"]),
            account=account_of_learned(
                learned, settings, self._features, self._layout, None, warnings
            ),
            classes=labels.classes,
            counts=labels.counts,
            **own,
        )
