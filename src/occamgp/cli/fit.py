"""`occamgp fit`."""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import occamgp
from occamgp import evidence
from occamgp.cli.columns import known_noise, names_in, possible_names, tell
from occamgp.cli.conditions import conditions_in, flag_of, without_limits
from occamgp.cli.deep import check_deep, deep_estimator
from occamgp.cli.outputs import check_outputs, save_model
from occamgp.conditions import CENSORED, EXPOSURE, TRIALS, WEIGHT, Conditions
from occamgp.errors import InputError
from occamgp.policy import Policy
from occamgp.runtime.machine import Memory, columns_held, launched
from occamgp.tables.cells import Cells
from occamgp.tables.files import lazy_file, read_file
from occamgp.tables.labels import holds_classes, labels_in
from occamgp.tables.layout import Layout, target_notices, target_numbers
from occamgp.tables.lazy import BlockSource, Lazy, random_rows
from occamgp.tables.learning import Purpose, learn_layout
from occamgp.tables.table import Floats, Hints, Table, counted, quoted
from occamgp.tables.totals import without_totals
from occamgp.tables.training import TrainingTable

_REGRESSION, _CLASSIFICATION = "regression", "classification"
_FEW_VALUES = 20
_OF_REGRESSION = ("heteroscedastic", "warp", "mean")


@dataclass(frozen=True, kw_only=True)
class Roles:
    """The values of the options that name columns, and say what the target is."""

    target: list[str]
    features: list[str]
    ignore: list[str]
    categorical: list[str]
    noise_variance: list[str]
    task: str
    conditions: dict[str, str] = field(default_factory=dict)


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
            "target, as the noise or the like, or to be ignored."
        )
    chosen = features or range(len(table.names))
    return sorted(set(chosen) - ignored - set(taken)), categorical


def _implied_task(likelihood: str) -> str | None:
    if likelihood == "auto":  # without waiting for torch
        return None
    from occamgp.likelihoods.named import BY_NAME

    kind = BY_NAME.get(likelihood)
    return None if kind is None else _CLASSIFICATION if kind.for_classes else _REGRESSION


def _classifies(cells: Cells, aims: list[int], roles: Roles, options: dict[str, Any]) -> bool:
    """By --task, or else by --likelihood, or else by what the target holds."""
    if roles.task not in ("auto", _REGRESSION, _CLASSIFICATION):
        raise InputError(f"Unknown --task {quoted(roles.task)}; use regression or classification.")
    task = _implied_task(options["likelihood"]) if roles.task == "auto" else roles.task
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
        *(name for name in ("heteroscedastic", "warp") if options[name] is True),
        *["mean"] * (options["mean"] != "constant"),
        *["noise-variance"] * bool(roles.noise_variance),
        *(name.replace("_", "-") for name in roles.conditions),
    ]:
        raise InputError(
            f"Target {quoted(cells.table.name(aims[0]))} is read as classes, and --{name} is for "
            "regression; leave it out, or use --task regression."
        )
    return True


def _numbers(cells: Cells, position: int, earlier: Floats | None = None) -> Floats:
    try:
        return target_numbers(cells, position, earlier)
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


def _table_or_sample(
    path: Path, hints: Hints, roles: Roles, memory: Memory, options: dict[str, Any]
) -> tuple[Table, Lazy | None]:
    """All of the file; or a sample of one that is to be streamed, and that file."""
    if (lazy := lazy_file(path, hints)) is None:
        return read_file(path, hints, possible_names(roles.target + roles.features), memory), None
    held = columns_held(
        max(1, lazy.columns - len(roles.target)), curves=options["heteroscedastic"] is True
    )
    shape, seed = (lazy.rows, held, len(roles.target)), options["random_state"]
    if memory.holds(*shape) and not lazy.is_over_the_limit:
        return without_totals(lazy.block(slice(0, lazy.rows))), None
    return lazy.take(
        random_rows(lazy.rows, memory.sample_size(*shape), abs(seed)),
        lazy.spans(memory.policy.block_cells),
    ), lazy


def _source(
    lazy: Lazy,
    hints: Hints,
    layout: Layout,
    inputs: list[int],
    aims: list[int],
    sample: Floats,
    policy: Policy,
) -> BlockSource:
    def read(span: slice) -> tuple[Floats, Floats]:
        cells = Cells(lazy.block(span), hints)
        targets = [_numbers(cells, *each) for each in zip(aims, sample.T, strict=True)]
        return layout.encode(cells, inputs), np.column_stack(targets)

    return BlockSource(lazy.spans(policy.block_cells), read)


def _read(
    path: Path,
    hints: Hints,
    roles: Roles,
    options: dict[str, Any],
    policy: Policy,
    *,
    deep: bool,
    report: Path | None,
) -> TrainingTable:
    """It also puts the names of the categories among the `options`."""
    ranks, memory = launched()[1], Memory.of(options["memory_limit"], policy)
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
    names, labels, sides = [table.name(position) for position in aims], None, None
    if (
        len(aims) == 1
        and not deep
        and _CLASSIFICATION not in (roles.task, _implied_task(options["likelihood"]))
    ):
        cells, sides = without_limits(cells, aims[0])
    if roles.conditions and (deep or lazy is not None):
        raise InputError(
            f"{flag_of(min(roles.conditions))} needs one layer, and a table that memory holds."
        )
    if _classifies(cells, aims, roles, options):
        if lazy is not None:
            raise InputError(
                f"Target {quoted(names[0])} is read as classes, and only regression can stream a "
                "table too large for memory; give fewer rows, or use --task regression."
            )
        labels = labels_in(cells, aims[0])
        targets = labels.codes[:, None]
    else:
        targets = np.column_stack([_numbers(cells, position) for position in aims])
        table.notices.extend(
            _perhaps_classes(targets, names)
            if roles.task == options["likelihood"] == "auto" and not roles.conditions
            else []
        )
    known, noise_positions, noise_columns = None, list[int](), names_in(table, roles.noise_variance)
    if noise_columns:
        known, noise_positions = known_noise(cells, noise_columns, ~np.isnan(targets))
    conditions, said = conditions_in(cells, roles.conditions, ~np.isnan(targets).all(axis=1))
    if sides is not None:
        others, rows = conditions.get(CENSORED, len(sides)), counted(int(abs(sides).sum()), "row")
        conditions = Conditions(conditions.columns | {CENSORED: np.where(sides, sides, others)})
        table.notices.append(
            f"Target {quoted(names[0])} has < or > in {rows}, now taken as censored."
        )
    inputs, categorical = _inputs(cells, roles, aims + noise_positions + said)
    purpose = Purpose(
        targets=targets,
        classes=labels is not None,
        wanted=bool(roles.features),
        kernel=options["kernel"],
    )
    layout, encoded = learn_layout(cells, inputs, categorical, purpose)
    notices = list(
        dict.fromkeys(table.notices + target_notices(targets, names, sampled=lazy is not None))
    )
    options["categorical"] = [table.name(i) for i in categorical if i in inputs] or None
    return TrainingTable(
        layout=layout,
        encoded=encoded,
        targets=conditions.counted(targets),
        conditions=conditions,
        condition_columns={k: v for k, v in roles.conditions.items() if k in (EXPOSURE, TRIALS)},
        names=names,
        classes=None if labels is None else labels.classes,
        known_noise=known,
        noise_columns=noise_columns if noise_positions else [],
        source=None
        if lazy is None
        else _source(lazy, hints, layout, inputs, aims, targets, policy),
        notices=notices,
        tell=tell,
    )


def read_training(path: Path, hints: Hints, roles: Roles, policy: Policy) -> TrainingTable:
    """For a regression at the defaults, which needs all its rows."""
    options = {"memory_limit": None, "random_state": 0, "mean": "constant"}
    options |= dict.fromkeys(("heteroscedastic", "warp", "likelihood", "kernel"), "auto")
    table = _read(path, hints, roles, options, policy, deep=False, report=None)
    if table.source is not None:
        raise InputError(f"{path} is too large for memory; give fewer series, or later rows.")
    return table


def _estimator(options: dict[str, Any], deep: dict[str, Any], *, classifies: bool) -> Any:
    if deep:
        return deep_estimator(options, deep, classifies)
    if classifies:
        return occamgp.GPClassifier(**{k: v for k, v in options.items() if k not in _OF_REGRESSION})
    return occamgp.GPRegressor(**options)


def _certified(gp: Any, seed: int, *, silent: bool) -> dict[str, Any]:
    from occamgp.fitted.evidence_words import certificate_in_words

    found = gp.certify(random_state=seed)
    if not silent:
        print(f"{'Certified':<14}the evidence is {certificate_in_words(found)}")
    return {"evidence": evidence.as_json(found)}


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
    certify: bool,
    policy: Policy,
    force: bool,
    as_json: bool,
    details: bool,
) -> None:
    """`deep` holds a deep GP's own options, and is otherwise empty."""
    rank, ranks = launched()
    if rank == 0:
        check_outputs([path], force=force, model=output, report=report, checkpoint=checkpoint)
    table = _read(
        path,
        hints,
        roles,
        options,
        policy,
        deep=bool(deep),
        report=report,
    )
    gaussian = options["likelihood"] in ("auto", "gaussian") and table.classes is None
    gaussian &= table.conditions.columns.keys() <= {WEIGHT}
    if certify and (deep or table.source is not None or not gaussian):
        raise InputError(
            "--certify needs one layer, Gaussian noise and a table that memory holds; leave it out."
        )
    # Only now is torch imported, so that a bad file is refused without waiting for it.
    gp = _estimator(options, deep, classifies=table.classes is not None)
    gp.policy, plain = policy, checkpoint is None and ranks == 1
    try:
        gp.fit(table, None, **{} if plain else {"checkpoint": checkpoint, "distributed": ranks > 1})
    finally:
        if rank == 0 and hasattr(gp, "model_"):  # also after Ctrl-C
            save_model(gp, output)
            rows = int(np.sum(~np.isnan(table.targets).all(axis=1)))
            if table.source is not None:
                rows = max(each.rows for each in gp.evidences_)
            facts = gp.model_.facts() | {
                "rows": rows,
                "notes": table.notices,
                "output": str(output),
            }
            if not as_json:
                print(f"{gp.summary(details=details)}\n{'Saved':<14}{output}", flush=True)
            try:
                if certify and sys.exc_info()[0] is None:
                    facts |= _certified(gp, options["random_state"], silent=as_json)
            finally:
                if as_json:
                    print(json.dumps(facts))
    if ranks > 1:
        from occamgp.runtime.ranks import disband

        disband()
    if rank == 0 and checkpoint is not None:  # only now that the model is safe
        checkpoint.unlink(missing_ok=True)
    if rank == 0 and report is not None:  # last, so that nothing here can cost the user the model
        sys.stdout.flush()
        gp.report(report)
        print(f"{'Report':<14}{report}", file=sys.stderr if as_json else sys.stdout)
