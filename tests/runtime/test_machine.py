import os

import psutil
import pytest

from occamgp.policy import Policy
from occamgp.runtime.machine import Memory, installed


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/", {"memory.max": "3000"}),
        (
            "0::/slurm/job_7/step_0",
            {"slurm/job_7/step_0/memory.max": "max", "slurm/job_7/memory.max": "3000\n"},
        ),
        (
            "5:cpu:/other\n4:memory:/slurm/job_7",
            {
                "memory/memory.limit_in_bytes": str(2**63),
                "memory/other/memory.limit_in_bytes": "5",
                "memory/slurm/job_7/memory.limit_in_bytes": "3000",
            },
        ),
    ],
)
def test_the_tightest_limit_above_this_process_counts(groups, limits, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert installed(tmp_path) == 3000


def test_without_groups_or_sysconf_it_is_the_machines_memory(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sysconf", raising=False)
    assert installed(tmp_path) == psutil.virtual_memory().total


def test_sizes_are_read_as_people_write_them():
    sizes = [Memory.of(each, Policy()).limit for each in ("4GB", " 1.5 gib", "2000M", 3e9, "2e9")]
    assert sizes == [4e9, 1.5 * 2**30, 2e9, 3e9, 2e9]
