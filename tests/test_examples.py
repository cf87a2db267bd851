"""The example that needs no download. `make docs` runs the gallery."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.filterwarnings("ignore::Warning:botorch")
def test_optimisation():
    found = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "optimisation.py"))
    assert found["function"].optimal_value - found["y"].max() < 0.2
