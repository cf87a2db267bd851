"""Weight decay and noise that follow the evidence during training (Immer et al. 2021)."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from occamgp import checks
from occamgp.errors import InputError, warn
from occamgp.nets.approximation import Approximation, Problem, Setting
from occamgp.nets.batches import Loader
from occamgp.nets.calling import gradients_on
from occamgp.nets.laplace import Laplace, Precision, problem_for

# The best setting for half-trained weights would shrink them for good, so each move is limited.
_MOST_MOVE = 0.5  # in a logarithm
# Shares of the way to the best precisions. Decay makes a softmax less sure, which asks for more.
_SHARE, _SOFTMAX_SHARE = 0.3, 0.1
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
        likelihood: str = "auto",
        curvature: str = "auto",
        prior_precision: Precision = None,
        noise_variance: float | None = None,
    ) -> None:
        problem = problem_for(
            model,
            loader,
            likelihood=likelihood,
            curvature_kind=curvature,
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
        if problem.observation.is_out_of_reach(problem.network.example):
            warn(_OUT_OF_REACH)
        named = dict(snapshot.model.named_parameters())
        self._weights = [[named[n] for n in layer.parameters] for layer in problem.network.layers]
        self._best = -math.inf, snapshot.state
        self._optimum: Setting | None = None
        self.history_: list[float] = []
        start = Setting(np.full(len(problem.names), _START), 0.1 * problem.observation.variance)
        self._adopt(problem.filled(start))

    def _adopt(self, setting: Setting) -> None:
        self._setting, problem = setting, self._problem
        self.prior_precision_ = dict(zip(problem.names, setting.precisions.tolist(), strict=True))
        self.noise_variance_ = setting.noise if problem.observation.has_noise else None
        halves = torch.from_numpy(setting.precisions / (2 * len(problem.batches)))
        sizes = torch.tensor([layer.size for layer in problem.network.layers])
        like = problem.network.like
        halves = halves.to(torch.promote_types(like.dtype, torch.float32))
        self._decays = halves.repeat_interleave(sizes).to(like.device)

    @property
    def setting(self) -> Setting:
        return self._setting

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Minus the log posterior per row, up to a constant, from a batch's outputs."""
        observation = self._problem.observation
        if outputs.numel() != len(targets) * observation.width:
            raise InputError(
                f"loss takes the model's outputs and then their targets; got shapes "
                f"{tuple(outputs.shape)} and {tuple(targets.shape)}."
            )
        weights = torch.cat([each.reshape(-1) for layer in self._weights for each in layer])
        penalty = weights.to(self._decays).square() @ self._decays
        return observation.misfit(outputs, targets) / (len(targets) * self._setting.noise) + penalty

    def step(self) -> Approximation:
        self._problem.network.snapshot.refresh()
        found = self._problem.approximation()
        self._optimum = found.best_setting(self._optimum, gain=0.05)
        self.history_.append(found.evidence(self._optimum).estimate)
        share = _SHARE if self._problem.observation.has_noise else _SOFTMAX_SHARE
        shares = np.append(np.full(len(self._weights), share), 1.0)
        move = (shares * (self._optimum.logs - self._setting.logs)).clip(-_MOST_MOVE, _MOST_MOVE)
        self._adopt(self._problem.filled(Setting.from_logs(self._setting.logs + move)))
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
