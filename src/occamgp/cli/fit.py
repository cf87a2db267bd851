"""`occamgp fit`."""

import json
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from occamgp import evidence
from occamgp.cli.columns import known_noise, names_in, possible_names, tell
from occamgp.cli.deep import check_deep, deep_estimator, deep_facts
from occamgp.cli.outputs import check_outputs, save_model
from occamgp.errors import InputError
from occamgp.machine import Memory, columns_held, launched
from occamgp.tables.cells import Cells
from occamgp.tables.files import lazy_file, read_file
from occamgp.tables.labels import holds_classes, labels_in
from occamgp.tables.layout import UNUSED, Layout, finite_numbers, infer_layout, target_notices
from occamgp.tables.lazy import Lazy, Source, random_rows
from occamgp.tables.table import Floats, Hints, Table, quoted

if TYPE_CHECKING:
    from occamgp.estimators.classifier import GPClassifier
    from occamgp.estimators.regressor import GPRegressor

    Estimator = GPRegressor | GPClassifier

_REGRESSION, _CLASSIFICATION = "regression", "classification"
_FEW_VALUES = 20
_OF_REGRESSION = ("heteroscedastic", "warp")
_LIKELIHOODS = {
    _REGRESSION: ("gaussian", "student_t", "poisson"),
    _CLASSIFICATION: ("bernoulli", "softmax", "one_hot"),
}


@dataclass(frozen=True, kw_only=True)
class Roles:
    """The values of the options that name columns, and say what the target is."""

    target: list[str]
    features: list[str]
    ignore: list[str]
    categorical: list[str]
    noise_variance: list[str]
    task: str


def _positions(cells: Cells, option: str, values: list[str]) -> list[int]:
    names = names_in(cells.table, values)
    found = (cells.table.find(name, cells.hints, f"Correct {option}.") for name in names)
    return list(dict.fromkeys(found))


def _inputs(cells: Cells, roles: Roles, taken: list[int]) -> tuple[list[int], list[int]]:
    """The positions of the inputs, and of those that are to be categories."""
    table = cells.table
    features = _positions(cells, "--features", roles.features)
    categorical = _positions(cells, "--categorical", roles.categorical)
    ignored = {
        position
        for name in names_in(table, roles.ignore)
        for position in table.find_all(name, "Correct --ignore.")
    }
    for position in sorted({*features, *categorical} & {*taken, *ignored} | ignored & {*taken}):
        raise InputError(
            f"Column {quoted(table.name(position))} is given two roles; name it as an input, as a "
            "target, as the noise, or to be ignored."
        )
    chosen = features or range(len(table.names))
    return sorted(set(chosen) - ignored - set(taken)), categorical


def _classifies(cells: Cells, aims: list[int], roles: Roles, options: dict[str, Any]) -> bool:
    """By --task, or else by --likelihood, or else by what the target holds."""
    if roles.task not in ("auto", *_LIKELIHOODS):
        raise InputError(f"Unknown --task {quoted(roles.task)}; use regression or classification.")
    implied = [task for task, names in _LIKELIHOODS.items() if options["likelihood"] in names]
    task = roles.task if roles.task != "auto" else next(iter(implied), None)
    if task is None:
        task = _CLASSIFICATION if any(holds_classes(cells, aim) for aim in aims) else _REGRESSION
    if task == _REGRESSION:
        return False
    if len(aims) > 1:
        text = next((aim for aim in aims if holds_classes(cells, aim)), aims[0])
        raise InputError(
            f"Target {quoted(cells.table.name(text))} is read as classes, which are fitted one "
            "target at a time; give one --target."
        )
    for name in [
        *filter(options.get, _OF_REGRESSION),
        *["noise-variance"] * bool(roles.noise_variance),
    ]:
        raise InputError(
            f"Target {quoted(cells.table.name(aims[0]))} is read as classes, and --{name} is for "
            "regression; leave it out, or use --task regression."
        )
    return True


def _numbers(cells: Cells, position: int) -> Floats:
    try:
        return finite_numbers(cells, position)
    except InputError as error:
        if holds_classes(cells, position):
            raise InputError(
                f"Target {quoted(cells.table.name(position))} is text, and --task or --likelihood "
                "asks for regression; leave that out to fit classes, or give the target as numbers."
            ) from None
        if cells.plain(position).n_unique() > _FEW_VALUES:
            raise
        raise InputError(f"{error} If they are classes, use --task classification.") from None


def _perhaps_classes(targets: Floats, names: list[str]) -> list[str]:
    return [
        f"Target {quoted(name)} has just {count} values, and is fitted as a number; if they are "
        "classes, use --task classification."
        for name, values in zip(names, targets.T, strict=True)
        if 1 < (count := len(np.unique(values[~np.isnan(values)]))) <= min(4, len(values) // 5)
    ]


def _check_classes(name: str, asked: dict[str, bool]) -> None:
    for what in filter(asked.get, asked):
        raise InputError(
            f"Target {quoted(name)} is read as classes, and {what} is only for regression; do "
            "without, or use --task regression."
        )


def _table_or_sample(
    path: Path, hints: Hints, roles: Roles, memory: Memory, options: dict[str, Any]
) -> tuple[Table, Lazy | None]:
    """All of the file; or a sample of one that is to be streamed, and that file."""
    if (lazy := lazy_file(path, hints)) is None:
        return read_file(path, hints, possible_names(roles.target + roles.features), memory), None
    held = columns_held(max(1, lazy.columns - len(roles.target)), curves=options["heteroscedastic"])
    shape, seed = (lazy.rows, held, len(roles.target)), options["random_state"]
    if memory.holds(*shape) and not lazy.is_over_the_limit:
        return lazy.block(slice(0, lazy.rows)), None
    return lazy.take(
        random_rows(lazy.rows, memory.sample_size(*shape), abs(seed)), lazy.spans
    ), lazy


def _source(lazy: Lazy, hints: Hints, layout: Layout, inputs: list[int], aims: list[int]) -> Source:
    def read(span: slice) -> tuple[Floats, Floats]:
        cells = Cells(lazy.block(span), hints)
        return layout.encode(cells, inputs), np.column_stack([_numbers(cells, i) for i in aims])

    return Source(lazy.spans, read)


def fit_file(
    path: Path,
    hints: Hints,
    roles: Roles,
    output: Path,
    report: Path | None,
    options: dict[str, Any],
    deep: dict[str, Any],
    *,
    checkpoint: Path | None,
    as_json: bool,
) -> None:
    """`deep` holds a deep GP's own options, and is otherwise empty."""
    (rank, ranks), memory = launched(), Memory.of(options["memory_limit"])
    if rank == 0:
        check_outputs(output, report, path, checkpoint)
    table, lazy = _table_or_sample(path, hints, roles, memory, options)
    if lazy is not None and report is not None:
        raise InputError(
            f"{path} is too large for memory, and a model that is streamed keeps no rows to draw; "
            "leave out --report."
        )
    cells = Cells(table, hints)
    if not (aims := _positions(cells, "--target", roles.target)):
        raise InputError("Name the column to predict with --target.")
    if deep:
        check_deep(targets=len(aims), streamed=lazy is not None, ranks=ranks)
    names, labels = [table.name(position) for position in aims], None
    if _classifies(cells, aims, roles, options):
        _check_classes(
            names[0],
            {
                "a table too large for memory": lazy is not None,
                "--memory-limit": options["memory_limit"] is not None,
                "--checkpoint": checkpoint is not None,
                "sharing a fit among ranks": ranks > 1,
            },
        )
        labels = labels_in(cells, aims[0])
        targets = labels.codes[:, None]
    else:
        targets = np.column_stack([_numbers(cells, position) for position in aims])
        table.notices.extend(
            _perhaps_classes(targets, names)
            if roles.task == options["likelihood"] == "auto"
            else []
        )
    known, noise_positions, noise_columns = None, list[int](), names_in(table, roles.noise_variance)
    if noise_columns:
        known, noise_positions = known_noise(cells, noise_columns, ~np.isnan(targets))
    inputs, categorical = _inputs(cells, roles, aims + noise_positions)
    layout = infer_layout(cells, inputs, categorical, wanted=bool(roles.features))
    encoded = layout.encode(cells, inputs)
    notices = list(
        dict.fromkeys(table.notices + target_notices(targets, names, sampled=lazy is not None))
    )
    options["categorical"] = [table.name(i) for i in categorical if i in inputs] or None
    source = None if lazy is None else _source(lazy, hints, layout, inputs, aims)
    del table, cells

    # Only now, so that a bad file is refused without waiting for torch.
    from occamgp.estimators.classifier import GPClassifier
    from occamgp.estimators.options import device_for
    from occamgp.estimators.regressor import GPRegressor
    from occamgp.estimators.running import Running
    from occamgp.ranks import disband

    device, accepted = device_for(options["device"], None), partial(tell, notices)
    gp: Any
    if deep:
        gp = deep_estimator(options, deep, labels is not None)
        target = names[0], targets[:, 0], None if labels is None else labels.classes
        fit = partial(gp._fit, layout, encoded, *target, device, accepted)
    elif labels is None:
        named = options["likelihood"] != "auto"
        gp = GPRegressor(**{k: v for k, v in options.items() if k != "likelihood" or named})
        columns = noise_columns if noise_positions else []
        if source is not None:
            gp._check_streamed(known is not None)
        how = accepted, Running(checkpoint, distributed=ranks > 1), source
        fit = partial(gp._fit, layout, encoded, targets, names, device, known, columns, *how)
    else:
        gp = GPClassifier(
            **{k: v for k, v in options.items() if k not in (*_OF_REGRESSION, "memory_limit")}
        )
        fit = partial(gp._fit, layout, encoded, labels, device, accepted)
    try:
        fit()
    finally:
        if rank == 0 and hasattr(gp, "evidence_"):  # also after Ctrl-C
            save_model(gp, output)
            rows = int(np.sum(~np.isnan(targets).all(axis=1)))
            if source is not None:
                rows = max(target.evidence.rows for target in gp._model.targets)
            facts = (deep_facts if deep else _facts)(gp) | {"rows": rows}
            facts |= {"notes": notices, "output": str(output)}
            print(json.dumps(facts) if as_json else f"{gp.summary()}\n{'Saved':<14}{output}")
    if ranks > 1:
        disband()
    if rank == 0 and checkpoint is not None:  # only now that the model is safe
        checkpoint.unlink(missing_ok=True)
    if rank == 0 and report is not None:  # last, so that nothing here can cost the user the model
        sys.stdout.flush()
        gp.report(report)
        print(f"{'Report':<14}{report}", file=sys.stderr if as_json else sys.stdout)


def _facts(gp: "Estimator") -> dict[str, Any]:
    from occamgp.kernels.text import unparse
    from occamgp.likelihoods.named import GAUSSIAN, ONE_HOT, name_of
    from occamgp.storage.model import Regression

    model, likelihood = gp._model, gp._model.targets[0].likelihood
    targets, regression = model.targets, isinstance(model, Regression)
    each: dict[str, list[Any]] = {
        "target": [target.name for target in targets],
        "kernel": [unparse(t.kernel, t.features.input_names(model.layout)) for t in targets],
    }
    if isinstance(model, Regression):
        each["noise_variance"] = [
            t.noise_variance if t.noise.per_row is None and t.noise_variance >= 0 else None
            for t in model.targets
        ]
        each["mean"] = [target.mean for target in model.targets]
    else:
        each["classes"] = [model.targets[0].classes.tolist()]
    several, closed_form = len(targets) > 1, GAUSSIAN if regression else ONE_HOT
    return {name: values if several else values[0] for name, values in each.items()} | {
        "task": _REGRESSION if regression else _CLASSIFICATION,
        "likelihood": closed_form if likelihood is None else name_of(likelihood),
        "features": [column.name for column in model.layout.columns if column.kind != UNUSED],
        "method": gp.evidence_.method,
        "evidence": evidence.as_json(gp.evidence_),
        "evidences": [evidence.as_json(target.evidence) for target in targets],
        "stop_reason": gp.stop_reason_,
        "warnings": [
            f"{target.name}: " * several + warning
            for target in targets
            for warning in target.account.warnings
        ],
    }
