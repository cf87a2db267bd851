"""What any fit leaves. The estimators, commands, files and reports all work from this."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from occamgp import evidence
from occamgp.conditions import Conditions
from occamgp.errors import InputError
from occamgp.evidence import Evidence
from occamgp.fitted.summary import Section
from occamgp.tables import inputs
from occamgp.tables.features import Features
from occamgp.tables.layout import UNUSED, Layout
from occamgp.tables.table import Floats

Spread = Literal[None, "variance", "covariance"]
_KEPT_ROWS = 2000  # enough for a report's pictures


class Distribution(Protocol):
    """Of one numeric target at n new rows."""

    @property
    def ignorance(self) -> Floats:
        """(n,) the share of the function's prior variance that is left; 0 if unknown."""

    def moments(self) -> tuple[Floats, Floats]:
        """The mean, and the standard deviations or the covariance."""

    def quantiles(self, probabilities: Floats) -> Floats:
        """(n, Q)."""

    def tail_driven(self, mean: Floats) -> NDArray[np.bool_]:
        """(n,) where a long tail has made the `mean` a poor summary."""


class FittedModel(ABC):
    """Predictive distributions, and the sections that describe them. Nothing changes one."""

    @property
    @abstractmethod
    def evidences(self) -> list[Evidence]:
        """Each target's."""

    @property
    @abstractmethod
    def stop_reason(self) -> str: ...

    @property
    @abstractmethod
    def labels(self) -> NDArray[Any] | None:
        """The classes, or None for numeric targets."""

    @property
    def integrated_evidence(self) -> Evidence | None:
        """With the hyperparameters integrated out, if they have priors."""
        return None

    @property
    def target_names(self) -> list[str]:
        return ["y"]

    @property
    def input_columns(self) -> tuple[int, list[str] | None] | None:
        """How many values an input has, and any names that they came with."""
        return None

    @abstractmethod
    def encode(self, X: Any, estimator: str) -> Any:
        """A user's X as the next two methods take it. Errors name the `estimator`."""

    def predictives(
        self, encoded: Any, spread: Spread, *, latent: bool, known: Floats | None = None
    ) -> Iterator[Distribution]:
        """Each numeric target's, of the `latent` function or with noise, maybe `known` (n, T)."""
        raise NotImplementedError

    def one_row(self, X: Any, *, std: bool, latent: bool) -> Any:
        """What `predict` returns, if X is one row for which there is a quicker way; else None."""
        return None

    def probabilities(self, encoded: Any) -> Floats:
        """(n, classes)."""
        raise NotImplementedError

    @abstractmethod
    def sections(self) -> list[Section]:
        """What the summary, the report and a notebook all say."""

    def summary(self, *, details: bool = False) -> str:
        return "\n\n".join(each.text(details=details) for each in self.sections())

    def facts(self) -> dict[str, Any]:
        """What a command prints as JSON. Each kind of model adds its own."""
        task = "regression" if self.labels is None else "classification"
        sections, total = self.sections(), self.evidences and evidence.total(self.evidences)
        return {
            "task": task,
            "evidence": evidence.as_json(total) if total else None,
            "integrated_evidence": self.integrated_evidence
            and evidence.as_json(self.integrated_evidence),
            "stop_reason": self.stop_reason,
            "warnings": [
                f"{each.title}: " * (len(sections) > 1) + warning
                for each in sections
                for warning in each.warnings
            ],
        }


def refuse_joint_or_known(spread: Spread, known: Floats | None) -> None:
    """For a model that gives each row by itself, with the noise that it has learned."""
    if spread == "covariance":
        raise InputError("Only GPRegressor gives a joint covariance; use return_std.")
    if known is not None:
        raise InputError("This model has learned its noise; leave out the noise variance.")


@dataclass(frozen=True, eq=False)
class KeptRows:
    """Training rows as they were given: inputs (N, D) and targets (N, T), NaN where missing."""

    encoded: Floats
    targets: Floats
    conditions: Conditions = field(default_factory=Conditions)

    def followed_by(self, new: "KeptRows") -> "KeptRows":
        return KeptRows(
            np.vstack([self.encoded, new.encoded]),
            np.vstack([self.targets, new.targets]),
            self.conditions.followed_by(new.conditions),
        )

    def sample(self, *, with_extremes: bool = False) -> "KeptRows":
        """Some that have a target, and if asked those that hold each column's extremes."""
        present = np.flatnonzero(~np.isnan(self.targets[:, 0]))
        kept = np.random.default_rng(0).permutation(present)[:_KEPT_ROWS]
        if with_extremes:
            values = self.encoded[present]
            ends = [np.nan_to_num(sign * values, nan=np.inf).argmin(axis=0) for sign in (1, -1)]
            kept = np.append(kept, np.setdiff1d(present[np.array(ends)], kept)[:_KEPT_ROWS])
        return KeptRows(self.encoded[kept], self.targets[kept], self.conditions[kept])


@dataclass(frozen=True, kw_only=True, eq=False)
class TableModel(FittedModel):
    """Attributes:
    rows: How many the fit was given, with or without targets.
    training: All of those under `GPRegressor`, and else a sample. None for a streamed table, and
        for a model from a file of format 1.
    noise_columns: The file's columns, or the numbers, that gave each target's known noise.
    condition_columns: The file's columns that gave the exposures or the trials, by those names.
    """

    layout: Layout
    rows: int
    training: KeptRows | None
    noise_columns: list[str] = field(default_factory=list)
    condition_columns: dict[str, str] = field(default_factory=dict)

    @property
    @abstractmethod
    def target_features(self) -> list[Features]:
        """What each target's model makes of the columns."""

    @property
    def has_row_noises(self) -> bool:
        """Whether each training row had its own known noise."""
        return False

    @property
    def input_columns(self) -> tuple[int, list[str] | None]:
        return len(self.layout.columns), self.layout.given_names

    def encode(self, X: Any, estimator: str) -> Floats:
        return inputs.encode(self.layout, X, estimator)

    def facts(self) -> dict[str, Any]:
        classes = {} if self.labels is None else {"classes": self.labels.tolist()}
        return (super().facts() | classes) | {
            "target": one_or_all(self.target_names),
            "features": [each.name for each in self.layout.columns if each.kind != UNUSED],
            "method": evidence.total(self.evidences).method,
            "evidences": list(map(evidence.as_json, self.evidences)),
        }


def one_or_all(values: list[Any]) -> Any:
    """Of each target."""
    return values if len(values) > 1 else values[0]
