"""What `occamgp fit --layers` does differently."""

from collections.abc import Mapping
from typing import Any

from occamgp.errors import InputError

_SHARED = ("categorical", "tolerance", "time_limit", "device", "random_state", "verbose")
_ONLY_SHALLOW = (
    *("kernel", "mean", "method", "likelihood", "heteroscedastic", "warp"),
    *("noise_variance", "memory_limit", "checkpoint"),
)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def deep_options(own: dict[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those of its `own` that were given, if they go with the command's other `flags`."""
    given = {name: value for name, value in own.items() if value is not None}
    if "layers" not in given:
        for name in given:
            raise InputError(f"{_flag(name)} is for deep GPs; add --layers, or leave it out.")
        return {}
    for name in _ONLY_SHALLOW:
        if flags[name] and flags[name] != ("constant" if name == "mean" else "auto"):
            raise InputError(f"A deep GP has no {_flag(name)}; leave out that or --layers.")
    if not flags["average"]:
        raise InputError("A deep GP has no --no-average; leave out that or --layers.")
    layers = given["layers"]
    if layers != "auto" and not (layers.isdecimal() and len(layers) < 9 and int(layers)):
        raise InputError(f"--layers must be a whole number from 1 up, or auto; got {layers!r}.")
    return given | {"layers": layers if layers == "auto" else int(layers)}


def check_deep(*, targets: int, streamed: bool, ranks: int) -> None:
    if targets > 1:
        raise InputError("A deep GP is fitted to one target at a time; give one --target.")
    if streamed:
        raise InputError("This table is too large for memory; leave out --layers to stream it.")
    if ranks > 1:
        raise InputError("A deep GP is not shared among ranks; run it as one process.")


def deep_estimator(options: dict[str, Any], own: dict[str, Any], classifies: bool) -> Any:
    from occamgp.estimators.deep import DeepGPClassifier, DeepGPRegressor

    shared = {name: options[name] for name in _SHARED if name in options}
    return (DeepGPClassifier if classifies else DeepGPRegressor)(**shared, **own)
