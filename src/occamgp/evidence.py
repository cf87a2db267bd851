"""What is known about a model's log marginal likelihood."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

LAPLACE = "laplace"  # begins the method of a network's evidence
PREQUENTIAL = "prequential"  # and that of one from training losses
_MOST_SORTED = 50_000


@dataclass(frozen=True, kw_only=True, eq=False)
class Evidence:
    """Total nats for the targets in their own units, at one setting of the hyperparameters.

    Attributes:
        lower, upper: Proven bounds on the exact log marginal likelihood, up to rounding of
            1e-6 (|evidence| + rows). Infinite where the method proves none.
        estimate, stderr: The best guess at that number, and its standard error. `stderr` is 0
            when the estimate is exact; both are NaN where nothing estimates it.
        elbo, elbo_stderr: A variational bound, which is not proven where it was computed by
            quadrature or sampling. NaN where the method has none.
        method: The inference method that gave these numbers.
        rows: How many targets the evidence is of.
        targets: A fingerprint of those targets, whatever their order.
        measure: "density" for continuous targets, "probability" for discrete ones, and
            "density of codes" for classes that were fitted by their one-hot codes.
    """

    lower: float = -math.inf
    upper: float = math.inf
    estimate: float = math.nan
    stderr: float = math.nan
    elbo: float = math.nan
    elbo_stderr: float = math.nan
    method: str = ""
    rows: int = 0
    targets: str = ""
    measure: str = "density"

    def __eq__(self, other: object) -> bool:
        """A number that neither knows is no difference, though NaN does not equal itself."""
        return isinstance(other, Evidence) and as_json(self) == as_json(other)

    def __hash__(self) -> int:
        return hash(tuple(as_json(self).values()))


def mixed_sum(targets: Any) -> int:
    """Of the targets' scrambled bits, in 64 bits with a sign. Parts add up, modulo 2^64."""
    bits = (np.asarray(targets, np.float64) + 0.0).view(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)  # SplitMix64's finaliser
    return int(bits.view(np.int64).sum())


def in_hex(mixed: int) -> str:
    return f"{mixed % 2**64:016x}"


def _fingerprint(targets: Any) -> str:
    """That of many targets can also be taken a block at a time."""
    if len(targets) > _MOST_SORTED:
        return in_hex(mixed_sum(targets))
    return hashlib.sha256((np.sort(targets) + 0.0).astype("<f8").tobytes()).hexdigest()[:16]


def of_targets(evidence: Evidence, targets: Any, log_jacobian: float = 0.0) -> Evidence:
    """Labelled with the `targets` (N,) that it is of, and moved by their warp's Jacobian."""
    moved = {
        name: getattr(evidence, name) + float(log_jacobian)
        for name in ("lower", "upper", "estimate", "elbo")
    }
    return replace(evidence, **moved, rows=len(targets), targets=_fingerprint(targets))


def best_known(evidence: Evidence) -> float:
    """The estimate or, failing that, the higher of the two numbers that lie below the evidence."""
    if math.isnan(evidence.estimate):
        return float(np.fmax(evidence.elbo, evidence.lower))
    return evidence.estimate


def total(parts: Sequence[Evidence]) -> Evidence:
    """The evidence of several targets under independent models."""
    if len(parts) == 1:
        return parts[0]
    fingerprints = "".join(sorted(part.targets for part in parts))
    return Evidence(
        lower=sum(part.lower for part in parts),
        upper=sum(part.upper for part in parts),
        estimate=sum(part.estimate for part in parts),
        stderr=math.hypot(*(part.stderr for part in parts)),
        elbo=sum(part.elbo for part in parts),
        elbo_stderr=math.hypot(*(part.elbo_stderr for part in parts)),
        measure=parts[0].measure,
        method="+".join(dict.fromkeys(part.method for part in parts)),
        rows=sum(part.rows for part in parts),
        targets=hashlib.sha256(fingerprints.encode()).hexdigest()[:16],
    )


def as_json(evidence: Evidence) -> dict[str, Any]:
    """The fields, with None for a number that is not finite."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in asdict(evidence).items()
    }


def from_json(fields: dict[str, Any]) -> Evidence:
    """The inverse of `as_json`: each field's default is the value that None stands for."""
    return Evidence(**{name: value for name, value in fields.items() if value is not None})
