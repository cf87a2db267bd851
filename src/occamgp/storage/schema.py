"""Every record of a model file (docs/model-files.md).

Names and keys belong to the format, and never change. If an attribute is renamed, its key is given
here as key="attribute".
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from occamgp.algebra.posterior import (
    Component,
    ExactPosterior,
    IndependentPosteriors,
    InducingPosterior,
    LocalPosterior,
    MeansOnly,
    NeighbourPosterior,
    RootPosterior,
    StateSpacePosterior,
)
from occamgp.conditions import Conditions
from occamgp.deep.architectures import Architecture
from occamgp.deep.training import Course
from occamgp.evidence import Evidence
from occamgp.fitted.deep_model import DeepImageModel, DeepTableModel
from occamgp.fitted.gp_model import GPModel
from occamgp.fitted.invariant_model import InvariantModel
from occamgp.fitted.model import KeptRows
from occamgp.fitted.target import Classes, Diagnostics, TargetModel
from occamgp.invariance.embedding import Embedding
from occamgp.invariance.inputs import Form
from occamgp.invariance.model import Invariances, InvariantPredictor
from occamgp.invariance.orbits import Orbits
from occamgp.invariance.search import Found
from occamgp.invariance.solving import Solved
from occamgp.invariance.subset import OrbitParameters, Subset
from occamgp.kernels.base import Kernel
from occamgp.kernels.geometry import Compression, Geometry
from occamgp.kernels.sphere import Sphere
from occamgp.likelihoods.base import Likelihood
from occamgp.likelihoods.calibration import Calibration
from occamgp.likelihoods.classes import Softmax
from occamgp.likelihoods.gaussian import Gaussian, NoiseForm
from occamgp.likelihoods.one_hot import OneHot
from occamgp.likelihoods.tabulated import TargetScale
from occamgp.likelihoods.warps import AsinhWarp, PositiveWarp
from occamgp.model.gp import GP
from occamgp.model.means import FunctionMean, LinearMean, Mean, ZeroMean
from occamgp.storage import kernels, labels, own_code, validation
from occamgp.storage.codec import Record, record
from occamgp.storage.own_code import Templates
from occamgp.tables.features import Features
from occamgp.tables.layout import Column, Layout
from occamgp.tables.standardised import Standardiser
from occamgp.transforms import groups
from occamgp.transforms.base import Chain, Transform


def _fingerprinted(
    plain: Record, values: Callable[[Any], Tensor], check: Callable[[Any, Tensor], None]
) -> Record:
    """With a few `values` that rest on code, which are computed again when it is read."""

    def read(stored: dict[str, Any], templates: Templates) -> Any:
        expected = stored.pop("fingerprint")
        check(found := plain.read(stored, templates), expected)
        return found

    def write(value: Any) -> dict[str, Any]:
        return plain.write(value) | {"fingerprint": values(value)}

    return replace(plain, keys=(*plain.keys, "fingerprint"), write=write, read=read)


def _converted(
    plain: Record, key: str, write: Callable[[Any], Any], read: Callable[[dict[str, Any]], Any]
) -> Record:
    """With the value of one `key`, unless it is None, in another form. `read` sees all the keys."""

    def written(value: Any) -> dict[str, Any]:
        found = plain.write(value)
        return found if found[key] is None else found | {key: write(found[key])}

    def restored(stored: dict[str, Any], templates: Templates) -> Any:
        return plain.read(
            stored if stored[key] is None else stored | {key: read(stored)}, templates
        )

    return replace(plain, write=written, read=restored)


def _labelled(plain: Record, key: str) -> Record:
    return _converted(plain, key, labels.describe, lambda stored: labels.restore(stored[key]))


def _deep(name: str, kind: type, keys: str, **options: Any) -> Record:
    keys += " name architecture evidence depths rows centre scale classes counts warnings"
    plain = record(name, kind, keys, layers="stack", progress="course", **options)
    return _converted(
        _labelled(plain, "classes"),
        "layers",
        lambda stack: dict(stack.state_dict()),
        lambda stored: validation.stack_from(stored["architecture"], stored["layers"]),
    )


def _softmax(stored: dict[str, Any], templates: Templates) -> Softmax:
    (found := Softmax()).set_target_scale(stored["scale"])
    found.power = stored["power"]
    return found


_POSTERIOR, _NEIGHBOURS = "centre inputs weights", "noise neighbours residual strata"
_LIKELIHOOD = ("name", "scale", "values", "fingerprint")

_OF_ANY_MODEL = [
    record(
        "evidence",
        Evidence,
        "lower upper estimate stderr elbo elbo_stderr method rows targets measure row_marks",
    ),
    record("layout", Layout, "columns named missing not_missing number_repeats"),
    record(
        "column",
        Column,
        "name kind categories reason convention unit dash_is_zero usual zone spellings west",
    ),
    record(
        "features", Features, "categorical gaps flagged precision curves code", quantiles="knots"
    ),
    record("rows", KeptRows, "targets conditions", inputs="encoded"),
    _converted(
        record("conditions", Conditions, "columns"),
        "columns",
        dict,
        lambda stored: {name: each.numpy() for name, each in stored["columns"].items()},
    ),
    record("input_form", Form, "shape spread names"),
    record("calibration", Calibration, "linear curved width"),
    record("exact_posterior", ExactPosterior, f"{_POSTERIOR} noise"),
    record("inducing_posterior", InducingPosterior, f"{_POSTERIOR} inducing factor inner_factor"),
    record("root_posterior", RootPosterior, f"{_POSTERIOR} noise root"),
    record("neighbour_posterior", NeighbourPosterior, f"{_POSTERIOR} {_NEIGHBOURS}"),
    record("local_posterior", LocalPosterior, f"{_POSTERIOR} {_NEIGHBOURS}"),
    record("state_space_posterior", StateSpacePosterior, f"{_POSTERIOR} noise targets"),
    record("independent_posteriors", IndependentPosteriors, "centre inputs parts"),
    record("posterior_means", MeansOnly, _POSTERIOR),
]
_OF_TABLES = [
    record(
        "gp_model",
        GPModel,
        "layout targets rows training noise_columns condition_columns",
        check=validation.check_rows,
    ),
    _fingerprinted(
        record(
            "target",
            TargetModel,
            "name features gp posterior evidence diagnostics classes components integrated copies "
            "outliers never_negative",
        ),
        validation.covariances,
        validation.check_target,
    ),
    record("component", Component, "weight gp posterior evidence"),
    record("gp", GP, "mean kernel likelihood"),
    record("constant_mean", Mean, "constant"),
    record("zero_mean", ZeroMean),
    record("linear_mean", LinearMean, "constant covariance"),
    Record(
        "function_mean",
        FunctionMean,
        ("inputs", "fingerprint", "values"),
        own_code.describe_mean,
        own_code.restore_mean,
    ),
    Record(
        "kernel",
        Kernel,
        ("tree",),
        lambda kernel: {"tree": kernels.describe(kernel)},
        lambda stored, templates: kernels.restore(stored["tree"], templates.kernel),
    ),
    record("geometry", Geometry, "categorical compressed sphere plane"),
    record("sphere", Sphere, "longitude latitude centre"),
    record("compression", Compression, "column anchor width typical"),
    record(
        "gaussian",
        Gaussian,
        "variance form known per_row resolution",
        coefficients="shape",
        warp="output_warp",
    ),
    record("noise_form", NoiseForm, "gaps curves floor"),
    record("positive_warp", PositiveWarp, "gain low high knee power shift"),
    record("asinh_warp", AsinhWarp, "gain low high anchor width"),
    record("one_hot", OneHot, "variance calibration"),
    Record(
        "softmax",
        Softmax,
        ("scale", "power"),
        lambda each: {"scale": each.target_scale, "power": each.power},
        _softmax,
    ),
    Record(
        "likelihood",
        Likelihood,
        _LIKELIHOOD,
        own_code.describe_likelihood,
        own_code.restore_likelihood,
    ),
    record("target_scale", TargetScale, "quantiles centre spread"),
    _labelled(record("classes", Classes, "labels counts left_out left_out_labels"), "labels"),
    record(
        "diagnostics",
        Diagnostics,
        "stop_reason tolerance path distinct_rows inducing neighbours cg_steps jitter noise_floor "
        "tried tied coverage warnings structure added_rows sampled_rows trace brackets "
        "kernels unresolved blocks",
    ),
]
_OF_DEEP_MODELS = [
    _deep(
        "deep_table_model",
        DeepTableModel,
        "layout features standardiser training mixes_unseen",
        check=validation.check_rows,
    ),
    _deep("deep_image_model", DeepImageModel, "form"),
    record(
        "architecture",
        Architecture,
        "shape classes layers inducing_points global_inducing kernel patch_size stride pixels",
    ),
    record("progress", Course, "steps stop_reason trace"),
    record("standardiser", Standardiser, "sources centres scales"),
]
_OF_INVARIANT_MODELS = [
    _fingerprinted(
        record("invariant_model", InvariantModel, "invariances predictor"),
        validation.some_orbits,
        validation.check_invariant,
    ),
    record("invariances", Invariances, "form rows classes stop_reason warnings", search="found"),
    record(
        "range_search",
        Found,
        "subset variance explains evidence plain_evidence symmetries",
        parameters="setting",
    ),
    record("subset", Subset, "orbits images targets"),
    record("orbit_parameters", OrbitParameters, "log_lengthscales log_ratio ranges"),
    _labelled(
        record(
            "invariant_predictor",
            InvariantPredictor,
            "offsets classes calibration checks checked",
            solution="solved",
        ),
        "classes",
    ),
    record(
        "solution", Solved, "orbits posterior weights variance noise_variance evidence discount"
    ),
    record(
        "orbits",
        Orbits,
        "group chain ranges embedding",
        draws="noise",
        check=validation.check_orbits,
    ),
    record("embedding", Embedding, "centre basis"),
    record("chain", Chain, "parts"),
    Record(
        "transform",
        Transform,
        ("type", "own", "ranges", "fixed"),
        own_code.describe_transform,
        own_code.restore_transform,
    ),
    Record(
        "group",
        groups.Group,
        ("name",),
        lambda group: {"name": group.name},
        lambda stored, _: groups.BY_NAME[stored["name"]],
    ),
    Record(
        "permutations",
        groups.Permutations,
        ("orders",),
        lambda group: {"orders": [order.tolist() for order in group.orders]},
        lambda stored, _: groups.Permutations(*stored["orders"]),
    ),
]
RECORDS = [*_OF_ANY_MODEL, *_OF_TABLES, *_OF_DEEP_MODELS, *_OF_INVARIANT_MODELS]
