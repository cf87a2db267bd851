"""The estimator's methods that say why a model was chosen, and how well it fits."""

from dataclasses import asdict, fields
from numbers import Integral
from typing import Any

import numpy as np
import polars as pl

from occamgp import checks, evidence
from occamgp.errors import InputError
from occamgp.estimators import options
from occamgp.estimators.base import Estimator, by_target
from occamgp.evidence import Evidence
from occamgp.fitted import scores
from occamgp.fitted.effects import average_effects
from occamgp.fitted.error_bars import error_bars
from occamgp.fitted.gp_model import GPModel
from occamgp.fitted.scores import RowScores
from occamgp.fitted.training_rows import training_of, training_rows
from occamgp.runtime import progress, threads
from occamgp.tables.labels import label_array


def _joined(found: list[RowScores]) -> RowScores:
    names = [field.name for field in fields(RowScores) if field.name != "exact"]
    arrays = {name: by_target([getattr(each, name) for each in found]) for name in names}
    return RowScores(**arrays, exact=all(each.exact for each in found))


def _group_numbers(model: GPModel, groups: Any) -> Any:
    """(N,) whole numbers. Rows without a label are one group."""
    if isinstance(groups, str):
        groups = training_of(model).encoded[
            :, checks.position("groups", groups, model.layout.names)
        ]
    try:
        labels, present = label_array(groups, model.rows)
    except InputError:
        raise InputError(
            f"groups takes an input's name, or a label for each of the {model.rows:,} rows."
        ) from None
    numbers: dict[Any, int] = {}
    pairs = zip(labels.tolist(), present, strict=True)
    return np.array(
        [numbers.setdefault(each if known else None, len(numbers)) for each, known in pairs]
    )


def given_count(given: Any, count: int) -> int:
    whole = isinstance(given, Integral) and not isinstance(given, bool)
    found = int(given) if whole else round(checks.share("given", given) * count)
    if not 0 < found < count:
        raise InputError(
            f"given must leave some of the {count:,} rows on each side; {given!r} does not."
        )
    return found


class Explaining(Estimator[GPModel]):
    tolerance: float
    verbose: bool | str

    def hyperparameters(self, *, level: float = 0.95) -> pl.DataFrame:
        """Each learned value of the kernel and the noise, with intervals that hold this `level`.

        Returns:
            A Polars frame of `part`, `name`, `input`, `value`, `stderr`, `lower`, `upper`,
            `prior_lower`, `prior_upper` and `note`, with `target` if there are several.
        """
        model, level = self.model_, checks.share("level", level)
        with threads.team():
            found = [
                {"target": each.target.name} | asdict(bar)
                for each in training_rows(model, self.policy)
                for bar in error_bars(each, model.layout, level)
            ]
        schema: dict[str, Any] = dict.fromkeys(["target", "part", "name", "input"], pl.String)
        schema |= dict.fromkeys(
            ["value", "stderr", "lower", "upper", "prior_lower", "prior_upper"], pl.Float64
        )
        frame = pl.DataFrame(found, schema | {"note": pl.String})
        return frame if len(model.targets) > 1 else frame.drop("target")

    def certify(
        self, risk: float = 1e-6, *, random_state: int | np.random.RandomState | None = 0
    ) -> Evidence:
        """`evidence_`, with a `probable_lower` and a `probable_upper` that are both close to it.

        Both hold, except with probability `risk` over the probes that `random_state` seeds.
        """
        risk, seed = checks.share("risk", risk), checks.seed_from(random_state)
        targets, shown = training_rows(self.model_, self.policy), progress.Display(self.verbose)
        found = []
        for each in targets:
            run = options.run_from(self.tolerance, None, seed, self.policy, each.device, shown.show)
            with threads.team(), shown:
                found.append(scores.certificate(each, risk / len(targets), run))
        return evidence.total(found)

    def effects(
        self, *, level: float = 0.95, random_state: int | np.random.RandomState | None = 0
    ) -> pl.DataFrame:
        """Each number's average slope, and each category's contrasts, in the target's units.

        Returns:
            A Polars frame of `input`, `level`, `baseline`, `effect`, `stderr`, `lower` and `upper`,
            with `target` if there are several.
        """
        model, ends = self.model_, checks.interval_ends(level)
        generator = np.random.default_rng(checks.seed_from(random_state))
        found = [
            {"target": rows.target.name} | asdict(effect)
            for rows, predictor in zip(
                training_rows(model, self.policy), model.predictors, strict=True
            )
            for effect in average_effects(model.layout, predictor, rows.encoded, ends, generator)
        ]
        schema: dict[str, Any] = dict.fromkeys(["target", "input", "level", "baseline"], pl.String)
        frame = pl.DataFrame(
            found, schema | dict.fromkeys(["effect", "stderr", "lower", "upper"], pl.Float64)
        )
        return frame if len(model.targets) > 1 else frame.drop("target")

    def leave_one_out(self, groups: Any = None) -> RowScores:
        """Each training row predicted from all the others, or from those of other `groups`.

        Those are an input's name, or a label for each training row.

        Returns:
            An object with each row's `mean`, `std`, `residual` in standard deviations and
            `log_density`, each (N,), and whether they are `exact`.
        """
        each = training_rows(model := self.model_, self.policy)
        with threads.team():
            if groups is None:
                return _joined(list(map(scores.left_out, each)))
            numbers = _group_numbers(model, groups)
            return _joined([scores.groups_left_out(rows, numbers) for rows in each])

    def evidence_chain(self) -> RowScores:
        """Each training row predicted from those before it. Log densities sum to the evidence.

        It returns the same kind of object as `leave_one_out`.
        """
        with threads.team():
            return _joined(
                [scores.in_turn(each) for each in training_rows(self.model_, self.policy)]
            )

    def conditional_evidence(
        self,
        given: int | float = 0.5,
        *,
        shuffles: int = 5,
        random_state: int | np.random.RandomState | None = 0,
    ) -> Evidence:
        """The evidence of the later rows `given` a number or a share of first ones.

        It is the mean over `shuffles` random orders of the rows; with 0, for their own order.
        """
        shuffles, found = checks.count("shuffles", shuffles, least=0), []
        seed = checks.seed_from(random_state)
        for each in training_rows(self.model_, self.policy):
            generator, size = np.random.default_rng(seed), len(each.values)
            orders = [generator.permutation(size) for _ in range(shuffles)] or [np.arange(size)]
            chosen = [order[: given_count(given, size)] for order in orders]
            run = options.run_from(self.tolerance, None, seed, self.policy, each.device)
            with threads.team():
                found.append(scores.conditional(each, chosen, run))
        return evidence.total(found)
