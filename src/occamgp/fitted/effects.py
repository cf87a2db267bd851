"""Each input's average effect on a target, with an interval from draws of the function."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from occamgp.fitted.averaged import MixturePredictor
from occamgp.fitted.paths import MixturePaths
from occamgp.fitted.target import TargetModel
from occamgp.kernels import Intercepts
from occamgp.kernels.base import parts_of
from occamgp.tables.layout import UNUSED, Layout
from occamgp.tables.table import Floats

_ROWS, _DRAWS, MOST_LEVELS = 200, 400, 12
# Of a mixture, the settings that are drawn from, and the rows at which. Each setting costs as much
# as all the draws of a single one, and fewer rows err on the wide side.
_SETTINGS, _MIXTURE_ROWS = 8, 64


@dataclass(frozen=True)
class AverageEffect:
    """A slope in the target's units per unit of the input, or a `level` less the `baseline`."""

    input: str
    level: str | None
    baseline: str | None
    effect: float
    stderr: float
    lower: float
    upper: float


def group_columns(target: TargetModel) -> list[int]:
    """Those with many levels that the kernel sees only as groups."""
    parts = list(parts_of(target.gp.covariance, list(range(len(target.posterior.centre)))))
    grouping = {c for part, columns in parts if type(part) is Intercepts for c in columns}
    others = {c for part, columns in parts if type(part) is not Intercepts for c in columns}
    return sorted(grouping - others)


def _changes(
    layout: Layout, target: TargetModel, training: Floats, rows: Floats, column: int
) -> Iterator[tuple[str | None, str | None, Floats, Floats, float]]:
    """The level and the baseline, the column's values after and before, and the mean step."""
    values = training[~np.isnan(training[:, column]), column]
    if target.features.categorical[column]:
        codes, counts = np.unique(values, return_counts=True)
        first, *others = codes[np.argsort(-counts, kind="stable")[:MOST_LEVELS]]
        label = layout.columns[column].label
        for code in sorted(others):
            yield label(code), label(first), np.array(code), np.array(first), 1.0
        return
    # A step, not a derivative, which a rough function lacks. It never leaves the rows' range.
    own = np.where(np.isnan(rows[:, column]), np.median(values), rows[:, column])
    reach = np.ptp(values) if len(np.unique(values)) == 2 else values.std() / 2
    after, before = (np.clip(own + step, values.min(), values.max()) for step in (reach, -reach))
    yield None, None, after, before, float(np.mean(after - before))


def average_effects(
    layout: Layout,
    predictor: MixturePredictor,
    training: Floats,
    ends: Floats,
    generator: np.random.Generator,
) -> Iterator[AverageEffect]:
    """Over a sample of the `training` rows (N, D), each as if it were of a new group."""
    target = predictor.target
    rows = training[generator.permutation(len(training))[:_ROWS]]
    groups = [each for each in group_columns(target) if each < rows.shape[1]]
    rows[:, groups] = np.nanmax(training[:, groups], axis=0) + 1
    paths = MixturePaths(predictor, _DRAWS, generator, groups, _SETTINGS)

    def averages(column: int, values: Floats) -> Floats:
        """The function's posterior mean, and then each draw."""
        changed = rows.copy()
        changed[:, column] = values
        mean = predictor.predictive(changed, None, latent=True).moments()[0].mean()
        some = changed[: _MIXTURE_ROWS if target.components else None]
        return np.append(mean, paths(torch.from_numpy(some)).mean(dim=0).numpy())

    for column, own in enumerate(layout.columns):
        if own.kind == UNUSED or target.features.constant[column] or column in groups:
            continue
        base = None  # a category's levels all have the same
        for level, baseline, after, before, step in _changes(
            layout, target, training, rows, column
        ):
            base = averages(column, before) if base is None else base
            effect, *draws = (averages(column, after) - base) / step
            lower, upper = np.quantile(draws, ends) + effect - np.mean(draws)
            numbers = map(float, (effect, np.std(draws), lower, upper))
            yield AverageEffect(own.name, level, baseline, *numbers)
