"""An Optuna study that can be resumed, and shared by several processes."""

import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from occamgp import checks
from occamgp.errors import InputError, needing_extra
from occamgp.speed.protocol import Outcome

with needing_extra("optuna"):
    import optuna
    from optuna.samplers import BaseSampler, NSGAIISampler, RandomSampler, TPESampler
    from optuna.trial import TrialState
    from sqlalchemy.exc import SQLAlchemyError

_SAMPLERS: dict[str, Callable[..., BaseSampler]] = {
    "tpe": TPESampler,
    "evolution": partial(NSGAIISampler, population_size=10),
    "random": RandomSampler,
}
_TERMS, _TRIES, _LOCK_SECONDS = "occamgp", 6, 120
_FINISHED = TrialState.COMPLETE, TrialState.PRUNED


def _url(storage: Any) -> str:
    if not isinstance(storage, str | os.PathLike) or not str(storage):
        raise InputError(f"storage must be a file's path or a database's URL; got {storage!r}.")
    if "://" in str(storage):
        return str(storage)
    if (path := Path(storage).resolve()).is_dir() or not path.parent.is_dir() or "?" in str(path):
        raise InputError(f"Cannot keep a study in {storage}; name a file in an existing folder.")
    return f"sqlite:///{path}"


def _opened(storage: Any, name: str) -> optuna.Study:
    if storage is None:
        return optuna.create_study(study_name=name)
    url = _url(storage)
    waiting = {"connect_args": {"timeout": _LOCK_SECONDS}} if url.startswith("sqlite") else {}
    for attempt in range(_TRIES):  # workers that start together race to make the tables
        time.sleep(0.1 * attempt * (1 + os.getpid() % 7 / 7))
        try:
            held = optuna.storages.RDBStorage(url, engine_kwargs=waiting)
            return optuna.create_study(storage=held, study_name=name, load_if_exists=True)
        except (SQLAlchemyError, optuna.exceptions.StorageInternalError, AssertionError) as error:
            cause = getattr(error, "orig", None) or error
    raise InputError(f"Cannot open the study ({cause}); give storage a new file, or a study's.")


class Study:
    """`terms` are what must stay the same for its scores to compare."""

    def __init__(
        self, storage: Any, name: str, sampler: Any, seed: int, terms: dict[str, Any]
    ) -> None:
        if not isinstance(sampler, BaseSampler):
            checks.one_of("sampler", sampler, _SAMPLERS)
        self._sampler, self._seed, self.study = sampler, seed, _opened(storage, str(name))
        self.study.sampler = self._sampler_for(0)
        tried = self.study.get_trials(deepcopy=False, states=_FINISHED)
        # Read after the trials, as another worker sets them before it finishes any.
        earlier = self.study.user_attrs.get(_TERMS, {})
        if self.study.directions != [optuna.study.StudyDirection.MINIMIZE] or (
            tried and not earlier
        ):
            raise InputError(f"Study {name!r} was not made by search; give another study_name.")
        for key, value in earlier.items() if tried else ():
            if terms.get(key) != value:
                raise InputError(
                    f"Study {name!r} has {key} {value!r}, not {terms.get(key)!r}, so the scores "
                    "would not compare; keep to that, or give another study_name."
                )
        self.study.set_user_attr(_TERMS, terms)

    @property
    def finished(self) -> int:
        return len(self.study.get_trials(deepcopy=False, states=_FINISHED))

    def known(self, trial: optuna.Trial) -> Outcome | None:
        """That of the same suggestions, which would only be repeated."""
        for other in self.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE]):
            if other.params == trial.params and other.value is not None:
                notes = other.user_attrs
                return Outcome(other.value, notes.get("losses", ()), notes.get("failure", ""))
        return None

    def _sampler_for(self, number: int) -> BaseSampler:
        """Seeded by the trial's number, or a second run or worker would repeat the first's."""
        if isinstance(self._sampler, BaseSampler):
            return self._sampler
        seed = np.random.SeedSequence((self._seed, number)).generate_state(1)[0]
        return _SAMPLERS[self._sampler](seed=int(seed))

    def try_one(self, outcome: Callable[[optuna.Trial], Outcome]) -> bool:
        """False once the sampler has nothing more to try, as at a grid's end."""
        study, stopped = self.study, list[bool]()
        study.sampler = self._sampler_for((trial := study.ask()).number)
        # Samplers say so through `stop`, which Optuna allows only inside its own loop.
        vars(study)["stop"] = lambda: stopped.append(True)
        try:
            found = outcome(trial)
        except optuna.TrialPruned:
            study.tell(trial, state=TrialState.PRUNED)
        except BaseException:
            study.tell(trial, state=TrialState.FAIL)
            raise
        else:
            trial.set_user_attr("losses", list(found.losses))
            trial.set_user_attr("failure", found.failure)
            study.tell(trial, found.score)
        finally:
            del vars(study)["stop"]
        return not stopped
