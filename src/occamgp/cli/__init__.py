"""The `occamgp` command. Heavy imports wait until a command runs, so that help is instant."""

import gc
import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from occamgp import __version__
from occamgp.errors import InputError, RankError
from occamgp.policy import Policy

if TYPE_CHECKING:
    from occamgp.tables.table import Hints

app = typer.Typer(
    help="Gaussian processes with no settings, and with proven bounds on the evidence.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Details = Annotated[
    bool, typer.Option("--details", help="Also print the kernel, the method and the bounds.")
]
Force = Annotated[
    bool, typer.Option("--force", help="Replace a file that is not an earlier output of its kind.")
]
Report = Annotated[Path | None, typer.Option(help="Also write an HTML page about the fit.")]
TimeLimit = Annotated[
    float | None, typer.Option(help="Seconds after which to keep the best model so far.")
]
Device = Annotated[str, typer.Option(help="auto, cpu or cuda.")]
Seed = Annotated[int, typer.Option(help="The same seed gives the same model.")]
_FILES = "A CSV, TSV, Parquet or xlsx file, maybe gzipped; - for standard input."
Data = Annotated[Path, typer.Argument(help=_FILES)]
FeatureNames = Annotated[
    list[str] | None,
    typer.Option(help="The only inputs, as a,b; by default all other columns."),
]
Ignore = Annotated[list[str] | None, typer.Option(help="Columns to leave out.")]
CategoryNames = Annotated[
    list[str] | None, typer.Option(help="Columns that are categories, whatever they hold.")
]
Predictions = Annotated[
    Path | None,
    typer.Option(help="A .csv, .tsv, .parquet or .xlsx file to write, not standard output."),
]
Level = Annotated[float, typer.Option(help="The probability inside the interval.")]
NoiseVariance = Annotated[
    list[str] | None, typer.Option(help="The known noise variance: a column, or one number.")
]


Exposure = Annotated[
    str | None, typer.Option(help="The column of times or sizes that the counts are out of.")
]
Trials = Annotated[
    str | None, typer.Option(help="The column of trials that the successes are out of.")
]


def _named(**columns: str | None) -> dict[str, str]:
    return {name: column for name, column in columns.items() if column is not None}


def _reading(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="If the file is ambiguous")


def _deep(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Deep GPs")


Sheet = Annotated[str | None, _reading("The workbook's sheet to read.")]
HeaderRow = Annotated[int | None, _reading("The row that names the columns, from 1.")]
Encoding = Annotated[str | None, _reading("The text's encoding, such as cp1251.")]
Decimal = Annotated[str | None, _reading("The decimal mark: point or comma.")]
Dates = Annotated[str | None, _reading("The order in dates such as 01/02/03: dmy, mdy or ymd.")]
Missing = Annotated[
    list[str] | None, _reading("A further spelling of a missing value; repeatable.")
]
NotMissing = Annotated[list[str] | None, _reading("A word such as None that is a value here.")]
NumberRepeats = Annotated[
    bool, _reading("Keep a repeated column name, as name_2.", "--number-repeats")
]


def _hints(context: typer.Context) -> "Hints":
    from occamgp.tables.table import Hints

    names = ("sheet", "header_row", "encoding", "decimal", "dates", "number_repeats")
    given = {name: context.params[name] for name in names}
    given |= {name: tuple(context.params[name] or ()) for name in ("missing", "not_missing")}
    return Hints(caller="command", **given)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"occamgp {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def fit(
    context: typer.Context,
    data: Data,
    target: Annotated[
        list[str], typer.Option(help="The column to predict; repeat it for several.")
    ],
    output: Annotated[Path, typer.Option(help="The model file to write.")] = Path("model.occam"),
    report: Report = None,
    force: Force = False,
    features: FeatureNames = None,
    ignore: Ignore = None,
    categorical: CategoryNames = None,
    noise_variance: NoiseVariance = None,
    exposure: Exposure = None,
    trials: Trials = None,
    sample_weight: Annotated[
        str | None, typer.Option(help="The column of how much each row counts.")
    ] = None,
    censored: Annotated[
        str | None,
        typer.Option(
            help="The column with 1 where the truth is above the target, and -1 if below."
        ),
    ] = None,
    heteroscedastic: Annotated[
        bool | None,
        typer.Option(help="Whether the noise varies with the inputs; by default the fit decides."),
    ] = None,
    warp: Annotated[
        bool | None,
        typer.Option(
            help="Whether to warp a positive or skewed target; by default the fit decides."
        ),
    ] = None,
    kernel: Annotated[
        str,
        typer.Option(
            help="auto, a name such as matern32, or a text such as 'se(t) * periodic(t) + rq'."
        ),
    ] = "auto",
    mean: Annotated[
        str, typer.Option(help="constant, zero, or linear for a trend that goes on past the data.")
    ] = "constant",
    task: Annotated[
        str,
        typer.Option(help="regression, classification, or auto: classes if the target is text."),
    ] = "auto",
    likelihood: Annotated[
        str,
        typer.Option(
            help="gaussian or student_t; for counts poisson, negative_binomial or binomial; for "
            "classes bernoulli, softmax, one_hot or ordinal."
        ),
    ] = "auto",
    method: Annotated[
        str,
        typer.Option(
            help="auto, exact, sgpr, cglb, neighbours, state_space, svgp or inverse_free."
        ),
    ] = "auto",
    average: Annotated[
        bool,
        typer.Option(help="Average over models, or else only maximise the evidence."),
    ] = True,
    tolerance: Annotated[
        float | None,
        typer.Option(
            help="Nats per row that the lower bound may sit below the estimate (0.05), or that a "
            "deep GP may still be gaining (0.02)."
        ),
    ] = None,
    certify: Annotated[
        bool,
        typer.Option(
            "--certify", help="Also bracket the evidence closely, with a risk of one in a million."
        ),
    ] = False,
    layers: Annotated[str | None, _deep("Fit a deep GP with so many layers, or auto.")] = None,
    inducing_points: Annotated[int | None, _deep("In each layer; 100 by default.")] = None,
    global_inducing: Annotated[
        bool, _deep("Pass the inducing points through the layers.", "--global-inducing")
    ] = False,
    steps: Annotated[int | None, _deep("Of training; by default it stops by itself.")] = None,
    time_limit: TimeLimit = None,
    memory_limit: Annotated[
        str | None, typer.Option(help="As 4GB. A Parquet file that needs more is streamed.")
    ] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(help="A file from which this command resumes if it is killed.")
    ] = None,
    device: Device = "auto",
    seed: Seed = 0,
    details: Details = False,
    json: Json = False,
    quiet: Quiet = False,
    sheet: Sheet = None,
    header_row: HeaderRow = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    dates: Dates = None,
    missing: Missing = None,
    not_missing: NotMissing = None,
    number_repeats: NumberRepeats = False,
) -> None:
    """Fit a model, print a summary and save it. Ctrl-C saves the best model so far."""
    from occamgp.cli.deep import deep_options
    from occamgp.cli.fit import Roles, fit_file

    roles = Roles(
        target=target,
        features=features or [],
        ignore=ignore or [],
        categorical=categorical or [],
        noise_variance=noise_variance or [],
        task=task,
        conditions=_named(
            exposure=exposure, trials=trials, sample_weight=sample_weight, censored=censored
        ),
    )
    options: dict[str, Any] = {"kernel": kernel, "method": method, "device": device}
    options |= {"time_limit": time_limit, "random_state": seed, "verbose": not quiet}
    switches = {"heteroscedastic": heteroscedastic, "warp": warp}
    options |= {name: "auto" if given is None else given for name, given in switches.items()}
    options |= {"memory_limit": memory_limit, "mean": mean, "average": average}
    options["likelihood"] = likelihood
    if tolerance is not None:
        options["tolerance"] = tolerance
    own = {"layers": layers, "inducing_points": inducing_points, "steps": steps}
    deep = deep_options(own | {"global_inducing": global_inducing or None}, context.params)
    hints = _hints(context)
    fit_file(
        data,
        hints,
        roles,
        output,
        report,
        options,
        deep,
        checkpoint=checkpoint,
        certify=certify,
        policy=context.obj,
        force=force,
        as_json=json,
        details=details,
    )


@app.command()
def predict(
    context: typer.Context,
    model: Annotated[Path, typer.Argument(help="A model file written by fit.")],
    data: Annotated[Path | None, typer.Argument(help=f"{_FILES} Leave it out with --grid.")] = None,
    grid: Annotated[
        str | None,
        typer.Option(help="Predict a map, with so many points along each side: 100, or 200x100."),
    ] = None,
    over: Annotated[
        list[str] | None, typer.Option(help="The map's two inputs, as a,b, if that is not plain.")
    ] = None,
    output: Predictions = None,
    force: Force = False,
    level: Level = 0.95,
    quantiles: Annotated[list[str] | None, typer.Option(help="More columns, as 0.1,0.5.")] = None,
    noise_variance: NoiseVariance = None,
    exposure: Exposure = None,
    trials: Trials = None,
    quiet: Quiet = False,
    sheet: Sheet = None,
    header_row: HeaderRow = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    dates: Dates = None,
    missing: Missing = None,
    not_missing: NotMissing = None,
    number_repeats: NumberRepeats = False,
) -> None:
    """Add each target's mean, std and interval to each row; or its classes' probabilities."""
    if (data is None) == (grid is None) or (over and grid is None):
        raise InputError("Give either a file of rows to predict, or --grid with any --over.")
    from occamgp.cli.grid import GridRequest
    from occamgp.cli.predict import predict_file

    predict_file(
        model,
        data or GridRequest.of(str(grid), over or []),
        _hints(context),
        output,
        level=level,
        quantiles=quantiles or [],
        noise_variance=noise_variance or [],
        conditions=_named(exposure=exposure, trials=trials),
        force=force,
        quiet=quiet,
        policy=context.obj,
    )


@app.command()
def forecast(
    context: typer.Context,
    data: Data,
    target: Annotated[str, typer.Option(help="The column to forecast.")],
    horizon: Annotated[str, typer.Option(help="A number of steps, or as 48h, 10d, 8w, 6mo or 2y.")],
    series: Annotated[
        list[str] | None, typer.Option(help="Columns that name a series; each is fitted by itself.")
    ] = None,
    future: Annotated[
        Path | None, typer.Option(help="A table of the other inputs' future values.")
    ] = None,
    features: FeatureNames = None,
    ignore: Ignore = None,
    categorical: CategoryNames = None,
    output: Predictions = None,
    chart: Annotated[Path | None, typer.Option(help="Also draw it, in a .png file.")] = None,
    force: Force = False,
    level: Level = 0.95,
    totals: Annotated[
        bool, typer.Option("--totals", help="Write the sum over the horizon, not each step.")
    ] = False,
    parts: Annotated[
        bool, typer.Option("--parts", help="Add the trend, each season and the inputs' effect.")
    ] = False,
    backtest: Annotated[
        int | None,
        typer.Option(help="Earlier origins to test it from: 3 by default, and with --series 0."),
    ] = None,
    quiet: Quiet = False,
    sheet: Sheet = None,
    header_row: HeaderRow = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    dates: Dates = None,
    missing: Missing = None,
    not_missing: NotMissing = None,
    number_repeats: NumberRepeats = False,
) -> int:
    """Carry a series on in time, with intervals, and test that on its past."""
    from occamgp.cli.fit import Roles
    from occamgp.cli.forecast import Request, forecast_file

    roles = Roles(
        target=[target],
        features=features or [],
        ignore=ignore or [],
        categorical=categorical or [],
        noise_variance=[],
        task="regression",
    )
    request = Request(
        horizon=horizon,
        level=level,
        folds=3 * (not series) if backtest is None else backtest,
        totals=totals,
        parts=parts,
        policy=context.obj,
        verbose=not quiet,
    )
    paths = {"future": future, "output": output, "chart": chart}
    return forecast_file(data, _hints(context), roles, series or [], request, force=force, **paths)


@app.command()
def suggest(
    context: typer.Context,
    model: Annotated[Path, typer.Argument(help="A model file written by fit.")],
    candidates: Annotated[
        Path | None, typer.Argument(help="A table of the runs that are possible, if there is one.")
    ] = None,
    goal: Annotated[str, typer.Option(help="explore, minimise or maximise.")] = "explore",
    runs: Annotated[int, typer.Option("--runs", "-n", help="How many to suggest.")] = 1,
    bounds: Annotated[
        list[str] | None,
        typer.Option(help="As speed=1..5, catalyst=a,b or load=3; by default the training range."),
    ] = None,
    target: Annotated[str | None, typer.Option(help="Which, if the model has several.")] = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same runs.")] = 0,
    sheet: Sheet = None,
    header_row: HeaderRow = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    dates: Dates = None,
    missing: Missing = None,
    not_missing: NotMissing = None,
    number_repeats: NumberRepeats = False,
) -> None:
    """Print the next runs of an experiment as CSV, each with what the model expects of it."""
    from occamgp.cli.suggest import suggest_runs

    options = {"n": runs, "goal": goal, "target": target, "random_state": seed}
    suggest_runs(model, candidates, _hints(context), bounds or [], options, context.obj)


@app.command()
def compare(
    models: Annotated[list[Path], typer.Argument(help="Model files fitted to the same targets.")],
    json: Json = False,
) -> None:
    """Rank models by their integrated evidence, and say how sure that order is."""
    from occamgp.cli.compare import compare_files

    compare_files(models, as_json=json)


@app.command()
def invariances(
    path: Annotated[
        Path, typer.Argument(help="An .npz file, or a folder with a subfolder for each class.")
    ],
    transforms: Annotated[
        list[str] | None,
        typer.Option(
            help="Any of affine (the default), rotation, shift, scale, shear, deformation, "
            "brightness and contrast, as a,b; or none."
        ),
    ] = None,
    symmetry: Annotated[
        list[str] | None,
        typer.Option(help="auto to rank flips and turns, or a name such as horizontal_flip."),
    ] = None,
    report: Report = None,
    output: Annotated[
        Path | None, typer.Option(help="Also fit a model to all the images, and write it here.")
    ] = None,
    force: Force = False,
    inputs: Annotated[str | None, typer.Option(help="The .npz file's array of images.")] = None,
    labels: Annotated[str | None, typer.Option(help="The .npz file's array of labels.")] = None,
    task: Annotated[
        str,
        typer.Option(help="regression, classification, or auto: numbers if labels have fractions."),
    ] = "auto",
    time_limit: TimeLimit = None,
    device: Device = "auto",
    seed: Seed = 0,
    details: Details = False,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Learn how much rotation, shift and the like the labels ignore, as a data augmentation."""
    path.stat()  # so that a wrong path is refused without waiting for torch
    from occamgp.cli.invariances import learn_from

    options: dict[str, Any] = {"transforms": transforms or [], "symmetry": symmetry or []}
    options |= {"time_limit": time_limit, "device": device, "random_state": seed}
    options["verbose"] = not quiet
    learn_from(
        path,
        (inputs, labels),
        task,
        output,
        report,
        options,
        force=force,
        as_json=json,
        details=details,
    )


@app.command()
def demo(quiet: Quiet = False) -> None:
    """Fit the diabetes table that ships with scikit-learn, and test on held-out rows."""
    from occamgp.cli.demo import run_demo

    run_demo(quiet=quiet)


def _refuse(message: str, status: int = 2) -> int:
    print("occamgp: " + " ".join(message.split()), file=sys.stderr)
    return status


def run(arguments: list[str], policy: Policy | None = None) -> int:
    """The exit status: 0, 1 if another rank failed, 2 for bad input, or 130 after Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may lie outside the console's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = app(
            arguments or ["--help"],
            prog_name="occamgp",
            standalone_mode=False,
            obj=policy or Policy(),
        )
    except InputError as error:
        return _refuse(str(error))
    except RankError as error:
        return _refuse(str(error), 1)
    except OSError as error:
        return _refuse(
            f"Cannot use {error.filename}: {error.strerror}. Check the path and the disk."
        )
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        # Typer's usage errors have no public base class.
        if not hasattr(error, "format_message"):
            raise
        return _refuse(f"{error.format_message()} See 'occamgp --help'.")
    return status if isinstance(status, int) else 0


def main() -> None:
    # Full collections walk all that the imports have made, which takes a second in all. So they
    # are made rare, and the one at exit is given nothing to walk.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    status = run(sys.argv[1:])
    gc.freeze()
    sys.exit(status)
