"""The `occamgp` command. Heavy imports wait until a command runs, so that help is instant."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from occamgp import __version__
from occamgp.errors import InputError

app = typer.Typer(
    help="Gaussian-process regression with no settings and proven bounds on the evidence.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]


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
    data: Annotated[Path, typer.Argument(help="A numeric CSV file with a header; may be gzipped.")],
    target: Annotated[str, typer.Option(help="The column to predict; all others are inputs.")],
    output: Annotated[Path, typer.Option(help="The model file to write.")] = Path("model.occam"),
    kernel: Annotated[str, typer.Option(help="auto, se, matern12, matern32 or matern52.")] = "auto",
    method: Annotated[str, typer.Option(help="auto, exact, sgpr, cglb or neighbours.")] = "auto",
    tolerance: Annotated[
        float, typer.Option(help="Nats per row that the lower bound may sit below the estimate.")
    ] = 0.05,
    time_limit: Annotated[
        float | None, typer.Option(help="Seconds after which to keep the best model so far.")
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    seed: Annotated[int, typer.Option(help="The same seed gives the same model.")] = 0,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    quiet: Quiet = False,
) -> None:
    """Fit a model, print its evidence and save it. Ctrl-C saves the best model so far."""
    from occamgp.cli.fit import fit_file

    options = {"kernel": kernel, "method": method, "tolerance": tolerance, "device": device}
    options |= {"time_limit": time_limit, "random_state": seed, "verbose": not quiet}
    fit_file(data, target, output, options, as_json=json)


@app.command()
def predict(
    model: Annotated[Path, typer.Argument(help="A model file written by fit.")],
    data: Annotated[Path, typer.Argument(help="A CSV file with the model's input columns.")],
    output: Annotated[
        Path | None, typer.Option(help="The CSV file to write, instead of standard output.")
    ] = None,
    level: Annotated[float, typer.Option(help="The probability inside the interval.")] = 0.95,
    quiet: Quiet = False,
) -> None:
    """Add the target's mean, std, and lower and upper interval ends to each row."""
    from occamgp.cli.predict import predict_file

    predict_file(model, data, output, level, quiet=quiet)


@app.command()
def demo(quiet: Quiet = False) -> None:
    """Fit the diabetes table that ships with scikit-learn, and test on held-out rows."""
    from occamgp.cli.demo import run_demo

    run_demo(quiet=quiet)


def _refuse(message: str) -> int:
    print("occamgp: " + " ".join(message.split()), file=sys.stderr)
    return 2


def run(arguments: list[str]) -> int:
    """The exit status: 0, 2 for bad input, or 130 after Ctrl-C."""
    try:
        status = app(arguments or ["--help"], prog_name="occamgp", standalone_mode=False)
    except InputError as error:
        return _refuse(str(error))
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
    sys.exit(run(sys.argv[1:]))
