"""Weight decay and noise that follow the evidence during training (Immer et al. 2021)."""

import math
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from occamgp import checks
from occamgp.errors import InputError, warn
from occamgp.nets import noises
from occamgp.nets.approximation import Approximation, Problem, Setting
from occamgp.nets.batches import Loader
from occamgp.nets.calling import gradients_on, picked
from occamgp.nets.laplace import Laplace, Precision, problem_for
from occamgp.nets.rows import as_rows, flat

# The best setting for half-trained weights would shrink them for good, so each move is limited.
_MOST_MOVE = 0.5  # in a logarithm
_SHARE = 0.3, 0.6  # of the way to the precisions that are aimed at, with noise and without
_NUDGE, _MULTIPLES = 0.1, (0.7, 3.0)
_START = 1.0
_NOTHING_LEARNED = (
    "The network fits its own rows no better than a constant. Unless the inputs say nothing, "
    "standardise them, or try another learning rate or more epochs."
)
_OUT_OF_REACH = (
    "The targets' mean or scale is far from that of the model's outputs, and training is likely to "
    "fail; subtract their mean and divide by their standard deviation."
)


class EvidenceTuner:
    """The steps of `train`, for a loop of your own. The arguments are as for `train`.

    Minimise `loss` with no other weight decay, `update` every few epochs, and then `finish`.

    Attributes:
        history_: The evidence at each update, in nats.
        prior_precision_, noise_variance_: Those that `loss` now uses.
    """

    def __init__(
        self,
        model: nn.Module,
        loader: Loader,
        *,
        likelihood: Any = "auto",
        curvature: str = "auto",
        layers: str = "all",
        prior_precision: Precision = None,
        noise_variance: Any = None,
    ) -> None:
        problem = problem_for(
            model,
            loader,
            likelihood=likelihood,
            curvature_kind=curvature,
            layers=layers,
            prior_precision=prior_precision,
            noise_variance=noise_variance,
        )
        self._start(problem)

    @classmethod
    def from_problem(cls, problem: Problem) -> "EvidenceTuner":
        tuner = cls.__new__(cls)
        tuner._start(problem)
        return tuner

    def _start(self, problem: Problem) -> None:
        self._problem, snapshot = problem, problem.network.snapshot
        if problem.observation.is_out_of_reach(flat(problem.network.example)):
            warn(_OUT_OF_REACH)
        named = dict(snapshot.model.named_parameters())
        own = [name for layer in problem.network.layers for name in layer.parameters]
        others = [name for name, each in named.items() if each.requires_grad and name not in own]
        self._weights = [named[name] for name in (*own, *others)]
        self._best = -math.inf, snapshot.state
        self._optimum: Setting | None = None
        self._multiple, self._spent = 1.0, list[Tensor]()
        self.history_: list[float] = []
        start = Setting(np.full(len(problem.names), _START), 0.1 * problem.observation.variance)
        self._adopt(problem.filled(start))

    def _adopt(self, setting: Setting) -> None:
        self._setting, problem, like = setting, self._problem, self._problem.network.like
        self.prior_precision_ = dict(zip(problem.names, setting.precisions.tolist(), strict=True))
        self.noise_variance_ = noises.as_shown(problem.observation, setting.noise)
        each = problem.network.spread_over(setting.precisions)
        others = sum(weight.numel() for weight in self._weights) - len(each)
        halves = nn.functional.pad(each, (0, others), value=_START) / (2 * len(problem.batches))
        self._decays = halves.to(like.device, torch.promote_types(like.dtype, torch.float32))

    @property
    def setting(self) -> Setting:
        return self._setting

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        """Minus the log posterior per row, up to a constant, from a batch's outputs."""
        observation, given = self._problem.observation, cast(Any, as_rows(targets))
        found = picked(self._problem.network.snapshot.model, outputs)
        try:
            assert given is not None and len(found) == len(given)
            misfit = observation.misfit(flat(found), given)
        except (AssertionError, RuntimeError, TypeError):
            raise InputError(
                "loss takes the model's outputs for a batch, and then its targets."
            ) from None
        weights = torch.cat([each.reshape(-1) for each in self._weights])
        return (
            misfit / (len(given) * self._setting.noise)
            + weights.to(self._decays).square() @ self._decays
        )

    def _best_multiple(self, found: Approximation, best: Setting) -> float:
        """Of the precisions that are `best` for these weights, at which to train them.

        More decay also moves the weights, and with them the curvature's log determinant, which one
        more pass measures. The Gauss-Newton matrix overstates how firmly the weights are held, so
        an excess counts for half as much again.
        """
        problem, weights = self._problem.frozen(), self._problem.network.flat()
        network, pulls = problem.network, problem.network.spread_over(1 / self._setting.ratios)
        move = found.curvature.posterior(self._setting.ratios).times(
            (pulls.to(weights) * weights)[None]
        )[0]
        network.snapshot.state = network.snapshot.state | network.named(weights - _NUDGE * move)
        other = problem.approximation(rough=True)
        before, after = (
            e.curvature.log_determinant(best.ratios, gradient=False)[0] for e in (found, other)
        )
        excess = (before - after) / (best.precisions @ (found.norms - other.norms) + 1e-300)
        return float(np.clip(1 + max(excess, 1.5 * excess), *_MULTIPLES))

    def step(self) -> Approximation:
        problem = self._problem
        problem.network.snapshot.refresh()
        problem.rescale(self._spent, _MOST_MOVE)
        found = problem.approximation(rough=True)
        self._optimum = best = found.best_setting(self._optimum, gain=0.05)
        self._spent = problem.spent(found, best)
        self.history_.append(found.evidence(best).estimate)
        is_free = np.isnan(problem.held.precisions).any() and not problem.is_normalised
        if is_free and len(self.history_) % 4 == 0:
            self._multiple = self._best_multiple(found, best)
        aim = Setting(self._multiple * best.precisions, best.noise)
        share = _SHARE[not any(head.has_noise for head in problem.observation.heads)]
        # Decay only speeds up a normalised layer's steps, and its precision would rise without end.
        shares = np.array([*(share * (not e.is_normalised) for e in problem.network.layers), 1.0])
        move = (shares * (aim.logs - self._setting.logs)).clip(-_MOST_MOVE, _MOST_MOVE)
        self._adopt(problem.filled(Setting.from_logs(self._setting.logs + move)))
        return found

    def update(self, *, settled: bool = True) -> float:
        """Returns the evidence of the present weights, and moves the decay and noise towards it.

        The approximation assumes a mode, and flatters weights that large steps still shake. Say
        that they are not `settled`, and they are kept only until the next update.
        """
        with gradients_on():
            self.step()
        value = self.history_[-1] if checks.switch("settled", settled) else -math.inf
        if value >= self._best[0]:
            self._best = value, self._problem.network.snapshot.state
        return self.history_[-1]

    def restore(self) -> None:
        self._problem.network.snapshot.restore(self._best[1])

    def finish(self) -> Laplace:
        """Puts the weights of the best evidence back in the model, and returns their posterior."""
        if not (self.history_ and self._problem.network.snapshot.is_current()):
            self.update()
        self.restore()
        with gradients_on():
            fitted = Laplace.from_problem(self._problem.frozen())
        if fitted.misfit > 0.98 * self._problem.observation.constant_misfit:
            warn(_NOTHING_LEARNED)
        return fitted
