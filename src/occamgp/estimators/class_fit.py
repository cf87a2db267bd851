"""From encoded columns and labels to a fitted classifier."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from occamgp.auto import ranges
from occamgp.auto.methods import Settings
from occamgp.auto.variational.latent import Latent, LatentFit, Learned, in_random_order
from occamgp.auto.variational.one_hot import OneHot, OneHotFit
from occamgp.estimators.diagnosis import account_of_learned
from occamgp.estimators.latent import measured, rows_to_leave_out
from occamgp.estimators.training import Recipe
from occamgp.gp.calibration import best_power, sharpened
from occamgp.gp.cavities import cavities
from occamgp.storage.model import ClassModel
from occamgp.tables.features import learn_features
from occamgp.tables.labels import Labels
from occamgp.tables.layout import Layout
from occamgp.tables.table import Floats, listed

_FEW_ROWS = 5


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
        # Not the leading rows, among which rare classes are too common.
        order = np.random.default_rng(settings.seed).permutation(len(self._data))
        some = self._data.take(torch.from_numpy(order[: rows_to_leave_out(settings)]))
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
            evidence=measured(learned.evidence, codes, own["likelihood"]),
            account=account_of_learned(
                learned, settings, self._features, self._layout, None, warnings
            ),
            classes=labels.classes,
            counts=labels.counts,
            **own,
        )
