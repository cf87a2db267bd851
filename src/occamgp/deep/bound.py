"""Layers one after another, a likelihood, and a sampled bound on their evidence."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from occamgp import checks
from occamgp.deep.base import Cost, Marginals, StochasticLayer
from occamgp.deep.draws import Draws
from occamgp.deep.layers import placed, spread_of_columns
from occamgp.deep.posteriors import NaturalPosterior, zeros
from occamgp.errors import InputError
from occamgp.evidence import Evidence, of_targets
from occamgp.kernels import SquaredExponential
from occamgp.likelihoods import Likelihood
from occamgp.likelihoods.classes import Bernoulli, Softmax
from occamgp.likelihoods.gaussian import TrainableGaussian
from occamgp.runtime.threads import chunks, run

LOCAL, GLOBAL = "doubly stochastic", "global inducing"
_LIKELIHOODS = {kind.builtin_name: kind for kind in (TrainableGaussian, Bernoulli, Softmax)}
_START_ROWS, _HELD = 2000, 2**22
_LEAST_NOISE = 1e-6  # of the targets' variance
_LOGITS = 1.5  # their spread at the start
_FEWEST_PATHS, _MOST_PATHS, _PATHS_WORK = 2, 128, 1e11


def _last_of(layers: Sequence[nn.Module], likelihood: str) -> StochasticLayer:
    for each in layers:
        if not isinstance(each, nn.Module):
            raise InputError(f"A Stack takes modules, one in each argument; got {each!r}.")
        if any(isinstance(part, StochasticLayer) for part in each.modules()) and not isinstance(
            each, StochasticLayer
        ):
            raise InputError(
                f"A layer inside a {type(each).__name__} would be left out of the bound; give "
                "each layer to the Stack itself."
            )
    own = [each for each in layers if isinstance(each, StochasticLayer)]
    if not own or own[-1] is not layers[-1]:
        raise InputError("A Stack must end in a layer of occamgp.deep, such as a GPLayer.")
    if len(set(own)) < len(own) or any(each.is_last for each in own):
        raise InputError("A layer is used twice, or has ended another Stack; make a new one.")
    if len({each.carried_rows for each in own}) > 1 or (
        own[0].carried_rows and own[0] is not layers[0]
    ):
        raise InputError(
            "Global inducing points pass through the whole Stack; begin it with a global layer, "
            "and give every layer that kind and the same number."
        )
    if (own[-1].outputs > 1) != (likelihood == Softmax.builtin_name):
        raise InputError(
            f"The last layer has {own[-1].outputs} output(s); 'gaussian' and 'bernoulli' need one, "
            "and 'softmax' one for each class."
        )
    return own[-1]


def _passed(module: nn.Module, x: Tensor) -> Tensor:
    found: Tensor = module(x.flatten(0, 1)).unflatten(0, x.shape[:2])
    return found


class StackElbo(nn.Module):
    """What a `Stack` computes, on arguments that it has checked."""

    likelihood: Likelihood
    started: Tensor

    def __init__(self, layers: Sequence[nn.Module], likelihood: str) -> None:
        super().__init__()
        last = _last_of(layers, checks.one_of("likelihood", likelihood, _LIKELIHOODS))
        last.become_last()
        self.layers, self.likelihood = nn.ModuleList(layers).double(), _LIKELIHOODS[likelihood]()
        self.offsets = nn.Parameter(zeros(last.outputs))
        if last.carried_rows:
            self.inducing = nn.Parameter(
                zeros(last.carried_rows, *self.stochastic_layers[0].input_shape)
            )
        self.register_buffer("started", torch.tensor(False))
        self.sites: tuple[Tensor, Tensor, Tensor] | None = None

    @property
    def stochastic_layers(self) -> list[StochasticLayer]:
        return [each for each in self.layers if isinstance(each, StochasticLayer)]

    @property
    def _classes(self) -> int:
        return max(2, len(self.offsets)) if self.likelihood.discrete else 0

    @property
    def _is_random(self) -> bool:
        return len(self.stochastic_layers) > 1

    @torch.no_grad()
    def initialise(self, x: Tensor, y: Tensor, generator: torch.Generator) -> None:
        some, last = (
            torch.randperm(len(x), generator=generator)[:_START_ROWS],
            self.stochastic_layers[-1],
        )
        centre, spread = float(y.mean()), float(spread_of_columns(y[:, None]))
        x, y = x[some].double(), y[some]
        if last.carried_rows:
            kernel = SquaredExponential(lengthscale=spread_of_columns(x) * x.shape[1] ** 0.5 / 2)
            inducing, rows = placed(kernel.to(x.device), x, last.carried_rows, generator)
            x, y = torch.cat([self.inducing.copy_(inducing), x]), torch.cat([y[rows], y])
        for each in self.layers:
            x = each.initialise(x, generator) if isinstance(each, StochasticLayer) else each(x)
        if isinstance(self.likelihood, TrainableGaussian):
            self.offsets.fill_(centre)
            self.likelihood.log_excess.fill_(math.log(last.first_noise * spread**2))
            self.likelihood.floor.fill_(_LEAST_NOISE * spread**2)
            last.aim(y[:, None] - centre, 10 / spread**2, spread)
        else:
            codes = nn.functional.one_hot(y.long(), self._classes)[:, -len(self.offsets) :]
            last.aim(4 * (codes - 1 / self._classes).to(y), 1.0, _LOGITS)
        self.started.fill_(True)

    def _last_marginals(
        self, x: Tensor, draws: Draws, costs: list[Cost] | None = None
    ) -> Marginals:
        """With the divergence of all the layers. Each layer's cost is added to `costs`."""
        first, last, divergence = (
            self.stochastic_layers[0],
            self.stochastic_layers[-1],
            self.offsets.new_zeros(()),
        )
        x = x.to(self.offsets)[None]
        if last.carried_rows:
            x = torch.cat([self.inducing[None], first.checked(x)], dim=1)
        for each in self.layers:
            if not isinstance(each, StochasticLayer):
                x = _passed(each, x)
                continue
            x = each.checked(x)
            if costs is not None:
                costs.append(each.cost(x.shape[2:]))
            if each is not last:
                x, own = each.propagate(x, draws)
                divergence = divergence + own
        found = last.marginals(x)
        return found._replace(
            mean=found.mean + self.offsets, divergence=found.divergence + divergence
        )

    @torch.no_grad()
    def cost(self, x: Tensor) -> Cost:
        """It also checks that the layers' shapes suit x and each other."""
        self._last_marginals(x[:1], Draws(1, torch.Generator()), costs := list[Cost]())
        return Cost(*map(sum, zip(*costs, strict=True)))

    def _spans(self, x: Tensor, paths: int, cost: Cost) -> list[slice]:
        return chunks(len(x), max(1, int(_HELD / (paths * cost.held))))

    def estimate(self, x: Tensor, y: Tensor, rows: int, draws: Draws) -> Tensor:
        """Of the bound on so many rows, from a batch of them."""
        found = self._last_marginals(x, draws)
        mean, variance = found.mean.flatten(0, 1), found.variance.flatten(0, 1)
        expected = self.likelihood.expected_log_prob(y.repeat(len(found.mean)), mean, variance)
        expected, self.sites = expected.sum() * (rows / len(mean)), None
        if found.features is not None and mean.requires_grad and variance.requires_grad:
            slopes, by_variance = torch.autograd.grad(expected, (mean, variance), retain_graph=True)
            unit = self.stochastic_layers[-1].get_parameter("log_amplitudes").detach().exp()
            features = found.features.detach().flatten(0, 1)
            self.sites = features, slopes * unit, -2 * by_variance.clamp(max=0) * unit.square()
        return expected - found.divergence.mean()

    def move_posterior(self, length: float) -> None:
        if (
            isinstance(q := getattr(self.stochastic_layers[-1], "q", None), NaturalPosterior)
            and self.sites is not None
        ):
            q.step(*self.sites, length)
        self.sites = None

    def paths_for_evidence(self, rows: int, cost: Cost) -> int:
        wanted = int(_PATHS_WORK / (rows * cost.per_row))
        return min(max(wanted, _FEWEST_PATHS), _MOST_PATHS) if self._is_random else 1

    def sampled_evidence(self, x: Tensor, y: Tensor, seed: int) -> Evidence:
        """Each chunk of rows has its own paths, and bears its share of their divergence."""
        paths = self.paths_for_evidence(len(x), cost := self.cost(x))

        @torch.no_grad()
        def share(rows: slice) -> tuple[float, float]:
            own = (seed + rows.start + 1) % 2**32
            draws = Draws(paths, torch.Generator().manual_seed(own))
            found, targets = self._last_marginals(x[rows], draws), y[rows].repeat(paths)
            moments = found.mean.flatten(0, 1), found.variance.flatten(0, 1)
            each, error = self.likelihood.accurate_log_prob(targets, *moments, own)
            totals = each.view(paths, -1).sum(1) - found.divergence * (len(each) / paths / len(x))
            return float(totals.mean()), float(totals.var()) / paths if paths > 1 else error**2

        shares = run(share, self._spans(x, paths, cost), parallel=not self.offsets.is_cuda)
        value, variance = map(sum, zip(*shares, strict=True))
        found = Evidence(elbo=value, elbo_stderr=variance**0.5)
        found = replace(
            found,
            method=GLOBAL if self.stochastic_layers[-1].carried_rows else LOCAL,
            measure="probability" if self._classes else "density",
        )
        return of_targets(found, y.cpu().numpy(), inputs=x.detach().cpu().numpy())
