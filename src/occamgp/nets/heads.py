"""A Gaussian process on the features that a network computes."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from sklearn.base import clone
from torch import Tensor, nn

from occamgp import checks
from occamgp.errors import InputError
from occamgp.estimators.base import as_saved
from occamgp.estimators.classifier import GPClassifier
from occamgp.estimators.loading import restored
from occamgp.estimators.regressor import GPRegressor
from occamgp.nets import files
from occamgp.nets.batches import Batches, Loader
from occamgp.nets.calling import Snapshot, as_inputs, checked, naming_inputs, placed
from occamgp.nets.rows import IGNORED, Rows, Several
from occamgp.storage.files import Saved
from occamgp.storage.own_code import Templates
from occamgp.tables.table import Floats

_ROWS = 64
_OF_SIGNALS = nn.Conv1d, nn.ConvTranspose1d, nn.BatchNorm1d, nn.GroupNorm


class _Reached(Exception):
    """Ends a forward pass at the wanted layer."""


def _last_linear(called: list[nn.Module]) -> nn.Module:
    linear = [each for each in called if isinstance(each, nn.Linear)]
    if not linear:
        raise InputError(
            "The model calls no nn.Linear; name a layer, or give layer='' for its output."
        )
    return linear[-1]


class FeatureGP:
    """Fits a GP to what one layer of a network gives. The network is neither trained nor changed.

    Args:
        model, loader: As for `Laplace`.
        layer: A name from `model.named_modules()`, whose output is averaged over any positions.
            By default the features are the inputs of the last `nn.Linear`.
        gp: A `GPRegressor` or `GPClassifier` with your options, which is copied. By default
            targets of a whole-number type are classes.

    Attributes:
        gp_: The fitted GP, whose inputs are `features`.
        evidence_: Its `Evidence`, given the features.
    """

    def __init__(
        self,
        model: nn.Module,
        loader: Loader,
        *,
        layer: str | None = None,
        gp: GPRegressor | GPClassifier | None = None,
    ) -> None:
        if not isinstance(gp, GPRegressor | GPClassifier | None):
            raise InputError(f"gp must be a GPRegressor or a GPClassifier; got {gp!r}.")
        self._snapshot, self._takes_input = Snapshot(model := checked(model)), layer is None
        modules = dict(model.named_modules())
        if layer is not None and layer not in modules:
            checks.one_of("layer", layer, [name for name in modules if name.count(".") < 3])
        batches = Batches(loader)
        if isinstance(batches.targets, Several) or batches.is_ragged:
            raise InputError(
                "A GP takes one target, or a list of them, for each row; use nets.Laplace."
            )
        first = placed(batches.first, self._snapshot.like)
        with naming_inputs(first), torch.no_grad():
            called = self._snapshot.calls(first)
        self._module = _last_linear(called) if layer is None else modules[layer]
        self._signals = self._after_signals(called)
        parts = [(self._of([inputs]), y.cpu()) for inputs, y in batches.chunks(_ROWS)]
        features, targets = (torch.cat(each) for each in zip(*parts, strict=True))
        if targets.is_floating_point():
            targets, default = targets.double(), GPRegressor()
        else:
            kept = targets.reshape(len(targets), -1)[:, 0] != IGNORED
            features, targets, default = features[kept], targets[kept], GPClassifier()
        self.gp_: Any = clone(default if gp is None else gp).fit(features.numpy(), targets.numpy())
        self.evidence_ = self.gp_.evidence_

    def _after_signals(self, called: list[nn.Module]) -> bool:
        """Whether the last layer with weights up to here is one that puts its channels first."""
        before = called[: called.index(self._module) + 1] if self._module in called else []
        weighted = [each for each in before if list(each.parameters(recurse=False))]
        weighted = weighted[:-1] if self._takes_input else weighted
        return bool(weighted) and isinstance(weighted[-1], _OF_SIGNALS)

    def _seen(self, inputs: Rows) -> Tensor:
        seen = []

        def watch(given: Any, made: Any) -> None:
            seen.append(given if self._takes_input else made)
            if not self._takes_input:
                raise _Reached

        with naming_inputs(inputs), torch.no_grad(), suppress(_Reached):
            self._snapshot(inputs, watchers={self._module: watch})
        found = seen[-1] if seen else None
        found = found[0] if isinstance(found, tuple) else found
        if not isinstance(found, Tensor) or found.shape[:1] != (len(inputs),):
            raise InputError(
                "That layer is never called, or gives no tensor with the rows first; name another."
            )
        return found

    def _of(self, chunks: Iterable[Rows]) -> Tensor:
        def pooled(found: Tensor) -> Tensor:
            if found.ndim == 3 and not self._signals:  # tokens, with their features last
                return found.mean(1)
            return found.flatten(2).mean(2) if found.ndim > 2 else found.reshape(len(found), -1)

        like = self._snapshot.like
        found = torch.cat([pooled(self._seen(placed(each, like))).cpu() for each in chunks])
        if not found.isfinite().all():
            raise InputError("The features hold NaN or infinity; look for such weights.")
        return found.double()

    def features(self, inputs: Any) -> Floats:
        """(n, F) what the GP sees of these inputs."""
        return self._of(as_inputs(inputs).split(_ROWS)).numpy()

    def predict(self, inputs: Any, **option: Any) -> Any:
        """The GP's `predict`, with its options."""
        return self.gp_.predict(self.features(inputs), **option)

    def predict_proba(self, inputs: Any) -> Any:
        """(n, classes), in the order of `gp_.classes_`."""
        if not isinstance(self.gp_, GPClassifier):
            raise InputError("Probabilities need a GPClassifier; use predict.")
        return self.gp_.predict_proba(self.features(inputs))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights and the GP, which holds the rows' features, with no pickle."""
        name = next(n for n, each in self._snapshot.model.named_modules() if each is self._module)
        content = {
            "layer": [name, self._takes_input, self._signals],
            "gp": vars(as_saved(self.gp_)),
        }
        files.write(path, FeatureGP.__name__, self._snapshot, content)

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: nn.Module, **own: Any) -> "FeatureGP":
        """As `Laplace.load`. Any code of your `own` is given as to `occamgp.load`."""
        head = cls.__new__(cls)
        head._restore(path, checked(model), Templates(**own))
        return head

    def _restore(
        self, path: str | os.PathLike[str], model: nn.Module, templates: Templates
    ) -> None:
        self._snapshot = Snapshot(model)
        content = files.read(path, FeatureGP.__name__, self._snapshot, templates)
        name, self._takes_input, self._signals = content["layer"]
        self._module, self.gp_ = (
            model.get_submodule(name),
            restored(Saved(**content["gp"]), templates),
        )
        self.evidence_ = self.gp_.evidence_
