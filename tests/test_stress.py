"""A quick slice of the stress benchmark."""

import pytest

from benchmarks import stress
from benchmarks.problems import generate

SEEDS = [
    seed for seed in range(80) if generate(seed).X.size <= 20_000 and len(generate(seed).y) <= 400
]


@pytest.mark.parametrize("seed", SEEDS)
def test_no_exception_nan_negative_variance_or_missed_bracket(seed):
    result = stress.trial("occamgp", seed)
    assert result["fault"] is None, result
    assert result["checked"]
    assert not result["warned"]


def test_a_wrong_bracket_would_be_noticed(monkeypatch):
    dense = stress._dense_evidence
    monkeypatch.setattr(stress, "_dense_evidence", lambda *given: dense(*given) + 1)
    assert stress.trial("occamgp", SEEDS[0])["fault"] == "bracket missed"
