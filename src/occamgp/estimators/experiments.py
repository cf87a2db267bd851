"""The estimator's methods for people who run experiments: what matters, and what to run next."""

from typing import Any

import numpy as np
import polars as pl

from occamgp import checks
from occamgp.errors import InputError
from occamgp.estimators.base import Estimator
from occamgp.fitted.acquisition import Planner
from occamgp.fitted.gp_model import GPModel
from occamgp.fitted.regions import decoded, region_of
from occamgp.fitted.sensitivity import sobol_indices
from occamgp.fitted.training_rows import training_of


class Experimenting(Estimator[GPModel]):
    def sensitivity(
        self,
        bounds: Any = None,
        *,
        level: float = 0.95,
        target: str | int | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> pl.DataFrame:
        """How much of the function's variance each input explains, as Sobol indices.

        Args:
            bounds: As for `suggest`. Inputs vary independently: evenly within these, or else as in
                the training rows.
            level: The probability inside the intervals.
            target: Its name or position, if there are several.

        Returns:
            A Polars frame of `input`, `first_order` and `total`, the largest total first. The last
            two each have columns for an interval, such as `total_lower` and `total_upper`.
        """
        model, ends = self.model_, checks.interval_ends(level)
        region = region_of(model.layout, training_of(model).encoded, bounds, as_seen=True)
        generator = np.random.default_rng(checks.seed_from(random_state))
        draws = sobol_indices(model.predictors[model.target_number(target)], region, generator)
        found: dict[str, Any] = {
            "input": pl.Series([model.layout.names[i] for i in region.varying], dtype=pl.String)
        }
        for name, each in zip(("first_order", "total"), draws, strict=True):
            found[name] = each.mean(axis=1)
            found[f"{name}_lower"], found[f"{name}_upper"] = np.quantile(each, ends, axis=1)
        return pl.DataFrame(found).sort("total", descending=True, maintain_order=True)

    def suggest(
        self,
        bounds: Any = None,
        n: int = 1,
        *,
        candidates: Any = None,
        goal: str = "explore",
        target: str | int | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> Any:
        """The next runs of an experiment.

        Args:
            bounds: A dict that gives an input a range (low, high), a list of choices or one value;
                others keep their training range. Or else a (low, high) for each input in turn.
            n: How many runs, up to 256.
            candidates: A table of the only runs that are possible.
            goal: "explore" to learn the whole function, or "minimise" or "maximise".
            target: Its name or position, if there are several.

        Returns:
            Some rows of the `candidates`. Without those, an array (n, D) for a model of unnamed
            numbers, and a Polars frame for any other.
        """
        model = self.model_
        if bounds is not None and candidates is not None:
            raise InputError("Give bounds or candidates, not both.")
        shape = getattr(bounds, "shape", None)
        if shape and (hasattr(bounds, "columns") or tuple(shape) != (len(model.layout.columns), 2)):
            bounds, candidates = None, bounds
        planner = Planner(model, model.target_number(target), goal, checks.seed_from(random_state))
        if candidates is None:
            rows = planner.within(
                region_of(model.layout, training_of(model).encoded, bounds, as_seen=False), n
            )
            return (
                rows
                if model.layout.is_plain and not model.layout.named
                else decoded(model.layout, rows)
            )
        chosen = planner.among(self._encoded(candidates), n)
        if hasattr(candidates, "iloc"):
            return candidates.iloc[chosen]
        return (
            candidates[chosen] if hasattr(candidates, "shape") else [candidates[i] for i in chosen]
        )
