"""What is known about a model's log marginal likelihood."""

import hashlib
import itertools
import math
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

LAPLACE = "laplace"  # begins the method of a network's evidence
PREQUENTIAL = "prequential"  # and that of one from training losses
INTEGRATED = "integrated"
_MOST_SORTED = 50_000
_FEW_VALUES, _TELLING_VALUES, _TELLING_CHANGES, _LONGEST_CYCLE = 20, 10, 8, 64
_MARKED_COLUMNS, _MARKED_CELLS, _MOST_MARKS = 128, 2**21, 24


@dataclass(frozen=True, kw_only=True, eq=False)
class Evidence:
    """Total nats for the targets in their own units, at one setting of the hyperparameters.

    Attributes:
        lower, upper: Proven bounds on the exact log marginal likelihood, up to rounding of
            `1e-6 (|evidence| + rows)`. Infinite where the method proves none.
        probable_lower, probable_upper, risk: From `certify`, ends that both hold except with
            probability `risk`, and are never looser than the proven ones. Otherwise NaN.
        estimate, stderr: The best guess at that number, and its standard error. `stderr` is 0
            when the estimate is exact; both are NaN where nothing estimates it.
        elbo, elbo_stderr: A variational bound, which is not proven where it was computed by
            quadrature or sampling. NaN where the method has none.
        method: The inference method that gave these numbers.
        rows: How many targets the evidence is of.
        targets: A fingerprint of those targets, whatever their order.
        measure: "density" for continuous targets, "probability" for discrete ones, and
            "density of codes" for classes that were fitted by their one-hot codes.
        row_marks: Fingerprints that tie the targets to their rows, where the targets alone could
            be those of other rows, as labels could.
    """

    lower: float = -math.inf
    upper: float = math.inf
    probable_lower: float = math.nan
    probable_upper: float = math.nan
    risk: float = math.nan
    estimate: float = math.nan
    stderr: float = math.nan
    elbo: float = math.nan
    elbo_stderr: float = math.nan
    method: str = ""
    rows: int = 0
    targets: str = ""
    measure: str = "density"
    row_marks: str = field(default="", repr=False)

    def __eq__(self, other: object) -> bool:
        """A number that neither knows is no difference, though NaN does not equal itself."""
        return isinstance(other, Evidence) and as_json(self) == as_json(other)

    def __hash__(self) -> int:
        return hash(tuple(as_json(self).values()))


def _scrambled(bits: Any) -> Any:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)  # SplitMix64's finaliser
    return bits


def _bits(values: Any) -> Any:
    return (np.asarray(values, np.float64) + 0.0).view(np.uint64)


def mixed_sum(targets: Any) -> int:
    """Of the targets' scrambled bits, in 64 bits with a sign. Parts add up, modulo 2^64."""
    return int(_scrambled(_bits(targets)).view(np.int64).sum())


def in_hex(mixed: int) -> str:
    return f"{mixed % 2**64:016x}"


def _fingerprint(targets: Any) -> str:
    """That of many targets can also be taken a block at a time."""
    if len(targets) > _MOST_SORTED:
        return in_hex(mixed_sum(targets))
    return hashlib.sha256((np.sort(targets) + 0.0).astype("<f8").tobytes()).hexdigest()[:16]


def _is_irregular(targets: Any) -> bool:
    """Whether their order is neither sorted nor a cycle, either of which other rows may share."""
    fewest = max(_TELLING_CHANGES, 2 * len(np.unique(targets)))
    lags = range(1, min(_LONGEST_CYCLE, len(targets) // 4) + 2)
    return all(np.count_nonzero(targets[lag:] != targets[:-lag]) >= fewest for lag in lags)


def _mark(values: Any) -> str:
    return f"{zlib.crc32(_bits(values).tobytes()):08x}"


def _column_marks(column: Any, targets: Any) -> list[str]:
    """Of the targets beside a column's values, and in its order, which no rescaling changes."""
    order = np.lexsort([targets, column])
    steps = np.diff(column[order])
    counts_rows = len(steps) and steps.min() == steps.max()
    if np.count_nonzero(steps) < _TELLING_VALUES or counts_rows:
        return []
    ordered = targets[order]
    return [_mark([column[order], ordered]), *[_mark(ordered)] * _is_irregular(ordered)]


def _row_marks(inputs: Any, targets: Any) -> str:
    """Of the targets beside their whole rows (N, ...), beside single columns, and as they came.

    The last has the form "mark/number of inputs", and alone depends on the order of the rows.
    """
    inputs, beside = inputs.reshape(len(inputs), -1), _scrambled(_bits(targets) + np.uint64(1))
    (rows, width), whole = inputs.shape, 0
    factors = _scrambled(np.arange(1, width + 1, dtype=np.uint64)) | np.uint64(1)
    for start in range(0, rows, step := 1 + 2**18 // width):
        bits, own = _scrambled(_bits(inputs[start : start + step])), beside[start : start + step]
        whole += int(_scrambled((bits * factors).sum(axis=1) ^ own).sum())
    columns = inputs.T[: min(_MARKED_COLUMNS, 1 + _MARKED_CELLS // rows)].astype(np.float64)
    single = sorted(mark for column in columns for mark in _column_marks(column, targets))
    as_given = [f"{_mark(targets)}/{width}"] * _is_irregular(targets)
    return " ".join([f"{whole % 2**32:08x}", *single[:_MOST_MARKS], *as_given])


def of_targets(
    evidence: Evidence, targets: Any, log_jacobian: float = 0.0, *, inputs: Any = None
) -> Evidence:
    """Labelled with the `targets` (N,) that it is of, and moved by their warp's Jacobian.

    Their `inputs` (N, ...) mark the rows, if the targets have too few values to do that alone.
    """
    few = len(np.unique(targets)) <= min(_FEW_VALUES, len(targets) // 2)
    marked = inputs is not None and (few or evidence.measure != "density")
    marks = _row_marks(inputs, targets) if marked else ""
    fingerprint = _fingerprint(targets)
    moved = shifted_by(evidence, float(log_jacobian))
    return replace(moved, rows=len(targets), targets=fingerprint, row_marks=marks)


def may_be_of_other_rows(one: Evidence, other: Evidence) -> bool:
    """Though the fingerprints of their targets agree, as any two with the same class counts do."""
    if one.measure == "density" and not (one.row_marks and other.row_marks):
        return False
    # One seed shuffles any two sets with the same counts into the same order. So that order is no
    # sign where the inputs are equally many, and so are likely the same measurements of other rows.
    pairs = itertools.product(
        *([m.partition("/") for m in e.row_marks.split()] for e in (one, other))
    )
    same = any(a == b and (not width or width != also) for (a, _, width), (b, _, also) in pairs)
    return bool(one.targets) and not same


def shifted_by(evidence: Evidence, nats: float) -> Evidence:
    names = "lower", "upper", "probable_lower", "probable_upper", "estimate", "elbo"
    return replace(evidence, **{name: getattr(evidence, name) + nats for name in names})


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
        probable_lower=sum(part.probable_lower for part in parts),
        probable_upper=sum(part.probable_upper for part in parts),
        risk=sum(part.risk for part in parts),
        estimate=sum(part.estimate for part in parts),
        stderr=math.hypot(*(part.stderr for part in parts)),
        elbo=sum(part.elbo for part in parts),
        elbo_stderr=math.hypot(*(part.elbo_stderr for part in parts)),
        measure=parts[0].measure,
        method="+".join(dict.fromkeys(part.method for part in parts)),
        rows=sum(part.rows for part in parts),
        targets=hashlib.sha256(fingerprints.encode()).hexdigest()[:16],
        # One target that tells its own rows tells those of the others.
        row_marks=" ".join(part.row_marks for part in parts) * all(p.row_marks for p in parts),
    )


def as_json(evidence: Evidence) -> dict[str, Any]:
    """The fields, with None for a number that is not finite."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in asdict(evidence).items()
    }


def integrated(mode: Evidence, gain: float, stderr: float) -> Evidence:
    """From that at the hyperparameters' `mode`, and what integrating over them adds to it.

    No bound carries over. What was known only from below stays so, as an `elbo`.
    """
    uncertified: dict[str, Any] = dict.fromkeys(
        ["probable_lower", "probable_upper", "risk"], math.nan
    )
    found = replace(mode, lower=-math.inf, upper=math.inf, method=INTEGRATED, **uncertified)
    value = best_known(mode) + gain
    if math.isnan(mode.estimate):
        error = 0.0 if math.isnan(mode.elbo_stderr) else mode.elbo_stderr
        return replace(found, elbo=value, elbo_stderr=math.hypot(error, stderr))
    return replace(found, estimate=value, stderr=math.hypot(mode.stderr, stderr))


def added_error(whole: Evidence, mode: Evidence) -> float:
    """The `stderr` that `integrated` was given."""
    outer, inner = np.nan_to_num([np.fmax(each.stderr, each.elbo_stderr) for each in (whole, mode)])
    return math.sqrt(max(0.0, outer**2 - inner**2))
