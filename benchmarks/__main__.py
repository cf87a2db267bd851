"""Run the benchmarks and print their tables: python -m benchmarks DATA_FOLDER [PART ...]."""

import argparse
import io
import re
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks import (
    augmenting,
    certificates,
    classifiers,
    convolutional,
    deep,
    default_speed,
    designs,
    everyday,
    forecasts,
    growth,
    invariances,
    inverse_free,
    likelihoods,
    loops,
    maps,
    net_architecture,
    net_evidence,
    net_invariances,
    net_ranking,
    net_sharing,
    net_training,
    optimisation,
    range_search,
    rough_fields,
    scale,
    shares,
    sharing,
    spoiled,
    stochastic,
    stress,
    studies,
    survey,
    tables,
    temperatures,
    training_speed,
    working,
)
from benchmarks.harness import Bench

PARTS = {
    "small": tables.small,
    "large": tables.large,
    "dense": tables.dense,
    "shares": shares.report,
    "loops": loops.report,
    "growth": growth.report,
    "defaults": survey.report,
    "everyday": everyday.report,
    "default_speed": default_speed.report,
    "commands": default_speed.report_commands,
    "forecast": working.report_forecast,
    "competitions": forecasts.report_competitions,
    "arima": forecasts.report_arima,
    "long_series": forecasts.report_long,
    "working": working.report,
    "designs": designs.report,
    "optimisation": optimisation.report,
    "stochastic": stochastic.report,
    "crossover": stochastic.report_crossover,
    "inverse_free": inverse_free.report,
    "inverse_free_steps": inverse_free.report_steps,
    "classes": classifiers.report,
    "mnist": classifiers.report_mnist,
    "likelihoods": likelihoods.report,
    "invariant_mnist": invariances.report_mnist,
    "rotated": invariances.report_rotated,
    "invariant_others": invariances.report_others,
    "range_search": range_search.report,
    "augmenting": augmenting.report,
    "net_evidence": net_evidence.report,
    "net_training": net_training.report,
    "net_ranking": net_ranking.report,
    "net_architecture": net_architecture.report,
    "net_invariances": net_invariances.report,
    "net_sharing": net_sharing.report,
    "deep": deep.report,
    "deep_peer": deep.report_peer,
    "depth": deep.report_depth,
    "global_inducing": deep.report_global,
    "convolutional": convolutional.report,
    "prequential": training_speed.report_prequential,
    "training_speed": training_speed.report,
    "speed_search": training_speed.report_search,
    "temperatures": temperatures.report,
    "studies": studies.report,
    "groups": studies.report_groups,
    "maps": maps.report,
    "rough_fields": rough_fields.report,
    "certificates": certificates.report,
    "scale": scale.report,
    "scale_peer": scale.report_peer,
    "streaming": scale.report_streaming,
    "ranks": sharing.report,
    "spoiled": spoiled.report,
    "stress": stress.report,
}


def with_table(page: str, part: str, table: str) -> str:
    """The page with this table between the part's marks, if it has them."""
    marked = f"(?s)(?<=<!-- {part} -->).*?(?=<!-- end -->)"
    return re.sub(marked, lambda _: f"\n\n{table.strip()}\n\n", page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that docs/benchmarks.md describes")
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--reuse", action="store_true", help="keep measurements already made")
    parser.add_argument("--results", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--figures", type=Path, default=Path("docs/images"))
    parser.add_argument("--page", type=Path, default=Path("docs/benchmarks.md"), help="to rewrite")
    parser.add_argument("--device", default="cpu", help="for the parts about invariances")
    arguments = parser.parse_args()
    if not (arguments.data / "regression").is_dir():
        parser.error(f"{arguments.data} has no folder 'regression'; see docs/benchmarks.md")
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    bench = Bench(
        arguments.data,
        arguments.results,
        arguments.figures,
        reuse=arguments.reuse,
        device=arguments.device,
    )
    for part in arguments.parts or PARTS:
        print(f"\n## {part}\n", flush=True)
        with redirect_stdout(io.StringIO()) as printed:
            PARTS[part](bench)
        print(printed.getvalue(), flush=True)
        arguments.page.write_text(with_table(arguments.page.read_text(), part, printed.getvalue()))


if __name__ == "__main__":
    main()
