"""The estimator's methods for series in time."""

import copy
from abc import abstractmethod
from typing import Any, Self

import numpy as np
import polars as pl

from occamgp import checks
from occamgp.errors import InputError
from occamgp.estimators.base import Estimator
from occamgp.fitted.forecast import Forecast, history_of
from occamgp.fitted.gp_model import GPModel
from occamgp.fitted.target import TargetModel
from occamgp.tables.future import checked_horizon
from occamgp.tables.history import History
from occamgp.tables.table import Floats
from occamgp.tables.training import TrainingTable

_FEWEST_TIMES = 6  # before a backtest's origin


def _naive(history: History, origin: float) -> Floats:
    """(N,) for each later row, its series' last value from the same place in the season."""
    found, season = np.full(len(history.times), np.nan), history.cadence.season
    for rows in history.series:
        past, later = np.split(rows, [np.searchsorted(history.times[rows], origin, "right")])
        if len(past):
            known, wanted = history.times[past], history.times[later]
            if 0 < season <= np.ptp(known) + 1.5 * history.cadence.step:
                wanted = wanted - season * np.ceil(
                    (wanted - known[-1] - history.cadence.step / 2) / season
                )
            nearest = np.searchsorted((known[1:] + known[:-1]) / 2, wanted)
            found[later] = history.values[past[nearest]]
    return found


class Forecasting(Estimator[GPModel]):
    @abstractmethod
    def fit(self, X: Any, y: Any) -> Self: ...

    def forecast(
        self,
        horizon: int | str,
        X: Any = None,
        *,
        level: float = 0.95,
        target: str | int | None = None,
    ) -> Forecast:
        """Carry each series on in time.

        Args:
            horizon: A number of steps, up to 10,000, or a length of time such as "8w" or "6mo".
            X: The future values of any other inputs, in rows like those of the fit.
            level: The probability inside the intervals.
            target: Its name or position, if there are several.

        Returns:
            An object with three Polars frames, which `plots.forecast` draws. `steps` has each
            step's mean, std and interval, in columns such as `sales_mean` and `sales_lower`.
            `totals` has the same for the horizon's sum, and `parts` has the trend, each season
            and the inputs' effect.
        """
        number, ends = self.model_.target_number(target), checks.interval_ends(level)
        history, horizon = history_of(self.model_, number), checked_horizon(horizon)
        given = (
            X.encoded if isinstance(X, TrainingTable) else None if X is None else self._encoded(X)
        )
        return Forecast(
            self.model_.predictors[number], history, history.future(horizon, given), ends
        )

    def backtest(
        self,
        horizon: int | str,
        *,
        folds: int = 3,
        level: float = 0.95,
        target: str | int | None = None,
    ) -> pl.DataFrame:
        """Fit afresh up to each of the last few origins, a horizon apart, and score the forecasts.

        Args:
            horizon, level, target: As for `forecast`.
            folds: How many origins.

        Returns:
            A Polars frame of each `origin`, its number of `rows`, their mean absolute `error`, the
            `naive_error` of repeating the last season, and the intervals' `coverage`.
        """
        number, horizon = self.model_.target_number(target), checked_horizon(horizon)
        history, own = history_of(self.model_, number), self.model_.targets[number]
        times, ends, found = np.unique(history.times), checks.interval_ends(level), []
        for _ in range(checks.count("folds", folds, least=1)):
            end = times[-1]
            if isinstance(horizon, int):
                times = times[:-horizon]
            else:
                times = times[times <= history.cadence.moved(end, horizon, "-") + 1e-8]
            if len(times) < _FEWEST_TIMES:
                break
            found.append([times[-1], *self._scores(own, history, times[-1], end, ends)])
        if not found:
            raise InputError("The series is too short for a backtest of that horizon; shorten it.")
        origins, rows, *scores = np.array(found[::-1]).T
        index = {"origin": history.cadence.written(origins), "rows": rows.astype(np.int64)}
        return pl.DataFrame(
            index | dict(zip(("error", "naive_error", "coverage"), scores, strict=True))
        )

    def _scores(
        self, target: TargetModel, history: History, origin: float, end: float, ends: Floats
    ) -> list[float]:
        past, naive, noises = history.times <= origin, _naive(history, origin), target.row_noises
        later, known = ~np.isnan(naive) & (history.times <= end), None
        if not later.any():
            raise InputError("No series goes on past a backtest's origin; lengthen the horizon.")
        if target.is_gaussian and target.gp.noise.known:
            known = (
                np.full(len(past), target.noise_variance)
                if noises is None
                else noises[history.rows]
            )
        table = TrainingTable(
            layout=history.layout,
            encoded=history.encoded[past],
            targets=history.values[past, None],
            names=[target.name],
            known_noise=None if known is None else known[past, None],
        )
        (predictor,) = copy.copy(self).fit(table, None).model_.predictors
        found = predictor.predictive(
            history.encoded[later],
            "variance",
            latent=False,
            known=None if known is None else known[later],
        )
        (lower, upper), truth = found.quantiles(ends).T, history.values[later]
        errors = (np.abs(each - truth).mean() for each in (found.moments()[0], naive[later]))
        return [len(truth), *errors, np.mean((lower <= truth) & (truth <= upper))]
