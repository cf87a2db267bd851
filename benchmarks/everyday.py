"""Tables as analysts have them: the default beside CatBoost, as it comes and tuned."""

import json
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import compose, impute, linear_model, metrics, pipeline, preprocessing

from benchmarks.harness import Bench, Result, print_table

TRIALS = 30
_MOST_TREES, _PATIENCE = 1500, 50


def _about(data: str) -> dict[str, dict[str, str]]:
    return json.loads((Path(data) / "everyday" / "tables.json").read_text())


def _for_peers(X: pd.DataFrame) -> pd.DataFrame:
    """Dates become days, and other text categories."""
    X = X.copy()
    for name in X.select_dtypes(exclude="number"):
        text = X[name].astype(object).fillna("?").astype(str)
        dates = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
        is_date = dates.notna().mean() > 0.9
        X[name] = (
            (dates - dates.min()) / pd.Timedelta(days=1) if is_date else text.astype("category")
        )
    return X


def _ours(X: pd.DataFrame, y: Any, classes: bool) -> Any:
    from occamgp import GPClassifier, GPRegressor

    return (GPClassifier if classes else GPRegressor)().fit(X, y)


def _boosted(X: pd.DataFrame, classes: bool, **options: Any) -> Any:
    from catboost import CatBoostClassifier, CatBoostRegressor

    kind, categories = (
        CatBoostClassifier if classes else CatBoostRegressor,
        X.select_dtypes("category"),
    )
    return kind(verbose=0, cat_features=list(categories), allow_writing_files=False, **options)


def _catboost(X: pd.DataFrame, y: Any, classes: bool) -> Any:
    return _boosted(X, classes).fit(X, y)


def _tuned(X: pd.DataFrame, y: Any, classes: bool) -> Any:
    """By Optuna on a fifth of the rows, from CatBoost's defaults; and then fitted to all."""
    import optuna

    cut = len(X) * 4 // 5

    def loss(trial: optuna.Trial) -> float:
        model = _boosted(
            X,
            classes,
            iterations=_MOST_TREES,
            early_stopping_rounds=_PATIENCE,
            learning_rate=trial.suggest_float("learning_rate", 0.02, 0.3, log=True),
            depth=trial.suggest_int("depth", 2, 8),
            l2_leaf_reg=trial.suggest_float("l2_leaf_reg", 0.3, 30, log=True),
            random_strength=trial.suggest_float("random_strength", 0.1, 10, log=True),
            rsm=trial.suggest_float("rsm", 0.3, 1),
        ).fit(X[:cut], y[:cut], eval_set=(X[cut:], y[cut:]))
        trial.set_user_attr("iterations", model.tree_count_ * len(X) // cut)
        return next(iter(model.best_score_["validation"].values()))

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    usual = {"learning_rate": 0.05, "depth": 6, "l2_leaf_reg": 3, "random_strength": 1, "rsm": 1}
    study.enqueue_trial(usual)
    study.optimize(loss, n_trials=TRIALS)
    return _boosted(X, classes, **study.best_params, **study.best_trial.user_attrs).fit(X, y)


def _linear(X: pd.DataFrame, y: Any, classes: bool) -> Any:
    numbers = pipeline.make_pipeline(
        impute.SimpleImputer(strategy="median", add_indicator=True), preprocessing.StandardScaler()
    )
    codes = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    categories = list(X.select_dtypes("category"))
    columns = compose.make_column_transformer((codes, categories), remainder=numbers)
    ridge = linear_model.RidgeCV(np.logspace(-3, 3, 13))
    last = linear_model.LogisticRegression(max_iter=500) if classes else ridge
    return pipeline.make_pipeline(columns, last).fit(X, y)


MODELS = {"occamgp": _ours, "catboost": _catboost, "linear": _linear, "tuned": _tuned}


def run(data: str, table: str, model: str) -> Result:
    """The first three quarters of the shuffled rows train. The loss is the RMSE or the log loss."""
    warnings.simplefilter("ignore")
    about, X = _about(data)[table], pd.read_csv(Path(data) / "everyday" / f"{table}.csv.gz")
    y, classes = X.pop(about["target"]).to_numpy(), about["task"] == "classification"
    X, cut = X if model == "occamgp" else _for_peers(X), len(X) * 3 // 4
    if model != "tuned":
        MODELS[model](X[:250], y[:250], classes)  # imports, and loads the compiled loops
    start, new, truth = time.perf_counter(), X[cut:], y[cut:]
    fitted = MODELS[model](X[:cut], y[:cut], classes)
    found = fitted.predict_proba(new) if classes else fitted.predict(new)
    result = {"seconds": time.perf_counter() - start, "rows": cut}
    if classes:
        return result | {"loss": metrics.log_loss(truth, found, labels=fitted.classes_)}
    if model == "occamgp":
        low, high = fitted.predict_interval(new)
        result["coverage"] = float(np.mean((low <= truth) & (truth <= high)))
    return result | {"loss": metrics.root_mean_squared_error(truth, found)}


def _ratios(bench: Bench, table: str) -> dict[str, float]:
    ours, *peers = (
        bench.measure("everyday.run", data=bench.data, table=table, model=model) for model in MODELS
    )
    losses = {
        name: ours["loss"] / each["loss"] for name, each in zip([*MODELS][1:], peers, strict=True)
    }
    seconds = ours["seconds"] / peers[0]["seconds"]
    return losses | {"seconds": seconds, "coverage": ours.get("coverage", np.nan)}


def _draw(found: pd.DataFrame, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullLocator

    figure, found = (
        Figure(figsize=(9, 5.6), layout="constrained"),
        found.sort_values("catboost")[::-1],
    )
    panels = {
        "catboost": ("loss over CatBoost's", [0.25, 0.35, 0.5, 0.7, 1]),
        "seconds": ("time over CatBoost's", [0.5, 1, 2, 4, 8]),
    }
    for axes, (key, (label, ticks)) in zip(
        figure.subplots(1, 2, sharey=True), panels.items(), strict=True
    ):
        colours = np.where(found[key] < 1, "C0", "C3")
        axes.barh(found.index, found[key] - 1, left=1, color=colours)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", xlabel=label, ymargin=0.01)
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
    figure.savefig(path, dpi=110)


def report(bench: Bench) -> None:
    about = _about(bench.data)
    found = pd.DataFrame({table: _ratios(bench, table) for table in about}).T

    def column(some: pd.DataFrame) -> list[str]:
        each = (some[key] for key in ("catboost", "tuned", "linear", "seconds"))
        cells = [
            f"{r.median():.2f} (worst {r.max():.2f}; won {sum(r < 1)} of {len(r)})" for r in each
        ]
        held = some["coverage"].dropna()
        return [*cells, f"{held.median():.1%} (least {held.min():.1%})" if len(held) else ""]

    tasks = ("regression", "classification")
    names = ["loss over CatBoost's", "over tuned CatBoost's", "over a linear model's"]
    names += ["time over CatBoost's", "rows in their 95% interval"]
    columns = [column(found[[about[name]["task"] == task for name in about]]) for task in tasks]
    print_table(["median", *tasks], zip(names, *columns, strict=True))
    _draw(found, bench.figures / "everyday.png")
