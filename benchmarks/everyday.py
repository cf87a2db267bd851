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
    start, new, truth = time.process_time(), X[cut:], y[cut:]
    fitted = MODELS[model](X[:cut], y[:cut], classes)
    found = fitted.predict_proba(new) if classes else fitted.predict(new)
    result = {"cpu": time.process_time() - start, "rows": cut}
    if classes:
        return result | {"loss": metrics.log_loss(truth, found, labels=fitted.classes_)}
    if model == "occamgp":
        low, high = fitted.predict_interval(new)
        result["coverage"] = float(np.mean((low <= truth) & (truth <= high)))
    return result | {"loss": metrics.root_mean_squared_error(truth, found)}


def report(bench: Bench) -> None:
    header = ["table (rows)", "loss", "over CatBoost", "over linear", "over tuned"]
    header += ["CPU over CatBoost", "CPU over tuned", "95% coverage"]
    for task in ("regression", "classification"):
        rows, ratios = [], []
        for table in (name for name, each in _about(bench.data).items() if each["task"] == task):
            ours, *peers = (
                bench.measure("everyday.run", data=bench.data, table=table, model=model)
                for model in MODELS
            )
            ratios.append([ours["loss"] / each["loss"] for each in peers])
            ratios[-1] += [ours["cpu"] / each["cpu"] for each in peers[::2]]
            coverage = f"{ours['coverage']:.3f}" if "coverage" in ours else ""
            name = f"{table} ({ours['rows']:,})", f"{ours['loss']:.4g}"
            rows.append([*name, *(f"{each:.3f}" for each in ratios[-1]), coverage])
        for name, of in (("median", np.median), ("worst", np.max)):
            rows.append([name, "", *(f"{each:.3f}" for each in of(ratios, axis=0)), ""])
        print_table(header, [*rows, ["won", "", *np.sum(np.array(ratios) < 1, axis=0), ""]])
