"""`occamgp compare`."""

import json
from pathlib import Path

from occamgp import evidence
from occamgp.comparison import compare
from occamgp.storage.files import load_evidence


def compare_files(paths: list[Path], *, as_json: bool) -> None:
    found = compare(saved := {str(path): load_evidence(path) for path in paths})
    ranking = [
        {
            "model": name,
            "evidence": evidence.as_json(saved[name].evidence_),
            "integrated_evidence": None if name in found.maximised else evidence.as_json(each),
            "probability": probability,
            "beats_those_below": verdict,
        }
        for name, each, probability, verdict in zip(
            found.names, found.evidences, found.probabilities, (*found.verdicts, None), strict=True
        )
    ]
    print(json.dumps({"ranking": ranking}) if as_json else found)
