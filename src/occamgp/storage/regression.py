"""What a regression model adds to a model file."""

from dataclasses import asdict

from occamgp.gp import warps
from occamgp.gp.noise import NoiseForm
from occamgp.storage import parts
from occamgp.storage.model import Noise, Regression, TargetModel
from occamgp.storage.parts import Description, Templates, Tensors, arrays_under, under
from occamgp.tables.layout import Layout


def describe_target(target: TargetModel) -> tuple[Description, Tensors]:
    description, tensors = parts.describe_target(target, target.posterior.inputs)
    description |= {
        "mean": target.mean,
        "warp": None if target.warp is None else [target.warp.kind, asdict(target.warp)],
        "posterior_kind": target.posterior.kind,
    }
    for name in ("noise", "posterior"):
        parts.add_fields(name, getattr(target, name), description, tensors)
    return description, tensors


def _restore_target(stored: Description, tensors: Tensors, templates: Templates) -> TargetModel:
    kind, form = stored["posterior_kind"], stored["noise"]["form"]
    posterior = parts.restore_posterior(kind, stored["posterior"], under("posterior", tensors))
    form = NoiseForm(tuple(form["gaps"]), tuple(form["curves"]), form["floor"])
    return TargetModel(
        **parts.restore_target(stored, tensors, posterior.inputs, templates),
        noise=Noise(**stored["noise"] | {"form": form}, **arrays_under("noise", tensors)),
        mean=stored["mean"],
        warp=stored["warp"] and warps.BY_KIND[stored["warp"][0]](**stored["warp"][1]),
        posterior=posterior,
    )


def restore(
    stored: Description, tensors: Tensors, layout: Layout, templates: Templates
) -> Regression:
    has_rows = bool(under("training", tensors))
    return Regression(
        layout=layout,
        targets=[
            _restore_target(target, under(f"target{number}", tensors), templates)
            for number, target in enumerate(stored["targets"])
        ],
        rows=stored["rows"],
        noise_columns=stored["noise_columns"],
        training=parts.restore_training(stored, tensors, stored["rows"]) if has_rows else None,
    )
