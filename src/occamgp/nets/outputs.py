"""From a network's flat outputs back to the shapes and the heads that its user knows."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from occamgp import checks
from occamgp.errors import InputError
from occamgp.nets import noises
from occamgp.nets.calling import Snapshot, new_inputs, placed
from occamgp.nets.multitask import Observed, as_given
from occamgp.nets.observation import BERNOULLI, GAUSSIAN, SOFTMAX
from occamgp.nets.rows import Rows, parts_of


@dataclass(frozen=True, eq=False)
class Outputs:
    """`first` has the shapes of the loader's inputs. Methods take new inputs, and values (n, W)."""

    snapshot: Snapshot
    observation: Observed
    first: Rows

    @torch.no_grad()
    def shaped(self, given: Any, values: Tensor) -> list[Tensor]:
        """Each head's, in the shape that the model gives it, after any leading axes."""
        example = self.snapshot(placed(new_inputs(given, self.first)[:1], self.snapshot.like))
        parts = zip(self.observation.apart(values), parts_of(example), strict=True)
        return [part.reshape(*values.shape[:-1], *own.shape[1:]) for part, own in parts]

    def _like_targets(self, given: Any, values: Tensor) -> list[Tensor]:
        each = zip(
            self.observation.heads,
            self.observation.apart(values),
            self.shaped(given, values),
            strict=True,
        )
        return [head.predicted(flat, shaped) for head, flat, shaped in each]

    def predictions(self, given: Any, outputs: Tensor) -> Any:
        """Means, or the likeliest labels."""
        return as_given(self.observation, self._like_targets(given, outputs))

    def probabilities(self, given: Any, logits: Tensor) -> Any:
        heads = self.observation.heads
        if all(head.has_noise for head in heads):
            raise InputError(
                f"Probabilities need the likelihood {SOFTMAX!r} or {BERNOULLI!r}; use predict."
            )
        parts = zip(heads, self.observation.apart(logits), strict=True)
        found = self.shaped(given, torch.cat([head.probabilities(own) for head, own in parts], 1))
        return as_given(
            self.observation,
            [None if h.has_noise else p for h, p in zip(heads, found, strict=True)],
        )

    def gives_std(self, asked: Any) -> bool:
        if checks.switch("return_std", asked) and all(
            h.name != GAUSSIAN for h in self.observation.heads
        ):
            raise InputError("Classes have no standard deviation; use predict_proba.")
        return bool(asked)

    def deviations(self, given: Any, variances: Tensor, noise: float) -> Any:
        """With the common `noise` added; None for a head of labels."""
        heads = self.observation.heads
        parts = zip(heads, self.observation.apart(variances), strict=True)
        noisy = [h.flat(h.cells(own) + noises.variances_of(h, noise).to(own)) for h, own in parts]
        found = self._like_targets(given, torch.cat(noisy, dim=1).sqrt().to(self.snapshot.like))
        return as_given(
            self.observation,
            [s if h.name == GAUSSIAN else None for h, s in zip(heads, found, strict=True)],
        )
