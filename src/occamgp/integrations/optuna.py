"""A pruner for your own Optuna study. It needs the extra `optuna`."""

import math

import numpy as np

from occamgp import checks
from occamgp.errors import needing_extra
from occamgp.speed.meter import SCORES, score_of
from occamgp.speed.protocol import EPOCHS, SCORE

with needing_extra("optuna"):
    from optuna import Study
    from optuna.pruners import BasePruner
    from optuna.trial import FrozenTrial

__all__ = ["SpeedPruner"]


def _losses(trial: FrozenTrial) -> list[float]:
    return [value for _, value in sorted(trial.intermediate_values.items())]


class SpeedPruner(BasePruner):
    """Report each epoch's mean training loss to the trial, whichever way the study's goal runs.

    After so many `epochs`, a trial goes on only if its `score` is among the share to `keep` of all
    that got so far, once there are `startup_trials` others. One that diverges is pruned at once.
    """

    def __init__(
        self,
        *,
        epochs: int = EPOCHS,
        keep: float = 0.25,
        score: str = SCORE,
        startup_trials: int = 4,
    ) -> None:
        self._epochs, self._keep = (
            checks.count("epochs", epochs, least=1),
            checks.share("keep", keep),
        )
        self._score = checks.one_of("score", score, SCORES)
        self._startup = checks.count("startup_trials", startup_trials, least=1)

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        if not all(map(math.isfinite, own := _losses(trial))):
            return True
        if len(own) != self._epochs:
            return False
        curves = (_losses(t) for t in study.get_trials(deepcopy=False) if t.number != trial.number)
        others = [score_of(c[: len(own)], self._score) for c in curves if len(c) >= len(own)]
        ahead = np.sum(np.array(others) < score_of(own, self._score))
        return bool(len(others) >= self._startup and ahead >= self._keep * (len(others) + 1))
