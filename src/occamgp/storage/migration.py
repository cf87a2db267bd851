"""Files of formats 1 to 5, as documents of today's format.

Those had a description for each kind of model, and their tensors were named by prefixes.
"""

from typing import Any

import torch
from torch import Tensor

from occamgp.storage.codec import RECORD

Json = dict[str, Any]
Tensors = dict[str, Tensor]

_POSTERIORS = {"neighbours": "neighbour"}


def _record(name: str, keys: Json, /, **renamed: str) -> Json:
    """`renamed` gives the new key for each old one that changed."""
    return {RECORD: name} | {renamed.get(key, key): value for key, value in keys.items()}


def _under(prefix: str, tensors: Tensors) -> Tensors:
    start = f"{prefix}."
    return {k.removeprefix(start): v for k, v in tensors.items() if k.startswith(start)}


def _pick(old: Json, keys: str) -> Json:
    return {key: old[key] for key in keys.split()}


def _evidence(old: Json) -> Json:
    return _record("evidence", {key: value for key, value in old.items() if value is not None})


def _layout(old: Json) -> Json:
    return _record(
        "layout", old | {"columns": [_record("column", each) for each in old["columns"]]}
    )


def _features(tensors: Tensors) -> Json:
    return _record("features", _under("features", tensors), knots="quantiles")


def _rows(tensors: Tensors) -> Json | None:
    kept = _under("training", tensors)
    return _record("rows", kept, encoded="inputs") if kept else None


def _posterior(kind: str, keys: Json) -> Json:
    return _record(f"{_POSTERIORS.get(kind, kind)}_posterior", keys)


def _kernel_tree(old: Json, values: Tensors) -> Json:
    if old["type"] == "columns":
        return old | {"parts": [_kernel_tree(old["parts"][0], _under("kernel", values))]}
    if "parts" in old:
        parts = enumerate(old["parts"])
        return old | {
            "parts": [_kernel_tree(each, _under(f"parts.{i}", values)) for i, each in parts]
        }
    found = old | {"values": {"origin" if k == "_origin" else k: v for k, v in values.items()}}
    if "geometry" in old:
        compressed = [_record("compression", each) for each in old["geometry"]["compressed"]]
        found["geometry"] = _record("geometry", old["geometry"] | {"compressed": compressed})
    return found


def _kernel(old: Json, values: Tensors) -> Json:
    return _record("kernel", {"tree": _kernel_tree(old, values)})


def _likelihood(old: Json, tensors: Tensors) -> Json:
    if coded := old.get("coded"):
        calibration = _record("calibration", coded["calibration"])
        return _record("one_hot", {"variance": coded["noise_variance"], "calibration": calibration})
    if (given := old.get("likelihood")) is None:
        warp = old["warp"] and _record(f"{old['warp'][0]}_warp", old["warp"][1])
        noise = old["noise"] | _under("noise", tensors) | {"warp": warp}
        return _record(
            "gaussian", noise | {"form": _record("noise_form", noise["form"])}, shape="coefficients"
        )
    scale = _record("target_scale", given["seen"])
    if given["name"] == "softmax" and not given["own"]:
        return _record("softmax", {"scale": scale, "power": old["power"]})
    values, fingerprint = _under("likelihood.state", tensors), tensors.get("likelihood.fingerprint")
    return _record(
        "likelihood",
        {"name": given["name"], "scale": scale, "values": values, "fingerprint": fingerprint},
    )


def _class_posterior(old: Json, tensors: Tensors) -> Json:
    if not old["posterior_kinds"]:
        return _record("posterior_means", _under("coded", tensors))
    first = _under("posterior0", tensors)  # which also has what the functions share
    parts = [
        _posterior(kind, first | _under(f"posterior{i}", tensors))
        for i, kind in enumerate(old["posterior_kinds"])
    ]
    if len(parts) == 1:
        return parts[0]
    return _record("independent_posteriors", _pick(first, "centre inputs") | {"parts": parts})


def _target(old: Json, tensors: Tensors) -> Json:
    if "classes" in old:
        own = _under("classes", tensors)
        constant, posterior = own.pop("offsets"), _class_posterior(old, tensors)
        classes = _record("classes", own | {"labels": old["classes"]})
    else:
        constant, classes = torch.tensor([old["mean"]], dtype=torch.float64), None
        posterior = _posterior(
            old["posterior_kind"], old["posterior"] | _under("posterior", tensors)
        )
    gp = {
        "mean": _record("constant_mean", {"constant": constant}),
        "kernel": _kernel(old["kernel"], _under("kernel", tensors)),
        "likelihood": _likelihood(old, tensors),
    }
    return _record(
        "target",
        {
            "name": old["name"],
            "features": _features(tensors),
            "gp": _record("gp", gp),
            "posterior": posterior,
            "evidence": _evidence(old["evidence"]),
            "diagnostics": _record("diagnostics", old["account"], climbed="trace"),
            "classes": classes,
            "fingerprint": tensors["fingerprint"],
        },
    )


def _gp_model(old: Json, tensors: Tensors) -> Json:
    targets = [
        _target(each, _under(f"target{i}", tensors)) for i, each in enumerate(old["targets"])
    ]
    found = {"layout": _layout(old["layout"]), "targets": targets, "training": _rows(tensors)}
    return _record(
        "gp_model", found | {"rows": old["rows"], "noise_columns": old.get("noise_columns", [])}
    )


def _deep_model(old: Json, tensors: Tensors) -> Json:
    found = _pick(old, "name rows centre scale counts warnings classes") | {
        "architecture": _record("architecture", old["architecture"]),
        "layers": _under("stack", tensors),
        "evidence": _evidence(old["targets"][0]["evidence"]),
        "depths": {depth: _evidence(each) for depth, each in old["depths"].items()},
        "progress": _record("progress", old["course"], climbed="trace"),
    }
    if "form" in old:
        return _record("deep_image_model", found | {"form": _record("input_form", old["form"])})
    found |= {"layout": _layout(old["layout"]), "features": _features(tensors)}
    found["standardiser"] = _record("standardiser", _under("standardiser", tensors))
    return _record("deep_table_model", found | {"training": _rows(tensors)})


def _transforms(old: Any) -> Any:
    """An option or a chain's parts, in which a dict is a transform or a group."""
    if isinstance(old, dict):
        return _record("permutations" if "orders" in old else "transform", old)
    return [_transforms(each) for each in old] if isinstance(old, list) else old


def _orbits(old: Json, own: Tensors) -> Json:
    symmetry = old["symmetry"]
    return _record(
        "orbits",
        {
            "group": _record("group", {"name": symmetry})
            if isinstance(symmetry, str)
            else _transforms(symmetry),
            "chain": _record("chain", {"parts": _transforms(old["transforms"])}),
            "ranges": own["ranges"],
            "draws": own["noise"],
            "embedding": _record("embedding", _pick(own, "centre basis")),
        },
    )


def _invariant_model(old: Json, tensors: Tensors) -> Json:
    subset = {"images": tensors["images"], "targets": tensors["subset_targets"]}
    search = old["found"] | {
        "subset": _record("subset", subset | {"orbits": _orbits(old, _under("subset", tensors))}),
        "parameters": _record("orbit_parameters", _under("setting", tensors)),
    }
    invariances = _pick(old, "rows stop_reason warnings") | {
        "form": _record("input_form", old["form"]),
        "classes": len(old["classes"]["values"]) if old["classes"] else 0,
        "search": _record("range_search", search),
    }
    solution = _pick(old, "variance noise_variance") | {
        "orbits": _orbits(old, _under("orbits", tensors)),
        "posterior": _posterior(old["posterior_kind"], _under("posterior", tensors)),
        "weights": tensors["weights"],
        "evidence": _evidence(old["targets"][0]["evidence"]),
    }
    predictor = _pick(old, "classes checks checked") | {
        "solution": _record("solution", solution),
        "offsets": tensors["offsets"],
        "calibration": old["calibration"] and _record("calibration", old["calibration"]),
    }
    return _record(
        "invariant_model",
        {
            "invariances": _record("invariances", invariances),
            "predictor": _record("invariant_predictor", predictor),
            "fingerprint": tensors["fingerprint"],
        },
    )


def migrated(old: Json, tensors: Tensors) -> Json:
    """The tensors stand in the document itself, in place of their names."""
    estimator, options = old["model"], dict(old["options"])
    if estimator.startswith("Invariant"):
        model, options = (
            _invariant_model(old, tensors),
            {k: _transforms(v) for k, v in options.items()},
        )
    elif estimator.startswith("GP"):
        model = _gp_model(old, tensors)
        if isinstance(options["kernel"], dict):
            options["kernel"] = _kernel(options["kernel"], _under("start", tensors))
    else:
        model = _deep_model(old, tensors)
    evidences = [_evidence(each["evidence"]) for each in old["targets"]]
    found = {"estimator": estimator, "options": options, "model": model}
    return found | {"evidences": evidences, "integrated_evidence": None}
