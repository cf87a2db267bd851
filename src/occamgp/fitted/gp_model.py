"""A table's fitted model: a GP for each target, which may share a posterior with the others."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occamgp import checks
from occamgp.errors import InputError
from occamgp.evidence import Evidence, total
from occamgp.fitted import gp_words, overview
from occamgp.fitted.averaged import MixturePredictive, MixturePredictor
from occamgp.fitted.jointly import across_targets
from occamgp.fitted.model import Spread, TableModel, one_or_all
from occamgp.fitted.prediction import Predictive
from occamgp.fitted.summary import Section
from occamgp.fitted.target import TargetModel
from occamgp.likelihoods.named import name_of
from occamgp.model.scales import is_constant
from occamgp.runtime.budget import BOUNDED_EFFORT, INTERRUPTED, TIME_LIMIT, TOLERANCE
from occamgp.tables.features import Features
from occamgp.tables.inputs import plain_row
from occamgp.tables.table import Floats

_WORST_FIRST = (INTERRUPTED, TIME_LIMIT, BOUNDED_EFFORT, TOLERANCE)
_MOST_JOINT_ROWS = 20_000


@dataclass(frozen=True, kw_only=True, eq=False)
class GPModel(TableModel):
    targets: list[TargetModel]

    @cached_property
    def predictors(self) -> list[MixturePredictor]:
        return [MixturePredictor(target) for target in self.targets]

    @property
    def evidences(self) -> list[Evidence]:
        return [target.evidence for target in self.targets]

    @property
    def stop_reason(self) -> str:
        return min((each.diagnostics.stop_reason for each in self.targets), key=_WORST_FIRST.index)

    @property
    def labels(self) -> NDArray[Any] | None:
        classes = self.targets[0].classes
        return None if classes is None else classes.labels

    @property
    def target_names(self) -> list[str]:
        return [target.name for target in self.targets]

    def target_number(self, target: str | int | None) -> int:
        names = self.target_names
        if target is None and len(names) > 1:
            raise InputError(
                f"The model has {len(names)} targets; choose one, as target={names[0]!r}."
            )
        return 0 if target is None else checks.position("target", target, names)

    @property
    def target_features(self) -> list[Features]:
        return [target.features for target in self.targets]

    @property
    def has_row_noises(self) -> bool:
        return any(each.mode.typical_noise for each in self.predictors)

    @property
    def integrated_evidence(self) -> Evidence | None:
        found = [each.integrated for each in self.targets if each.integrated is not None]
        return total(found) if found else None

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("predictors", "_said")
        }

    def predictives(
        self, encoded: Floats, spread: Spread, *, latent: bool, known: Floats | None = None
    ) -> Iterator[Predictive | MixturePredictive]:
        _check_joint(len(encoded) * (spread == "covariance"))
        return (
            each.predictive(encoded, spread, latent=latent, known=column_of(known, i))
            for i, each in enumerate(self.predictors)
        )

    @property
    def is_related(self) -> bool:
        return self.targets[0].is_related

    def across_targets(self, encoded: Floats, *, latent: bool, known: Floats | None) -> Any:
        """For related targets, one distribution of T n values that has `moments` and `samples`."""
        _check_joint(len(encoded) * len(self.targets))
        if known is not None:
            raise InputError("Related targets have learned their noises; leave out noise_variance.")
        return across_targets(self.predictors, encoded, latent=latent)

    def one_row(self, X: Any, *, std: bool, latent: bool) -> Any:
        row = plain_row(self.layout, X) if len(self.targets) == 1 else None
        return None if row is None else self.predictors[0].one_row(row, std=std, latent=latent)

    def probabilities(self, encoded: Floats) -> Floats:
        parts = self.predictors[0].parts
        return np.asarray(sum(weight * each.probabilities(encoded) for weight, each in parts))

    def constant_columns(self, target: TargetModel) -> NDArray[np.bool_]:
        """(D,) those of the first fit, less any in which added rows differ."""
        constant = target.features.constant
        if self.training is not None:
            present = ~np.isnan(self.training.targets[:, self.targets.index(target)])
            for column in np.flatnonzero(constant):
                values = self.training.encoded[present, column]
                low, high = np.fmin.reduce(values), np.fmax.reduce(values)
                constant[column] = np.isnan(low) or is_constant(low, high)
        return constant

    @cached_property
    def _said(self) -> list[Section]:
        return [overview.section(self, index) for index in range(len(self.targets))]

    def sections(self) -> list[Section]:
        return self._said

    def facts(self) -> dict[str, Any]:
        each = [gp_words.facts(self.layout, target) for target in self.targets]
        own = {name: one_or_all([facts[name] for facts in each]) for name in each[0]}
        return super().facts() | own | {"likelihood": name_of(self.targets[0].gp.likelihood)}


def _check_joint(rows: int) -> None:
    if rows > _MOST_JOINT_ROWS:
        raise InputError(
            f"A joint covariance of {rows:,} rows would take {8e-9 * rows**2:.0f} GB; ask for at "
            f"most {_MOST_JOINT_ROWS:,} rows at a time, or use return_std."
        )


def column_of(values: Floats | None, index: int) -> Floats | None:
    return None if values is None else values[:, index]
